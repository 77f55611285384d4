"""MiniMax-M3: arguments as nested XML elements, with one marker before every tag."""

import json
from collections.abc import Mapping
from typing import Any

from pymoe.chat.format import Format
from pymoe.chat.lark import ANY_TEXT, Lark, quoted
from pymoe.chat.layouts import Layout
from pymoe.chat.notations import Notation
from pymoe.chat.parameters import OfferedTools, Options, Parameters, kinds
from pymoe.chat.scanner import Reading, Scanner, Unreadable
from pymoe.chat.schemas import Schema
from pymoe.chat.values import typed_value

MARKER = "]<]minimax[>["
_MAX_DEPTH = 100  # each level takes two frames of Python's stack
#: What an empty element means: the first of these whose kind is allowed.
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class _Elements(Notation):
    """A value runs through the marker of the tag that closes it. The template leaves out members that are null."""

    has_python_words = False

    def member(self, key: str, schema: Any) -> str:
        return f'"<" {key} ">" {self.value(schema)} "<" "/" {key} ">"'

    def required_keys(self, option: Schema) -> list[str]:
        return [key for key in super().required_keys(option) if not _is_nullable(self.tool, option, key)]

    def string(self, option: Schema) -> str:
        return self.g.text_through(MARKER, self.shape(option))

    def any_of(self, options: Options, schema: Any) -> str:
        """Where any text may stand, it covers numbers and words, which its lexeme would hide."""
        is_text = any(option["type"] == "string" and self.shape(option) == ANY_TEXT for option in options)
        return super().any_of([o for o in options if not is_text or o["type"] in ("string", "array", "object")], schema)

    def scalar(self, option: Schema) -> str:
        return f"({super().scalar(option)}){'?' * (option['type'] == 'null')} {self._marker}"

    def array(self, option: Schema) -> str:
        items = self.items(option, lambda item: self.g.around("<item>", item, "</item>") + f" {self._marker}", "")
        return f"{self._marker} {items}"

    def object(self, option: Schema) -> str:
        return f"{self._marker} {self.members(option, lambda *each: f'{self.member(*each)} {self._marker}', '')}"

    @property
    def _marker(self) -> str:
        """The marker alone, as the same kind of lexeme that ends a string."""
        return self.g.text_through(MARKER, '""')


class ElementCalls(Layout):
    def written_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + self.after_name + _written(arguments)

    def body(self, g: Lark, name: str, tool: Parameters) -> str:
        values = _Elements(g, tool)
        arguments = values.arguments(lambda *each: f"{self.gap(g)} {g.literal(MARKER)} {values.member(*each)}", "")
        return f"{quoted(name)} {g.literal(self.after_name)} {arguments}"

    def read_arguments(self, scanner: Scanner, tool: Parameters, tools: OfferedTools) -> Reading[dict[str, Any]]:
        yield from scanner.expect(MARKER)
        arguments = yield from _read_children(scanner, tool, tool.arguments, 0)
        if not (yield from scanner.peek("</")):
            raise Unreadable
        scanner.give_back(MARKER)
        return arguments


def _read_children(scanner: Scanner, tool: Parameters, options: Options, depth: int) -> Reading[Any]:
    """Reads a list or an object, from after its first marker up to its closing tag."""
    allowed, children = kinds(options), []
    is_list = "array" in allowed and ("object" not in allowed or (yield from scanner.peek("<item>")))
    while not (yield from scanner.peek("</")):
        yield from scanner.expect("<")
        key = yield from scanner.before(">", "\n")
        inner = tool.item(options) if is_list else tool.member(options, key)
        text = yield from scanner.before(MARKER)
        if (yield from scanner.peek("</")):
            fitting = kinds([option for option in inner if _may_be_empty(option)]) if inner else kinds(inner)
            empty = next((spelt for kind, spelt in _EMPTY.items() if kind in fitting), "")
            children.append((key, json.loads(empty) if empty and not text else typed_value(text, kinds(inner))))
        elif text.strip() or depth >= _MAX_DEPTH:
            raise Unreadable
        else:
            children.append((key, (yield from _read_children(scanner, tool, inner, depth + 1))))
        yield from scanner.before(">", "\n")
        yield from scanner.skip()
        yield from scanner.expect(MARKER)
    if is_list:
        return [value for _, value in children]
    members = dict(children)
    option = next((option for option in options if members.keys() <= option.get("properties", {}).keys()), {})
    left_out = (key for key in option.get("properties", ()) if key in option.get("required", ()) and key not in members)
    return members | {key: None for key in left_out if _is_nullable(tool, option, key)}


def _may_be_empty(option: Schema) -> bool:
    needs_text = any(option.get(key) for key in ("pattern", "format", "minLength", "minItems"))
    return not needs_text and (option["type"] != "string" or "" in option.get("enum", [""]))


def _is_nullable(tool: Parameters, option: Schema, key: str) -> bool:
    return key in option.get("properties", ()) and any(
        o["type"] == "null" for o in tool.options(option["properties"][key])
    )


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        children = [(key, member) for key, member in value.items() if member is not None]
    elif isinstance(value, list):
        children = [("item", item) for item in value]
    else:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)
    return "".join(f"{MARKER}<{key}>{_written(child)}{MARKER}</{key}>" for key, child in children)


MINIMAX_M3 = Format(
    name="minimax-m3",
    signs=((MARKER,),),
    layouts=(
        ElementCalls(
            opening=f"{MARKER}<tool_call>\n",
            before_call=f'{MARKER}<invoke name="',
            after_name='">',
            after_call=f"{MARKER}</invoke>\n",
            closing=f"{MARKER}</tool_call>",
        ),
    ),
    thinking=("<mm:think>", "</mm:think>"),
    learns=False,
)
