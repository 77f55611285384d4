"""Routing that changes within a sequence: in sessions, in batches, in the prefix cache and in saved files."""

import pickle

import numpy as np
import pytest
from golden_models import KINDS, model_path
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe
from pymoe.generation.stream import results

IDS = np.random.default_rng(0).integers(10, 300, 1500).tolist()
OPTIONS = {"seed": 3, "ignore_eos": True, "logprobs": 1}


def load(case="qwen3moe", **options):
    return pymoe.load(model_path(case), threads=1, ctx_size=2000, **options)


def noise(model, *rows):
    return {"blk.1.out": np.random.default_rng(0).standard_normal((*rows, model.engine.runner.state_width))}


def steerings(model, count):
    """Ways to evaluate that many tokens."""
    layer = max(model.expert_limits)
    replay = {layer: np.arange(2 * count).reshape(count, 2) % 4}
    return [{}, {"expert_layers": 1}, {"add": noise(model)}, {"replace": noise(model, count)}, {"replay": replay}]


def one_by_one(model, history):
    """A session that never rewinds or forks. The history has each token's id, steering, and row in that."""
    session = model.session()
    for token, steering, row in history:
        own = {
            kind: {key: array[row : row + 1] for key, array in given.items()}
            if kind in ("replace", "replay")
            else given
            for kind, given in steering.items()
        }
        session.eval([token], **own)
    return session


ACTIONS = st.tuples(
    st.sampled_from(["eval", "eval", "generate", "rewind", "assign", "fork", "save", "pickle"]),
    st.integers(1, 3) | st.integers(17, 40),
    st.integers(0, 4),
)


@pytest.mark.parametrize("case", ["qwen3moe", "gemma4-moe", "qwen35moe"])
@settings(max_examples=15)
@given(st.lists(ACTIONS, min_size=3, max_size=8))
def test_wherever_a_session_has_been_each_token_keeps_its_routing(tmp_path_factory, case, actions):
    model, history = load(case), []
    session, schedule = model.session(), model.schedule
    for action, size, way in actions:
        ids, steering = IDS[len(history) :][:size], steerings(model, size)[way]
        if action in ("eval", "generate"):
            history += [(token, {"expert_layers": schedule} | steering, row) for row, token in enumerate(ids)]
        if action == "eval":
            session.eval(ids, **steering)
        elif action == "generate":
            lasting = {"expert_layers": schedule} | (steering if way < 3 else {})
            history += [(token, lasting, 0) for token in session.generate(ids, 3, **OPTIONS, **steering).tokens]
        elif action == "rewind":
            session.rewind(len(history := history[:-size]))
        elif action == "assign":
            session.schedule = schedule = model.make_schedule(way % 3)
        elif action == "fork":
            other, session = session, session.fork()
            other.eval([9], 1)
        elif action == "save":
            session.save(path := tmp_path_factory.mktemp("session") / "saved")
            session = model.load_session(path)
        else:
            session = pickle.loads(pickle.dumps(session))
    assert session.schedule == schedule
    assert np.array_equal(session.eval([9]), one_by_one(model, history).eval([9], schedule))


@pytest.mark.parametrize("case", KINDS)
def test_a_prompt_has_its_own_schedule_in_every_call(case):
    model, prompt, both = load(case), IDS[:30], {"expert_layers": 1, "prompt_expert_layers": 3}
    session = model.session(3)
    rows, session.schedule = [session.eval(prompt)], 1
    other = session.fork()
    while len(rows) < 5:
        rows.append(session.eval([rows[-1].argmax()]))
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 1}
    reply = model.generate(prompt, 5, **both, **greedy)
    wanted = [row.max() - np.log(np.exp(row).sum()) for row in rows]
    assert [token.logprob for token in reply.logprobs] == pytest.approx(wanted, abs=1e-5)
    assert other.generate((), 5, **greedy).logprobs == reply.logprobs
    assert model.session().generate(prompt, 5, **both, **greedy).logprobs == reply.logprobs
    assert model.score(prompt, [reply.tokens], **both) == pytest.approx([sum(wanted)], abs=1e-4)
    trace = model.trace(prompt, max_tokens=5, temperature=0, ignore_eos=True, **both)
    assert trace.tokens[30:] == reply.tokens
    assert all((experts >= 0).sum(axis=1).tolist() == [3] * 30 + [1] * 5 for experts in trace.experts.values())


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
def test_steered_replies_are_the_same_alone_and_in_a_batch_with_drafts(case):
    model, plain, prompt = load(case), load(case, cache_ram=0, draft="off"), IDS[:8] * 5
    ways = [*steerings(model, 40), {"prompt_expert_layers": 1}, {"add": {"blk.1.expert.2": noise(model)["blk.1.out"]}}]
    options = OPTIONS | {
        "max_tokens": 20,
        "logit_bias": dict.fromkeys(IDS[:2], 50),
    }  # so that replies repeat themselves
    replies = results([model.submit([prompt], **options, **way)[0] for way in ways])
    assert [reply.logprobs for reply in replies] == [plain.generate(prompt, **options, **way).logprobs for way in ways]
    assert len({tuple(reply.logprobs) for reply in replies}) == len(ways)


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_prompts_share_just_what_their_routing_left_alike(case, on_disk, tmp_path):
    model, plain = load(case), load(case, cache_ram=0)

    def cached(prompt, **way):
        asked = load(case, cache_dir=tmp_path) if on_disk else model
        reply = asked.generate(prompt, 20, **OPTIONS, **way)
        if on_disk:
            asked.close()
        assert reply.logprobs == plain.generate(prompt, 20, **OPTIONS, **way).logprobs
        return reply.usage.cached_tokens

    # The first reply crosses the edge of a page.
    prompt, both = IDS[:250], {"prompt_expert_layers": 3, "expert_layers": 1}
    assert cached(prompt, **both) == 0
    next_turn = prompt + plain.generate(prompt, 20, **OPTIONS, **both).tokens + IDS[:5]
    assert 230 < cached(next_turn, expert_layers=3) <= 250
    assert cached(next_turn, **both) > 255
    assert cached(next_turn, expert_layers=1) == 0
    assert [cached(IDS[:40], **way) for way in steerings(model, 40)[2:]] == [0, 0, 0]
    assert min(cached(IDS[:40], **way) for way in steerings(model, 40)[2:]) > 20
    assert cached(IDS[:40], add={"blk.1.out": -noise(model)["blk.1.out"]}) == 0
