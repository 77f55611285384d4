"""Batches, fairness and the reuse of prefixes, seen through `Model.submit`."""

import asyncio
import itertools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from golden_models import KINDS, model_path
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe
from pymoe.generation.prefixes import default_cache_bytes
from pymoe.generation.stream import results

# Qwen 3.5's way: a reply opens with its reasoning, which turns before the last question no longer show.
FORGETFUL = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}{% for m in messages %}<|user|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>\n{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|endoftext|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant\n<think>\n{% endif %}"
)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 2}


def load(case="qwen3moe", **options):
    return pymoe.load(model_path(case), threads=1, **{"draft": "off"} | options)  # many of these count steps


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(10, 320, count).tolist()


def begin(model, prompt, count=4, experts=None, **options):
    return model.submit([prompt], max_tokens=count, expert_layers=experts, **GREEDY | options)[0]


def alone(case, *order):
    return begin(load(case, cache_ram=0), *order).result().logprobs


def step(model, times=1):
    for _ in range(times):
        model._generator().scheduler.step()


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}


@pytest.mark.parametrize("case", KINDS)
def test_a_reply_is_the_same_alone_and_in_a_batch_of_other_schedules(case):
    model = load(case, parallel=4)
    orders = [(ids(5 + 70 * n, n), 6, experts) for n, experts in enumerate([None, 1, 0, 2, None])]
    replies = results([begin(model, *order) for order in orders])
    assert [reply.logprobs for reply in replies] == [alone(case, *order) for order in orders]
    assert model.activity.steps < model.activity.generated_tokens == 30


@pytest.mark.parametrize("case", KINDS)
def test_later_turns_evaluate_only_their_new_tokens(case):
    model, prompt = load(case), ids(600)
    reply = begin(model, prompt).result().tokens
    for tokens, cached in [(prompt + reply + ids(9, 1), 603), ([*prompt[:590], 5, *ids(9, 2)], 590), (prompt, 599)]:
        before = model.activity.prompt_tokens
        later = begin(model, tokens).result()
        assert (later.usage.cached_tokens, model.activity.prompt_tokens - before) == (cached, len(tokens) - cached)
        assert later.logprobs == alone(case, tokens)


@pytest.mark.parametrize("case", KINDS)
@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 40) | st.integers(0, 300), st.integers(1, 30)), min_size=2, max_size=4))
def test_reuse_never_changes_a_reply(case, turns):
    model, prompts = load(case), [ids(270)]
    for seed, (dropped, added) in enumerate(turns):
        prompts.append(prompts[-1][: max(len(prompts[-1]) - dropped, 0)] + ids(added, seed))
    expected = [alone(case, prompt) for prompt in prompts]
    assert [begin(model, prompt).result().logprobs for prompt in prompts] == expected
    assert [reply.logprobs for reply in load(case).generate_many(prompts, 4, **GREEDY)] == expected


@pytest.mark.parametrize("case", ["qwen35moe", "gemma4-moe"])
def test_the_next_question_resumes_before_a_long_tool_loop_whose_reasoning_is_dropped(case):
    model = load(case, chat_template=FORGETFUL, ctx_size=8000)
    messages = [say("system", "Be brief. " * 40), say("user", "The tide goes out. " * 60)]
    length = first = model.chat(messages, max_tokens=2).usage.prompt_tokens
    for number in range(70):  # more steps than the cache has entries
        messages += [say("assistant", "Wait.", reasoning_content=f"Hm {number}."), say("tool", "noon")]
        usage = model.chat(messages, max_tokens=2).usage
        assert usage.cached_tokens >= length - 1
        length = usage.prompt_tokens
    assert (
        model.chat([*messages, say("assistant", "Noon."), say("user", "Why?")], max_tokens=1).usage.cached_tokens
        > first - 10
    )
    system = len(model.tokenize(messages[0]["content"]))
    assert model.chat([messages[0], say("user", "Another.")], max_tokens=1).usage.cached_tokens > system


def test_nothing_is_reused_across_routings():
    model = load()
    schedules = [1, 2, model.make_schedule(1, rescale=True), model.make_schedule(1, ban={0: [1]}), 1]
    assert [begin(model, ids(30), experts=each).result().usage.cached_tokens for each in schedules] == [0, 0, 0, 0, 29]


@pytest.mark.parametrize("cache_ram", [None, 0])
@pytest.mark.parametrize("case", KINDS)
def test_prompts_that_arrive_together_share_their_beginning(case, cache_ram):
    replies = load(case, cache_ram=cache_ram).generate_many([ids(400) + ids(40, n) for n in (1, 2, 3)], 1)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 400, 400]


def test_with_no_cache_calls_share_nothing():
    model = load(cache_ram=0)
    assert [reply.usage.cached_tokens for reply in results([begin(model, ids(99)) for _ in range(2)])] == [0, 0]


