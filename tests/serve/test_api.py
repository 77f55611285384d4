"""The routes, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
from live_server import CHAT, COMPLETIONS, HELLO, dictate, events, serving
from prometheus_client.parser import text_string_to_metric_families

import pymoe

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Brest", "Cádiz"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["port", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("tide", "wind")]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Cádiz", "days": 2}}</tool_call>'
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def live():
    with serving() as live, openai.OpenAI(base_url=f"{live.url}/v1", api_key="none", max_retries=0) as live.client:
        yield live


def chat(live, messages=HELLO, **options):
    return live.client.chat.completions.create(model="any", messages=messages, **options)


def complete(live, prompt, **options):
    return live.client.completions.create(model="any", prompt=prompt, **options)


def both_ways(live, **options):
    """The content, reasoning, calls and finish reason, which a stream and a whole response must agree on."""
    whole = chat(live, **options).choices[0]
    pieces = [chunk.choices[0] for chunk in chat(live, stream=True, **options)]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
    assert pieces[0].delta.role == "assistant"

    def total(parts):
        texts = ("".join(getattr(p, name, None) or "" for p in parts) for name in ("content", "reasoning_content"))
        calls = [call.function for part in parts for call in part.tool_calls or ()]
        return *texts, [(call.name, json.loads(call.arguments)) for call in calls], whole.finish_reason

    assert total([piece.delta for piece in pieces]) == total([whole.message])
    return total([whole.message])


def test_chat_gives_what_the_library_gives(live):
    for options in ({"temperature": 0}, {"seed": 3, "temperature": 1.5}):
        expected = live.model.chat(HELLO, max_tokens=12, **options).content
        assert expected and both_ways(live, max_tokens=12, **options)[0] == expected


def test_a_stream_ends_with_a_reason_usage_and_done(live):
    body = {"messages": HELLO, "max_completion_tokens": 5, "ignore_eos": True, "stream": True}
    response = live.http.post(CHAT, json=body | {"stream_options": {"include_usage": True}})
    *_, last, usage = events(response.text)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (last["choices"][0]["finish_reason"], last["timings"]["predicted_n"]) == ("length", 5)
    assert (usage["choices"], usage["usage"]["total_tokens"]) == ([], usage["usage"]["prompt_tokens"] + 5)


@pytest.mark.parametrize(
    ("text", "stop", "content"),
    [
        ("añ🙂日本", None, "añ🙂日本"),
        ("ST STO STOQ STO", ["STOP"], "ST STO STOQ STO"),
        ("a STSTOP b", "STOP", "a ST"),
        ("one\ntwo", ["two", "\n"], "one"),
        ("fin", ["end", "|"], "fin"),  # both are in the token that ends the reply
    ],
)
def test_characters_and_stop_strings_stream_whole_and_once(live, monkeypatch, text, stop, content):
    dictate(monkeypatch, live.model, text)
    assert both_ways(live, stop=stop) == (content, "", [], "stop")
    assert "".join(chunk.choices[0].text for chunk in complete(live, "a", stop=stop, stream=True)) == content
    assert complete(live, "a", stop=stop).choices[0].text == live.model.chat(HELLO, stop=stop).content == content


def test_reasoning_comes_apart_and_no_stop_string_ends_it(live, monkeypatch):
    dictate(monkeypatch, live.model, "<think>Hm. So.</think>Yes. No.")
    assert both_ways(live, stop=".") == ("Yes", "Hm. So.", [], "stop")


def test_calls_that_the_model_chooses(live, monkeypatch):
    dictate(monkeypatch, live.model, CALL * 2)
    call = "tide", {"port": "Cádiz", "days": 2}
    assert both_ways(live, tools=TOOLS) == ("", "", [call, call], "tool_calls")
    assert both_ways(live, tools=TOOLS, parallel_tool_calls=False)[2] == [call]
    assert both_ways(live, tools=TOOLS, tool_choice="none") == (CALL * 2, "", [], "stop")
    chunks = chat(live, tools=TOOLS, stream=True)
    assert [call.index for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()] == [0, 1]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "wind"}}])
def test_a_required_call_and_its_follow_up(live, choice):
    options = {"extra_body": {"chat_template_kwargs": {"suffix": "</think>"}}, "tools": TOOLS}
    first = chat(live, tool_choice=choice, parallel_tool_calls=False, seed=1, **options)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", None)
    assert call.function.name in (["tide", "wind"] if choice == "required" else ["wind"])
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "high"}
    second = chat(live, [*HELLO, message, result], max_tokens=3, **options)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(call.function.arguments) // 2


@pytest.mark.parametrize("seed", range(3))
def test_json_fits_its_schema(live, seed):
    options = {"response_format": JSON_FORMAT, "seed": seed, "temperature": 2}
    content, _, _, reason = both_ways(live, extra_body={"chat_template_kwargs": {"suffix": "</think>"}}, **options)
    raw = live.http.post(COMPLETIONS, json={"prompt": "a", **options}).json()["choices"][0]["text"]
    assert reason == "stop"
    for text in (content, raw):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_json_format_leaves_room_for_a_call(live):
    options = {"extra_body": {"chat_template_kwargs": {"suffix": "</think>"}}, "parallel_tool_calls": False}
    for first, reason in (("<", "tool_calls"), ("{", "stop")):
        bias = {live.model.tokenize(first)[0]: 100}
        reply = chat(live, tools=TOOLS, response_format=JSON_FORMAT, logit_bias=bias, **options)
        assert reply.choices[0].finish_reason == reason


def test_echo_gives_the_logprobs_that_harnesses_need(live):
    prompts = [live.model.tokenize(text) for text in ("The wéight of a token", "No")]
    reply = complete(live, prompts, echo=True, logprobs=3, max_tokens=1, temperature=0)
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    for choice, ids in zip(reply.choices, prompts, strict=True):
        logits = live.model.logits(ids).astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        found = choice.logprobs
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        chosen = expected[range(len(ids)), [*ids[1:], logits[-1].argmax()]]
        assert found.token_logprobs[1:] == pytest.approx(chosen, abs=1e-5)
        assert [list(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(-np.sort(-expected)[:, :3], 1e-4)


@pytest.mark.parametrize("case", ["qwen3moe", "mixtral"])
def test_offsets_point_into_the_echoed_text(case):
    with serving(case) as live:
        body = {"prompt": "the experts and", "echo": True, "logprobs": 0, "max_tokens": 0}
        [choice] = live.http.post(COMPLETIONS, json=body).json()["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], choice["finish_reason"], offsets[0]) == ("the experts and", "length", 0)
    assert choice["text"][offsets[-1] :] == tokens[-1] and len(offsets) == len(tokens)


def test_chat_logprobs_spell_the_reply(live, monkeypatch):
    dictate(monkeypatch, live.model, "né")
    entries = chat(live, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "né"
    assert all(len(e.top_logprobs) == 2 and e.logprob <= e.top_logprobs[0].logprob < 0 for e in entries)


def test_choices_take_consecutive_seeds(live):
    texts = [choice.text for choice in complete(live, "a", n=3, seed=5, max_tokens=9).choices]
    assert texts == [live.model.generate("a", 9, seed=seed).text for seed in (5, 6, 7)] and len(set(texts)) == 3


def test_each_request_of_a_batch_has_its_own_schedule(live):
    schedules = [None, 0, "1", "0:4", [3] * len(live.model.schedule)] * 2

    def ask(schedule):
        return complete(live, "The", temperature=0, max_tokens=24, extra_body={"expert_layers": schedule})

    with ThreadPoolExecutor(10) as threads:
        replies = list(threads.map(ask, schedules))
    for reply, schedule in zip(replies, schedules, strict=True):
        assert reply.expert_layers == list(live.model.make_schedule(schedule))
        assert reply.choices[0].text == live.model.generate("The", 24, temperature=0, expert_layers=schedule).text
    assert len({reply.choices[0].text for reply in replies}) > 2


def test_a_second_turn_evaluates_only_its_new_tokens(live, monkeypatch):
    dictate(monkeypatch, live.model, "Fine")
    first = chat(live)
    before = live.model.activity.prompt_tokens
    usage = chat(live, [*HELLO, first.choices[0].message, {"role": "user", "content": "More"}]).usage
    cached = usage.prompt_tokens_details.cached_tokens
    assert cached == first.usage.total_tokens - 1
    assert live.model.activity.prompt_tokens - before == usage.prompt_tokens - cached


def test_the_limits_of_the_context(live):
    full = complete(live, [7] * 590, max_tokens=99, extra_body={"ignore_eos": True})
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 600)
    with pytest.raises(openai.BadRequestError, match="601 tokens") as refusal:
        complete(live, [7] * 601, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert complete(live, "a", max_tokens=1).usage.completion_tokens == 1


def test_the_small_routes(live):
    assert [model.id for model in live.client.models.list()] == [live.client.models.retrieve("small").id] == ["small"]
    assert live.http.get("/health").json() == {"status": "ok"}
    assert live.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    for name in ("content", "prompt"):
        tokens = live.http.post("/tokenize", json={name: "é<|user|>"}).json()["tokens"]
        assert tokens == live.model.tokenize("é<|user|>")
        assert live.http.post("/detokenize", json={"tokens": tokens}).json()[name] == "é<|user|>"


def test_a_long_text_gets_the_same_tokens(live):
    text = "The wéight of 12 tokens\n" * 99
    expected = pymoe.load_tokenizer(live.model.path).encode(text)
    assert live.http.post("/tokenize", json={"content": text}).json()["tokens"] == expected


def test_metrics_count_tokens(live):
    def generated():
        families = text_string_to_metric_families(live.http.get("/metrics").text)
        return {family.name: family.samples for family in families}["pymoe_generated_tokens"][0].value

    before = generated()
    complete(live, "a", max_tokens=7, extra_body={"ignore_eos": True})
    assert generated() == before + 7
