import json
import re
import sys

import numpy as np
import pytest
from reply_cases import (
    ARGUMENTS,
    BEAM_CALL,
    BELL_OBJECT,
    DSML,
    FINAL,
    FUNCTION,
    GEMMA_CALL,
    GLM_CALL,
    NEXT,
    OBJECT,
    TIDE,
    TOOLS,
    V3_CALL,
    V31_CALL,
    tool,
)
from vocabularies import byte_level, sentencepiece

from pymoe.errors import InputError, PymoeError
from pymoe.text.grammars import Grammars
from pymoe.text.template import ChatTemplate
from pymoe.text.tokenizer import Tokenizer

ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
# The signs of a format in its template, and a reply that calls TIDE.
SAMPLES = {
    "<|channel|><|constrain|>xml rfl:parameter": ANALYSIS + BEAM_CALL + NEXT + BEAM_CALL,
    "<|channel|>": f"{ANALYSIS}<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}",
    "<|tool_call>call: <|channel>thought": f"<|channel>thought\nHm.<channel|>{GEMMA_CALL}{GEMMA_CALL}",
    "<tool_call> <think>": f"<think>\nHm.\n</think>\n\n<tool_call>\n{OBJECT}\n</tool_call>",
    "<tool_call><function=<parameter=": f"<tool_call>\n{FUNCTION}\n</tool_call>",
    "<arg_key></arg_key>\n<arg_value> <think>": f"\n<think></think>\n{GLM_CALL}\n{GLM_CALL}",
    "<arg_key></arg_key><arg_value>": GLM_CALL.replace("\n", ""),
    "<｜tool▁calls▁begin｜>": f"<｜tool▁calls▁begin｜>{V31_CALL}<｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜>```json": f"<｜tool▁calls▁begin｜>{V3_CALL}<｜tool▁calls▁end｜>",
    "｜DSML｜function_calls": "\n\n" + DSML,
    "<|start_of_role|><|tool_call|>": f"<|tool_call|>[{OBJECT}, {BELL_OBJECT}]",
    "<|start_header_id|>ipython": OBJECT.replace("arguments", "parameters"),
}
MARKERS = sorted(
    set(re.findall(r"<[|｜][^<>]*[^D]>|<\w+\|>|</?think>|</?tool_call>|</?arg_\w+>", "".join(SAMPLES.values())))
)
MARKERS = [marker for marker in MARKERS if "DSML" not in marker] + ["｜DSML｜"]
TOKENIZERS = {
    "control": Tokenizer(byte_level(["<|call|>", "<|return|>", *MARKERS])),
    "user-defined": Tokenizer(byte_level(["<|call|>", "<|return|>"], MARKERS)),
    "spelt-out": Tokenizer(byte_level(["<|call|>"])),
}
STOP = 256
PLAN = tool(
    "plan",
    ["mode", "size", "steps"],
    mode={"enum": ["fast", "slow"]},
    size={"type": "integer", "minimum": 3, "maximum": 5},
    steps={"type": "array", "items": {"$ref": "#/$defs/Step"}},
    loud={"type": ["boolean", "null"]},
)
PLAN["function"]["parameters"]["$defs"] = {
    "Step": {"type": "object", "properties": {"up": {"type": "boolean"}}, "additionalProperties": False}
}


def prepare(signs, tokenizer=TOKENIZERS["control"], prompt=""):
    template = ChatTemplate({}, tokenizer, f"{{# {signs} #}}{prompt}")
    return template, Grammars(template), template.render([{"role": "user", "content": "?"}])


def accepts(grammar, ids):
    for token in [*ids, STOP]:
        if not grammar.allowed()[token]:
            return False
        grammar.accept(token)
    return True


def random_reply(grammar, tokenizer, seed):
    """Draws evenly among the allowed tokens."""
    rng, ids = np.random.default_rng(seed), []
    while not tokenizer.stop_ids & set(ids[-1:]):
        ids.append(int(rng.choice(np.flatnonzero(grammar.allowed()))))
        grammar.accept(ids[-1])
    return tokenizer.decode(ids, special=True)


def parsed(template, prompt, tools, text):
    parser = template.reply_parser(prompt, tools)
    parser.push(text)
    parser.finish()
    return parser.reply


