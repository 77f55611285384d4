"""Hermes, as Qwen 2.5 and 3 and many others write it: JSON between `<tool_call>` tags."""

from pymoe.chat.format import Format, json_call
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, call_from_object, loose_json


class HermesParser(TaggedParser):
    call_markers = ("<tool_call>",)

    def _read_calls(self, marker: str) -> Reading[None]:
        yield from self._scanner.skip()
        call = call_from_object(loose_json((yield from self._scanner.bracketed())))
        yield from self._close("</tool_call>", "<tool_call>")
        self._add_calls(call)


class Hermes(Format):
    name, signs, parser = "hermes", (("<tool_call>",),), HermesParser
    opening, separator = "<tool_call>", "\n<tool_call>"

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        return f'"\\n"? {json_call(g, name, schema)} "\\n"? {g.literal("</tool_call>")}'
