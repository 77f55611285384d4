"""Every field of every protocol takes effect, is refused by name, or is known to be harmless.

The names come from the SDKs' types and the server's own tables, so a new field fails here until it has a place.
"""

import logging
from typing import get_type_hints

import pytest
from anthropic import types as anthropic
from anthropic.types import beta
from live_server import CHAT, COMPLETIONS, HELLO, dictate, serving, wait_until
from openai import types as openai
from openai.types import chat, responses, shared_params

from pymoe.serve.app import PROTOCOLS
from pymoe.serve.fields import HARMLESS, UNSUPPORTED, read_fields

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"days": {"enum": [1, 2]}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FUNCTION = {"name": "tide", "parameters": SCHEMA}
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi"}]}
BODIES = {
    CHAT: {"messages": [*HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}, *HELLO]},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": [*HELLO, {"type": "reasoning", "summary": [{"text": "Hm."}]}, *HELLO]},
    MESSAGES: {"messages": [*HELLO, THOUGHT, *HELLO]},
}
PARAMETERS = {
    CHAT: [chat.completion_create_params.CompletionCreateParamsStreaming],
    COMPLETIONS: [openai.completion_create_params.CompletionCreateParamsStreaming],
    RESPONSES: [responses.response_create_params.ResponseCreateParamsStreaming],
    MESSAGES: [types.message_create_params.MessageCreateParamsStreaming for types in (anthropic, beta)],
}
HEADERS = {"betas", "user_profile_id", "workspace_id"}

#: For each field that any route reads, a value that should change what the model is asked.
CHANGES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "n", "n_cmpl"), 2),
    **dict.fromkeys(("top_k", "seed", "repeat_last_n", "top_logprobs", "reasoning_budget"), 2),
    **dict.fromkeys(("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"), 3),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"), 2),
    **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"), 0.5),
    **dict.fromkeys(("repeat_penalty", "repetition_penalty", "expert_floor", "expert_gain"), 0.5),
    **dict.fromkeys(("include_stop_str_in_output", "ignore_eos", "continue_final_message", "expert_rescale"), True),
    **dict.fromkeys(("skip_special_tokens", "cache_prompt", "enable_thinking", "add_generation_prompt"), False),
    **dict.fromkeys(("cache_salt", "stop", "instructions", "system", "suffix"), "x"),
    **dict.fromkeys(("response_format", "output_format"), FORMAT),
    **dict.fromkeys(("reasoning_effort", "verbosity"), "low"),
    **dict.fromkeys(("expert_ban", "expert_force"), {"1": [0]}),  # noqa: RUF024
    "parallel_tool_calls": False,
    **dict.fromkeys(("expert_layers", "prompt_expert_layers"), 1),
    **dict.fromkeys(("expert_bias", "expert_gains"), {"1": {"0": 0.5}}),  # noqa: RUF024
    **dict.fromkeys(("grammar", "guided_grammar"), 'root ::= "x"'),
    **dict.fromkeys(("regex", "guided_regex"), "x"),
    "guided_choice": ["x"],
    "guided_json": SCHEMA,
    "structured_outputs": {"regex": "x"},
    "return_routed_experts": True,
    "lora": False,
    "logit_bias": {"9": 5},
    "stop_sequences": ["x"],
    "dry_sequence_breakers": ["x"],
    "json_schema": SCHEMA,
    "functions": [FUNCTION],
    "function_call": "none",
    "chat_template_kwargs": {"suffix": "x"},
    "prompt_cache_options": {"prewarm": True},
    "thinking": {"type": "disabled"},
    "reasoning": {"context": "current_turn"},
    "text": {"format": FORMAT},
    "output_config": {"effort": "low"},
    "include": ["message.output_text.logprobs"],
    "truncation": "auto",
    "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    "logprobs": {COMPLETIONS: 2, None: True},
    "add_special_tokens": {COMPLETIONS: False, None: True},
    "tools": {MESSAGES: [{"name": "tide"}], None: [{"type": "function"} | FUNCTION]},
    "tool_choice": {MESSAGES: {"type": "none"}, None: "none"},
}
#: These are the input itself, or shape the response. Other tests see them work.
OTHERS = {"given", "prompt", "messages", "input", "stream", "stream_options", "echo", "model"}


@pytest.fixture(scope="module")
def live():
    with serving(defaults={"max_tokens": 1}) as live:
        yield live


@pytest.fixture
def ask(live, monkeypatch):
    """Gives what the model is asked for a request with further fields, or the words of the refusal."""
    calls, submit = [], live.model.submit
    monkeypatch.setattr(live.model, "submit", lambda **options: calls.append(options) or submit(**options))

    def ask(path, **fields):
        response = live.http.post(path, json=BODIES[path] | fields)
        assert response.status_code in (200, 400)
        if not response.is_success:
            return response.json()["error"]["message"]
        return calls[-1] | {"expert_layers": (tuple(rules := calls[-1]["expert_layers"]), vars(rules))}

    return ask


def names(*kinds):
    return {name for kind in kinds for name in get_type_hints(kind)}


@pytest.mark.parametrize("path", BODIES)
def test_every_field_of_the_sdk_has_a_place(path):
    read = read_fields(PROTOCOLS[path].body_type).keys()
    assert names(*PARAMETERS[path]) - HEADERS - read - HARMLESS - UNSUPPORTED.keys() == set()
    assert read - OTHERS - CHANGES.keys() == set()
    assert not read & (HARMLESS | UNSUPPORTED.keys()) and not HARMLESS & UNSUPPORTED.keys()


