"""The rough copy of the output matrix guesses well, and decides no token."""

from itertools import count

import numpy as np
import pytest
from golden_models import model_path

import pymoe
from pymoe.engine import head as heads
from pymoe.engine.store import Store
from pymoe.engine.threads import workers
from pymoe.files.formats import format_named
from pymoe.generation.drafts.ahead import RunAhead
from pymoe.generation.drafts.lengths import StepCosts
from pymoe.graph.matrix import Matrix
from pymoe.kernels.quantize import quantize


@pytest.fixture(autouse=True)
def _small_heads_count(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_BYTES", 0)


@pytest.mark.parametrize(
    ("type", "width", "scale", "cap"), [("Q8_0", 576, 1, 30), ("Q6_K", 512, 0.2, 0), ("F16", 288, 1, 0)]
)
def test_guesses_are_the_best_tokens(type, width, scale, cap):
    random = np.random.default_rng(0)
    common = random.normal(size=(9011, 3)) @ random.normal(size=(3, width)) / 4 + random.normal(size=width)
    weights = (random.standard_t(6, (9011, width)) + common) * random.uniform(0.01, 0.05, width)
    matrix = Matrix("output", format_named(type), quantize(weights, type)[None]).times(scale)
    head, states = heads.OutputHead(matrix, cap, Store(workers(2))), random.normal(0, 2, (40, width)).astype(np.float32)
    assert len(list(head.prepare_guesses())) > 10 and head.rough
    for vocabulary in 9011, 20:
        guesses = [head.guess(state[None], vocabulary) for state in states]
        assert (guesses == head(states)[:, :vocabulary].argmax(1)).mean() >= 0.95
    assert 0 <= head.guess(np.full((1, width), np.nan, np.float32), 9011) < 9011


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1.5, "min_p": 0, "top_p": 1, "top_k": 0}])
def test_no_token_depends_on_the_rough_copy(options, monkeypatch):
    """Not even if its every guess is wrong."""
    exact, model = (pymoe.load(model_path("glm4moe"), threads=1, draft="head", exact_head=on) for on in (True, False))
    for each in exact, model:
        each._engine().store.wait_until_loaded()
    rough, asked = model._engine().runner.head.rough, []
    assert rough and not exact._engine().runner.head.rough
    monkeypatch.setattr(rough, "logits", lambda state, vocabulary: asked.append(state) or np.arange(7.0))
    wanted = exact.generate([31, 32], 40, seed=2, ignore_eos=True, draft="off", **options)
    assert model.generate([31, 32], 40, seed=2, ignore_eos=True, **options) == wanted and asked


def running_ahead(case, monkeypatch):
    """Whatever that gains, and with no other drafts."""
    monkeypatch.setattr(RunAhead, "record_run", lambda *_: None)
    monkeypatch.setattr(StepCosts, "best_lengths", lambda _, offers, room: (1, [0] * len(offers)))
    model = pymoe.load(model_path(case), threads=1)
    model.engine.store.wait_until_loaded()
    return model


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 0, "min_p": 0.2, "repeat_penalty": 1.05}])
@pytest.mark.parametrize("case", ["qwen3moe", "gemma4-moe", "deepseek4"])
def test_running_ahead_foresees_the_samplers_draws(case, options, monkeypatch):
    model, options = running_ahead(case, monkeypatch), options | {"seed": 1, "logprobs": 2, "ignore_eos": True}
    ahead, plain = (model.generate([31, 32], 30, draft=mode, **options) for mode in ("auto", "off"))
    assert (ahead, ahead.logprobs) == (plain, plain.logprobs) and not plain.timings.drafted_tokens
    assert ahead.timings.accepted_tokens >= 0.7 * ahead.timings.drafted_tokens > 12


@pytest.mark.parametrize("case", ["qwen3moe", "gemma4-moe", "deepseek4"])
def test_misses_and_failures_in_running_ahead_are_taken_back(case, monkeypatch):
    """The reply crosses into another page of the cache."""
    model, calls = running_ahead(case, monkeypatch), count()
    logits = (rough := model.engine.runner.head.rough).logits

    def unreliable(state):
        if (call := next(calls)) == 20:
            raise KeyboardInterrupt
        return np.roll(logits(state), call % 4 == 0)

    monkeypatch.setattr(rough, "logits", unreliable)
    options = {"max_tokens": 30, "seed": 1, "logprobs": 2, "ignore_eos": True, "return_routed_experts": True}
    plain, (stream,) = model.generate(range(30, 275), draft="off", **options), model.submit([range(30, 275)], **options)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    ahead = stream.result()
    np.testing.assert_equal([ahead.logprobs, ahead.experts], [plain.logprobs, plain.experts])
    assert 0 < ahead.timings.accepted_tokens < ahead.timings.drafted_tokens


@pytest.mark.parametrize(("cost", "least", "most"), [(0.9, 0.9, 1), (1.25, 0, 0.03)])
def test_running_ahead_lasts_only_where_it_gains(cost, least, most):
    (model := pymoe.load(model_path("qwen3moe"), threads=1)).engine.store.wait_until_loaded()
    ahead, steps = RunAhead(model.engine.runner), [0, 0]
    while sum(steps) < 2000:
        is_due = ahead.is_due
        steps[is_due] += 4 if is_due else 1
        _ = ahead.record_run(4, 4 * cost) if is_due else ahead.record_plain(1)
    assert least < steps[True] / sum(steps) < most
