"""Mistral: a JSON list of calls after one marker or, in later models, a marker, a name and JSON for each."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pymoe.chat.format import Format, json_arguments, json_call
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, call_from_object, json_object, loose_json
from pymoe.results import ToolCall

CALLS, ARGUMENTS, CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"


class MistralParser(TaggedParser):
    call_markers, thinking = (CALLS,), ("[THINK]", "[/THINK]")

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip()
        if (yield from scanner.peek("[", "{")):
            value = loose_json((yield from scanner.bracketed()))
            self._add_calls(*map(call_from_object, value if isinstance(value, list) else [value]))
            return
        name, after = yield from scanner.until(ARGUMENTS, CALL_ID, "{", "\n")
        if after == CALL_ID:
            yield from scanner.before(ARGUMENTS, "\n")
        scanner.give_back("{" if after == "{" else "")
        yield from scanner.skip()
        self._add_calls(ToolCall(name.strip(), json_object((yield from scanner.bracketed()))))


class Mistral(Format):
    name, signs, parser, thinking = "mistral", ((CALLS,),), MistralParser, MistralParser.thinking
    opening = CALLS

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self._is_list = ARGUMENTS not in template
        self.first, self.separator, self.closing = ("[", ", ", "]") if self._is_list else ("", CALLS, "")

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        if self._is_list:
            return CALLS + json.dumps(calls, ensure_ascii=False)
        return "".join(CALLS + c["name"] + ARGUMENTS + json.dumps(c["arguments"], ensure_ascii=False) for c in calls)

    def calls(self, g: Lark, tools: Mapping[str, Schema], parallel: bool) -> str:
        return f'" "? {super().calls(g, tools, parallel)}'

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        if self._is_list:
            return json_call(g, name, schema)
        identity = f"({g.literal(CALL_ID)} /[A-Za-z0-9]{{9}}/)?" if CALL_ID in self.template else ""
        return f"{g.around(name, identity, ARGUMENTS)} {json_arguments(g, schema)}"
