"""What agents put in their requests: bookkeeping, reminders, pictures, hosted tools, and tools that come and go."""

import json
import re
import time
from typing import get_args, get_type_hints

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from live_server import CHAT, HELLO, dictate, serving
from pydantic import TypeAdapter

from pymoe.engine.runner import Runner
from pymoe.serve import delivery
from pymoe.serve.protocols import messages

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CALL = '<tool_call>{"name": "%s", "arguments": {}}</tool_call>'
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "look", "input": {}}]}
LOOK, TIDE = ({"type": "function", "name": name, "description": f"about {name}"} for name in ("look", "tide"))
FUNCTION_CALL = {"type": "function_call", "call_id": "t", "name": "look", "arguments": "{}"}


@pytest.fixture(scope="module")
def live():
    with serving(ctx_size=1500) as live:
        yield live


@pytest.fixture
def post(live, monkeypatch):
    """Gives the response, with the text of its prompt as `prompt`."""
    prompts, submit = [], live.model.submit

    def recording(**options):
        streams = submit(**options)
        prompts.append(live.model.tokenizer.decode(streams[0].prompt_tokens))
        return streams

    def post(path, **body):
        response = live.http.post(path, json={"max_tokens": 1} | body)
        response.prompt = prompts[-1] if response.is_success else None
        return response

    monkeypatch.setattr(live.model, "submit", recording)
    return post


def result(*content, beside=()):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": content}, *beside]}


def text(words):
    return {"type": "text", "text": words}


def type_names(union):
    """The `type` of each member of one of the SDKs' unions."""
    hints = (get_type_hints(member) for member in get_args(union) if isinstance(member, type))
    return sorted({name for hint in hints for name in re.findall(r"'(\w+)'", str(hint.get("type")))})


def test_the_billing_line_is_not_in_the_prompt(post):
    line = "x-anthropic-billing-header: cc_version=1.2; cch=3;"
    systems = [text(line), text("Work.")], f"{line}\nWork.", "Work."
    assert len({post(MESSAGES, system=system, messages=HELLO).prompt for system in systems}) == 1


def test_a_reminder_beside_a_result_is_not_the_user_speaking(post):
    reminded, spoken = (
        post(MESSAGES, messages=[*HELLO, USE, result(text("noon"), beside=[text(words)])]).prompt
        for words in ("<system-reminder>Plan.</system-reminder>", "Stop.")
    )
    assert "Plan." in reminded and (reminded.count("user:"), spoken.count("user:")) == (1, 2)


def test_what_follows_a_reminded_question_is_shared_with_the_next_conversation(post):
    def prompt(*question):
        return post(MESSAGES, messages=[{"role": "user", "content": question}, briefing]).prompt

    briefing, reminder = {"role": "system", "content": "Skills."}, text("<system-reminder>Plan.</system-reminder>")
    assert re.findall("Plan|Skills|Why", prompt(reminder, text("Why?"))) == ["Plan", "Skills", "Why"]
    assert re.findall("Plan|Skills|Why", prompt(text("Plan."), text("Why?"))) == ["Plan", "Why", "Skills"]


def test_a_system_message_may_last_for_one_turn(post):
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in post(MESSAGES, messages=[*HELLO, passing]).prompt
    assert "Hurry." not in post(MESSAGES, messages=[*HELLO, passing, USE, result()]).prompt


def test_a_picture_in_a_result_becomes_a_note(post):
    call = {"role": "assistant", "tool_calls": [{"id": "t", "function": {"name": "look"}}]}
    output = {"type": "function_call_output", "call_id": "t", "output": [{"type": "input_image", "image_url": "AAAA"}]}
    for response in (
        post(MESSAGES, messages=[*HELLO, USE, result(PICTURE)]),
        post(MESSAGES, messages=[*HELLO, USE, result(text("see"), beside=[PICTURE])]),
        post(RESPONSES, input=[*HELLO, FUNCTION_CALL, output]),
        post(CHAT, messages=[*HELLO, call, {"role": "tool", "content": [{"type": "image_url", "image_url": "AAAA"}]}]),
    ):
        assert "reads only text" in response.prompt and "AAAA" not in response.prompt


