import threading

import numpy as np
import pytest
from golden_models import model_path
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe
from pymoe.batching.job import Job
from pymoe.batching.prefixes import PrefixCache, default_cache_bytes
from pymoe.batching.scheduler import BusyError, Scheduler
from pymoe.engine.generation import Generation
from pymoe.engine.sampler import Sampling

# Full attention, sliding windows, chunks, latent attention, the delta rule and Mamba.
KINDS = ["qwen3moe", "gemma4-moe", "llama4", "deepseek3", "qwen35moe", "nemotron-puzzle"]
MODELS = {case: pymoe.load(model_path(case), threads=1) for case in KINDS}
PLAIN = MODELS["qwen3moe"]


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(10, 320, count).tolist()


def job(model, prompt, count=4, experts=None, **options):
    tokenizer = model._engine().tokenizer
    sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(tokenizer.stop_ids, -np.inf))
    generation = Generation(tokenizer, prompt, sampling, model.ctx_size, count)
    return Job(generation, model.make_schedule(experts), alternatives=2, **options)


def scheduler(model, slots=4, cache=1 << 30, **options):
    return Scheduler(model._engine().runner, PrefixCache(cache), slots, **options)


def finish(scheduler, *jobs):
    scheduler.submit(jobs)
    while scheduler.running or scheduler.waiting:
        scheduler.step()
    return jobs[0]


def result(job):
    assert job.done and not job.error
    return [(token.id, token.odds) for token in job.tokens]


def alone(model, *arguments):
    return result(finish(scheduler(model, cache=0), job(model, *arguments)))


@pytest.mark.parametrize("case", KINDS)
def test_a_reply_is_the_same_alone_and_in_a_batch_of_other_schedules(case):
    model = MODELS[case]
    orders = [(ids(5 + 70 * n, n), 6, experts) for n, experts in enumerate([None, 1, 0, 2, None])]
    jobs, shared = [job(model, *order) for order in orders], scheduler(model)
    finish(shared, *jobs)
    assert [result(each) for each in jobs] == [alone(model, *order) for order in orders]
    assert shared.totals.steps < shared.totals.generated_tokens == 30


def test_the_scheduler_generates_what_the_model_does():
    bias = dict.fromkeys(PLAIN._engine().tokenizer.stop_ids, -np.inf)
    expected = PLAIN.generate(ids(20), 8, temperature=0, logit_bias=bias).tokens
    assert [token for token, _ in alone(PLAIN, ids(20), 8)] == expected


@pytest.mark.parametrize("case", KINDS)
def test_later_turns_evaluate_only_their_new_tokens(case):
    model, shared, prompt = MODELS[case], scheduler(MODELS[case]), ids(600)
    first = finish(shared, job(model, prompt, checkpoint=200))
    reply = [token.id for token in first.tokens]
    for tokens, reused in [
        (prompt + reply + ids(9, 1), 603),  # the next turn
        ([*prompt[:200], 5, *ids(9, 2)], 200),  # another last message
        (prompt, 599),  # the same again
    ]:
        before = shared.totals.prompt_tokens
        later = finish(shared, job(model, tokens))
        assert (later.reused, shared.totals.prompt_tokens - before) == (reused, len(tokens) - reused)
        assert result(later) == alone(model, tokens)


@pytest.mark.parametrize("case", KINDS)
@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 30), st.integers(0, 300)), min_size=2, max_size=4))
def test_reuse_never_changes_a_reply(case, turns):
    model, shared, tokens = MODELS[case], scheduler(MODELS[case]), ids(270)
    for seed, (kept, added, checkpoint) in enumerate(turns):
        tokens = tokens[:kept] + ids(added, seed)
        assert result(finish(shared, job(model, tokens, checkpoint=checkpoint))) == alone(model, tokens)


def test_nothing_is_reused_across_routings():
    shared = scheduler(PLAIN)
    schedules = [1, 2, PLAIN.make_schedule(1, rescale=True), PLAIN.make_schedule(1, ban={0: [1]}), 1]
    assert [finish(shared, job(PLAIN, ids(30), experts=each)).reused for each in schedules] == [0, 0, 0, 0, 29]


def test_prompts_that_arrive_together_share_a_long_beginning():
    jobs = [job(PLAIN, [*ids(1023), last]) for last in (1, 2, 3)]
    finish(scheduler(PLAIN), *jobs)
    assert [each.reused for each in jobs] == [0, 1023, 1023]


