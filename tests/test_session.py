"""Sessions that fork, rewind and generate."""

import copy

import numpy as np
import pytest
from golden_models import KINDS, model_path
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe

OPTIONS = {"seed": 3, "ignore_eos": True}
ACTIONS = st.tuples(
    st.sampled_from(["eval", "rewind", "fork", "generate", "save"]), st.integers(0, 4) | st.integers(0, 300)
)


@pytest.mark.parametrize("case", KINDS)
@settings(max_examples=12)
@given(st.lists(ACTIONS, max_size=7))
def test_any_history_gives_the_bits_of_its_tokens(tmp_path_factory, case, actions):
    model, random, left = pymoe.load(model_path(case), threads=1, cache_ram=0), np.random.default_rng(0), []
    session, tokens = model.session(), []
    for action, size in actions:
        ids = random.integers(10, 320, size + (not tokens or action == "eval")).tolist()
        if action == "eval":
            tokens = tokens + ids
            assert np.array_equal(session.eval(ids), model.logits(tokens)[-1])
        elif action == "rewind":
            session.rewind(len(tokens := tokens[: max(len(tokens) - size, 0)]))
        elif action == "fork":
            left.append((session, tokens))
            session = copy.copy(session)
        elif action == "generate":
            completion = session.generate(ids, 5, **OPTIONS)
            assert completion == model.generate(tokens + ids, 5, **OPTIONS)
            tokens = tokens + ids + completion.tokens
        else:
            session.save(path := tmp_path_factory.mktemp("session") / "saved")
            left.append((model.load_session(path), tokens))
        assert (session.tokens, len(session)) == (tokens, len(tokens))
    for each, ids in [*left, (session, tokens)]:
        assert np.array_equal(each.eval([9]), model.logits([*ids, 9])[-1])


@pytest.mark.parametrize("case", KINDS)
def test_generating_and_rewinding_do_not_read_a_document_again(case):
    session = pymoe.load(model_path(case), threads=1).session()
    session.eval(list(range(10, 310)) * 2)
    assert session.generate(max_tokens=40, **OPTIONS).usage.cached_tokens == 599
    session.rewind(600)
    assert session.generate("the experts", 1).usage.cached_tokens == 600


@pytest.mark.parametrize("length", [-1, 4, 1.5, None])
def test_a_bad_length(length):
    session = pymoe.load(model_path("qwen3moe")).session()
    session.eval([1, 2, 3])
    with pytest.raises(pymoe.InputError, match="expected 0 to 3"):
        session.rewind(length)
