"""The log says how much of each prompt was reused, and where a prompt that reused little parted from the others."""

import logging
import re

import pytest
from live_server import CHAT, COMPLETIONS, HELLO, serving, wait_until

from pymoe.engine.runner import Runner
from pymoe.serve import records

RULES = "Mind the tide.\n" * 8


@pytest.fixture(scope="module")
def live():
    with serving(
        template="{{ tools | default('') | tojson }}{% for m in messages %}<{{ m.content }}>{% endfor %}"
    ) as live:
        yield live


@pytest.fixture
def logged(live, caplog, request):
    """Gives the last line for a request. Each test has its own prefixes."""
    caplog.set_level(logging.INFO, "pymoe.serve")

    def logged(path, **body):
        caplog.clear()
        assert live.http.post(path, json=body | {"max_tokens": 1, "cache_salt": request.node.name}).is_success
        wait_until(lambda: " 200 in " in caplog.text)
        return caplog.messages[-1]

    return logged


@pytest.mark.parametrize(
    ("path", "body", "item"),
    [
        (CHAT, lambda text: {"messages": [*HELLO, {"role": "assistant", "content": text}, *HELLO]}, "messages[1]"),
        ("/v1/messages", lambda text: {"system": [{"text": "Work."}, {"text": text}], "messages": HELLO}, "system[1]"),
        ("/v1/messages", lambda text: {"tools": [{"name": "a", "description": text}], "messages": HELLO}, "tools[0]"),
        ("/v1/responses", lambda text: {"instructions": text, "input": "Hello"}, "instructions"),
    ],
)
def test_the_item_in_which_a_prompt_parted_is_named(logged, path, body, item):
    first, second = (logged(path, **body(f"It is {hour}:00. {RULES}")) for hour in (1, 2))
    assert "parted" not in first and "(0 cached)" in first
    assert re.search(rf"\((\d+) cached\).*; parted from earlier prompts at token \1, in {re.escape(item)}$", second)
    assert "tide" not in second and "It is" not in second


def test_only_a_prompt_that_reused_little_says_where_it_parted(logged):
    logged(COMPLETIONS, prompt=[9] * 100)
    assert logged(COMPLETIONS, prompt=[9] * 90 + [8] * 10).endswith("prompt 100 (90 cached), reply 1")
    assert logged(COMPLETIONS, prompt=[9] * 10 + [8] * 90).endswith("; parted from earlier prompts at token 10")


def test_a_long_prompt_shows_its_progress(live, logged, monkeypatch, caplog):
    step = Runner.step

    def step_once_seen(runner, *rest, **named):
        wait_until(lambda: "is at token 50 of its prompt 80 (50 cached)" in caplog.text)
        return step(runner, *rest, **named)

    logged(COMPLETIONS, prompt=[9] * 50)
    monkeypatch.setattr(records, "PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(Runner, "step", step_once_seen)
    assert logged(COMPLETIONS, prompt=[9] * 50 + [8] * 30).endswith("prompt 80 (50 cached), reply 1")
