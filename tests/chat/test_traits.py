"""Whatever a template drops or refuses, every part of an agent's conversation reaches the prompt."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from vocabularies import byte_level

from pymoe.chat import sandbox
from pymoe.chat.template import ChatTemplate
from pymoe.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(byte_level(["<s>"], []))
PARAMETERS = {"type": "object", "properties": {"p": {"type": "string"}, "q": {"enum": [1, None], "default": None}}}
TOOLS = [{"name": name, "description": f"Mk{name}", "parameters": PARAMETERS} for name in ("tide", "note")]


def calling(text, *ids):
    calls = [
        {"id": f"call_{id * 24}", "function": {"name": "tide", "arguments": f'{{"p": "Mkcall{id}"}}'}} for id in ids
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{id * 24}", "content": f"Mkresult{id}"} for id in reversed(ids)]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


def said(**texts):
    return [{"role": role.rstrip("_"), "content": f"Mk{text}"} for role, text in texts.items()]


AGENT = [
    *said(system="first", developer="second", user="question"),
    *calling("Mkaside", "a", "b"),
    *said(assistant="answer", system="late", user="again", user_="more"),
    *calling(None, "c"),
    *said(user="hurry"),
    *calling("Mknow", "d"),
]


def template(tools="{{ tools | tojson }}", check="", text="{{ m.content }}", calls="m.tool_calls", call="c.function"):
    return (
        f"{{% set turn = namespace(user=true, seen=[]) %}}{{% if tools %}}{tools}{{% endif %}}"
        f"{{% for m in messages %}}{check}{text}"
        f"{{% for c in {calls} %}}<tool_call>{{{{ {call} }}}}{{% endfor %}}{{% endfor %}}"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def only(condition):
    return f"{{% if {condition} %}}{{{{ m.content }}}}{{% endif %}}"


TRAITS = {
    "refuses a second system message": template(check=refusing("m.role == 'system' and not loop.first")),
    "drops a second system message": template(text=only("m.role != 'system' or loop.first")),
    "drops every system message": template(text=only("m.role != 'system'")),
    "drops it unless a user speaks last": template(text=only("m.role != 'system' or messages[-1].role == 'user'")),
    "never shows tools": template(tools=""),
    "has no calls at all": "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}",
    "drops a second call": template(calls="(m.tool_calls or [])[:1]"),
    "refuses a second call": template(check=refusing("m.tool_calls | length > 1")),
    "drops a call beside text": template(calls="([] if m.content else m.tool_calls)"),
    "drops text beside a call": template(text=only("not m.tool_calls")),
    "drops results": template(text=only("m.role != 'tool'")),
    "wants the names of results": template(check=refusing("m.role == 'tool' and not m.name")),
    "adds arguments to a string": template(call="'' + c.function.arguments"),
    "adds a default to a string": template(
        "{% for t in tools %}{{ t }}{% for p in t.function.parameters.properties.values() if p.default is defined %}"
        "{{ 'usually ' + p.default }}{% endfor %}{% endfor %}"
    ),
    "wants short ids": template(check=refusing("m.role == 'tool' and m.tool_call_id | length != 9")),
    "wants turns to alternate": template(
        check="{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + refusing("(m.role == 'user') != turn.user")
        + "{% set turn.user = not turn.user %}{% endif %}"
    ),
    "appends to a list": template(check="{% set _ = turn.seen.append(m.role) %}"),
}


@pytest.mark.parametrize("trait", TRAITS)
def test_every_marker_is_found_once(trait):
    before = json.dumps([AGENT, TOOLS])
    text = ChatTemplate({}, TOKENIZER, TRAITS[trait]).render(AGENT, TOOLS).text
    assert {marker: text.count(marker) for marker in re.findall(r"Mk\w+", before) if text.count(marker) != 1} == {}
    assert json.dumps([AGENT, TOOLS]) == before


def test_a_template_that_can_say_it_all_gets_the_conversation_as_it_is():
    source = template(text="{{ m.role[0] }}{{ m.content }};")
    text = ChatTemplate({}, TOKENIZER, source).render(AGENT, TOOLS).text
    assert "".join(re.findall(r"([sdaut])(?:Mk\w+)?;", text)) == "ssuattasuuatuat"


SHOWN = "{{ m.role }}:{{ m.content }};"
REMINDED = {
    "takes them": template(text=SHOWN),
    "refuses them": template(text=SHOWN, check=refusing("m.role == 'system' and not loop.first")),
    "moves them to the top": "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}"
    + template(text=only("m.role != 'system'")),
    "ends the turn at them": template(text=SHOWN)
    + "{% if add_generation_prompt and messages[-1].role != 'tool' %}new turn{% endif %}",
}


@pytest.mark.parametrize("trait", REMINDED)
def test_reminders_stay_in_place_and_do_not_end_the_turn(trait):
    chat, messages, before = ChatTemplate({}, TOKENIZER, REMINDED[trait]), said(system="a", user="b", system_="c"), ""
    for id in "def":
        messages += [*calling("", id), *said(system=f"after{id}")]
        text = chat.render(messages, TOOLS).text
        assert text.startswith(before) and text.rstrip(";").endswith(f"Mkafter{id}") and text.count("user:") <= 1
        before = text
    assert ("system:Mkafter" in text) == (trait == "takes them")


def test_a_call_that_gets_its_own_turn_keeps_its_own_result():
    text = ChatTemplate({}, TOKENIZER, TRAITS["drops a second call"]).render(AGENT, TOOLS).text
    assert re.findall(r"Mk(call|result)([ab])", text) == [(part, id) for id in "ab" for part in ("call", "result")]


def test_waiting_for_the_processor_is_not_held_against_a_template(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{% for _ in range(3) %}{{ wait() }}{% endfor %}"
    compiled = sandbox.compile_template(source)
    variables = {"messages": [{"content": "a"}], "wait": lambda: time.sleep(0.04) or ""}
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(sandbox.render_template, [compiled] * 2, [variables] * 2)) == ["a", "a"]
