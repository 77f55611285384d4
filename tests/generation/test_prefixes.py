"""The prefix cache in memory: what a prompt reuses, from whom, and within which limits."""

import gc

import pytest
from draft_heads import with_head
from golden_models import KINDS, SPARSE
from hypothesis import given, settings
from hypothesis import strategies as st
from prompts import GREEDY, alone, begin, ids, load, say

import pymoe
from pymoe.engine.buffers import Buffer
from pymoe.generation.prefixes import default_cache_bytes
from pymoe.generation.stream import results

# Qwen 3.5's way: a reply opens with its reasoning, which turns before the last question no longer show.
FORGETFUL = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}{% for m in messages %}<|user|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>\n{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|endoftext|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant\n<think>\n{% endif %}"
)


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
    schedules = [1, 2, model.make_schedule(1, gain=0.5), model.make_schedule(1, ban={0: [1]}), 1]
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
    weights = engine.store.weight_bytes
    monkeypatch.setattr("pymoe.generation.prefixes.available_memory", lambda: 3 * weights)
    assert default_cache_bytes(engine) == weights // 2 > 0


@pytest.mark.parametrize(
    ("case", "question"), [(case, 40) for case in KINDS + SPARSE] + [("gemma4-moe", 520), ("qwen35moe", 520)]
)
def test_of_four_questions_on_a_document_the_second_reuses_most_and_the_others_nearly_all(case, question):
    model, document = load(case, ctx_size=4000), ids(3000)
    reader = model.session()  # which has no part in the prefix cache
    reader.eval(document)
    for number, least in enumerate([0, 2400, 3000 - 64, 3000 - 64]):
        reply = begin(model, document + (ending := [number + 1, *ids(question, number)])).result()
        assert reply.usage.cached_tokens >= least
        assert reply.logprobs == reader.fork().generate(ending, 4, **GREEDY).logprobs


@pytest.mark.parametrize("case", ["qwen3moe", "gemma4-moe", "qwen35moe"])
def test_the_last_conversation_is_kept_however_small_the_cache(case):
    model, other = load(case, cache_ram=1, chat_template=FORGETFUL), [say("user", "Another matter.")]
    messages = [say("user", "The tide goes out. " * 30)]
    length = model.chat(messages, max_tokens=20, ignore_eos=True).usage.prompt_tokens
    messages += [say("assistant", "Yes."), say("user", "When?")]
    assert model.chat(messages, max_tokens=1).usage.cached_tokens > length - 10
    model.chat(other, max_tokens=1)
    assert model.chat(messages, max_tokens=1).usage.cached_tokens < 20


@pytest.mark.parametrize("case", ["qwen35moe", "mimo2"])
def test_the_cache_counts_and_frees_the_pages_of_a_draft_head(case, tmp_path):
    def held():
        gc.collect()
        return sum(each.data.nbytes for each in gc.get_objects() if type(each) is Buffer and each._pool)

    before = held()
    model = pymoe.load(with_head(case, tmp_path)[0], threads=1, ctx_size=1000, cache_ram="600K", draft="head")
    for seed in range(6):
        begin(model, ids(530, seed), 20).result()
    assert held() - before == model.activity.cache_bytes
    assert begin(model, ids(530, 5)).result().usage.cached_tokens == 529


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
@pytest.mark.parametrize("together", [False, True])
def test_only_prompts_of_one_salt_share_and_those_that_opt_out_share_nothing(case, together):
    model, private = load(case), {"cache_prompt": False}
    asked = [private, {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}, private]
    streams = (begin(model, ids(99), **options) for options in asked)
    streams = list(streams) if together else [stream for stream in streams if stream.result()]
    assert [reply.usage.cached_tokens for reply in results(streams)] == [0, 0, 0, 0, 98, 98, 0]
    assert [stream.reuse.shared for stream in streams] == [0, 0, 0, 0, 98, 98, 0]


def test_a_stream_says_where_its_prompt_parted_and_how_far_it_has_been_read():
    model, prompt, steps = load("qwen35moe", ctx_size=2000), ids(1100), []
    begin(model, prompt).wait_for_prompt(steps.append)
    assert sum(steps) == 1100 and len(steps) > 2
    (stream := begin(model, [*prompt[:100], 5, 6])).result()
    assert stream.reuse == (0, 0, 100, tuple(prompt[100:116])) and stream.tokens_read == 102
