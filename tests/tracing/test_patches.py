"""Taps that write, and taps on one expert."""

import numpy as np
import pytest
from golden_models import ALL_CASES, model_path

import pymoe

IDS = [11, 52, 93, 134, 175, 216]


def load(case="qwen3moe"):
    return pymoe.load(model_path(case), threads=1, ctx_size=1000)


@pytest.mark.parametrize("case", ALL_CASES)
def test_every_value_that_a_tap_reads_can_be_patched(case):
    model = load(case)
    values, plain, others = model.tap(IDS, "*"), model.logits(IDS), model.tap(IDS[::-1], "*")
    assert np.array_equal(model.logits(IDS, replace=values), plain)
    assert np.array_equal(model.logits(IDS, replace=others), model.logits(IDS[::-1]))
    np.testing.assert_equal(model.tap(IDS, "*", replace=others), others)


@pytest.mark.parametrize("case", ["qwen3moe", "deepseek3", "qwen35moe"])
def test_what_follows_a_value_reads_its_patch(case):
    model, random = load(case), np.random.default_rng(0)
    plain = model.logits(IDS)
    for name, value in model.tap(IDS, ["token_embd", "blk.1.*", "output_norm"]).items():
        change = random.standard_normal(value.shape, np.float32)
        added = model.logits(IDS, add={name: change})
        assert not np.array_equal(added, plain), name
        assert np.array_equal(added, model.logits(IDS, replace={name: value + change})), name


def test_rows_go_with_their_tokens_over_several_steps_and_a_vector_with_the_reply_too():
    model, ids = load(), IDS * 100
    (rows := np.zeros((600, 64)))[550] = np.arange(64) % 3
    changed = (model.logits(ids, add={"blk.2.out": rows}) != model.logits(ids)).any(axis=1)
    assert np.flatnonzero(changed).tolist() == [550]
    stream = model.submit([IDS], max_tokens=5, temperature=0, logprobs=0, add=(add := {"blk.1.out": rows[550].copy()}))[
        0
    ]
    wanted, add["blk.1.out"][:] = {"blk.1.out": rows[550]}, 0  # the call has its own copy
    logits = model.logits(IDS + stream.result().tokens, add=wanted)[5:-1]
    best = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
    assert [token.logprob for token in stream.result().logprobs] == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize("case", ["qwen3moe", "gpt-oss-mxfp4", "gemma4-moe", "nemotron-puzzle", "llama4"])
def test_the_experts_outputs_sum_to_the_layer_s_and_zeroing_one_takes_its_share_away(case):
    model = load(case)
    trace = model.trace(IDS)
    layer = min(trace.experts)
    values = model.tap(IDS, [f"blk.{layer}.expert.*", f"blk.{layer}.routed"])
    routed, shares = values.pop(f"blk.{layer}.routed"), []
    for expert, output in enumerate(values.values()):
        weight = (trace.weights[layer] * (trace.experts[layer] == expert)).sum(axis=1, keepdims=True)
        assert np.array_equal(output.any(axis=1), weight[:, 0] > 0)
        shares.append(output if case == "llama4" else output * weight)  # Llama 4 weights the input
    np.testing.assert_allclose(sum(shares), routed, atol=1e-4)
    busiest = int(trace.load[layer].argmax())
    without = model.tap(IDS, f"blk.{layer}.routed", replace={f"blk.{layer}.expert.{busiest}": 0 * routed[0]})
    np.testing.assert_allclose(without[f"blk.{layer}.routed"], routed - shares[busiest], atol=1e-4)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (
            {"blk.9.out": np.zeros(64)},
            r"no value is named 'blk.9.out'; the model's blocks are 0 to 2, and it has token_embd",
        ),
        ({"blk.9.expert.0": np.zeros(64)}, "names layer 9, which has no experts"),
        ({"blk.0.expert.99": np.zeros(64)}, "names expert 99; expected 0 to"),
        ({"blk.0.out": np.zeros(63)}, r"add\['blk.0.out'\] has the shape \[63\]; expected \[64\] or \[tokens, 64\]"),
        ({"blk.0.out": np.zeros((5, 64))}, "rows for 5 tokens; expected 6"),
        ({"blk.0.out": np.full(64, 1e39)}, "NaN or infinity"),
        ({"blk.0.out": "zeros"}, "an array of numbers"),
        ({"blk.0.out": [[0], [0, 0]]}, "an array of numbers"),
        (np.zeros(64), "expected a dict"),
    ],
)
def test_a_wrong_patch_is_refused_by_name_and_leaves_a_session_as_it_was(add, message):
    model = load()
    (session := model.session()).eval(IDS[:2])
    for call in session.eval, session.generate, model.generate, model.logits:
        with pytest.raises(pymoe.InputError, match=message):
            call(IDS, expert_layers=1, add=add)
    assert np.array_equal(session.eval(IDS[2:]), model.logits(IDS)[-1])
