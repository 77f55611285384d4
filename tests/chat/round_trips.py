"""The rule for every template: the calls that it writes pass the grammars, and parse back equal."""

from reply_cases import tool

from pymoe.chat.grammars import Grammars
from pymoe.results import ToolCall

TEXT = {"type": "string"}
STEP = {"type": "object", "properties": {"done": {"type": "boolean"}, "what": TEXT}, "required": ["what"]}
TOOLS = [
    tool(
        "read",
        ["path"],
        path=TEXT,
        offset={"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        scale={"type": "number", "minimum": 0, "maximum": 3.4028235e38},
        mode={"type": "string", "enum": ["fast", "1"]},
        loud={"type": "boolean"},
        steps={"type": "array", "items": STEP},
        env={"type": "object", "additionalProperties": TEXT},
    ),
    tool("read_all"),
    tool("mcp__a.b-c", ["pin"], pin={"type": "string", "pattern": "^[0-9]{4}$"}),
]
CALLS = [
    ToolCall("read", {"scale": 1e-05, "loud": True, "path": "12", "offset": 2**62, "mode": "1"}),
    ToolCall("read_all", {}),
    ToolCall("read", {"steps": [{"what": "a b", "done": False}, {"what": ""}], "path": 'é <b>\n  it\'s "so" 🌊'}),
    ToolCall("mcp__a.b-c", {"pin": "0123"}),
    ToolCall("read", {"path": "", "env": {"A_B": "true"}, "steps": []}),
]
QUESTION = [{"role": "user", "content": "Mkquestion"}]


def with_calls(calls):
    listed = [
        {"id": f"call{n:05}", "function": {"name": c.name, "arguments": c.arguments}} for n, c in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Mkresult"} for call in listed]
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": listed}, *results]


def first_masked(constraint, ids):
    """The index of the first token that it does not let through."""
    for index, token in enumerate(ids):
        allowed = constraint.allowed()
        if not (constraint.admits(token) and (allowed is None or allowed[token])):
            return index
        constraint.accept(token)
    return None


def check_reply(template, text, calls, tools=TOOLS):
    """`text` follows the prompt, and ends before the token that ends generation."""
    prompt, tokenizer, grammars = template.render(QUESTION, tools), template.tokenizer, Grammars(template.tokenizer)
    ids = [*tokenizer.encode(text, add_special=False), min(tokenizer.stop_ids)]
    for make in grammars.required_call, grammars.optional_calls:
        masked = first_masked(make(prompt, tools, parallel=True), ids)
        assert masked is None, f"{make.__name__} masks the end of {tokenizer.decode(ids[: masked + 1], special=True)!r}"
    assert first_masked(grammars.optional_calls(prompt, tools, parallel=True), [*ids[:-1], *b"?!", ids[-1]]) is not None
    parser = template.reply_parser(prompt, tools)
    for start in range(0, len(text), 3):
        parser.push(text[start : start + 3])
    parser.finish()
    assert (parser.reply.content, parser.reply.tool_calls) == ("", list(calls))