@pytest.mark.parametrize("vocabulary", TOKENIZERS)
@pytest.mark.parametrize("signs", SAMPLES)
def test_a_required_call_is_what_the_model_would_write_and_nothing_less(signs, vocabulary):
    tokenizer, text = TOKENIZERS[vocabulary], SAMPLES[signs]
    template, grammars, prompt = prepare(signs, tokenizer)

    def allows(text, **options):
        return accepts(grammars.tool_call(prompt, TOOLS, parallel=True, **options), tokenizer.encode(text))

    assert allows(text) and allows(text.replace("Oban", "a <b> </b> é"))
    assert parsed(template, prompt, TOOLS, text + "<|call|>").tool_calls[0] == TIDE
    assert not any(map(allows, ["", "No.", text[:-1], text.replace("2", "x"), text.replace("port", "part")]))
    assert not allows(text, name="tide-bell")


@pytest.mark.parametrize("signs", SAMPLES)
def test_any_allowed_reply_parses_as_a_valid_call(signs):
    template, grammars, prompt = prepare(signs)
    for seed in range(4):
        text = random_reply(grammars.tool_call(prompt, [*TOOLS, PLAN], "plan"), template.tokenizer, seed)
        reply = parsed(template, prompt, [PLAN], text)
        (call,) = reply.tool_calls
        assert (reply.content, call.name) == ("", "plan")
        assert call.arguments.pop("mode") in ("fast", "slow") and call.arguments.pop("size") in (3, 4, 5)
        assert all(step in ({}, {"up": True}, {"up": False}) for step in call.arguments.pop("steps"))
        assert call.arguments in ({}, {"loud": True}, {"loud": False}, {"loud": None})


@pytest.mark.parametrize(
    ("signs", "opened", "before"),
    [("", "", ""), ("<think>", "<think>", "Hm.</think>\n\n"), ("<|channel|>", "", ANALYSIS + FINAL)],
)
def test_json_follows_the_reasoning(signs, opened, before):
    template, grammars, prompt = prepare(signs, prompt=opened)
    encode = template.tokenizer.encode
    assert accepts(grammars.json(None, prompt), encode(before + ARGUMENTS))
    assert not accepts(grammars.json(None, prompt), encode(before + "[]"))
    assert accepts(grammars.json(None, prompt), encode(ARGUMENTS)) == (not before)
    assert parsed(template, prompt, None, before + ARGUMENTS).content == ARGUMENTS


def test_an_answer_may_be_indented_but_not_padded():
    grammars, encode = prepare("")[1], TOKENIZERS["control"].encode
    assert accepts(grammars.json(), encode(json.dumps({"a": [1, {"b": 2}]}, indent=4)))
    assert not any(accepts(grammars.json(), encode(f"{{{gap}}}")) for gap in ("\n\n", "  ", "\n" + " " * 50))


@pytest.mark.parametrize("signs", SAMPLES)
def test_with_tools_a_call_may_replace_the_json(signs):
    template, grammars, prompt = prepare(signs)
    for text in (SAMPLES[signs], FINAL + ARGUMENTS if "<|channel|>" in signs else ARGUMENTS):
        assert accepts(grammars.json(None, prompt, TOOLS, parallel=True), template.tokenizer.encode(text))


def test_a_schema_holds_on_a_sentencepiece_vocabulary():
    tokenizer = Tokenizer(sentencepiece(["▁", "a", "b", "ab", "▁a"]))
    schema = {
        "type": "object",
        "properties": {"ab": {"enum": ["b a"]}},
        "required": ["ab"],
        "additionalProperties": False,
    }
    text = random_reply(prepare("", tokenizer)[1].json(schema), tokenizer, 0)
    assert json.loads(text.removesuffix("</s>")) == {"ab": "b a"}


def test_no_control_token_gets_into_a_string():
    grammar = prepare("")[1].json({"type": "string"})
    grammar.accept(ord('"'))
    assert grammar.allowed()[ord("<")] and not grammar.allowed()[256:].any()


@pytest.mark.parametrize("schema", [3, {"type": "colour"}, {"$ref": "#/none"}, {"minimum": float("nan")}, False])
def test_a_bad_schema_gets_one_line(schema, capfd):
    with pytest.raises(InputError, match=r"^[^\n]*schema[^\n]*$"):
        prepare("")[1].json(schema).allowed()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("signs", "tools", "name", "message"),
    [("", TOOLS, None, "no known format"), ("<tool_call>", [], None, "no tools"), ("<tool_call>", TOOLS, "x", "'x'")],
)
def test_a_call_that_cannot_be_required(signs, tools, name, message):
    _, grammars, prompt = prepare(signs)
    with pytest.raises(InputError, match=message):
        grammars.tool_call(prompt, tools, name)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(PymoeError, match=r"pymoe-runtime\[serve\]"):
        prepare("")[1].json()
