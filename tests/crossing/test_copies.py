"""Every feature that writes a model, a schedule or another form of cache, on every model, against the original."""

import re

import numpy as np
import pytest
from command_line import output
from subjects import TEXT
from uses import GREEDY

import pymoe

SHORT = 48


@pytest.fixture
def routed(subject):
    if not subject.routed_layers:
        pytest.skip("a dense model has no routing")
    return subject


def error(model, subject):
    """The median token's largest error, in deviations of the logits. Rounding tips a few near ties between experts."""
    found, wanted = model.logits(subject.ids[:SHORT]), subject.logits[:SHORT]
    assert np.isfinite(found).all()
    return np.median(np.abs(found - wanted).max(1)) / wanted.std()


def assert_runs_as(path, subject, schedule):
    """With its draft head too, which a copy must keep."""
    copy, ids = (
        subject.load(path, **{"draft": "head", "draft_model": subject.head} if subject.has_head else {}),
        subject.ids[:20],
    )
    np.testing.assert_array_equal(copy.logits(ids), subject.plain.logits(ids, schedule))
    assert copy.generate(ids, 4, **GREEDY) == subject.plain.generate(ids, 4, expert_layers=schedule, **GREEDY)


def test_schedules_keep_their_meaning_in_files(routed, tmp_path):
    ids, path = routed.ids[:20], tmp_path / "schedule.json"
    found = []
    for schedule in routed.schedules[1:]:
        schedule.save(path)
        found.append(routed.plain.logits(ids, path))
        np.testing.assert_array_equal(found[-1], routed.plain.logits(ids, schedule))
    assert len({logits.tobytes() for logits in found}) > 2
    for schedule in routed.schedules[1:3]:
        schedule.save(path)
        output("schedule", routed.path, path, "-o", tmp_path / "copy.gguf")
        assert_runs_as(tmp_path / "copy.gguf", routed, schedule)


def test_pruning_equals_banning(routed, tmp_path):
    model, path = routed.plain, tmp_path / "pruned.gguf"
    experts = model.trace([21]).router_logits[routed.routed_layers[0]].shape[1]
    try:
        pruning = model.prune(TEXT, experts * 3 // 4, path, ctx_size=32, chunks=1)
    except pymoe.PymoeError as refusal:
        assert re.search(f"table of token ids|equal groups.*at least {experts}$", str(refusal))
        pytest.skip("its router cannot do without any expert")
    assert all(pruning.dropped.values())
    assert_runs_as(path, routed, model.make_schedule(ban=pruning.dropped))


def test_a_tuned_schedule_runs_fewer_experts(routed):
    model = routed.plain
    schedule = model.tune(TEXT, budget=0.8, ctx_size=16, chunks=4).schedule
    tuned, trained = (model.trace(routed.ids[:SHORT], each).experts.values() for each in (schedule, None))
    assert 0 < sum((picks >= 0).sum() for picks in tuned) < sum((picks >= 0).sum() for picks in trained)


@pytest.mark.parametrize(("type", "limit"), [("F16", 0.1), ("Q8_0", 0.3)])
def test_conversions_stay_near(subject, type, limit):
    assert error(subject.load(subject.converted(type)), subject) <= limit


def test_calibrated_rounding_is_no_worse_than_plain(subject, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT[:700])
    ids = subject.plain.tokenize(TEXT)[:SHORT]
    plain, calibrated = (
        np.median(np.abs(subject.load(subject.converted("Q4_0", *flags)).logits(ids) - subject.plain.logits(ids)))
        for flags in ((), ("-f", text))
    )
    assert 0 < calibrated < 1.3 * plain


def test_cache_types_stay_near(subject):
    halves, quantised = (error(subject.load(cache_type_k=type, cache_type_v=type), subject) for type in ("f16", "q8_0"))
    assert halves <= 0.03 and halves < quantised <= 0.25
