"""Bad requests, keys, full queues, dropped clients and shutdown."""

import gc
import json
import socket
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from live_server import CHAT, COMPLETIONS, ENDLESS, HELLO, events, serving, wait_until

from pymoe.generation.job import Job
from pymoe.serve import guards
from pymoe.serve.protocols.chat import ChatBody
from pymoe.serve.protocols.completions import CompletionBody


@pytest.fixture(scope="module")
def live():
    with serving() as live:
        yield live


@pytest.fixture
def narrow():
    with serving(slots=1, queue_length=1, ctx_size=1 << 20) as live:
        yield live


def refusal(response, status=400):
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def begin(live, body, length=None):
    """A connection on which a request has been sent."""
    connection, data = socket.create_connection(("127.0.0.1", live.http.base_url.port), 60), json.dumps(body)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
    connection.sendall((head + data).encode())
    return connection


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": None}, "messages is missing"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "has no text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "reads only text"),
        ({"max_tokens": "5"}, "max_tokens is '5'"),
        ({"max_tokens": -2}, "max_tokens is -2"),
        ({"temperature": -1}, "temperature is -1"),
        ({"stop": ["a"] * 33}, "at most 32"),
        ({"stop": [1]}, "stop is 1"),
        ({"n": 129}, "n is 129"),
        ({"top_logprobs": 21}, "top_logprobs is 21"),
        ({"logit_bias": {"320": 1}}, "token 320"),
        ({"expert_layers": 99}, "cannot run 99 experts"),
        ({"expert_layers": "0:1,0:2"}, "overlap"),
        ({"expert_layers": {"0": 1}}, "the schedule is"),
        ({"tool_choice": "required"}, "no tools were offered"),
        ({"tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tools": [{"type": "function"}]}, "has no name"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"response_format": {"type": "json_object", "schema": {"type": "colour"}}}, "cannot be enforced"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set messages"),
    ],
)
def test_a_bad_field_is_named_before_any_stream_starts(live, fields, message):
    assert message in refusal(live.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[]", "expected a JSON object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "64 levels"),
        (b"[" * 200_000, "64 levels"),
        (b'{"prompt": ""}', "no tokens"),
        (b'{"prompt": [320]}', "320 is not in the vocabulary"),
        (b'{"prompt": ["a", 1]}', "prompt is"),
        (b'{"prompt": ["a", "b"], "n": 65}', "130 choices"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body(live, content, message):
    assert message in refusal(live.http.post(COMPLETIONS, content=content))


SCALARS = st.sampled_from([None, True, -1, 0, 2, 1.5, 10**30, 10**400, 1e308, "", "a", "1", "\ud83d", "\0", "function"])
KEYS = st.sampled_from(["type", "role", "content", "name", "function", "parameters", "schema", "1", "\ud83d"])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v, max_size=3), max_leaves=6)
FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields, "seed", "top_k", "logit_bias"} - {"max_tokens"})


@settings(max_examples=300)
@given(st.sampled_from([CHAT, COMPLETIONS]), st.sampled_from(FIELDS), VALUES)
def test_no_value_of_any_field_fails_the_server(live, path, name, value):
    body = {"messages": HELLO, "prompt": "a", "max_tokens": 1, name: value}
    assert live.http.post(path, content=json.dumps(body)).status_code in (200, 400)


