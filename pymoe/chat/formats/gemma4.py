"""Gemma-4: thoughts in a channel, and arguments in a notation like JSON with a token for a quote."""

import json
from collections.abc import Mapping
from typing import Any

from pymoe.chat.format import NEWLINES, Format
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, is_required, listed_values, loose_json, properties, referent, strict_json
from pymoe.results import ToolCall

QUOTE = '<|"|>'
_MAX_DEPTH = 100  # each level takes two frames of Python's stack


class GemmaParser(TaggedParser):
    call_markers = ("<|tool_call>",)
    calls_close_reasoning = True
    newlines_before_call = 0

    def _read(self) -> Reading[None]:
        scanner, calls = self._scanner, self._markers_in_content()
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

    def _read_calls(self, marker: str) -> Reading[None]:
        yield from self._scanner.take("call:", ":")
        name = yield from self._scanner.before("{", "<")
        arguments = yield from self._read_object(0)
        yield from self._close("<tool_call|>", "<|tool_call>", "<|tool_response>")
        self._add_calls(ToolCall(name.strip(), arguments))

    def _read_value(self, depth: int) -> Reading[Any]:
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise Unreadable
        yield from scanner.skip()
        opening = yield from scanner.take(QUOTE, "{", "[", "None", "null", "true", "false", "True", "False", *"\"'")
        if opening == QUOTE:
            return (yield from scanner.before(QUOTE))
        if opening in ('"', "'"):
            return loose_json(opening + (yield from scanner.quoted(opening)) + opening)
        if opening == "{":
            return (yield from self._read_object(depth + 1))
        if opening == "[":
            return (yield from self._read_list(depth + 1))
        return loose_json(opening) if opening else strict_json((yield from scanner.skip("0123456789+-.eE")))

    def _read_object(self, depth: int) -> Reading[dict[str, Any]]:
        scanner = self._scanner
        members: dict[str, Any] = {}
        while (yield from self._has_item("}", first=not members)):
            if quote := (yield from scanner.take(QUOTE, '"', "'")):
                key = yield from scanner.before(quote)
                yield from scanner.skip()
                yield from scanner.expect(":")
            else:
                key, separator = yield from scanner.until(":", "=", "}", "<")
                if separator not in (":", "="):
                    raise Unreadable
                key = key.rstrip()
            members[key] = yield from self._read_value(depth)
        return members

    def _read_list(self, depth: int) -> Reading[list[Any]]:
        items: list[Any] = []
        while (yield from self._has_item("]", first=not items)):
            items.append((yield from self._read_value(depth)))
        return items

    def _has_item(self, closing: str, first: bool) -> Reading[bool]:
        """Passes the closing bracket, or else the comma before an item."""
        yield from self._scanner.skip()
        if (yield from self._scanner.take(closing)):
            return False
        if not first:
            yield from self._scanner.expect(",")
            yield from self._scanner.skip()
        return True


class Gemma4(Format):
    name, signs, parser = "gemma4", (("<|tool_call>call:",),), GemmaParser
    thinking = "<|channel>thought", "<channel|>"
    opening = separator = "<|tool_call>"

    def opened(self, text: str) -> str:
        """The template closes a turn that had both content and calls."""
        return text + "<|turn>model\n" if text.endswith("<turn|>\n") else text

    def reasoning(self, g: Lark, prompt: str) -> str:
        return super().reasoning(g, prompt).replace(NEWLINES, "")

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        return g.around(f"call:{name}", _GemmaValues(g, schema).object(schema), "<tool_call|>")


class _GemmaValues:
    """Gemma-4's notation for the values that the parts of one tool's schema allow."""

    def __init__(self, g: Lark, root: Schema) -> None:
        self._g = g
        self._root = root
        self._referents: dict[str, str] = {}
        self._string = f"{g.literal(QUOTE)} {g.text_through(QUOTE)}"
        self._any = g.rule()
        self._any_object = self._listed("{", f'/[A-Za-z_][A-Za-z0-9_]*/ ":" {self._any}', "}")
        scalar = g.json({"type": ["number", "boolean", "null"]})
        g.rule(" | ".join([self._string, scalar, self._listed("[", self._any, "]"), self._any_object]), self._any)

    def object(self, schema: Schema) -> str:
        """The properties by name, as the template orders them."""
        # From the last backwards: the members still to come if one has been written, and if none has.
        later = first = ""
        for key in sorted(properties(schema), reverse=True):
            member = f"{self._g.literal(key + ':')} {self._value(properties(schema)[key])}"
            if is_required(schema, key):
                first, later = self._g.rule(f"{member} {later}"), self._g.rule(f'"," {member} {later}')
            else:
                first = self._g.rule(f"{member} {later} | {first}" if first else f"({member})?")
                later = self._g.rule(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: Any) -> str:
        g = self._g
        if not isinstance(schema, Mapping):
            return self._any
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._referents:
                self._referents[reference] = name = g.rule()
                g.rule(self._value(referent(self._root, reference)), name)
            return self._referents[reference]
        if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
            return g.either(map(self._value, options))
        if (choices := listed_values(schema, self._root)) and not any(isinstance(c, (list, dict)) for c in choices):
            return g.either(g.literal(QUOTE + c + QUOTE if isinstance(c, str) else json.dumps(c)) for c in choices)
        match schema.get("type", "object" if "properties" in schema else None):
            case list(names):
                return g.either(self._value({**schema, "type": name}) for name in names)
            case "string":
                return self._string
            case "array":
                return self._listed("[", self._value(schema.get("items")), "]")
            case "object":
                return g.rule(self.object(schema)) if properties(schema) else self._any_object
            case None:
                return self._any
        return g.json(schema, self._root)

    def _listed(self, opening: str, item: str, closing: str) -> str:
        return self._g.rule(f'"{opening}" ({item} ("," {item})*)? "{closing}"')
