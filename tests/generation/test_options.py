"""Every option of every generating call, and every attribute, takes effect or is refused."""

import asyncio
from dataclasses import fields

import pytest
from adapters import random_factors, write_adapter
from golden_models import model_path
from live_server import TEMPLATE, dictate

import pymoe
from pymoe.generation.request import Request
from pymoe.generation.sampler import Sampling

TEXT = "so so so so so so so so"
MESSAGES = [{"role": "user", "content": TEXT}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
CALL = '<tool_call>{"name": "tide", "arguments": {}}</tool_call>'
CALLS = {
    "generate": lambda model, **options: [model.generate(TEXT, **options)],
    "stream": lambda model, **options: [model.stream(TEXT, **options).result()],
    "generate_many": lambda model, **options: model.generate_many([TEXT], **options),
    "agenerate": lambda model, **options: [asyncio.run(model.agenerate(TEXT, **options))],
    "submit": lambda model, **options: model.submit([TEXT], **options),
    "session": lambda model, **options: [model.session().generate(TEXT, **options)],
    "chat": lambda model, **options: [model.chat(MESSAGES, **options)],
    "stream_chat": lambda model, **options: [model.stream_chat(MESSAGES, **options)],
    "chat_many": lambda model, **options: model.chat_many([MESSAGES], **options),
    "achat": lambda model, **options: [asyncio.run(model.achat(MESSAGES, **options))],
}
USUAL = {"max_tokens": 12, "seed": 1, "temperature": 3, "min_p": 0, "draft": "off"}


def saying(text, lead=1000):
    """Options under which the model leans towards the text, and then towards its end."""
    return {"script": (text, lead), "temperature": 0, "max_tokens": 150}


LOOP = saying("ab" * 9, 1)
DRY = LOOP | {"dry_multiplier": 0.3}
#: For each option: a value, and the other options under which it must show.
EFFECTS = {
    "max_tokens": (3, {}),
    "n": (2, {}),
    "stop": ("b", LOOP),
    "include_stop_str_in_output": (True, LOOP | {"stop": "b"}),
    "skip_special_tokens": ("the other", saying("a<|user|>b")),
    "ignore_eos": (True, saying("a") | {"max_tokens": 4}),
    "response_format": ({"type": "json_object"}, {}),
    "regex": ("[0-9]+", {}),
    "grammar": ("root ::= [0-9]+", {}),
    "lora": ("a", {"logprobs": True}),
    "logprobs": (True, {}),
    "top_logprobs": (2, {"logprobs": True}),
    "score_from": (1, {}),
    "logits_processor": (lambda ids, logits: -logits, {}),
    "draft": ("context", saying("abcdefgh" * 5)),
    "cache_prompt": (False, {}),
    "cache_salt": ("new", {}),
    "expert_layers": (1, {"logprobs": True}),
    "prompt_expert_layers": (1, {"logprobs": True}),
    "add": ({"blk.0.out": [1] * 64}, {"logprobs": True}),
    "replace": ({"blk.0.out": [1] * 64}, {"logprobs": True}),
    "replay": ("one expert for each of the prompt's tokens", {"logprobs": True}),
    "return_routed_experts": (True, {}),
    "tools": (TOOLS, {}),
    "tool_choice": ("none", {"tools": TOOLS}),
    "parallel_tool_calls": (False, saying(f"{CALL}\n{CALL}") | {"tools": TOOLS}),
    "enable_thinking": (True, {}),
    "reasoning_effort": ("low", {}),
    "reasoning_budget": (2, saying("<think>Let me see.</think>No.")),
    "chat_template_kwargs": ({"suffix": "!"}, {}),
    "continue_final_message": (True, {}),
    "temperature": (0, {}),
    "top_k": (2, {}),
    "top_p": (0.01, {}),
    "min_p": (1, {}),
    "repeat_penalty": (100, LOOP),
    "repeat_last_n": (0, LOOP | {"repeat_penalty": 100}),
    "presence_penalty": (2, LOOP),
    "frequency_penalty": (2, LOOP),
    "logit_bias": ({7: 100}, {}),
    "seed": (2, {}),
    "dry_multiplier": (2, LOOP),
    "dry_base": (1, DRY),
    "dry_allowed_length": (99, DRY),
    "dry_penalty_last_n": (2, DRY),
    "dry_sequence_breakers": (["b"], DRY),
}
#: A session has no part in the prefix cache, so it obeys these whatever they say.
ALWAYS_OBEYED = {("session", "cache_prompt"), ("session", "cache_salt")}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = TEMPLATE.replace("<tool_call>", "{{ '\\n' if not loop.first }}<tool_call>")
    template += "{{ 'think' if enable_thinking }}{{ reasoning_effort or '' }}"
    path = model_path("qwen3moe")
    adapter = write_adapter(tmp_path_factory.mktemp("adapter") / "a.gguf", path, random_factors(path))
    return pymoe.load(path, threads=1, chat_template=template, lora={"a": adapter})


def outcome(model, call, options):
    """All that a caller can see of the replies, but for their times."""
    text, lead = options.pop("script", ("", 0))
    script = iter([*model.tokenize(text, add_special=False), model.tokenizer.eos_id])

    def lean(ids, logits):
        logits[:] = 1
        logits[next(script, 9)] += lead

    seen = []
    for given in CALLS[call](model, **options | ({"logits_processor": lean} if text else {})):
        reply, is_stream = (given.result(), True) if isinstance(given, pymoe.Stream) else (given, False)
        facts = reply, reply.tokens, reply.prompt_tokens, reply.logprobs, reply.usage, reply.timings.drafted_tokens > 0
        seen.append((*facts, list(reply.experts), is_stream and given.prompt_logprobs))
    return seen


def test_the_table_has_every_option():
    assert {field.name for kind in (Request, Sampling) for field in fields(kind)} - {"sampling"} <= EFFECTS.keys()


@pytest.mark.parametrize("name", EFFECTS)
def test_an_option_takes_effect_or_is_refused_by_name(model, name):
    (value, others), obeying = EFFECTS[name], []
    for call in CALLS:
        prompt = model.apply_template(MESSAGES) if "chat" in call else model.tokenize(TEXT)
        own = {"skip_special_tokens": "chat" in call, "cache_salt": call, "replay": {0: [[1]] * len(prompt)}}
        value = own.get(name, value)
        try:
            outcome(model, call, USUAL | others | {"max_tokens": 1})  # to fill the prefix cache
            changed = outcome(model, call, USUAL | others | {name: value})
        except pymoe.InputError as error:
            assert any(each in str(error) for each in (name, *others)), call
            obeying += ["assistant" in str(error)] * (name == "continue_final_message")
            continue
        assert (changed != outcome(model, call, USUAL | others)) != ((call, name) in ALWAYS_OBEYED), call
        obeying.append(True)
    assert any(obeying)


@pytest.mark.parametrize("call", CALLS)
def test_an_unknown_option_is_refused(model, call):
    with pytest.raises(pymoe.InputError, match="'temprature' is not"):
        outcome(model, call, {"temprature": 0})


def test_an_assignment_takes_effect_or_is_refused():
    model = pymoe.load(model_path("qwen3moe"), threads=1)
    settable = {"Model.schedule", "Model.ctx_size", "Session.schedule", "Session.ctx_size"}
    for owner in model.session(), model.submit(["a"])[0], model:
        for name in [name for name in dir(owner) if not name.startswith("_")] + ["temperature"]:
            if f"{type(owner).__name__}.{name}" not in settable and not callable(getattr(owner, name, None)):
                with pytest.raises(AttributeError, match=name):
                    setattr(owner, name, 1)
    session, model.ctx_size, session.ctx_size = (session := model.session()), 5, 2
    assert len(model.generate([1, 2], ignore_eos=True).tokens) == 3
    with pytest.raises(pymoe.ContextError):
        session.eval([1, 2, 3])


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_count_the_whole_reply_and_never_the_prompt(model, penalty):
    def prefer(ids, logits):
        logits[:] = -logits.size
        logits[20:120] = [-0.001 * place for place in range(100)]

    reply = model.generate([20, 21], 100, temperature=0, logits_processor=prefer, **{penalty: 1})
    assert reply.tokens == list(range(20, 120))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "<think>Hm.</think>Yes.And?"),
        ({"skip_special_tokens": False}, "<think>Hm.</think>Yes.<|user|>And?"),
        ({"stop": "<|user|>"}, "<think>Hm.</think>Yes."),
        ({"stop": ".<|user|>A"}, "<think>Hm.</think>Yes"),
        ({"stop": "<|user|>", "include_stop_str_in_output": True}, "<think>Hm.</think>Yes.<|user|>"),
        ({"stop": "<|user|>B"}, "<think>Hm.</think>Yes.And?"),
    ],
)
def test_a_raw_completion_keeps_markers_and_stops_on_control_tokens(model, monkeypatch, options, text):
    dictate(monkeypatch, model, "<think>Hm.</think>Yes.<|user|>And?")
    assert model.generate("a", **options).text == "".join(model.stream("a", **options)) == text
