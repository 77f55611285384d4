"""Kimi K2: JSON between control tokens. A call's id, `functions.name:number`, is all that names its tool."""

import re
from itertools import count
from typing import Any

from pymoe.chat.format import Format, json_arguments
from pymoe.chat.lark import Lark
from pymoe.chat.messages import Message
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import SectionParser
from pymoe.chat.values import Schema, json_object
from pymoe.results import ToolCall

CALLS_BEGIN, CALLS_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL_BEGIN, ARGUMENTS, CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class KimiParser(SectionParser):
    call_markers, closers = (CALLS_BEGIN, CALL_BEGIN), (CALLS_END, CALL_END)
    calls_close_reasoning = True

    def _read_call(self) -> Reading[ToolCall]:
        scanner = self._scanner
        name = re.sub(r":\d*$", "", (yield from scanner.before(ARGUMENTS, "<")).strip())
        yield from scanner.skip()
        return ToolCall(name, json_object((yield from scanner.bracketed())))


class Kimi(Format):
    name, signs, parser = "kimi", ((CALLS_BEGIN,),), KimiParser
    opening, separator, closing = CALLS_BEGIN, "", CALLS_END

    def adapt(self, messages: list[Message], variables: dict[str, Any]) -> None:
        numbers, renamed = count(), {}
        for message in messages:
            for call in message.get("tool_calls", ()):
                old, call["id"] = str(call.get("id")), f"functions.{call['function']['name']}:{next(numbers)}"
                renamed[old] = call["id"]
            if "tool_call_id" in message:
                message["tool_call_id"] = renamed.get(str(message["tool_call_id"]), message["tool_call_id"])

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        header = g.around(f"{CALL_BEGIN}functions.{name}:", "/[0-9]{1,6}/", ARGUMENTS)
        return f"{header} {json_arguments(g, schema)} {g.literal(CALL_END)}"
