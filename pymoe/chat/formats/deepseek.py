"""DeepSeek up to V3.1: JSON between control tokens."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pymoe.chat.format import Format, json_arguments
from pymoe.chat.lark import Lark
from pymoe.chat.messages import Message
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import SectionParser
from pymoe.chat.values import Schema, json_object
from pymoe.results import ToolCall

CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"


class DeepSeekParser(SectionParser):
    call_markers, closers = (CALLS_BEGIN, CALL_BEGIN), (CALLS_END, CALL_END)

    def _read_call(self) -> Reading[ToolCall]:
        scanner = self._scanner
        name = yield from scanner.before(SEPARATOR, "<")
        yield from scanner.skip()
        fenced = not (yield from scanner.peek("{"))
        if fenced:  # V3 and R1 put the call's type before the separator
            name = yield from scanner.before("```json", "<")
            yield from scanner.skip()
        arguments = json_object((yield from scanner.bracketed()))
        if fenced:
            yield from self._close("```", CALL_END)
        return ToolCall(name.strip(), arguments)


class DeepSeek(Format):
    name, signs, parser = "deepseek", ((CALLS_BEGIN,),), DeepSeekParser
    opening, separator, closing = CALLS_BEGIN, "", CALLS_END

    def adapt(self, messages: list[Message], variables: dict[str, Any]) -> None:
        for message in messages:  # the first templates know a turn with calls by its content
            if "tool_calls" in message and "message['content'] is none" in self.template:
                message["content"] = message["content"] or None

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        each = (json.dumps(call["arguments"], ensure_ascii=False).join(self._around(call["name"])) for call in calls)
        return CALLS_BEGIN + "".join(each) + CALLS_END

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        before, after = self._around(name)
        return g.around(before, json_arguments(g, schema), after)

    def _around(self, name: str) -> tuple[str, str]:
        if "```json" in self.template:
            return f"{CALL_BEGIN}function{SEPARATOR}{name}\n```json\n", f"\n```{CALL_END}"
        return f"{CALL_BEGIN}{name}{SEPARATOR}", CALL_END
