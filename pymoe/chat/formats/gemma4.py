"""Gemma-4: thoughts in a channel, and arguments in a notation like JSON with a token for a quote."""

import json
from collections.abc import Mapping
from typing import Any

from pymoe.chat.format import Format
from pymoe.chat.lark import Lark, quoted
from pymoe.chat.layouts import Layout
from pymoe.chat.notations import Notation
from pymoe.chat.parameters import OfferedTools, Parameters
from pymoe.chat.scanner import Reading, Scanner, Unreadable
from pymoe.chat.schemas import Schema
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import loose_json, strict_json
from pymoe.results import ToolCall

QUOTE = '<|"|>'
_MAX_DEPTH = 100  # each level takes two frames of Python's stack


class GemmaParser(TaggedParser):
    def _read(self) -> Reading[None]:
        scanner, calls = self._scanner, self._openers
        thinking, content_ended = self._in_reasoning, False
        while True:
            if thinking:
                yield from scanner.skip()
                marker = yield from scanner.stream(self._reasoning.write, "<channel|>", *calls)
            else:
                sink = len if content_ended else self._content.write
                marker = yield from scanner.stream(sink, "<|channel>", "<channel|>", *calls)
                content_ended |= marker == "<channel|>" and bool(self._content.sent)
            if not marker:
                return
            thinking = marker == "<|channel>" and bool((yield from scanner.take("thought")))
            if marker in calls:
                yield from self._try_calls(marker)


class _GemmaValues(Notation):
    comma = '","'

    def member(self, key: str, schema: Any) -> str:
        return f'{key} ":" {self.value(schema)}'

    def string(self, option: Schema) -> str:
        return f"{self.g.literal(QUOTE)} {self.g.text_through(QUOTE, self.shape(option))}"

    def object(self, option: Schema) -> str:
        return self.g.around("{", self.members(option, self.member, self.comma), "}")


class GemmaCalls(Layout):
    def written_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + _written(arguments)

    def body(self, g: Lark, name: str, tool: Parameters) -> str:
        values = _GemmaValues(g, tool)
        return f"{quoted(name)} {g.around('{', values.arguments(values.member, values.comma), '}')}"

    def read_body(self, scanner: Scanner, tools: OfferedTools) -> Reading[ToolCall]:
        yield from scanner.take(":")  # what is left of `call:` if the model forgets the word
        return (yield from super().read_body(scanner, tools))

    def read_arguments(self, scanner: Scanner, tool: Parameters, tools: OfferedTools) -> Reading[dict[str, Any]]:
        yield from scanner.expect("{")
        return (yield from _read_object(scanner, 0))


def _read_value(scanner: Scanner, depth: int) -> Reading[Any]:
    if depth > _MAX_DEPTH:
        raise Unreadable
    yield from scanner.skip()
    opening = yield from scanner.take(QUOTE, "{", "[", "None", "null", "true", "false", "True", "False", *"\"'")
    if opening == QUOTE:
        return (yield from scanner.before(QUOTE))
    if opening in ('"', "'"):
        return loose_json(opening + (yield from scanner.quoted(opening)) + opening)
    if opening == "{":
        return (yield from _read_object(scanner, depth + 1))
    if opening == "[":
        return (yield from _read_list(scanner, depth + 1))
    return loose_json(opening) if opening else strict_json((yield from scanner.skip("0123456789+-.eE")))


def _read_object(scanner: Scanner, depth: int) -> Reading[dict[str, Any]]:
    members: dict[str, Any] = {}
    while (yield from _has_item(scanner, "}", first=not members)):
        if quote := (yield from scanner.take(QUOTE, '"', "'")):
            key = yield from scanner.before(quote)
            yield from scanner.skip()
            yield from scanner.expect(":")
        else:
            key, separator = yield from scanner.until(":", "=", "}", "<")
            if separator not in (":", "="):
                raise Unreadable
            key = key.rstrip()
        members[key] = yield from _read_value(scanner, depth)
    return members


def _read_list(scanner: Scanner, depth: int) -> Reading[list[Any]]:
    items: list[Any] = []
    while (yield from _has_item(scanner, "]", first=not items)):
        items.append((yield from _read_value(scanner, depth)))
    return items


def _has_item(scanner: Scanner, closing: str, first: bool) -> Reading[bool]:
    """Passes the closing bracket, or else the comma before an item."""
    yield from scanner.skip()
    if (yield from scanner.take(closing)):
        return False
    if not first:
        yield from scanner.expect(",")
        yield from scanner.skip()
    return True


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


class Gemma4(Format):
    parser_type = GemmaParser

    def opened(self, text: str) -> str:
        """The template closes a turn that had both content and calls."""
        return text + "<|turn>model\n" if text.endswith("<turn|>\n") else text


GEMMA4 = Gemma4(
    name="gemma4",
    signs=(("<|tool_call>call:",),),
    layouts=(GemmaCalls("<|tool_call>call:", after_call="<tool_call|>"),),
    thinking=("<|channel>thought", "<channel|>"),
    calls_close_reasoning=True,
    newlines_before_call=0,
    learns=False,
)