@pytest.mark.parametrize("path", BODIES)
def test_a_field_of_any_protocol_takes_effect_or_is_refused_by_name(ask, path):
    plain, refused = ask(path), set()
    for name, value in CHANGES.items():
        found = ask(
            path, **{name: value.get(path, value[None]) if isinstance(value, dict) and None in value else value}
        )
        assert found != plain, name
        if isinstance(found, str):
            assert name in found
            refused.add(name)
    own = refused & read_fields(PROTOCOLS[path].body_type).keys()
    assert own <= {"add_special_tokens", "suffix", "truncation", "context_management", "continue_final_message"}


@pytest.mark.parametrize("path", BODIES)
def test_unsupported_fields_are_refused_and_harmless_ones_change_nothing(ask, path):
    for name in (*UNSUPPORTED, "expert_layer"):
        assert ask(path, **{name: 3}).startswith(f"{name} is 3")
    off = {"xtc_probability": 0, "typical_p": 1.0, "top_n_sigma": -1, "grammar": "", "n": 1, "logprobs": False}
    off |= {"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "tools": []}
    off |= {"logprobs": None} if path == COMPLETIONS else {}
    found = ask(path, **dict.fromkeys(HARMLESS, "x"), **off)
    assert found | {"logprobs": None, "tools": None} == ask(path) | {"logprobs": None, "tools": None}


def test_every_nested_setting_of_the_sdks_has_a_place(ask):
    """Those that are None here cannot change the answer."""
    thinking = [beta.BetaThinkingConfigEnabledParam, beta.BetaThinkingConfigAdaptiveParam]
    groups = [
        (
            (RESPONSES, "reasoning", {}, [shared_params.Reasoning]),
            {"effort": "low", "context": "current_turn", "mode": "pro", "experimental": {"persistent": {}}}
            | dict.fromkeys(("summary", "generate_summary")),
        ),
        ((RESPONSES, "text", {}, [responses.ResponseTextConfigParam]), {"format": FORMAT, "verbosity": "high"}),
        (
            (RESPONSES, "prompt_cache_options", {}, [responses.response_create_params.PromptCacheOptions]),
            {"prewarm": True} | dict.fromkeys(("mode", "ttl", "comparison_response_id")),
        ),
        (
            (MESSAGES, "output_config", {}, [beta.BetaOutputConfigParam]),
            {"effort": "low", "format": FORMAT, "task_budget": {"total": 9}},
        ),
        (
            (MESSAGES, "thinking", {"type": "enabled"}, thinking),
            {"type": "between_tools", "budget_tokens": 9, "block_binding": None, "display": None},
        ),
    ]
    for (path, group, base, kinds), changes in groups:
        assert names(*kinds) == changes.keys()
        for name, value in changes.items():
            found = ask(path, **{group: base | {name: value}})
            assert (found == ask(path, **{group: base})) == (value is None)
            assert isinstance(found, dict) or f"{group}.{name}" in found


def test_two_names_of_one_setting(ask):
    assert "disagree" in ask(CHAT, reasoning_effort="low", reasoning={"effort": "high"})
    assert "disagree" in ask(MESSAGES, output_config={"format": FORMAT}, response_format={"type": "json_object"})
    assert ask(MESSAGES, stop="a", stop_sequences=["b"])["stop"] == ["b", "a"]
    limits = {"max_completion_tokens": 2, "max_tokens": 3, "max_output_tokens": 4}
    assert [ask(path, **limits)["max_tokens"] for path in (CHAT, MESSAGES, RESPONSES)] == [2, 3, 4]


@pytest.mark.parametrize("path", BODIES)
def test_stop_strings_work_on_every_route(live, monkeypatch, path):
    dictate(monkeypatch, live.model, "one two three")
    body = BODIES[path] | {"max_tokens": 30, "stop": ["two"]}
    assert '"one "' in live.http.post(path, json=body).text
    assert '"one two"' in live.http.post(path, json=body | {"include_stop_str_in_output": True}).text


def test_offsets_count_the_control_tokens_that_are_shown(live, monkeypatch):
    dictate(monkeypatch, live.model, "x<|user|>y")
    for skips, text in (True, "xy"), (False, "x<|user|>y"):
        body = {"prompt": "a", "max_tokens": 9, "logprobs": 0, "skip_special_tokens": skips}
        [choice] = live.http.post(COMPLETIONS, json=body).json()["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, [0, 1, len(text) - 1, len(text)])


def test_the_routes_that_only_count_refuse_alike(live):
    for path in "/apply-template", "/v1/messages/count_tokens":
        assert "chat_template is" in live.http.post(path, json={"messages": HELLO, "chat_template": "x"}).text
    assert "with_pieces is" in live.http.post("/tokenize", json={"content": "a", "with_pieces": True}).text


def test_the_log_names_an_unknown_field(ask, caplog):
    with caplog.at_level(logging.INFO):
        assert ask(CHAT, **{"temprature\n": 2, "user": "me"}) == ask(CHAT)
        wait_until(lambda: "; ignored temprature%0A\n" in caplog.text)
