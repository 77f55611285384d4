"""Learning a model's markup from its template: turns of known words are rendered, and it lies between them."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pymoe.chat.format import Format
from pymoe.chat.layouts import ID, NUMBER, JsonObjects, Layout, TaggedArguments, is_tag, pieces, tags
from pymoe.chat.messages import Message
from pymoe.errors import InputError
from pymoe.results import Reply, ToolCall
from pymoe.text.tokenizer import STOP_TEXTS, Tokenizer

Render = Callable[[list[Message], dict[str, Any]], str]

_QUESTION, _THOUGHT, _ANSWER, _NEXT_QUESTION = "Zq0x", "Zq1x", "Zq2x", "Zq3x"
_SHOWN = [ToolCall("Zq4x", {"Zq5x": "Zq6x", "Zq7x": 7654321}), ToolCall("Zq8x", {"Zq9x": "Zq10x"})]
#: A layout is taken only if it reads these back.
_CHECKED = [ToolCall("Zq11x", {"list": [1, "a"], "text": "a b", "flag": True}), ToolCall("Zq12x", {})]
_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array"}
_PROPERTIES = {
    key: {"type": _TYPES[type(value)], "description": ""}
    for call in (*_SHOWN, *_CHECKED)
    for key, value in call.arguments.items()
}
_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": _PROPERTIES, "required": []}}
_TOOLS = [{"type": "function", "function": {"name": call.name, **_FUNCTION}} for call in (*_SHOWN, *_CHECKED)]
_LONGEST_MARKUP = 200

_GAP = rf"(.{{0,{_LONGEST_MARKUP}}}?)"
_ARGUMENTS = r'\{"Zq5x": ?"Zq6x", ?"Zq7x": ?7654321\}', r'\{"Zq9x": ?"Zq10x"\}'
_OBJECT = r'\{"name": ?"%s", ?"(?:arguments|parameters)": ?%s(?:, ?"id": ?"\S+?")?\}'
#: The bodies of the two calls that are shown, as each kind of layout writes them.
_BODIES: dict[type[Layout], tuple[str, str]] = {
    JsonObjects: (_OBJECT % ("Zq4x", _ARGUMENTS[0]), _OBJECT % ("Zq8x", _ARGUMENTS[1])),
    Layout: (f"Zq4x{_GAP}{_ARGUMENTS[0]}", f"Zq8x.*?{_ARGUMENTS[1]}"),
    TaggedArguments: (_GAP.join(["Zq4x", "Zq5x", "Zq6x", "Zq7x", "7654321"]), "Zq8x.*?Zq10x"),
}


def with_learned_tags(format: Format, render: Render) -> Format:
    """`format` with the tags that the template writes around reasoning, and around the answer that follows it."""
    turn = {"role": "assistant", "reasoning_content": _THOUGHT, "content": _ANSWER}
    variables = {"add_generation_prompt": False, "enable_thinking": True, "thinking": True}
    try:
        text = render([{"role": "user", "content": _QUESTION}, turn], variables)
    except InputError:
        return format
    if found := re.search(rf"<([^<>\s]{{1,64}})>\s*{_THOUGHT}\s*</\1>", text):
        format = replace(format, thinking=(f"<{found[1]}>", f"</{found[1]}>"), may_think=True)
    wrapped = rf"\s*<([^<>\s]{{1,64}})>\s*{_ANSWER}\s*</\1>"
    if format.thinking and (found := re.search(re.escape(format.thinking[1]) + wrapped, text)):
        format = replace(format, answer_tags=(f"<{found[1]}>", f"</{found[1]}>"))
    return format


def learned_layout(format: Format, render: Render, tokenizer: Tokenizer) -> Layout | None:
    """The layout in which the template writes calls, if it is of a known kind and opens with a marker."""
    stops = {*STOP_TEXTS, *(tokenizer.decode([token], special=True) for token in tokenizer.stop_ids)} - {""}
    # A question after the turn shows where that ends, but some templates want the calls' results first.
    for after in [{"role": "user", "content": _NEXT_QUESTION}], []:
        with suppress(InputError):
            turns = [{"content": _ANSWER}, *map(_calling, (_SHOWN, _CHECKED))]
            answered, *called = (_rendered_turn(render, turn, after) for turn in turns)
            shown, checked = (_calls_alone(text, answered, format, stops) for text in called)
            layout = _layout(re.sub(r'(?<=[:"=])\d\b', NUMBER, re.sub(r"call0000\d", ID, shown)), tokenizer)
            if layout and layout.marker in answered:  # its first tag alone does not tell a call from an answer
                layout = replace(layout, opening=layout.opening + layout.before_call, before_call="")
            if layout and re.match(r"[<\[].", layout.marker) and layout.marker not in answered:
                parser = replace(format, layouts=(layout,)).parser(_TOOLS)
                parser.push(checked)
                parser.finish()
                if parser.reply == Reply("", "", _CHECKED if "Zq8x" in shown else _CHECKED[:1]):
                    return layout
    return None


def _calling(calls: Sequence[ToolCall]) -> Message:
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    listed = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"content": "", "tool_calls": listed}


def _rendered_turn(render: Render, turn: Message, after: list[Message]) -> str:
    messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant"} | turn, *after]
    text = render(messages, {"tools": _TOOLS, "add_generation_prompt": False})
    return text.rpartition(_QUESTION)[2].partition(_NEXT_QUESTION)[0][: 32 * _LONGEST_MARKUP]


def _calls_alone(text: str, answered: str, format: Format, stops: Collection[str]) -> str:
    """The turn with calls, without the start and the end that it shares with the turn with an answer."""
    head, _, tail = answered.partition(_ANSWER)
    text = text.removeprefix(head if text.startswith(head) else _shared_start(head, text))
    text = text.removesuffix(tail if text.endswith(tail) else _shared_end(tail, text))
    text = text.rpartition(format.thinking[1])[2] if format.thinking else text
    return re.split("|".join(map(re.escape, stops)), text)[0].strip()


def _layout(text: str, tokenizer: Tokenizer) -> Layout | None:
    for kind, (first, second) in _BODIES.items():
        if not (found := re.match(_GAP + first, text, re.DOTALL)):
            continue
        start, *inner = found.groups()
        rest = text[found.end() :]
        both = re.fullmatch(_GAP + second + _GAP, rest, re.DOTALL)
        between, end = both.groups() if both else (rest + start, rest)  # a template may write one call a turn
        fields: dict[str, Any] = {}
        if kind is JsonObjects:
            fields = {"arguments_key": "parameters" if '"parameters"' in text else "arguments"}
            fields |= {"may_have_id": '"id"' in text}
            if start.rstrip().endswith("[") and end.lstrip().startswith("]"):
                start, end = start.rstrip()[:-1], end.lstrip()[1:]
                between, fields["is_list"] = end + start, True
        elif kind is Layout:
            fields = {"after_name": inner[0]}
        elif fields := _argument_markup(inner, between, end, tokenizer):
            between, end = (markup.removeprefix(fields["after_value"]) for markup in (between, end))
        else:
            return None
        before_call = _shared_end(start, between)
        between = between.removesuffix(before_call)
        after_call = _shared_start(between, end)
        separator = between.removeprefix(after_call) + before_call.removesuffix(before_call.lstrip())
        frame: dict[str, Any] = {
            "opening": start.removesuffix(before_call.lstrip()),
            "closing": end.removeprefix(after_call),
        }
        return kind(before_call.lstrip(), after_call=after_call, separator=separator, **frame, **fields)
    return None


def _argument_markup(inner: list[str], between: str, end: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """The fields of `TaggedArguments`, from what follows the name, a key, a string, and the key of a number."""
    after_name, after_key, after_string, after_typed_key = inner
    after_value = _shared_start(after_string, between, end)
    # A tag that is a token ends the value by itself. Other tags may be the value's own text, unless a line ends there.
    after_value = after_value.rstrip() if tokenizer.specials.find(after_value) else after_value
    before_key = after_string.removeprefix(after_value)
    parts = after_value, before_key, after_key, after_typed_key
    if not all(map(tags, parts)) or not is_tag(after_value.strip()) or not after_name.endswith(before_key.lstrip()):
        return {}
    return {
        "after_name": after_name.removesuffix(before_key.lstrip()),
        "before_key": before_key,
        "after_key": after_key,
        "after_value": after_value,
        "after_typed_key": (after_typed_key,) * (after_typed_key != after_key),
    }


def _shared_start(*texts: str) -> str:
    """The longest run of whole tags and line breaks with which all the texts start."""
    return "".join(_shared(list(map(pieces, texts))))


def _shared_end(*texts: str) -> str:
    return "".join(_shared([pieces(text)[::-1] for text in texts])[::-1])


def _shared(runs: list[tuple[str, ...]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*runs, strict=False))]
