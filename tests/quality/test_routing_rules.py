"""Floors, rescaling, biases, gains, sizes and spared tokens, against routing written out plainly."""

import pickle

import numpy as np
import pytest
from golden_models import MOE_CASES, expected, model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import pymoe
from pymoe.engine.step import Piece, Taps


def route(mixture, logits, schedule, position):
    """One token's experts and weights."""
    layer, options, bias = mixture.layer, mixture.route.options, mixture.route.inputs[1]
    logits = logits.astype(float)
    shifts = [schedule.biases.get(layer, {}).get(expert, 0) for expert in range(len(logits))]
    gains = np.array([schedule.expert_gains.get(layer, {}).get(expert, 1) for expert in range(len(logits))])
    scores, shifted = (
        expit(each) if options["scoring"] == "sigmoid" else softmax(each) for each in (logits, logits + shifts)
    )
    ranks = shifted + (0 if bias is None else bias.op.options["array"][0])
    groups = np.sort(ranks.reshape(options["groups"], -1))
    worth = groups[:, -1] if options["groups_by_maximum"] else groups[:, -2:].sum(1)
    eligible = np.argsort(-worth)[: options["groups_used"]]
    order = [expert for expert in np.argsort(-ranks) if expert // groups.shape[1] in eligible]
    trained = order[: mixture.count]
    weights = scores / (scores[trained].sum() if options["renormalize"] else 1)
    if position < schedule.spared:
        return trained, (weights * gains)[trained] * options["scale"]

    impacts, best = weights, order[: max(schedule[layer], mixture.count)]
    if layer in schedule.sizes:
        a, b = np.array(schedule.sizes[layer]).T
        impacts = weights * np.exp(np.clip(a + b * np.log(weights), -4, 4))
        best = sorted(best, key=lambda expert: -impacts[expert])
    best = best[: schedule[layer]]
    kept = [e for e in order if e in best and (e == best[0] or impacts[e] >= schedule.floors.get(layer, 0))]
    if not kept:
        return [], []
    if schedule.rescale:
        weights = weights * np.linalg.norm(impacts[trained]) / np.linalg.norm(impacts[kept])
    elif options["renormalize"]:
        weights = weights / weights[kept].sum()
    return kept, (weights * gains)[kept] * options["scale"] * schedule.gains.get(layer, 1)


def random_schedule(engine, seed):
    rng, mixtures = np.random.default_rng(seed), engine.graph.mixtures
    return engine.rules.make(
        [rng.integers(mixtures[n].limit + 1) if n in mixtures else 0 for n in range(engine.config.layer_count)],
        expert_rescale=seed % 2 == 0,
        expert_floor={layer: rng.uniform(0, 0.4) for layer in mixtures if rng.random() < 0.7},
        expert_gain={layer: rng.uniform(0.5, 2) for layer in mixtures if rng.random() < 0.3},
        expert_size={layer: rng.normal(size=(m.experts, 2)) for layer, m in mixtures.items() if rng.random() < 0.5},
        spared_tokens=int(rng.integers(3)),
        expert_bias={n: dict(enumerate(rng.normal(size=3))) for n in mixtures if rng.random() < 0.5},
        expert_gains={n: {1: 0, 3: rng.uniform(0, 2)} for n in mixtures if rng.random() < 0.5},
    )


@pytest.mark.parametrize("case", MOE_CASES)
def test_every_rule_routes_as_the_plain_reference_does(isa, case):
    engine, ids = pymoe.load(model_path(case), threads=1)._engine(), expected(case)["tokens"][:8].tolist()
    for seed in range(6):
        schedule = random_schedule(engine, seed)
        taps = Taps([f"blk.{layer}.router" for layer in engine.graph.mixtures], routing=True)
        engine.runner.evaluate(engine.runner.context(schedule), ids, 1, taps)
        for layer, mixture in engine.graph.mixtures.items():
            for position, logits in enumerate(taps.values[f"blk.{layer}.router"][0][:, 0]):
                experts, weights = route(mixture, logits, schedule, position)
                found = taps.experts[layer][0][position]
                assert found[found >= 0].tolist() == experts
                np.testing.assert_allclose(taps.weights[layer][0][position][found >= 0], weights, rtol=1e-4)


@pytest.mark.parametrize("case", MOE_CASES)
def test_rescaling_and_sizes_change_nothing_at_the_trained_count(case):
    model, ids = pymoe.load(model_path(case), threads=1), expected(case)["tokens"]
    engine = model._engine()
    sizes = {n: np.random.default_rng(n).normal(size=(m.experts, 2)) for n, m in engine.graph.mixtures.items()}
    assert np.array_equal(
        model.logits(ids, engine.rules.make(model.schedule, True, expert_size=sizes)), model.logits(ids)
    )


@pytest.mark.parametrize("case", MOE_CASES)
def test_a_batch_of_mixed_counts_ignores_what_scratch_memory_held(isa, case):
    model, ids = pymoe.load(model_path(case), threads=2), expected(case)["tokens"].tolist()
    runner = model._engine().runner
    schedules = [model.make_schedule(0), model.schedule, *(random_schedule(model._engine(), seed) for seed in range(4))]
    prompts = [ids[5 * number : 6 * number + 9] for number in range(len(schedules))]
    alone = np.concatenate(
        [model.logits(prompt, schedule) for prompt, schedule in zip(prompts, schedules, strict=True)]
    )

    contexts = [runner.context(schedule) for schedule in schedules]
    program = runner.program(max(context.policy.max_k for context in contexts))
    for memory in (program.arena, program.rooms):
        memory[:] = 0xFF  # NaN as a float of any width, and -1 as an integer
    together = runner.step([Piece(c, prompt, len(prompt)) for c, prompt in zip(contexts, prompts, strict=True)])
    assert (program.arena != 0xFF).any() and np.isfinite(together).all()
    assert np.array_equal(together, alone)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 5))
