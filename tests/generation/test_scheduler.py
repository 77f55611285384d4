"""Batches, slots and fairness, seen through `Model.submit`."""

import asyncio
import itertools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from golden_models import KINDS
from prompts import GREEDY, alone, begin, ids, load

import pymoe
from pymoe.engine.program import Program
from pymoe.generation.stream import results


def step(model, times=1):
    for _ in range(times):
        model._generator().scheduler.step()


@pytest.mark.parametrize("case", KINDS)
def test_a_reply_is_the_same_alone_and_in_a_batch_of_other_schedules(case):
    model = load(case, parallel=4)
    orders = [(ids(5 + 70 * n, n), 6, experts) for n, experts in enumerate([None, 1, 0, 2, None])]
    replies = results([begin(model, *order) for order in orders])
    assert [reply.logprobs for reply in replies] == [alone(case, *order) for order in orders]
    assert model.activity.steps < model.activity.generated_tokens == 30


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

    def run_and_fail(program, step, run=Program.run):
        run(program, step)
        raise pymoe.ModelError("bad router")

    @contextmanager
    def fail_late(pieces, taps):
        if any(len(piece.context) > 3 and max(piece.context.policy.schedule) == 1 for piece in pieces):
            with mock.patch.object(Program, "run", run_and_fail):
                yield
        else:
            yield

    monkeypatch.setattr(model.engine.runner, "around", fail_late)
    bad_step, bad_hook = begin(model, ids(4), experts=1), begin(model, ids(4, 1), logits_processor=lambda *_: 1 / 0)
    assert begin(model, ids(9)).result().logprobs == expected
    with pytest.raises(pymoe.ModelError, match="bad router"):
        bad_step.result()
    with pytest.raises(ZeroDivisionError):
        list(bad_hook)