def test_the_cache_keeps_to_its_bytes_and_drops_the_least_recently_used():
    page = PLAIN._engine().runner.storage.layout.bytes_for(1)
    shared = scheduler(PLAIN, cache=2 * page)
    reused = [finish(shared, job(PLAIN, [first, *ids(20)], 1)).reused for first in (1, 2, 1, 3, 1, 2)]
    assert reused == [0, 0, 20, 0, 20, 0]
    assert (len(shared.prefixes), shared.prefixes.bytes) == (2, 2 * page)
    finish(shared, job(PLAIN, ids(600)))  # too large to keep, and no reason to drop the others
    assert len(shared.prefixes) == 2
    shared.prefixes.clear()
    assert shared.prefixes.bytes == 0


def test_the_default_cache_leaves_room_for_the_weights(monkeypatch):
    engine = PLAIN._engine()
    weights = sum(tensor.nbytes for tensor in engine.file.tensors.values())
    monkeypatch.setattr("pymoe.batching.prefixes.available_memory", lambda: 3 * weights)
    assert default_cache_bytes(engine) == weights // 2


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    shared, stream, long, short = scheduler(PLAIN), job(PLAIN, ids(3), 50), job(PLAIN, ids(900, 1)), job(PLAIN, [7])
    shared.submit([stream])
    shared.step()
    shared.submit([long, short])
    for _ in range(5):
        shared.step()
    assert (len(stream.tokens), len(long.tokens), short.done) == (6, 0, True)


@pytest.mark.parametrize("count", [0, 2])
def test_a_prompt_is_scored_in_full_even_if_it_is_cached(count):
    shared, prompt = scheduler(PLAIN), ids(300)
    finish(shared, job(PLAIN, prompt))
    scored = finish(shared, job(PLAIN, prompt, count, scores_prompt=True))
    logits = PLAIN.logits(prompt)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert [odds.chosen for odds in scored.prompt_odds] == pytest.approx(expected[range(299), prompt[1:]], abs=1e-5)
    assert [[id for id, _ in odds.likeliest] for odds in scored.prompt_odds] == np.argsort(-logits)[:, :2].tolist()
    assert len(scored.tokens) == count


def test_the_queue_is_bounded_and_cancelling_makes_room():
    shared = scheduler(PLAIN, slots=1, queue_length=1)
    running, waiting, third = (job(PLAIN, ids(3), 99) for _ in range(3))
    shared.submit([running, waiting])
    shared.step()
    with pytest.raises(BusyError, match="queue is full"):
        shared.submit([third])
    shared.cancel(waiting)
    assert waiting.done
    shared.submit([third])
    shared.cancel(running)
    shared.step()
    assert (running.done, len(running.tokens), len(third.tokens)) == (True, 1, 1)


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
def test_a_job_that_fails_harms_no_other(case, monkeypatch):
    model = MODELS[case]
    placement, expected = model._engine().runner.placement, alone(model, ids(9))
    run = placement.run

    def run_and_fail(work):
        run(work)
        if any(len(piece.context) > 3 and max(piece.context.policy.schedule) == 1 for piece in work.pieces):
            raise pymoe.ModelError("bad router")

    monkeypatch.setattr(placement, "run", run_and_fail)
    good, bad_step, bad_token = job(model, ids(9)), job(model, ids(4), experts=1), job(model, ids(4, 1))
    bad_token.generation = Generation(model._engine().tokenizer, ids(4, 1), Sampling(logit_bias={999: 1}), 99)
    finish(scheduler(model), bad_step, bad_token, good)
    assert result(good) == expected
    assert "bad router" in str(bad_step.error) and "999" in str(bad_token.error)


def test_closing_ends_every_job_and_the_thread():
    shared, jobs, started = scheduler(PLAIN, slots=1), [job(PLAIN, ids(3), 4000) for _ in range(2)], threading.Event()
    jobs[0].on_news = lambda: (shared.close(), started.set())
    thread = threading.Thread(target=shared.run)
    thread.start()
    shared.submit(jobs)
    assert started.wait(60)
    thread.join()
    assert [type(each.error) for each in jobs] == [BusyError, BusyError]
    with pytest.raises(BusyError, match="shutting down"):
        shared.submit([job(PLAIN, [1])])
