"""Every architecture against transformers' results, on every instruction set."""

import numpy as np
import pytest
from golden_models import CASES, MOE_CASES, THRESHOLD, distance, expected, model_path, threshold

import pymoe
from pymoe.engine.step import Taps


def in_pieces(session, ids, ends):
    return np.stack([session.eval(ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)])


@pytest.mark.parametrize("case", CASES)
def test_logits_match_whole_in_pieces_and_token_by_token(isa, case):
    model, wanted = pymoe.load(model_path(case), threads=2), expected(case)
    ids, ends = wanted["tokens"], [5, 6, 23, 25, 41, 48]
    runs = [(None, "logits")] + [(wanted.get("schedule"), "schedule_logits")] * (case in MOE_CASES)
    for counts, key in runs:
        schedule = model.make_schedule(counts, rescale=False)
        whole = model.logits(ids, schedule)
        assert distance(whole, wanted[key]) <= threshold(case)
        assert np.array_equal(in_pieces(model.session(schedule), ids, ends), whole[np.array(ends) - 1])
        assert np.array_equal(in_pieces(model.session(schedule), ids, range(1, 49)), whole)


@pytest.mark.parametrize("case", MOE_CASES)
def test_the_reference_s_experts_are_chosen(isa, case):
    engine, taps = pymoe.load(model_path(case))._engine(), Taps(routing=True)
    engine.runner.evaluate(engine.runner.context(engine.file_schedule), expected(case)["tokens"].tolist(), taps=taps)
    for (found,), wanted in zip(taps.experts.values(), expected(case)["experts"], strict=True):
        assert np.array_equal(np.sort(found), wanted[wanted >= 0].reshape(48, -1))


@pytest.mark.parametrize("case", ["beam", "llama4"])
def test_long_sequences_cross_the_architecture_s_fixed_lengths(case):
    wanted = expected(case)
    session = pymoe.load(model_path(case)).session(ctx_size=len(wanted["long_tokens"]))
    found = in_pieces(session, wanted["long_tokens"], (wanted["long_positions"] + 1).tolist())
    assert distance(found, wanted["long_logits"]) <= THRESHOLD


def test_beam_s_temperature_follows_its_key():
    wanted = expected("beam")
    overrides = {"beam.attention.temperature_length": int(wanted["temperature_length"])}
    found = pymoe.load(model_path("beam"), override_kv=overrides).logits(wanted["tokens"])
    assert distance(found, wanted["temperature_logits"]) <= THRESHOLD


def test_gpt_oss_s_yarn_without_truncation():
    model = pymoe.load(model_path("gpt-oss"), override_kv={"gpt-oss.rope.scaling.yarn_truncate": False})
    assert distance(model.logits(expected("gpt-oss")["tokens"]), expected("gpt-oss")["untruncated_logits"]) <= THRESHOLD