def test_results_do_not_depend_on_how_a_sequence_is_cut(seed, first):
    model, ids = pymoe.load(model_path("qwen3moe"), threads=1), expected("qwen3moe")["tokens"][:8]
    schedule = random_schedule(model._engine(), seed)
    session = model.session(schedule)
    found = [session.eval(ids[:first]), *(session.eval([token]) for token in ids[first:])]
    assert np.array_equal(found, model.logits(ids, schedule)[first - 1 :])


@pytest.mark.parametrize("seed", range(5))
def test_schedules_survive_files_and_pickling(tmp_path, seed):
    model = pymoe.load(model_path("nemotron-puzzle"))
    schedule = random_schedule(model._engine(), seed)
    schedule.save(tmp_path / "s.json")
    assert model.make_schedule(tmp_path / "s.json") == schedule == pickle.loads(pickle.dumps(schedule))
    assert schedule != random_schedule(model._engine(), seed + 2)


@pytest.mark.parametrize(
    "rows", [[[0, 1]], [[0], [0, 1]], "ab", 3, None, [["0", "1"]] * 8, [[np.nan, 0]] * 8, {"a": 1}]
)
def test_sizes_of_the_wrong_kind_are_refused(rows):
    rules = pymoe.load(model_path("granitemoe"))._engine().rules
    with pytest.raises(pymoe.ScheduleError, match=r"expert_size of layer 0 .* expected two numbers"):
        rules.make(1, expert_size={0: rows})


@pytest.mark.parametrize("spared", [-1, 1.5, True, "1", 1 << 70])
def test_a_wrong_number_of_spared_tokens_is_refused(spared):
    with pytest.raises(pymoe.ScheduleError, match="spared_tokens"):
        pymoe.load(model_path("granitemoe"))._engine().rules.make(1, spared_tokens=spared)
