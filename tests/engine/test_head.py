"""The rough copy of the output matrix guesses well for drafts, and decides no token."""

import numpy as np
import pytest
from golden_models import model_path

import pymoe
from pymoe.engine import head as heads
from pymoe.engine.store import Store
from pymoe.engine.threads import workers
from pymoe.files.formats import format_named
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
    monkeypatch.setattr(rough, "best", lambda state, vocabulary: asked.append(state) or 7)
    wanted = exact.generate([31, 32], 40, seed=2, ignore_eos=True, draft="off", **options)
    assert model.generate([31, 32], 40, seed=2, ignore_eos=True, **options) == wanted and asked