def test_a_picture_in_a_question_is_refused_but_does_not_end_the_conversation(post):
    question = {"role": "user", "content": [PICTURE, text("What is it?")]}
    for path, name in (MESSAGES, "messages"), (RESPONSES, "input"):
        assert post(path, **{name: [question]}).json()["error"]["message"].startswith("Could not process image")
        assert (
            "reads only text" in post(path, **{name: [question, {"role": "assistant", "content": "?"}, *HELLO]}).prompt
        )


def test_documents_that_hold_text_are_read(post):
    blocks = [
        {"type": "document", "title": "Tides", "source": {"type": "text", "data": "At noon."}},
        {"type": "search_result", "title": "Winds", "source": "atlas", "content": [text("From the west.")]},
    ]
    prompt = post(MESSAGES, messages=[{"role": "user", "content": blocks}]).prompt
    assert "Tides\nAt noon.\nWinds\natlas\nFrom the west." in prompt


def test_no_kind_of_item_in_the_sdks_ends_a_conversation(post):
    """Only those are refused that need what the service has stored."""
    item = {"role": "user", "content": "a", "name": "look", "tools": [], "output": "a"}
    kinds = [*type_names(openai.types.responses.ResponseInputItemParam), "yet_to_come"]
    refused = [kind for kind in kinds if not post(RESPONSES, input=[*HELLO, item | {"type": kind}]).is_success]
    assert len(kinds) > 30 and refused == ["compaction_trigger", "item_reference"]
    assert "web_search_call is left out" in post(RESPONSES, input=[*HELLO, {"type": "web_search_call"}]).prompt
    kinds = type_names(anthropic.types.beta.BetaContentBlockParam)
    blocks = [{"type": kind, "name": "look"} | (text("a") if kind == "text" else {}) for kind in kinds]
    assert (
        len(kinds) > 20 and post(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": blocks}, *HELLO]).prompt
    )


@pytest.mark.parametrize(
    ("path", "own", "union", "named", "required"),
    [
        (RESPONSES, LOOK, openai.types.responses.ToolParam, {"type": "web_search"}, "required"),
        (
            MESSAGES,
            {"name": "look"},
            anthropic.types.beta.BetaToolUnionParam,
            {"type": "tool", "name": "web_search"},
            {"type": "any"},
        ),
    ],
)
def test_hosted_tools_are_left_out_unless_required(post, path, own, union, named, required):
    hosted = [{"type": kind} for kind in type_names(union) if kind not in ("function", "custom", "namespace")]
    body = {"input" if path == RESPONSES else "messages": HELLO}
    assert (
        len(hosted) > 10 and post(path, **body, tools=[*hosted, own]).prompt == post(path, **body, tools=[own]).prompt
    )
    for tools, choice in ([*hosted, own], named), (hosted, required):
        assert "tool_choice requires" in post(path, **body, tools=tools, tool_choice=choice).json()["error"]["message"]


def test_tools_in_the_first_item_are_as_those_in_the_field(post):
    item = {"type": "additional_tools", "role": "developer", "tools": [LOOK]}
    assert post(RESPONSES, input=[item, *HELLO]).prompt == post(RESPONSES, input=HELLO, tools=[LOOK]).prompt


def test_a_tool_that_is_removed_is_not_offered(post):
    removal = {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "tide"}}]}
    responses = [post(MESSAGES, messages=[*HELLO, removal], tools=[{"name": "look"}, {"name": "tide"}])]
    for change in {"remove": [TIDE]}, {"replace": [{"reference": LOOK}]}:
        update = {"type": "configuration_update", "tools": change}
        responses.append(post(RESPONSES, input=[*HELLO, update], tools=[LOOK, TIDE]))
    assert all("look" in response.prompt and "tide" not in response.prompt for response in responses)


def test_the_client_runs_its_own_tool_search(live, post, monkeypatch):
    dictate(monkeypatch, live.model, CALL % "tool_search")
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    [call] = openai.types.responses.Response(**post(RESPONSES, input=HELLO, tools=tools, max_tokens=99).json()).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {})
    assert '"tool_search"' in post(RESPONSES, input=[*HELLO, call.to_dict()], tools=tools).prompt


