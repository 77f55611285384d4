"""Banning, forcing, favouring and silencing experts, seen through traces."""

import json

import numpy as np
import pytest
from command_line import output
from golden_models import MOE_CASES, expected, model_path

import pymoe


@pytest.mark.parametrize("case", MOE_CASES)
def test_bans_and_forced_choices_hold_in_prompts_and_generation(case):
    model, ids = pymoe.load(model_path(case), threads=1), expected(case)["tokens"][:20]
    plain = model.trace(ids)
    first, last = min(plain.experts), max(plain.experts)
    favourite = int(plain.load[first].argmax())
    schedule = model.make_schedule(ban={first: [favourite]}, force={last: [3, 0]})
    trace = model.trace(ids, schedule, max_tokens=4, temperature=0)
    assert trace.load[first][favourite] == 0 and trace.experts[first].min() >= 0
    assert np.array_equal(np.sort(trace.experts[last]), [[0, 3]] * len(trace.tokens))
    assert not np.array_equal(model.logits(ids, schedule), model.logits(ids))


def test_a_ban_promotes_the_next_best_and_leaves_the_softmax():
    model, ids = pymoe.load(model_path("olmoe"), threads=1), expected("olmoe")["tokens"]
    trace = model.trace(ids, model.make_schedule(ban={0: [1, 2]}))
    powers = np.exp(trace.router_logits[0].astype(np.float64))
    powers[:, [1, 2]] = 0
    assert np.array_equal(trace.experts[0], np.argsort(-powers)[:, : model.schedule[0]])
    wanted = np.take_along_axis(powers, trace.experts[0], axis=1) / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(trace.weights[0], wanted, rtol=1e-5)
    np.testing.assert_allclose(trace.scores[0], wanted, rtol=1e-5)


@pytest.mark.parametrize("case", ["qwen3moe", "deepseek3", "llama4"])
def test_forcing_the_router_s_own_choice_changes_nothing(case):
    model = pymoe.load(model_path(case), threads=1)
    own = {layer: picks[0] for layer, picks in model.trace([7]).experts.items()}
    np.testing.assert_allclose(model.logits([7], model.make_schedule(force=own)), model.logits([7]), atol=1e-5)


def test_rules_for_single_experts_hold_in_every_stored_form(tmp_path):
    model, ids = pymoe.load(model_path("qwen3moe"), threads=1), list(range(5, 25))
    schedule = model.make_schedule(bias={0: {np.int64(2): 9.0, 3: 0}}, expert_gain={0: {2: 0}, 1: {1: 1}})
    assert (schedule.biases, schedule.expert_gains, schedule.rescale) == ({0: {2: 9}}, {0: {2: 0}}, False)
    trace = model.trace(ids, schedule)
    assert (trace.experts[0][:, -1] == 2).all() and not trace.weights[0][:, -1].any()
    schedule.save(tmp_path / "s.json")
    output("schedule", model.path, tmp_path / "s.json", "-o", tmp_path / "copy.gguf")
    (session := model.session(schedule)).eval(ids)
    session.save(tmp_path / "session")
    stored = model.load_session(tmp_path / "session"), pymoe.load(tmp_path / "copy.gguf")
    assert [each.schedule for each in stored] == [schedule] * 2
    assert "some experts scaled" in output("inspect", tmp_path / "copy.gguf")
    # A release that knows neither rule must refuse the file, and can still read any other.
    assert json.loads((tmp_path / "s.json").read_text())["version"] == 2 > model.make_schedule(1).document()["version"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"ban": {0: [999]}}, "expected a list of experts"),
        ({"ban": {99: [0]}}, "layer 99"),
        ({"force": {0: 1}}, "expected a list of experts"),
        ({"ban": {0: [1]}, "force": {0: [1]}}, "both banned and forced"),
        ({"expert_layers": 5, "ban": {0: range(4)}}, "are banned"),
        ({"bias": {0: {8: 1}}}, "bias of layer 0 names expert 8; expected 0 to 7"),
        ({"bias": {0: {-1: 1}}}, "names expert -1"),
        ({"bias": {0: {1: np.inf}}}, "bias of layer 0, expert 1, is inf"),
        ({"bias": {0: 1.5}}, "expected a mapping from experts to numbers"),
        ({"expert_gain": {99: {0: 0}}}, "expert_gain names layer 99"),
        ({"expert_gain": {0: {1: np.nan}}}, "expected a number from 0 to 1000"),
    ],
)
def test_impossible_rules(rules, message):
    with pytest.raises(pymoe.ScheduleError, match=message):
        pymoe.load(model_path("mixtral")).make_schedule(**rules)
