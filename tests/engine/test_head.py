"""Two passes find the tokens that the whole output matrix ranks best, with the same logits."""

import numpy as np
import pytest
from golden_models import model_path

import pymoe
from pymoe.engine import head as heads
from pymoe.files.formats import format_named
from pymoe.graph.matrix import Matrix
from pymoe.kernels.quantize import quantize


@pytest.fixture(autouse=True)
def _small_heads_count(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_BYTES", 0)


@pytest.mark.parametrize(
    ("type", "width", "scale", "cap"), [("Q8_0", 576, 1, 30), ("Q6_K", 512, 0.2, 0), ("F16", 288, 1, 0)]
)
def test_the_best_tokens_are_exact_and_most_are_never_scored(type, width, scale, cap):
    random, runner = np.random.default_rng(0), pymoe.load(model_path("llama"), threads=2)._engine().runner
    common = random.normal(size=(20011, 3)) @ random.normal(size=(3, width)) / 4 + random.normal(size=width)
    weights = (random.standard_t(6, (20011, width)) + common) * random.uniform(0.01, 0.05, width)
    matrix = Matrix("output", format_named(type), quantize(weights, type)[None]).times(scale)
    head, states = heads.OutputHead(matrix, cap, runner, False), random.normal(0, 4, (20, width)).astype(np.float32)
    assert sum(head.rough_copy() is None for _ in range(100)) == heads.ROWS_BEFORE_BUILDING + 64
    whole, scored = head.whole(states), []
    for best in 1, 10:
        together = head.logits(states)
        for index, wanted in enumerate(whole):
            row = together.row(index, best)
            assert np.array_equal(row, head.logits(states[index : index + 1]).row(0, best))
            assert np.array_equal(row[np.isfinite(row)], wanted[np.isfinite(row)])
            assert np.isfinite(row[np.argsort(-wanted)[:best]]).all()
            scored.append(np.isfinite(row).mean())
    assert np.median(scored) < 0.1


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"top_k": 5}, {"top_k": 0}, {"logprobs": 3}, {"logit_bias": {40: 9}}, {"repeat_penalty": 2}],
)
def test_replies_are_those_of_the_exact_head(options):
    models = [pymoe.load(model_path("gemma4-moe"), threads=2, exact_head=exact) for exact in (True, False)]
    models[1].generate([30], 100, ignore_eos=True, draft="off")
    assert models[1]._generator().drafts.head.rough_copy() and not models[0]._generator().drafts.head
    exact, quick = (model.generate([31, 32], 60, seed=2, ignore_eos=True, **options) for model in models)
    assert (quick, quick.logprobs) == (exact, exact.logprobs)
