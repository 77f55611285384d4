import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymoe.errors import InputError, ModelError
from pymoe.generation.sampler import Sampler, Sampling
from pymoe.kernels.selection import largest

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def reference_distribution(logits, s, history, allowed):
    """Each step in turn, on a full sort, in float64. The first three tokens of the history are the prompt."""
    scores = logits.astype(np.float64)
    for token, amount in s.logit_bias.items():
        scores[token] += amount
    window = history if s.repeat_last_n in (-1, None) else history[max(0, len(history) - s.repeat_last_n) :]
    for token in set(window):
        scores[token] *= 1 / s.repeat_penalty if scores[token] > 0 else s.repeat_penalty
    for token, count in Counter(window[max(len(window) - len(history) + 3, 0) :]).items():
        scores[token] -= count * s.frequency_penalty + s.presence_penalty
    if allowed is not None:
        scores[~allowed] = -np.inf
    order = np.argsort(-scores, kind="stable")[: s.top_k if s.top_k > 0 else None]
    weights = np.exp(scores[order] - scores.max())
    if s.top_p < 1:
        weights = weights[: np.searchsorted(np.cumsum(weights) / weights.sum(), s.top_p) + 1]
    weights = weights[weights >= s.min_p] ** (1 / s.temperature)
    distribution = np.zeros(len(logits))
    distribution[order[: len(weights)]] = weights / weights.sum()
    return distribution


@quick
@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1, 2]),
        top_k=st.sampled_from([0, 1, 3, 40, 10**6]),
        top_p=st.sampled_from([0, 0.3, 0.95, 1]),
        min_p=st.sampled_from([0, 0.05, 1]),
        repeat_penalty=st.sampled_from([1, 1.3]),
        repeat_last_n=st.sampled_from([-1, 0, 2, None]),
        presence_penalty=st.sampled_from([0, 0.7]),
        frequency_penalty=st.sampled_from([0, -0.4]),
        logit_bias=st.sampled_from([{}, {1: 6.0, 2: -math.inf}]),
        seed=st.integers(0, 1000),
    ),
    st.sampled_from([7, 320, 12345]),
    st.sampled_from([None, 0.5, 0.001]),
)
def test_draws_equal_the_reference(sampling, size, allowed_share):
    rng = np.random.default_rng(sampling.seed)
    logits = (rng.standard_normal(size) * 3).astype(np.float32)
    logits.flags.writeable = False
    allowed = None if allowed_share is None else (rng.random(size) < allowed_share) | (np.arange(size) == 5)
    history = [int(logits.argmax()), 3, 3]
    sampler, draws = Sampler(sampling, history), random.Random(sampling.seed)
    for _ in range(5):
        mass = np.cumsum(reference_distribution(logits, sampling, history, allowed))
        history.append(int(np.searchsorted(mass, draws.random(), side="right")))
        assert sampler.sample(logits, allowed) == history[-1]


@quick
@given(st.integers(1, 20000), st.integers(1, 60), st.sampled_from([2, 50, 10**6]))
def test_largest_equals_a_stable_sort_despite_ties(size, count, levels):
    values = np.random.default_rng(size).integers(levels, size=size).astype(np.float32)
    assert largest(values, count).tolist() == sorted(np.argsort(-values, kind="stable")[:count])


def test_draws_from_the_whole_vocabulary_equal_the_reference():
    logits = np.random.default_rng(0).standard_normal(3000).astype(np.float32)
    sampling, allowed = Sampling(1, 0, 1, 0, seed=1), np.arange(3000) // 700 % 2 == 1
    sampler, draws = Sampler(sampling), random.Random(1)
    mass = np.cumsum(reference_distribution(logits, sampling, [], allowed))
    for _ in range(100):
        assert sampler.sample(logits, allowed) == np.searchsorted(mass, draws.random(), side="right")


SPELLINGS = [b"a", b"b", b"ab", b":", b"c", b"b:"]


def reference_dry(history, s):
    """The amount taken from each logit, by trying every earlier place and every length."""
    seen = history if s.dry_penalty_last_n < 0 else history[max(len(history) - s.dry_penalty_last_n, 0) :]
    breakers, amounts = [breaker.encode() for breaker in s.dry_sequence_breakers], np.zeros(len(SPELLINGS))

    def occurrences(ids):
        text = b"".join(SPELLINGS[id] for id in ids)
        return sum(text.startswith(breaker, start) for breaker in breakers for start in range(len(text)))

    for place, token in enumerate(seen):
        for length in range(s.dry_allowed_length, place + 1):
            repeats = seen[place - length : place] == seen[len(seen) - length :]
            if repeats and occurrences(seen[: len(seen) - length]) == occurrences(seen) and not occurrences([token]):
                amounts[token] = max(amounts[token], s.dry_multiplier * s.dry_base ** (length - s.dry_allowed_length))
    return amounts


