import json
import re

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

from pymoe.chat.grammars import Grammars
from pymoe.chat.template import ChatTemplate
from pymoe.errors import InputError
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
STOP, ANY = 256, {"type": "object"}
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
    return template, Grammars(tokenizer), template.render([{"role": "user", "content": "?"}])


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

    def allows(text, tools=TOOLS):
        return accepts(grammars.required_call(prompt, tools, parallel=True), tokenizer.encode(text))

    assert allows(text) and allows(text.replace("Oban", "a <b> </b> é"))
    assert parsed(template, prompt, TOOLS, text + "<|call|>").tool_calls[0] == TIDE
    assert not any(map(allows, ["", "No.", text[:-1], text.replace("2", "x"), text.replace("port", "part")]))
    assert not allows(text, TOOLS[1:])


@pytest.mark.parametrize("signs", SAMPLES)
def test_any_allowed_reply_parses_as_a_valid_call(signs):
    template, grammars, prompt = prepare(signs)
    for seed in range(4):
        text = random_reply(grammars.required_call(prompt, [PLAN]), template.tokenizer, seed)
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
    assert accepts(grammars.json(ANY, prompt), encode(before + ARGUMENTS))
    assert not accepts(grammars.json(ANY, prompt), encode(before + "[]"))
    assert accepts(grammars.json(ANY, prompt), encode(ARGUMENTS)) == (not before)
    assert parsed(template, prompt, None, before + ARGUMENTS).content == ARGUMENTS


def test_an_answer_may_be_indented_but_not_padded():
    grammars, encode = prepare("")[1], TOKENIZERS["control"].encode
    assert accepts(grammars.json(ANY), encode(json.dumps({"a": [1, {"b": 2}]}, indent=4)))
    assert not any(accepts(grammars.json(ANY), encode(f"{{{gap}}}")) for gap in ("\n\n", "  ", "\n" + " " * 50))


@pytest.mark.parametrize("signs", SAMPLES)
def test_with_tools_a_call_may_replace_the_json(signs):
    template, grammars, prompt = prepare(signs)
    for text in (SAMPLES[signs], FINAL + ARGUMENTS if "<|channel|>" in signs else ARGUMENTS):
        assert accepts(grammars.json(ANY, prompt, TOOLS, parallel=True), template.tokenizer.encode(text))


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
    ("signs", "tools", "message"), [("", TOOLS, "no known format"), ("<tool_call>", [], "no tools")]
)
def test_a_call_that_cannot_be_required(signs, tools, message):
    _, grammars, prompt = prepare(signs)
    with pytest.raises(InputError, match=message):
        grammars.required_call(prompt, tools)


def follows(constraint, ids):
    """Whether it lets the ids through, and how many of them met a mask."""
    masked = 0
    for token in [*ids, STOP]:
        allowed = constraint.allowed()
        masked += allowed is not None
        if not (constraint.admits(token) and (allowed is None or allowed[token])):
            return False, masked
        constraint.accept(token)
    return True, masked


@pytest.mark.parametrize("vocabulary", TOKENIZERS)
@pytest.mark.parametrize("signs", SAMPLES)
def test_text_is_free_until_it_opens_a_call(signs, vocabulary):
    tokenizer, text = TOKENIZERS[vocabulary], SAMPLES[signs]
    _, grammars, prompt = prepare(signs, tokenizer)
    compiled = grammars.optional_calls(prompt, TOOLS, parallel=True)
    assert follows(compiled.copy(), tokenizer.encode('No {"name": 1} <b>')) == (True, 0)
    assert follows(compiled.copy(), tokenizer.encode(text))[0]
    for broken in text[:-1], text.replace("2", "x"), text.replace("port", "part"):
        assert not follows(compiled.copy(), tokenizer.encode(broken))[0]


def test_a_call_that_is_only_mentioned_in_reasoning_opens_nothing():
    template, grammars, prompt = prepare("<tool_call> <think>", prompt="<think>")
    ids = template.tokenizer.encode("I could write <tool_call> here.</think>No.")
    assert follows(grammars.optional_calls(prompt, TOOLS), ids) == (True, 0)


def test_a_token_may_not_run_past_an_opening_into_a_broken_call():
    tokenizer = Tokenizer(byte_level(["<|call|>"], [">[", ">!"]))
    _, grammars, prompt = prepare("<|start_of_role|><|tool_call|>", tokenizer)
    constraint = grammars.optional_calls(prompt, TOOLS)
    for token in tokenizer.encode("<tool_call"):
        constraint.accept(token)
    assert [constraint.admits(*tokenizer.encode(text)) for text in (">[", ">!", ">", "x")] == [True, False, True, True]


AWKWARD = [
    {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    {"type": "string", "format": "file-path"},
    {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
    {"oneOf": [{"type": "object", "properties": {key: {"type": "string"}}} for key in "ab"]},
]


@pytest.mark.parametrize("schema", AWKWARD)
def test_what_cannot_be_enforced_is_left_out_unless_the_tool_is_strict(schema):
    template, grammars, prompt = prepare("<tool_call>")
    loose = tool("tide", ["days"], days={"type": "integer"}, odd=schema)
    for days, fits in ("2", True), ('"2"', False):
        ids = template.tokenizer.encode(f'<tool_call>{{"name": "tide", "arguments": {{"days": {days}}}}}</tool_call>')
        assert accepts(grammars.required_call(prompt, [loose]), ids) == fits
    with pytest.raises(InputError, match=r"cannot be enforced: .*[^:]$"):
        grammars.required_call(prompt, [{"function": loose["function"] | {"strict": True}}])


def linked(count, targets):
    def definition(number):
        return {
            "type": "object",
            "properties": {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in targets(number) if n < count},
        }

    return {"$ref": "#/$defs/d0", "$defs": {f"d{number}": definition(number) for number in range(count)}}


def test_references_count_toward_a_schemas_depth():
    grammars = prepare("")[1]
    for deep in linked(1000, lambda n: [n + 1]), linked(1500, lambda n: [(n * 7 + 1) % 1500, (n + 1) % 1500]):
        with pytest.raises(InputError, match="through its references"):
            grammars.json(deep)
    for wide in linked(300, lambda n: [n + 1]), linked(2000, lambda n: [2 * n + 1, 2 * n + 2]):
        assert grammars.json(wide).allowed()[ord("{")]
