"""Drafts change how many steps a reply takes, and nothing else."""

from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from draft_heads import HEADS, with_head
from golden_models import KINDS, THRESHOLD, distance, model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import pending

import pymoe
from pymoe.engine.step import Piece
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite, write_gguf
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.drafts.lengths import Offer, StepCosts
from pymoe.generation.drafts.repeats import RepeatDrafter

load = cache(lambda case: pymoe.load(model_path(case), threads=2))
SCHEMA = {"type": "json_schema", "schema": {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 9}}


@pytest.fixture
def drafts_of_four(monkeypatch):
    """Whatever the steps cost."""
    monkeypatch.setattr(
        StepCosts, "best_lengths", lambda _, offers, room: (2, [min(len(o.chances), 4) for o in offers])
    )


class Replay(Drafter):
    """Knows the replies, and spoils the tokens at some positions."""

    def __init__(self, replies, spoilt):
        self.replies, self.spoilt = replies, spoilt

    def chances(self, ids, most):
        return [1.0] * most

    def propose(self, context, ids, count):
        known = next(reply for reply in self.replies if reply[: len(ids)] == ids) + [5] * (count + 1)
        return [(known[at] + (at in self.spoilt)) % 300 for at in range(len(ids), len(ids) + count)]


@pytest.mark.parametrize("case", KINDS)
@settings(max_examples=12)
@given(
    lengths=st.lists(st.sampled_from([1, 9, 40, 250]), min_size=1, max_size=3, unique=True),
    spoilt=st.sets(st.integers(0, 300), max_size=60),
    options=st.sampled_from(
        [{"temperature": 0}, {"repeat_penalty": 1.3}, {"logprobs": 2}, {"response_format": SCHEMA}, {"stop": "e"}]
    ),
    seed=st.integers(0, 99),
)
def test_drafted_and_plain_replies_are_equal(case, lengths, spoilt, options, seed):
    model = load(case)
    prompts = [np.random.default_rng([seed, length]).integers(20, 300, length).tolist() for length in lengths]
    plain = model.generate_many(prompts, 40, draft="off", seed=seed, **options)
    with pytest.MonkeyPatch.context() as patch:
        known = [reply.prompt_tokens + reply.tokens for reply in plain]
        patch.setattr(model._generator().drafts, "drafters", lambda mode: [Replay(known, spoilt)])
        drafted = model.generate_many(prompts, 40, seed=seed, **options)
    for ours, theirs in zip(drafted, plain, strict=True):
        assert (ours, ours.logprobs) == (theirs, theirs.logprobs)
        assert theirs.timings.drafted_tokens == 0 <= ours.timings.accepted_tokens <= ours.timings.drafted_tokens
    assert any(reply.timings.drafted_tokens for reply in drafted) or max(len(reply.tokens) for reply in plain) < 3


@pytest.mark.parametrize("case", KINDS)
def test_a_model_that_drafts_for_itself_is_right_and_leaves_a_session_whole(case, drafts_of_four):
    model = pymoe.load(model_path(case), threads=2, draft_model=model_path(case), draft="head")
    sessions, options = (model.session(), model.session()), {"temperature": 0, "ignore_eos": True}
    for prompt in range(20, 60), [7, 8]:
        drafted, plain = (
            sessions[0].generate(prompt, 33, **options),
            sessions[1].generate(prompt, 33, draft="off", **options),
        )
        assert drafted == plain and drafted.timings.accepted_tokens > 20  # but for guesses that would end it
    assert np.array_equal(sessions[0].eval([9]), sessions[1].eval([9]))
    assert model.activity.drafted_tokens >= model.activity.accepted_tokens > 40


@pytest.mark.parametrize("case", HEADS)
def test_draft_heads_give_the_logits_of_llama_cpp(case, tmp_path):
    """The file has what llama.cpp's heads gave for these models: three steps, each fed the last one's best token.

    It crashes on so small an index as glm-dsa's, so that ran as deepseek2, which is the same while all is picked.
    """
    with np.load(Path(__file__).with_name("draft_heads.npz")) as stored:
        ids, wanted = stored["tokens"].tolist(), stored[case]
    path, head = with_head(case, tmp_path)
    model = pymoe.load(path, threads=2, draft_model=head)
    runner, (drafter,) = model._engine().runner, model._generator().drafts.drafters("head")
    context, draft, found = runner.context(model.schedule), [], []
    drafter.follow(context, ids, runner.states([Piece(context, ids[:-1], len(ids) - 1)]).drafting)
    for output, state in islice(drafter.states(context, ids, draft), 3):
        found.append(output(state)[0])
        draft.append(int(found[-1].argmax()))
    # llama.cpp's logits for Gemma's model itself are 0.046 from ours. A position off by one gives 1.2.
    assert distance(np.array(found), wanted) <= (0.06 if case == "gemma4" else THRESHOLD)


@pytest.mark.parametrize("case", HEADS)
def test_heads_draft_through_long_prompts_and_later_turns(case, tmp_path, drafts_of_four):
    path, head = with_head(case, tmp_path)
    model, prompt = (
        pymoe.load(path, threads=2, draft_model=head),
        np.random.default_rng(0).integers(20, 300, 700).tolist(),
    )
    for _ in range(2):
        replies = [model.generate(prompt, 30, seed=1, ignore_eos=True, draft=mode) for mode in ("head", "auto", "off")]
        assert replies[0] == replies[1] == replies[2] and replies[0].timings.drafted_tokens
        prompt += [*replies[0].tokens, 30, 31]


