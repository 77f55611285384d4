"""Granite 3: one marker, then a JSON list of all the calls."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pymoe.chat.format import Format, json_call
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, call_from_object, loose_json

_RESPONSE_TAGS = ("<response>", "</response>")


class GraniteParser(TaggedParser):
    call_markers = ("<|tool_call|>", "<tool_call>")

    def _read_answer(self, after_reasoning: bool = False) -> Reading[None]:
        # Version 3.3 wraps an answer that follows reasoning. Anywhere else these tags are the answer's own.
        markers = (*self._markers_in_content(), *(_RESPONSE_TAGS if after_reasoning else ()))
        while marker := (yield from self._scanner.stream(self._content.write, *markers)):
            if marker not in _RESPONSE_TAGS:
                yield from self._try_calls(marker)

    def _read_calls(self, marker: str) -> Reading[None]:
        yield from self._scanner.skip()
        value = loose_json((yield from self._scanner.bracketed()))
        self._add_calls(*map(call_from_object, value if isinstance(value, list) else [value]))
        yield from self._scanner.skip()
        yield from self._scanner.take("</tool_call>")


class Granite(Format):
    name, signs, parser = "granite", (("<|start_of_role|>", "<|tool_call|>"),), GraniteParser
    opening, first, separator, closing = "<|tool_call|>", "[", ", ", "]"

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        return "<|tool_call|>" + json.dumps(calls, ensure_ascii=False)

    def openings(self, names: Collection[str]) -> dict[str, str]:
        return dict.fromkeys(GraniteParser.call_markers, "")

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        return json_call(g, name, schema)
