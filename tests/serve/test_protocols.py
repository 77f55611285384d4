"""The real SDKs, through a tool loop on each protocol, whole and streamed."""

import json
import logging
import time

import anthropic
import httpx2
import openai
import pytest
from live_server import CHAT, HELLO, dictate, serving, wait_until
from pydantic import TypeAdapter

from pymoe.engine.runner import Runner
from pymoe.serve import delivery

SCHEMA = {
    "type": "object",
    "properties": {"days": {"enum": [1, 2]}},
    "required": ["days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "tide", "description": "When", "parameters": SCHEMA}
CALLING = '<think>Hm.</think>Wait.<tool_call>{"name": "tide", "arguments": {"days": 2}}</tool_call>'
ORIGIN = "http://127.0.0.1:5173"


@pytest.fixture(scope="module")
def live():
    with serving(api_key="sesame", ctx_size=2000, origins=(ORIGIN,)) as live:
        live.http.headers["x-api-key"] = "sesame"
        live.openai = openai.OpenAI(base_url=live.url + "/v1", api_key="sesame", max_retries=0)
        plain = httpx2.Client(trust_env=False)  # the SDK's own sets socket options that Wine lacks
        live.anthropic = anthropic.Anthropic(base_url=live.url, api_key="sesame", max_retries=0, http_client=plain)
        yield live


@pytest.fixture
def prompts(live, monkeypatch):
    """The text of each prompt that the model is given."""
    seen, scheduler = [], live.model._generator().scheduler
    submit = scheduler.submit

    def recording(jobs):
        seen.append(live.model.tokenizer.decode(jobs[0].prompt))
        submit(jobs)

    monkeypatch.setattr(scheduler, "submit", recording)
    return seen


def assert_whole_loop(prompt):
    assert all(part in prompt for part in ("Be brief.", "Hello", "Hm.", "Wait.", '{"days": 2}', "noon"))


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_chat_completions(live, monkeypatch, prompts, streams):
    def ask(messages):
        options = {"model": "small", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not streams:
            return live.openai.chat.completions.create(**options).choices[0]
        with live.openai.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    dictate(monkeypatch, live.model, CALLING)
    first = ask(messages := [{"role": "developer", "content": "Be brief."}, *HELLO])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"days": 2})
    dictate(monkeypatch, live.model, "At noon.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    assert ask([*messages, first.message.model_dump(exclude_none=True), result]).message.content == "At noon."
    assert_whole_loop(prompts[-1])


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_responses(live, monkeypatch, prompts, streams):
    def ask(items):
        options = {
            "model": "small",
            "instructions": "Be brief.",
            "input": items,
            "tools": [{"type": "function"} | FUNCTION],
        }
        if not streams:
            raw = live.openai.responses.with_raw_response.create(**options)
            return openai.types.responses.Response.model_validate_json(raw.text)
        text = live.http.post("/v1/responses", json=options | {"stream": True}).text
        events = TypeAdapter(openai.types.responses.ResponseStreamEvent)
        found = [events.validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
        assert [event.sequence_number for event in found] == list(range(len(found)))
        with live.openai.responses.stream(**options) as stream:
            return stream.get_final_response()

    dictate(monkeypatch, live.model, CALLING)
    first = ask(HELLO)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, json.loads(call.arguments)) == ("Hm.", "Wait.", {"days": 2})
    dictate(monkeypatch, live.model, "At noon.")
    items = [item.model_dump(exclude_none=True) for item in first.output]
    last = ask([*HELLO, *items, {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}])
    assert (last.output_text, last.status) == (
        "At noon.",
        "completed",
    ) and last.usage.input_tokens_details.cached_tokens
    assert_whole_loop(prompts[-1])


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_messages(live, monkeypatch, prompts, streams):
    options = {"model": "small", "system": "Be brief.", "tools": [{"name": "tide", "input_schema": SCHEMA}]}

    def ask(messages):
        if not streams:
            message = live.anthropic.messages.create(messages=messages, max_tokens=200, **options)
            return anthropic.types.Message.model_validate(message.to_dict())
        with live.anthropic.messages.stream(messages=messages, max_tokens=200, **options) as stream:
            return stream.get_final_message()

    dictate(monkeypatch, live.model, CALLING)
    first = ask(HELLO)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input, first.stop_reason) == ("Hm.", "Wait.", {"days": 2}, "tool_use")
    counted = live.anthropic.messages.count_tokens(messages=HELLO, **options).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    dictate(monkeypatch, live.model, "At noon.")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "noon"}
    last = ask([*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (last.content[0].text, last.stop_reason) == ("At noon.", "end_turn")
    assert_whole_loop(prompts[-1])


def test_structured_output_and_errors_in_each_protocol(live):
    format = {"type": "json_schema", "name": "days", "schema": SCHEMA}
    off = {"chat_template_kwargs": {"suffix": "</think>"}, "seed": 1}
    response = live.openai.responses.create(model="small", input="Hi", text={"format": format}, extra_body=off)
    message = live.anthropic.messages.create(
        model="small", messages=HELLO, max_tokens=99, output_config={"format": format}, extra_body=off
    )
    assert all(json.loads(text)["days"] in (1, 2) for text in (response.output_text, message.content[-1].text))
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        live.openai.responses.create(model="small", input="Hi", previous_response_id="resp_1")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        live.anthropic.with_options(api_key="wrong").messages.create(model="small", messages=HELLO, max_tokens=1)


@pytest.mark.parametrize(
    "field",
    [
        {"expert_ban": {"0": [0, 1, 2], "1": [0, 1, 2]}},
        {"expert_force": {"1": [0]}},
        {"grammar": 'root ::= "a"'},
        {"json_schema": SCHEMA},
        {"structured_outputs": {"choice": ["a"]}},
        {"n_predict": 2},
        {"repetition_penalty": 9},
        {"functions": [FUNCTION], "function_call": {"name": "tide"}},
    ],
)
def test_a_field_that_would_change_the_answer_is_obeyed_or_refused(live, field):
    body = {"messages": HELLO, "temperature": 0, "logprobs": True} | (
        {} if "n_predict" in field else {"max_tokens": 40}
    )
    plain, changed = (live.http.post(CHAT, json=each) for each in (body | {"max_tokens": 40}, body | field))
    if changed.is_success:
        assert changed.json()["choices"] != plain.json()["choices"]
    else:
        assert changed.status_code == 400 and next(iter(field)) in changed.text


def test_a_silent_stream_is_kept_alive_and_each_request_is_logged_without_its_text(live, monkeypatch, caplog):
    step = Runner.step
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(Runner, "step", lambda *all, **named: time.sleep(0.2) or step(*all, **named))
    with caplog.at_level(logging.INFO):
        text = live.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1, "stream": True}).text
        wait_until(lambda: f"POST {CHAT} 200" in caplog.text)
    assert text.count("\n\n:") > 1 and "Hello" not in caplog.text


def test_only_the_named_origins_may_ask(live):
    for origin, allowed in (ORIGIN, ORIGIN), ("http://127.0.0.1:9", None):
        preflight = live.http.options(CHAT, headers={"origin": origin, "access-control-request-method": "POST"})
        assert preflight.headers.get("access-control-allow-origin") == allowed


def test_the_routes_of_llama_server(live):
    assert live.http.get("/props").json()["chat_template"] == live.model.chat_template
    assert "user:Hello" in live.http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
