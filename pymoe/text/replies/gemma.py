"""Gemma-4: thoughts in a channel, and arguments in a notation like JSON with a token for a quote."""

from typing import Any

from pymoe.text.replies.reply import ToolCall
from pymoe.text.replies.scanner import Reading, Unreadable
from pymoe.text.replies.tagged import TaggedParser
from pymoe.text.replies.values import strict_json

QUOTE = '<|"|>'
_MAX_DEPTH = 100  # each level takes two frames of Python's stack


class GemmaParser(TaggedParser):
    opens_reasoning = "<|channel>thought"
    call_markers = ("<|tool_call>",)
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
        yield from self._scanner.expect("call:")
        name = yield from self._scanner.before("{", "<")
        arguments = yield from self._read_object(0)
        yield from self._close("<tool_call|>")
        self._add_calls(ToolCall(name.strip(), arguments))

    def _read_value(self, depth: int) -> Reading[Any]:
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise Unreadable
        yield from scanner.skip()
        opening = yield from scanner.take(QUOTE, "{", "[", "None", "null", "true", "false")
        if opening == QUOTE:
            return (yield from scanner.before(QUOTE))
        if opening == "{":
            return (yield from self._read_object(depth + 1))
        if opening == "[":
            return (yield from self._read_list(depth + 1))
        return None if opening == "None" else strict_json(opening or (yield from scanner.skip("0123456789+-.eE")))

    def _read_object(self, depth: int) -> Reading[dict[str, Any]]:
        scanner = self._scanner
        members: dict[str, Any] = {}
        while (yield from self._has_item("}", first=not members)):
            if quote := (yield from scanner.take(QUOTE, '"', "'")):
                key = yield from scanner.before(quote)
                yield from scanner.skip()
                yield from scanner.expect(":")
            else:
                key = (yield from scanner.before(":", "}", "<")).rstrip()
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