def test_a_schedule_is_never_a_file(live, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tuned.json", "tuned"):
        (tmp_path / name).write_text(json.dumps({"version": 1, "expert_layers": list(live.model.schedule)}))
        assert live.model.make_schedule(name) == live.model.schedule
        for given_name in (name, str(tmp_path / name)):
            response = live.http.post(COMPLETIONS, json={"prompt": "a", "expert_layers": given_name})
            assert refusal(response).startswith("expert_layers is")


def test_a_large_body_is_refused_whether_or_not_it_declares_its_size(live, monkeypatch):
    with begin(live, {}, length=guards.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    monkeypatch.setattr(guards, "MAX_BODY_BYTES", 100)
    assert "larger than" in refusal(live.http.post(CHAT, content=iter([b" " * 60] * 2)), 413)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_huge_prompt_is_refused_after_a_look_at_its_start(live, path):
    text = "z " * 500_000
    message = refusal(live.http.post(path, json={"prompt": text, "messages": [{"role": "user", "content": text}]}))
    assert 600 < int(message.removeprefix("the prompt has over ").split()[0]) < 100_000


def test_a_long_prompt_that_just_fits_is_not_refused(live):
    text = "the weight of a token " * 7000
    assert live.model.tokenizer.refuse_overlong(text, len(live.model.tokenize(text))) is None


def test_a_body_that_never_ends(live, monkeypatch):
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.01)
    with begin(live, {}, length=99) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_unknown_routes_and_models(live):
    assert "GET /v1/files" in refusal(live.http.get("/v1/files"), 404)
    assert "no route GET" in refusal(live.http.get(CHAT), 405)
    assert "no model 'other'" in refusal(live.http.get("/v1/models/other"), 404)


def test_without_a_key_other_sites_are_refused(live):
    for headers in ({"Origin": "https://site.example"}, {"Origin": "null"}, {"Host": "site.example"}, {"Host": "["}):
        advice = "--cors-origins" if "Origin" in headers else "--api-key"
        assert advice in refusal(live.http.get("/v1/models", headers=headers), 403)
    for headers in ({"Origin": live.url}, {"Host": "localhost:1"}, {"Host": "[::1]:1"}):
        assert live.http.get("/v1/models", headers=headers).status_code == 200


def test_a_key_guards_all_but_the_page_and_health():
    with serving(api_key="sesame") as live:
        assert [live.http.get(path).status_code for path in ("/", "/health")] == [200, 200]
        for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize"):
            assert "API key" in refusal(live.http.post(path), 401)
        for path in ("/v1/models", "/v1/models/small", "/metrics", "/tokenizer_info"):
            for header in (b"", b"sesame", b"Bearer sesam", b"Bearer \xe9"):
                refusal(live.http.get(path, headers={"Authorization": header}), 401)
            assert live.http.get(path, headers={"Authorization": "Bearer sesame"}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_dropped_clients_free_their_places(narrow, stream):
    with begin(narrow, ENDLESS | {"stream": stream}):
        wait_until(lambda: narrow.model.activity.running)
        with begin(narrow, ENDLESS | {"stream": stream}):
            wait_until(lambda: narrow.model.activity.waiting)
            response = narrow.http.post(COMPLETIONS, json=ENDLESS)
            assert "queue is full" in refusal(response, 503) and response.headers["retry-after"]
            assert narrow.http.get("/health").status_code == 200
        wait_until(lambda: not narrow.model.activity.waiting)
    wait_until(lambda: not narrow.model.activity.running)
    assert narrow.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1}).status_code == 200


def test_a_stop_string_frees_the_slot_of_a_chat(narrow):
    bias = {narrow.model.tokenize("x")[0]: 100}
    reply = narrow.http.post(CHAT, json={"messages": HELLO, "logit_bias": bias, "stop": "xxx"}).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)
    wait_until(lambda: not narrow.model.activity.running)


def test_a_failure_midway_is_reported_and_the_next_request_works(live, monkeypatch):
    body = {"prompt": "a", "max_tokens": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Job, "advance", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in refusal(live.http.post(COMPLETIONS, json=body), 500)
        assert "error" in events(live.http.post(COMPLETIONS, json=body | {"stream": True}).text)[-1]
    assert live.http.post(COMPLETIONS, json=body).status_code == 200


def test_shutdown_tells_running_and_waiting_clients(narrow):
    with narrow.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as response:
        wait_until(lambda: narrow.model.activity.running)
        with begin(narrow, ENDLESS) as waiting:
            wait_until(lambda: narrow.model.activity.waiting)
            narrow.server.should_exit = True
            assert events(response.read().decode())[-1]["error"]["message"] == "the server is shutting down"
            assert waiting.recv(12) == b"HTTP/1.1 503"


def test_a_closed_connection_keeps_no_reply_in_memory(live, monkeypatch):
    jobs, advance = weakref.WeakSet(), Job.advance
    monkeypatch.setattr(Job, "advance", lambda job, *rest: jobs.add(job) or advance(job, *rest))
    for _ in range(5):
        assert live.http.post(
            COMPLETIONS, json={"prompt": "a", "max_tokens": 1}, headers={"connection": "close"}
        ).is_success
    wait_until(lambda: gc.collect() >= 0 and len(jobs) <= 1)
