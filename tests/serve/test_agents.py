"""The real Codex and Claude Code, through a loop of tool calls that a small model is steered to make."""

import json
import logging
import re
from functools import partial
from itertools import count, pairwise

import numpy as np
import pytest
from live_server import serving
from matplotlib.image import imsave
from real_agents import KEY, ClaudeCode, Codex, UnnamedCodex

from pymoe.generation.prefixes import shared_length
from pymoe.serve import delivery
from pymoe.serve.protocols import messages

pytestmark = pytest.mark.slow

#: Like many published templates, it takes a system message only at the start, and drops the reasoning of past turns.
TEMPLATE = """
{%- set turn = namespace(start=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set turn.start = loop.index0 %}{% endif %}{% endfor %}
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('a system message must come first') }}{% endif -%}
<|user|>{{ m.role }}:
{%- if m.reasoning_content and loop.index0 > turn.start %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|endoftext|>
{%- endfor %}<|user|>assistant:"""
PLAIN, WINDOWED, RECURRENT = "qwen3moe", "gpt-oss", "qwen35moe"
CTX_SIZE = 1 << 17  # the small models' tokens are little more than bytes
#: What a request may evaluate beyond the tokens that it has in common with no earlier one.
SLACK = 64


def calling(step, name, arguments):
    return f"<think>Step {step}.</think><tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def steer(monkeypatch, model, reply_to):
    """The model prefers to answer each prompt with `reply_to(its text)`, as far as the grammar of calls lets it.

    Returns a list that gains the stream of each request.
    """
    streams, submit = [], model.submit

    def steered(**options):
        def prefer(ids, logits):
            if not script:
                reply = reply_to(model.tokenizer.decode(ids, special=True))
                script.update(enumerate([*model.tokenize(reply, add_special=False), model.tokenizer.eos_id], len(ids)))
            logits[script[len(ids)]] += 1000
            return logits

        script = {}
        streams.extend(started := submit(**options, logits_processor=prefer))
        return started

    monkeypatch.setattr(model, "submit", steered)
    return streams


def statuses(caplog):
    """Of all the requests that reached the server, as a proxy too."""
    return [int(status) for status in re.findall(r"^\w+ \S+ (\d+) in", "\n".join(caplog.messages), re.MULTILINE)]


@pytest.fixture(autouse=True)
def logging_and_keeping_alive(caplog, monkeypatch):
    """The agents get every kind of keep-alive event, as they would in minutes of waiting."""
    caplog.set_level(logging.INFO, "pymoe.serve")
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.1)
    monkeypatch.setattr(messages, "PINGS_FOR_A_DELTA", 2)


@pytest.mark.parametrize(
    ("kind", "case"),
    [(kind, case) for kind in (Codex, ClaudeCode) for case in (PLAIN, WINDOWED, RECURRENT)]
    + [(UnnamedCodex, RECURRENT)],
)
def test_five_calls_and_a_second_conversation(kind, case, tmp_path, monkeypatch, caplog):
    with serving(case, api_key=(KEY,), ctx_size=CTX_SIZE, template=TEMPLATE) as live:
        agent = kind(tmp_path, live.url, CTX_SIZE)
        (agent.folder / "notes.txt").write_text("High water is at noon.\n")
        imsave(agent.folder / "chart.png", [[0, 1], [1, 0]])
        replies = iter([*(calling(at, *step) for at, step in enumerate(agent.steps())), "At noon.", "At six."])
        streams = steer(monkeypatch, live.model, lambda _: next(replies))
        assert agent.ask("When is high water?") == "At noon.\n"
        assert agent.ask("And low water?") == "At six.\n"

    assert statuses(caplog) == [200] * 7
    *loop, second = (stream.result() for stream in streams)
    decode = partial(live.model.tokenizer.decode, special=True)
    assert "High water is at noon." in decode(loop[1].prompt_tokens)
    assert "reads only text" in decode(loop[3].prompt_tokens)
    # Nothing that was said is moved or dropped, so all that a request does not share is new.
    for before, after in pairwise(loop):
        said = before.prompt_tokens + before.tokens
        assert after.prompt_tokens[: len(said)] == said
        assert after.usage.cached_tokens >= len(said) - SLACK
    shared = shared_length(np.array(loop[0].prompt_tokens), np.array(second.prompt_tokens))
    assert decode(second.prompt_tokens[shared:]) == "And low water?<|endoftext|><|user|>assistant:"
    assert second.usage.cached_tokens >= shared - SLACK


@pytest.mark.parametrize(
    ("kind", "ctx_size", "told"),
    [(Codex, 38_000, 38_000), (ClaudeCode, 76_000, 76_000), (ClaudeCode, 43_000, CTX_SIZE)],
)
def test_a_full_context_is_compacted(kind, ctx_size, told, tmp_path, monkeypatch, caplog):
    """Each compacts by the size in its recipe. Claude Code, told of too large a one, does when it is refused."""
    with serving(RECURRENT, api_key=(KEY,), ctx_size=ctx_size, template=TEMPLATE) as live:
        agent, steps = kind(tmp_path, live.url, told), count()

        def reply_to(prompt):
            if "All was read." in prompt:
                return "At noon."
            if "summary" in prompt[-1000:]:
                return "<summary>All was read.</summary>"
            step = next(steps)
            (path := agent.folder / f"{step}.txt").write_text(f"{step} " * 900)
            return calling(step, *agent.reading(path))

        steer(monkeypatch, live.model, reply_to)
        assert agent.ask("When is high water?") == "At noon.\n"
    assert (400 in statuses(caplog)) == (told > ctx_size)


def test_claude_code_asks_again_without_a_picture(tmp_path, monkeypatch, caplog):
    with serving(RECURRENT, api_key=(KEY,), ctx_size=CTX_SIZE, template=TEMPLATE) as live:
        agent = ClaudeCode(tmp_path, live.url, CTX_SIZE)
        imsave(agent.folder / "chart.png", [[0, 1], [1, 0]])
        steer(monkeypatch, live.model, lambda _: "I cannot see it.")
        assert agent.ask("What does @chart.png show?") == "I cannot see it.\n"
    assert statuses(caplog) == [400, 200]
