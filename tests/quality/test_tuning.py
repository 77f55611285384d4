"""The parts of the search, each against the slow way to the same answer."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from golden_models import MOE_CASES, model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import pymoe
from pymoe.engine.step import Taps
from pymoe.quality.frontier import Choice, Frontier
from pymoe.quality.layer_errors import Picks, survey
from pymoe.quality.perplexity import measure
from pymoe.quality.probes import probe_divergences
from pymoe.quality.tuning import Tuner


@cache
def opened(case):
    model = pymoe.load(model_path(case), threads=1)
    return model, model._engine(), np.random.default_rng(0).integers(model.vocab_size, size=(8, 48)).tolist()


def tapped(engine, schedule, ids, *names):
    taps = Taps(names, routing=True)
    engine.runner.evaluate(engine.runner.context(schedule), ids, 1, taps)
    return taps, *(taps.values[name][0].reshape(len(ids), -1).astype(float) for name in names)


@pytest.mark.parametrize("case", MOE_CASES)
def test_a_layer_s_predicted_error_is_the_one_that_running_it_gives(case):
    model, engine, (ids, *_) = opened(case)
    layer, mixture = max(engine.graph.mixtures.items())
    depth = min(mixture.count + 1, mixture.limit)
    picks = survey(engine.runner, model.schedule, {layer: depth}, ids, 0)[layer]
    sizes = picks.fit_sizes()
    impacts = picks.impacts(sizes)
    assert picks.normalized == (case in ("beam", "gemma4-moe"))
    _, wanted, stream = tapped(engine, model.schedule, ids, f"blk.{layer}.routed", f"blk.{layer}.out")
    for count, floor in [(0, 0), (1, 0), (depth, 0), (mixture.count, min(impacts.mean(), 1))]:
        schedule = engine.rules.make(f"{layer}:{count}", True, {layer: floor}, expert_size={layer: sizes})
        taps, found = tapped(engine, schedule, ids, f"blk.{layer}.routed")
        if picks.normalized and count:
            found *= np.linalg.norm(wanted, axis=1, keepdims=True) / np.linalg.norm(found, axis=1, keepdims=True)
        error = np.square(found - wanted).sum(1) / np.square(wanted if picks.normalized else stream).sum(1)
        experts, predicted = picks.outcome(impacts, count, floor)
        assert experts == (taps.experts[layer][0] >= 0).sum(1).mean()
        # Where weights act on the experts' input, rescaling is not linear.
        if not (case == "llama4" and count):
            assert predicted == pytest.approx(error.mean(), rel=0.01, abs=1e-9)


def test_sizes_are_recovered_from_outputs_that_follow_them():
    rng, mixture = np.random.default_rng(0), opened("granitemoe")[1].graph.mixtures[0]
    lines = rng.normal(size=(mixture.experts, 2)) / 2
    experts = rng.integers(mixture.experts - 1, size=(4000, 2))
    weights = rng.uniform(0.1, 0.9, (4000, 2))
    logs = lines[experts, 0] + lines[experts, 1] * np.log(weights)
    gram = np.eye(2) * np.square(weights * np.exp(logs))[:, None]
    found = Picks(mixture, False, experts, weights, gram).fit_sizes()
    np.testing.assert_allclose(found[:-1], lines[:-1] - [logs.mean(), 0], atol=0.02)
    assert found[-1].tolist() == [0, 0]  # never picked


@pytest.mark.parametrize("case", MOE_CASES)
def test_probes_that_reuse_lower_layers_equal_whole_runs(case):
    model, engine, chunks = opened(case)
    layers = list(engine.graph.mixtures)
    found = probe_divergences(engine.runner, chunks[:2], model.schedule, model.make_schedule(0), layers, lambda _: None)
    base, *changed = (
        log_softmax(np.concatenate([model.logits(ids, schedule) for ids in chunks[:2]]).astype(float), axis=1)
        for schedule in [None, *(f"{layer}:0" for layer in layers)]
    )
    wanted = [(np.exp(base) * (base - ours)).sum(1).mean() for ours in changed]
    assert list(found.values()) == pytest.approx(wanted, rel=1e-3, abs=1e-6)


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.integers(0, 28))
def test_the_frontier_finds_what_trying_everything_finds(seed, most):
    rng, sizes = np.random.default_rng(seed), {0: 1, 2: 4, 3: 2}
    choices = {layer: [Choice(k, 0, k, rng.random() / (k + 1)) for k in range(5)] for layer in sizes}
    frontier = Frontier(choices, {layer: size / 28 for layer, size in sizes.items()})

    def totals(chosen):
        return sum(c.experts * sizes[n] for n, c in chosen.items()), sum(c.error for c in chosen.values())

    everything = [totals(dict(zip(sizes, chosen, strict=True))) for chosen in product(*choices.values())]
    cost, error = totals(frontier.choices(frontier.at_cost(most / 28)))
    assert cost <= most and error == pytest.approx(min(e for c, e in everything if c <= most))
    assert totals(frontier.choices(frontier.at_error(error + 1e-9)))[0] == cost


@pytest.mark.parametrize("case", MOE_CASES)
def test_every_architecture_tunes_within_its_budget(case):
    model, engine, chunks = opened(case)
    tuner = Tuner(engine, chunks)
    static, tuned = tuner.for_budget(0.7, static=True), tuner.for_budget(0.7)
    assert static.rescale and not static.floors and not static.sizes
    _, *qualities = measure(engine.runner, chunks, [model.schedule, static, tuned])
    assert all(0.3 < tuner.cost(quality) < 0.7 * 1.03 for quality in qualities)
    assert tuner.for_budget(1) == model.schedule


def test_floors_beat_a_uniform_count_on_other_text():
    model, engine, chunks = opened("olmoe")
    tuner = Tuner(engine, chunks[:5])
    _, uniform, tuned = measure(engine.runner, chunks[5:], [model.schedule, tuner.uniform(0.7), tuner.for_budget(0.7)])
    assert tuned.kl_divergence.value < uniform.kl_divergence.value


def test_a_limit_is_met_and_a_looser_one_costs_less():
    model, engine, chunks = opened("qwen3moe")
    tuner = Tuner(engine, chunks)
    worst = measure(engine.runner, chunks, [model.schedule, model.make_schedule(1)])[1].kl_divergence.value
    limits = [worst / 30, worst / 3]
    _, tight, loose = measure(engine.runner, chunks, [model.schedule, *map(tuner.for_limit, limits)])
    assert tight.kl_divergence.value <= limits[0] and loose.kl_divergence.value <= limits[1]
    assert tuner.cost(loose) < tuner.cost(tight) < 1
    assert tuner.for_limit(1e-30) == model.schedule


def test_counts_rise_above_the_trained_ones_and_fall_to_zero():
    model, engine, chunks = opened("qwen3moe")
    tuner = Tuner(engine, chunks, most_cost=1.5)
    assert sum(tuner.for_budget(1.5)) > sum(model.schedule)
    assert min(tuner.for_budget(0.15)) == 0
