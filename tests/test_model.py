"""Generating, streaming and chatting with a model, and its sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from golden_models import model_path

import pymoe
from pymoe.engine.program import Program
from pymoe.generation.sampler import Sampler

PROMPT, IDS = "the experts", list(range(40, 60))
QUESTION = [{"role": "user", "content": "Weather?"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]
TOOL_TEMPLATE = (
    '{% if tools %}<tools>{{ tools | tojson }}</tools> <tool_call>{"name": ...}</tool_call>{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(scope="module")
def model():
    return pymoe.load(model_path("qwen3moe"), threads=1)


@pytest.fixture
def script(model, monkeypatch):
    """Makes any model say the given text."""

    def say(text):
        tokens = iter(model.tokenize(text))
        monkeypatch.setattr(Sampler, "sample", lambda *_: next(tokens))

    return say


@pytest.mark.parametrize("schedule", [None, 1, "0:0,2:6"])
@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe", "gpt-oss"])
def test_greedy_tokens_are_the_largest_logits(case, schedule):
    model = pymoe.load(model_path(case), threads=1)
    reply = model.generate(PROMPT, 10, temperature=0, expert_layers=schedule)
    assert reply.prompt_tokens == model.tokenize(PROMPT) and reply.text == model.detokenize(reply.tokens)
    best = model.logits(reply.prompt_tokens + reply.tokens, schedule).argmax(1)[len(reply.prompt_tokens) - 1 :]
    assert reply.tokens and reply.tokens == best[:-1].tolist()


def test_a_seed_fixes_the_text_however_it_is_asked_for(model):
    reply = model.generate(PROMPT, 20, seed=1)
    assert reply == model.generate(np.array(model.tokenize(PROMPT)), np.int64(20), seed=1)
    assert reply != model.generate(PROMPT, 20, seed=2)
    pieces = list(model.stream(PROMPT, 20, seed=1))
    assert "".join(pieces) == reply.text and len(pieces) > 1 and all(pieces)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "né 世界. End", "stop"),
        ({"max_tokens": 0}, "", "length"),
        ({"max_tokens": 2}, "n\ufffd", "length"),
        ({"stop": "界. "}, "né 世", "stop"),
        ({"stop": ["End", "é"]}, "n", "stop"),
        ({"stop": "Ending"}, "né 世界. End", "stop"),
    ],
)
def test_the_ways_a_text_ends(model, script, options, text, reason):
    script("né 世界. End<|endoftext|>more")
    reply = model.generate(PROMPT, **options)
    assert (reply.text, reply.finish_reason) == (text, reason)
    script("né 世界. End<|endoftext|>more")
    assert "".join(model.stream(PROMPT, **options)) == text


def test_generation_ends_with_the_context():
    small = pymoe.load(model_path("qwen3moe"), ctx_size=24)
    reply = small.generate(IDS, 100, temperature=0)
    assert (len(reply.tokens), reply.finish_reason) == (4, "length")
    for call in small.generate, small.stream, small.logits:
        with pytest.raises(pymoe.ContextError, match="40 tokens"):
            call(IDS * 2)


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        *((prompt, {}) for prompt in ("", [], [320], [-1], [1.5], [[1]], b"bytes", None)),
        ([320], {"max_tokens": 0}),
        *((PROMPT, {name: -1}) for name in ("max_tokens", "temperature", "stop", "expert_layers", "temprature")),
    ],
)
def test_bad_arguments_fail_at_the_call(model, method, prompt, options):
    with pytest.raises(pymoe.InputError):
        getattr(model, method)(prompt, **options)


def test_chat_continues_the_rendered_prompt(model):
    ids = model.apply_template(QUESTION)
    assert model.chat(QUESTION, max_tokens=8, seed=3).content == model.generate(ids, 8, seed=3).text


def test_chat_tells_reasoning_content_and_calls_apart(script):
    model = pymoe.load(model_path("qwen3moe"), override_kv={"tokenizer.chat_template": TOOL_TEMPLATE})
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    script(f"Hm.\n</think>\n\nWait.\n{call}<|endoftext|>")
    assert model.chat(QUESTION, TOOLS) == pymoe.Reply("Wait.", "Hm.", [pymoe.ToolCall("weather", {"city": "Oslo"})])


@pytest.mark.parametrize("messages", [[], "hello", [{"content": "no role"}], None])
def test_bad_messages(model, messages):
    with pytest.raises(pymoe.InputError):
        model.chat(messages)


def test_threads_share_a_model_with_schedules_of_their_own(model):
    def generate(count):
        return model.generate(PROMPT, 12, temperature=0, expert_layers=count)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(generate, range(8))) == [generate(count) for count in range(8)]


def test_a_closed_model_refuses_new_work_and_finishes_a_stream(model):
    with pymoe.load(model.path) as other:
        session, stream = other.session(), other.stream(PROMPT, 5, seed=1)
    assert "".join(stream) == model.generate(PROMPT, 5, seed=1).text
    for call in other.generate, other.logits, session.eval:
        with pytest.raises(pymoe.PymoeError, match="closed"):
            call(IDS)


def test_sessions_are_independent_and_can_start_again(model):
    first, second = model.session(), model.session(1)
    for part in IDS[:7], IDS[7:]:
        logits = first.eval(part), second.eval(part)
    assert np.array_equal(logits, [model.logits(IDS)[-1], model.logits(IDS, 1)[-1]])
    assert first.tokens == IDS and len(first) == 20
    first.reset()
    assert np.array_equal(first.eval(IDS[5:]), model.logits(IDS[5:])[-1])


@pytest.mark.parametrize("ids", [[], [5, 320], "text", [0.5], IDS])
def test_refused_tokens_leave_a_session_as_it_was(model, ids):
    session = model.session(ctx_size=20)
    session.eval(IDS[:5])
    with pytest.raises(pymoe.InputError):
        session.eval(ids)
    assert np.array_equal(session.eval(IDS[5:]), model.logits(IDS)[-1])


@pytest.mark.parametrize(("count", "steps"), [(10, 1), (600, 2)])
@pytest.mark.parametrize("case", ["gpt-oss", "qwen35moe"])
def test_an_interrupted_session_goes_on_from_where_it_was(case, count, steps, monkeypatch):
    model, run, done = pymoe.load(model_path(case), threads=1), Program.run, []

    def interrupted(*arguments):
        done.append(run(*arguments))
        if len(done) == steps:
            raise KeyboardInterrupt

    session = model.session()
    session.eval(IDS[:5])
    monkeypatch.setattr(Program, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        session.eval([7] * count)
    assert np.array_equal(session.eval(IDS[5:]), model.logits(IDS)[-1])


def test_a_session_in_use_refuses_a_second_caller(model, monkeypatch):
    session = model.session()
    monkeypatch.setattr(Program, "run", lambda *_: session.reset())
    with pytest.raises(pymoe.PymoeError, match="in use"):
        session.eval(IDS)