def test_the_cache_keeps_to_its_bytes_and_drops_the_least_recently_used():
    page = load()._engine().runner.storage.layout.bytes_for(1)
    model = load(cache_ram=2 * page)
    cached = [begin(model, [first, *ids(20)], 1).result().usage.cached_tokens for first in (1, 2, 1, 3, 1, 2)]
    assert (cached, model.activity.cache_bytes) == ([0, 0, 20, 0, 20, 0], 2 * page)


def test_the_default_cache_leaves_room_for_the_weights(monkeypatch):
    engine = load()._engine()
    weights = sum(tensor.nbytes for tensor in engine.file.tensors.values())
    monkeypatch.setattr("pymoe.generation.prefixes.available_memory", lambda: 3 * weights)
    assert default_cache_bytes(engine) == weights // 2


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    model = load()
    stream = begin(model, ids(3), 50)
    step(model)
    long, short = begin(model, ids(900, 1)), begin(model, [7])
    step(model, 5)
    assert [each.usage.completion_tokens for each in (stream, long, short)] == [6, 0, 4]


def test_no_prompt_starves_behind_shorter_ones():
    model, seeds = load(), itertools.count(1)
    long, others = begin(model, ids(3000), 1), []
    for _ in range(3000 // 128 + 1):
        others += [begin(model, ids(600, next(seeds)), 1) for _ in range(7 - model.activity.running)]
        step(model)
    assert long.usage.completion_tokens == 1 and len(others) > 10


@pytest.mark.parametrize(("case", "cache_ram"), [("qwen3moe", None), ("qwen35moe", None), ("gemma4-moe", 0)])
def test_a_stream_that_nobody_reads_rests_and_gives_up_its_slot(case, cache_ram):
    model, sampled = load(case, parallel=1, cache_ram=cache_ram, draft="auto"), {"temperature": 1, "seed": 3}
    idle = begin(model, ids(3), 70, **sampled)
    step(model)
    assert len(begin(model, ids(4, 1), 30).result().tokens) == 30
    assert 16 <= idle.usage.completion_tokens <= 32
    assert idle.result().logprobs == begin(model, ids(3), 70, **sampled).result().logprobs
    assert idle.usage.cached_tokens == 0


def test_only_parallel_replies_hold_contexts_in_whatever_order_their_streams_are_read():
    model, prompts = load(parallel=2, cache_ram=0), [ids(5, seed) for seed in range(7)]
    streams, found = model.submit(prompts, max_tokens=40, **GREEDY), [[] for _ in prompts]
    for _ in range(40):
        for number in (5, 0, 6, 1, 4, 2, 3):
            found[number] += next(streams[number]).logprobs
            assert sum(stream._job.context is not None for stream in streams) <= 2
    assert found == [reply.logprobs for reply in model.generate_many(prompts, 40, **GREEDY)]


def test_an_asynchronous_stream_rests_too_and_gives_up_its_slot(monkeypatch):
    monkeypatch.setattr("pymoe.generation.stream.GRACE_SECONDS", 0.01)

    async def main(model):
        idle = begin(model, ids(3), 100)
        first = await anext(idle)
        assert len((await begin(model, ids(4, 1), 30)).tokens) == 30
        assert idle.usage.completion_tokens in (16, 17)
        return first.logprobs + [event.logprobs[0] async for event in idle]

    assert asyncio.run(main(load(parallel=1))) == alone("qwen3moe", ids(3), 100)


@pytest.mark.parametrize("count", [0, 2])
def test_a_prompt_is_scored_in_full_even_if_it_is_cached(count):
    model, prompt = load(), ids(300)
    begin(model, prompt).result()
    scored = begin(model, prompt, count, score_from=1)
    assert len(scored.result().tokens) == count
    logits = model.logits(prompt)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert [each.logprob for each in scored.prompt_logprobs] == pytest.approx(
        expected[range(299), prompt[1:]], abs=1e-5
    )
    assert [[top.id for top in each.top_logprobs] for each in scored.prompt_logprobs] == np.argsort(-logits)[
        :, :2
    ].tolist()


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
def test_a_reply_that_fails_harms_no_other(case, monkeypatch):
    model = load(case)
    expected = alone(case, ids(9))

    @contextmanager
    def fail_in_the_head(pieces, taps):
        if any(len(piece.context) > 3 and max(piece.context.policy.schedule) == 1 for piece in pieces):
            with mock.patch.object(model.engine.runner, "head", side_effect=pymoe.ModelError("bad router")):
                yield
        else:
            yield

    monkeypatch.setattr(model.engine.runner, "around", fail_in_the_head)
    bad_step, bad_hook = begin(model, ids(4), experts=1), begin(model, ids(4, 1), logits_processor=lambda *_: 1 / 0)
    assert begin(model, ids(9)).result().logprobs == expected
    with pytest.raises(pymoe.ModelError, match="bad router"):
        bad_step.result()
    with pytest.raises(ZeroDivisionError):
        list(bad_hook)