def test_a_head_may_have_a_file_of_its_own(tmp_path):
    file = ModelFile(model_path("glm4moe"))
    last = f"blk.{file.metadata['glm4moe.block_count'] - 1}."
    for name, is_head in ("model", False), ("head", True):
        tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(last) == is_head}
        write_gguf(tmp_path / f"{name}.gguf", file.metadata.typed, tensors)
    with pytest.raises(pymoe.InputError, match="has no draft head"):
        pymoe.load(tmp_path / "model.gguf", draft="head")
    model = pymoe.load(tmp_path / "model.gguf", draft="head", draft_model=tmp_path / "head.gguf")
    assert model.generate([30, 31], 9, ignore_eos=True).timings.drafted_tokens
    with pytest.raises(pymoe.ModelError, match="drafts for glm4moe models; this is llama"):
        pymoe.load(model_path("llama"), draft_model=tmp_path / "head.gguf")


def test_an_unknown_mode_is_named():
    with pytest.raises(pymoe.InputError, match="draft is 'on'; expected one of auto, off"):
        load("qwen3moe").generate("a", 1, draft="on")


def test_repeats_follow_the_longest_match_and_grow_surer():
    drafter, passage = RepeatDrafter(), list(range(100, 160))
    ids = [*passage, 1, 108, 109, 2, 3, *passage[:10]]
    early = drafter.chances(ids, 4)
    assert drafter.propose(None, ids, 4) == passage[10:14]
    assert drafter.chances(ids + passage[10:50], 4)[-1] > early[-1]
    assert drafter.chances([*ids, *passage[10:50], 7, 8], 4) == []
    loop = RepeatDrafter()
    assert loop.chances([1, 2, 3, 1, 2], 5) and loop.propose(None, [1, 2, 3, 1, 2], 5) == [3, 1, 2, 3, 1]


@pytest.mark.parametrize(("old", "new"), [([7], [8]), ([7], [8, 9, 10]), ([7, 8, 9], [10])])
def test_repeats_resume_after_an_edit_and_then_make_it_too(old, new):
    def passage(name):
        return [id for start in (100, 120, 140) for id in (*range(start, start + 9), *name)] + [160, 161]

    drafter, copy = RepeatDrafter(), passage(new)
    for length in range(1, 9 + len(new) + 2):
        drafter.chances(ids := [*passage(old), 1, *copy[:length]], 16)
    assert drafter.propose(None, ids, len(copy) - length) == copy[length:]


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=9), min_size=1, max_size=6), st.data())
def test_repeats_propose_as_many_tokens_as_they_rate(phrases, data):
    drafter, ids = RepeatDrafter(), []
    for phrase in data.draw(st.lists(st.sampled_from([*phrases, [4], [5, 6]]), max_size=40)):
        ids += phrase
        if chances := drafter.chances(ids, 16):
            assert chances == sorted(chances, reverse=True) and 0 <= chances[-1] <= chances[0] <= 1
            assert len(draft := drafter.propose(None, ids, 16)) == 16 and set(draft) <= set(ids)


def test_one_slow_step_does_not_end_drafting():
    costs, drafted = StepCosts(), []
    for step in range(200):
        drafted += costs.best_lengths([Offer([0.8, 0.64], seconds=0.3)], 16)[1] if step else [0]
        costs.record(tokens := 1 + drafted[-1], {1: 1, 2: 1.15, 3: 1.6}[tokens] * (3 if step in (1, 2) else 1))
    assert sum(map(bool, drafted)) > 160 and costs.pair == pytest.approx(1.15, abs=0.07)


@pytest.mark.parametrize(("exponent", "lengths"), [(0.2, range(4, 9)), (0.6, [1, 2]), (0.9, [0])])
def test_the_length_follows_what_steps_cost(exponent, lengths):
    costs, random = StepCosts(), np.random.default_rng(0)
    for step, tokens in enumerate(random.integers(1, 9, 200).tolist()):
        costs.record(tokens, tokens**exponent * (1 + step / 100) * random.uniform(0.9, 1.1))
    chances = [0.75**length for length in range(1, 17)]
    assert costs.exponent == pytest.approx(exponent, abs=0.05)
    assert costs.best_lengths([Offer(chances)], 16)[1][0] in lengths
    assert costs.best_lengths([Offer(chances, seconds=costs.single)], 16)[1] == [0]


@pytest.mark.parametrize("is_missing", [True, False])
def test_a_damaged_head_costs_only_the_drafts(tmp_path, is_missing):
    file, prompt = ModelFile(model_path("glm4moe")), list(range(20, 320)) * 2
    name = next(name for name in file.tensors if "hnorm" in name)
    rewrite(file, tmp_path / "m.gguf", None, {name: None if is_missing else pending(np.full(64, np.nan, np.float32))})
    for ids in prompt, prompt[:9]:
        assert pymoe.load(tmp_path / "m.gguf").generate(ids, 9, seed=0) == load("glm4moe").generate(ids, 9, seed=0)
    if is_missing:
        with pytest.raises(pymoe.InputError, match=r"cannot run: .*hnorm"):
            pymoe.load(tmp_path / "m.gguf", draft="head")
