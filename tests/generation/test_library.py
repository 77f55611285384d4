"""What the library's calls offer beyond plain generation."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from command_line import json_output
from golden_models import KINDS, model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from live_server import CHAT, HELLO, TEMPLATE, dictate, events, serving, wait_until

import pymoe

PARAMETERS = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("tide", "moon")]
CALL = '<tool_call>{"name": "tide", "arguments": {"days": 2}}</tool_call>'
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def live():
    with serving(ctx_size=100_000) as live:
        yield live


@pytest.fixture
def model(live):
    yield live.model
    wait_until(lambda: not live.model.activity.running)


def opening_with(model, text):
    """A hook that makes a reply begin with the text."""
    script = iter(model.tokenize(text, add_special=False))

    def hook(ids, logits):
        if (token := next(script, None)) is not None:
            logits[token] += 1000

    return hook


PARTS = st.lists(
    st.sampled_from(["Wait", ". ", "é", "\n", " ", CALL, "<think>", "</think>", "<tool_call>"]), max_size=6
)


@settings(max_examples=40)
@given(PARTS | st.none(), st.sampled_from([None, ".", "t. ", "e"]), st.booleans(), st.booleans(), st.integers(0, 120))
def test_the_library_the_command_and_http_give_the_same_reply(
    live, tmp_path_factory, parts, stop, thinks, has_tools, most
):
    tools, variables = TOOLS if has_tools else None, {"suffix": "<think>" * thinks}
    options = {"stop": stop, "seed": most, "max_tokens": most, "chat_template_kwargs": variables}
    (template := tmp_path_factory.mktemp("chat") / "template.jinja").write_text(TEMPLATE)
    template.with_name("tools.json").write_text(json.dumps(TOOLS))
    flags = [
        "-p",
        "Hello",
        "-s",
        most,
        "-n",
        most,
        "--chat-template-file",
        template,
        *(["--stop", stop] if stop else []),
    ]
    flags += [
        "--chat-template-kwargs",
        json.dumps(variables),
        *["--tools", template.with_name("tools.json")] * has_tools,
    ]
    with pytest.MonkeyPatch.context() as patch:
        if parts is not None:
            dictate(patch, live.model, "".join(parts))
        reply, pieces = live.model.chat(HELLO, tools, **options), list(live.model.stream_chat(HELLO, tools, **options))
        printed = json_output("run", model_path("qwen3moe"), "-t", 1, *flags)
        body = {"messages": HELLO, "tools": tools} | options
        whole = live.http.post(CHAT, json=body).json()
        chunks = [chunk["choices"][0] for chunk in events(live.http.post(CHAT, json=body | {"stream": True}).text)]

    def summary(parts, reason):
        calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
        return (
            *("".join(part.get(name) or "" for part in parts) for name in ("content", "reasoning_content")),
            calls,
            reason,
        )

    expected = summary([reply.message], reply.finish_reason)
    messages = [pymoe.Reply(piece.content, piece.reasoning, piece.tool_calls).message for piece in pieces]
    assert summary(messages, pieces[-1].finish_reason) == expected
    assert (
        summary(
            [printed | {"content": printed["text"], "reasoning_content": printed["reasoning"]}],
            printed["finish_reason"],
        )
        == expected
    )
    assert summary([whole["choices"][0]["message"]], whole["choices"][0]["finish_reason"]) == expected
    assert summary([chunk["delta"] for chunk in chunks], chunks[-1]["finish_reason"]) == expected
    assert (printed["tokens"], whole["usage"]["completion_tokens"]) == (reply.tokens, reply.usage.completion_tokens)


def test_a_stop_string_spares_the_reasoning(model, monkeypatch):
    dictate(monkeypatch, model, "<think>Hm. So.</think>Yes. No.")
    reply = model.chat(HELLO, stop=".")
    assert (reply, reply.finish_reason, reply.stop) == (pymoe.Reply("Yes", "Hm. So."), "stop", ".")


@pytest.mark.parametrize("seed", range(4))
def test_a_call_that_was_opened_is_well_formed_and_can_be_sent_back(model, seed):
    hook = opening_with(model, "So <tool_call>")
    reply = model.chat(HELLO, TOOLS, seed=seed, logits_processor=hook, parallel_tool_calls=False)
    (call,) = reply.tool_calls
    assert (reply.content, reply.finish_reason) == ("So ", "tool_calls") and call.arguments in (
        {"days": 1},
        {"days": 2},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    assert reply.message["tool_calls"][0]["id"] == call.id
    assert call.name in model.detokenize(model.apply_template([*HELLO, reply.message, result]))


def test_tool_choice_and_schemas(model):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    for choice in {"type": "function", "function": {"name": "moon"}}, allowed:
        options = {"tool_choice": choice, "reasoning_budget": 3}
        replies = model.chat_many([HELLO], TOOLS, n=3, seed=1, parallel_tool_calls=False, **options)
        assert [[call.name for call in reply.tool_calls] for reply in replies] == [["moon"]] * 3
    format = {"type": "json_schema", "json_schema": {"schema": PARAMETERS | {"additionalProperties": False}}}
    assert json.loads(model.generate("a", response_format=format, seed=1).text) in ({"days": 1}, {"days": 2})
    begun = [*HELLO, {"role": "assistant", "content": '{"da'}]
    assert json.loads('{"da' + model.chat(begun, response_format=format, continue_final_message=True).content)["days"]


def test_a_grammar_is_compiled_once_for_all_choices(model, monkeypatch):
    from pymoe.chat.grammars import Grammars

    compiled, original = [], Grammars._grammar
    monkeypatch.setattr(Grammars, "_grammar", lambda *given: compiled.append(1) or original(*given))
    assert len(model.chat_many([HELLO, HELLO * 2], None, 2, n=8, response_format={"type": "json_object"})) == 16
    assert len(compiled) == 1


def test_a_last_message_is_continued(model):
    messages = [*HELLO, {"role": "assistant", "content": "The tide is"}]
    ids = model.apply_template(messages, continue_final_message=True)
    assert ids == model.tokenize("<|user|>user:Hello<|endoftext|><|user|>assistant:The tide is")
    reply = model.chat(messages, None, 9, seed=1, continue_final_message=True)
    assert reply.content == model.generate(ids, 9, seed=1).text


def test_reasoning_ends_with_its_budget(model):
    reply = model.chat(
        HELLO, None, 40, seed=1, reasoning_budget=5, chat_template_kwargs={"suffix": "<think>"}, **ENDLESS
    )
    assert model.detokenize(reply.tokens[5:]).startswith("</think>") and reply.reasoning and reply.content


def test_logprobs_are_the_models_own_whatever_a_hook_does(model):
    seen = []
    reply = model.generate(
        [5, 6], 3, logprobs=2, temperature=0, logits_processor=lambda ids, logits: seen.append(ids) or -logits
    )
    assert seen == [[5, 6, *reply.tokens[:count]] for count in range(3)]
    for row, entry in zip(model.logits(seen[-1])[1:], reply.logprobs, strict=True):
        assert (entry.id, entry.top_logprobs[0].id) == (row.argmin(), row.argmax())
        assert entry.logprob == pytest.approx(row.min() - np.log(np.exp(row).sum()), abs=1e-4)


def test_a_hook_that_would_wait_for_its_own_model_is_told(model):
    with pytest.raises(pymoe.PymoeError, match="its own model"):
        model.generate("a", 1, logits_processor=lambda *_: model.generate("b", 1))


@pytest.mark.parametrize("case", KINDS)
def test_scores_cost_one_pass_over_the_context(case):
    model, context, endings = (
        pymoe.load(model_path(case), threads=1),
        list(range(10, 310)),
        [[5], [6, 7, 8], [], [6, 9]],
    )
    scores = model.score(context, endings)
    assert model.activity.prompt_tokens < 320
    for ending, score in zip(endings, scores, strict=True):
        rows = model.logits(context + ending)[299:-1].astype(np.float64)
        assert score == pytest.approx(
            sum(row[id] - np.log(np.exp(row).sum()) for row, id in zip(rows, ending, strict=True)), abs=1e-4
        )
    assert model.score("the", [" experts"]) == model.score(model.tokenize("the"), [model.tokenize(" experts", False)])


def test_threads_share_steps(model):
    together = threading.Barrier(4)

    def generate(seed):
        stream = model.submit([[seed]], max_tokens=50, seed=seed, **ENDLESS)[0]
        together.wait()
        return stream.result()

    before = model.activity.steps
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(generate, range(4)))
    assert model.activity.steps - before < 150
    assert found == [model.generate([seed], 50, seed=seed, **ENDLESS) for seed in range(4)]


def test_closing_or_dropping_a_stream_cancels_it(model):
    with model.stream_chat(HELLO, **ENDLESS) as stream:
        next(stream)
    assert (list(stream), stream.result().finish_reason) == ([], "cancelled")
    next(model.stream("a", **ENDLESS))
    assert not model.activity.running


def test_async_calls_give_the_same_and_can_be_cancelled(model):
    async def main():
        replies = await asyncio.gather(model.achat(HELLO, None, 9, seed=1), model.agenerate("a", 9, seed=1))
        assert replies == [model.chat(HELLO, None, 9, seed=1), model.generate("a", 9, seed=1)]
        assert (
            "".join([piece.content async for piece in model.stream_chat(HELLO, None, 9, seed=1)]) == replies[0].content
        )
        assert "".join([text async for text in model.stream("a", 9, seed=1)]) == replies[1].text
        endless = asyncio.create_task(model.achat(HELLO, **ENDLESS))
        await asyncio.to_thread(wait_until, lambda: model.activity.running)
        endless.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless

    asyncio.run(main())
    wait_until(lambda: "pymoe-scheduler" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate_many("one text"),
        lambda model: model.chat_many(HELLO),
        lambda model: model.generate("a", n=2),
        lambda model: model.generate("a", tool_choice="auto"),
        lambda model: model.generate("a", logprobs=-1),
        lambda model: model.generate("a", logits_processor=3),
        lambda model: model.generate("a", logits_processor=lambda *_: [1.0]),
        lambda model: model.chat(HELLO, response_format="json"),
        lambda model: model.chat(HELLO, TOOLS, tool_choice={"function": {"name": "sun"}}),
        lambda model: model.score([], ["a"]),
        lambda model: model.score("a", "b"),
    ],
)
def test_bad_calls(model, call):
    with pytest.raises(pymoe.InputError):
        call(model)