def test_omitted_reasoning_comes_back_in_its_signature(live, post, monkeypatch):
    dictate(monkeypatch, live.model, "<think>Hm, é.</think>Yes")
    with anthropic.Anthropic(base_url=live.url, api_key="none") as client:
        options = {"model": "any", "max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}}
        with client.messages.stream(messages=HELLO, **options) as stream:
            content = [block.to_dict() for block in stream.get_final_message().content]
    assert content[0] == post(MESSAGES, messages=HELLO, **options).json()["content"][0] and not content[0]["thinking"]
    assert "Hm, é." in post(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO]).prompt


def test_a_full_context_is_refused_in_the_words_that_clients_know(live, post):
    long = [{"role": "user", "content": "z" * 2000}]
    count = live.http.post(f"{MESSAGES}/count_tokens", json={"messages": long}).json()["input_tokens"]
    error = post(MESSAGES, messages=long).json()["error"]
    assert error["message"] == f"prompt is too long: {count} tokens > 1500 maximum"
    assert post(RESPONSES, input=long, stream=True).json()["error"]["code"] == "context_length_exceeded"
    nearly = [{"role": "user", "content": "z" * (2000 - count + 1497)}]
    reasons = [
        post(MESSAGES, messages=nearly, max_tokens=most, ignore_eos=True).json()["stop_reason"] for most in (3, 4)
    ]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_a_waiting_stream_sends_events(post, monkeypatch):
    step = Runner.step
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(Runner, "step", lambda *all, **named: time.sleep(0.2) or step(*all, **named))
    lines = post(RESPONSES, input="Hi", stream=True).text.splitlines()
    events = [
        TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_json(x[6:])
        for x in lines
        if x.startswith("data:")
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert sum(event.type == "response.in_progress" for event in events) > 1
    assert "event: ping" in post(MESSAGES, messages=HELLO, stream=True).text


def test_the_deltas_of_a_waiting_message_change_nothing(live, monkeypatch):
    step = Runner.step
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(messages, "PINGS_FOR_A_DELTA", 1)
    monkeypatch.setattr(Runner, "step", lambda *all, **named: time.sleep(0.2) or step(*all, **named))
    dictate(monkeypatch, live.model, "xy")
    with (
        anthropic.Anthropic(base_url=live.url, api_key="none") as client,
        client.messages.stream(model="any", messages=HELLO, max_tokens=9) as stream,
    ):
        kinds, message = [event.type for event in stream], stream.get_final_message()
    assert kinds[1] == "message_delta" and kinds.count("content_block_delta") > 2
    assert ([block.text for block in message.content], message.stop_reason) == (["xy"], "end_turn")


WORDS = st.sampled_from(
    [
        *("message", "user", "assistant", "system", "text", "image", "document", "search_result", "thinking"),
        *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
        *("function", "custom", "namespace", "client"),
        *("function_call", "function_call_output", "additional_tools", "configuration_update", "tool_search_output"),
        *("allowed_tools", "pymoe:é", "\ud83d", None, 1, True),
    ]
)
KEYS = st.sampled_from(
    [
        *("role", "content", "text", "source", "name", "tool", "tools", "definition", "reference", "add", "remove"),
        *("replace", "output", "signature", "execution", "function", "mode", "edits", "keep", "reasoning", "effort"),
    ]
)


def typed(values):
    return st.builds(lambda kind, rest: {"type": kind} | rest, WORDS, st.dictionaries(KEYS, values, max_size=3))


PARTS = typed(st.recursive(WORDS, lambda values: st.lists(values, max_size=2) | typed(values), max_leaves=5))


@settings(max_examples=60)
@given(PARTS, st.sampled_from(["tool_choice", "context_management", "metadata"]))
def test_no_malformed_item_fails_the_server(live, part, field):
    for path, body in (
        (RESPONSES, {"input": [*HELLO, part], "tools": [part] * (field != "metadata"), field: part}),
        (MESSAGES, {"messages": [*HELLO, USE, result(part, beside=[part])], "tools": [part], field: part}),
    ):
        assert live.http.post(path, content=json.dumps(body | {"max_tokens": 0})).status_code in (200, 400)