@quick
@given(
    st.builds(
        Sampling,
        temperature=st.just(0),
        dry_multiplier=st.sampled_from([0.8, 2]),
        dry_base=st.sampled_from([1, 1.75]),
        dry_allowed_length=st.integers(0, 3),
        dry_penalty_last_n=st.sampled_from([-1, 0, 7, 64]),
        dry_sequence_breakers=st.sampled_from([[], [":"], ["ba", "c"]]),
    ),
    st.lists(st.sampled_from([[0], [1], [0, 1, 0], [2, 0], [3], [4, 0, 0], [5]]), max_size=10),
    st.integers(0, 20),
)
def test_dry_penalties_equal_the_reference(sampling, phrases, prompt_length):
    ids, zeros = [id for phrase in phrases for id in phrase], np.zeros(len(SPELLINGS), np.float32)
    sampler = Sampler(sampling, ids[:prompt_length], SPELLINGS.__getitem__)
    for end in range(prompt_length, len(ids)):
        np.testing.assert_allclose(-sampler._adjusted(zeros, None), reference_dry(ids[:end], sampling), rtol=1e-6)
        sampler.sample(zeros, np.arange(len(zeros)) == ids[end])


def test_dry_survives_a_run_of_any_length():
    sampler = Sampler(Sampling(dry_multiplier=1, dry_base=1e6, dry_penalty_last_n=-1), [0] * 3000)
    assert sampler.sample(np.array([50, 0], np.float32), np.array([True, False])) == 0
    assert sampler.sample(np.array([50, 0], np.float32)) == 1


def test_greedy_takes_the_best_allowed_token():
    logits, sampler = np.array([1, 3, 2, 9], np.float32), Sampler(Sampling(temperature=0))
    assert sampler.sample(logits) == 3
    assert sampler.sample(logits, np.array([True, False, True])) == 2


@pytest.mark.parametrize("temperature", [1e-300, 1e30])
def test_extreme_temperatures_never_draw_a_banned_token(temperature):
    sampler = Sampler(Sampling(temperature, 0, 1, 0, logit_bias={"1": -math.inf}, seed=0))
    drawn = {sampler.sample(np.array([1, 3, 2], np.float32)) for _ in range(50)}
    assert drawn == ({2} if temperature < 1 else {0, 2})


@pytest.mark.parametrize("seed", [None, -1])
def test_without_a_seed_samplers_differ(seed):
    samplers = [Sampler(Sampling(seed=seed)) for _ in range(2)]
    first, second = ([sampler.sample(np.zeros(40, np.float32)) for _ in range(20)] for sampler in samplers)
    assert first != second


def test_an_argument_beats_the_file_which_beats_the_default():
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7, "general.sampling.top_p": 9.0}
    assert Sampling.from_file(metadata, temperature=0, top_k=None) == Sampling(temperature=0, top_k=7)


def test_suppressed_tokens_are_never_drawn():
    metadata = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.suppress_tokens": np.array([1, 2, -1])}
    assert Sampler(Sampling.from_file(metadata, logit_bias={1: 100})).sample(np.array([0, 50], np.float32)) == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", bad) for bad in (-1, math.nan, math.inf, "1", True, 10**400)],
        *[("top_k", 1.5), ("top_p", 1.1), ("min_p", -0.1), ("repeat_penalty", 0), ("repeat_last_n", -2), ("seed", "1")],
        *[("dry_multiplier", -1), ("dry_base", 0.5), ("dry_allowed_length", -1), ("dry_penalty_last_n", -2)],
        *[("dry_sequence_breakers", bad) for bad in ("\n", [1], [""], ["a"] * 257)],
        *[("logit_bias", bad) for bad in ([1], {"x": 1}, {-1: 1}, {1: math.nan}, {1: "2"}, {1: math.inf})],
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=name):
        Sampling.from_file({}, **{name: value})


def test_impossible_draws_are_errors():
    logits = np.zeros(4, np.float32)
    with pytest.raises(InputError, match="token 4"):
        Sampler(Sampling(logit_bias={4: 1})).sample(logits)
    with pytest.raises(InputError, match="no token"):
        Sampler(Sampling()).sample(logits, np.zeros(4, bool))
    with pytest.raises(ModelError, match="not numbers"):
        Sampler(Sampling()).sample(np.array([1, np.nan], np.float32))
