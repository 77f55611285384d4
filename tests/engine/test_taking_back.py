"""Steps whose last tokens are taken back, for every kind of cache."""

import numpy as np
import pytest
from golden_models import KINDS, SPARSE, model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import MODELS

import pymoe
from pymoe.engine.layout import PAGE_POSITIONS, TENTATIVE
from pymoe.engine.step import Piece

STEPS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, TENTATIVE), st.integers(0, TENTATIVE)), max_size=6)


def check_steps(model, start, steps):
    """Each step has some certain tokens and some tentative ones, of which some are kept."""
    runner, random = model._engine().runner, np.random.default_rng(start)
    context, kept = runner.context(model.schedule), random.integers(model.vocab_size, size=start).tolist()
    runner.evaluate(context, kept)
    for certain, tentative, count in [*steps, (1, 0, 0)]:
        ids, pages = (
            random.integers(model.vocab_size, size=certain + tentative).tolist(),
            [dict(g) for g in context.pages],
        )
        logits = runner.step([Piece(context, ids, len(ids), tentative=tentative)])
        assert np.array_equal(logits, model.logits(kept + ids)[len(kept) :])
        for before, after in zip(pages, context.pages, strict=True):
            assert all(before[number] is after[number] for number in before.keys() & after.keys()), "a page was copied"
        kept += ids[: certain + min(count, tentative)]
        assert context.can_rewind(len(kept))
        context.rewind(len(kept))
        assert context.tokens == kept


@pytest.mark.parametrize("case", KINDS + SPARSE)
@settings(max_examples=8)
@given(st.sampled_from([1, PAGE_POSITIONS - 9, PAGE_POSITIONS]), STEPS)
def test_what_is_taken_back_leaves_no_trace_and_copies_no_page(case, start, steps):
    check_steps(pymoe.load(model_path(case), threads=2), start, steps)


@pytest.mark.parametrize("name", ["bailingmoe3", "qwen35moe", "nemotron-puzzle"])
def test_journals_at_odd_sizes(isa, name, tmp_path):
    steps = [(1, TENTATIVE, 3), (0, 5, 0), (0, 1, 1), (2, TENTATIVE, TENTATIVE)]
    check_steps(pymoe.load(MODELS[name].write(tmp_path / "m.gguf"), threads=2), 3, steps)


@pytest.mark.parametrize("case", KINDS + SPARSE)
def test_a_fork_keeps_what_its_parent_takes_back(case):
    model, ids = pymoe.load(model_path(case), threads=1), list(range(20, 40))
    runner = model._engine().runner
    runner.step([Piece(parent := runner.context(model.schedule), ids, tentative=8)])
    child = parent.fork()
    parent.rewind(14)
    assert np.array_equal(runner.evaluate(parent, [7, 8])[0], model.logits([*ids[:14], 7, 8])[-1])
    assert np.array_equal(runner.evaluate(child, [9])[0], model.logits([*ids, 9])[-1])
