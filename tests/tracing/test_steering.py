"""Banning and forcing experts, seen through traces."""

import numpy as np
import pytest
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


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"ban": {0: [999]}}, "expected a list of experts"),
        ({"ban": {99: [0]}}, "layer 99"),
        ({"force": {0: 1}}, "expected a list of experts"),
        ({"ban": {0: [1]}, "force": {0: [1]}}, "both banned and forced"),
        ({"expert_layers": 5, "ban": {0: range(4)}}, "are banned"),
    ],
)
def test_impossible_rules(rules, message):
    with pytest.raises(pymoe.ScheduleError, match=message):
        pymoe.load(model_path("mixtral")).make_schedule(**rules)
