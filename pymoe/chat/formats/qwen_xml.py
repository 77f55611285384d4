"""Qwen3-Coder and Qwen 3.5: XML between `<tool_call>` tags."""

from collections.abc import Collection
from typing import Any

from pymoe.chat.format import Format, tagged_arguments
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, parameter_kinds, properties, typed_value
from pymoe.results import ToolCall

# The templates write past values as Python does, and the models imitate them.
_JSON_OF_PYTHON = {"True": "true", "False": "false", "None": "null"}


class QwenXmlParser(TaggedParser):
    call_markers = ("<tool_call>",)
    calls_close_reasoning = True
    newlines_before_call = 2

    def _markers_in_content(self) -> tuple[str, ...]:
        # Qwen3-Coder sometimes leaves the outer tag out.
        return (*super()._markers_in_content(), *(f"<function={name}>" for name in self._tools))

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner = self._scanner
        if marker == "<tool_call>":
            yield from scanner.skip()
            marker = yield from scanner.expect(*(f"<function={name}>" for name in self._tools))
        name = marker[len("<function=") : -1]
        arguments: dict[str, Any] = {}
        yield from scanner.skip()
        while (yield from scanner.expect("<parameter=", "</function>", "</tool_call>")) == "<parameter=":
            key = yield from scanner.before(">", "\n")
            yield from scanner.take("\n")
            is_empty = yield from scanner.take("</parameter>\n")
            text = "" if is_empty else (yield from self._read_value(name, {*arguments, key}))
            kinds = parameter_kinds(self._tools[name], key)
            as_json = _JSON_OF_PYTHON.get(text) if ("null" if text == "None" else "boolean") in kinds else None
            arguments[key] = typed_value(text, kinds, as_json)
            yield from scanner.skip()
        self._add_calls(ToolCall(name, arguments))
        yield from scanner.skip()
        if not (yield from scanner.take("</tool_call>")) and scanner.ends_inside("</tool_call>"):
            yield from scanner.until()

    def _read_value(self, name: str, given: set[str]) -> Reading[str]:
        following = [f"\n<parameter={key}>" for key in properties(self._tools[name]) if key not in given]
        slips = {"</parameter>" + tag: tag for tag in (*following, "\n</function>")}
        following += [f"\n</function>\n</tool_call>\n<tool_call>\n<function={tool}>" for tool in self._tools]
        slips |= {tag: tag for tag in following}
        return (
            yield from self._bare_value("\n</parameter>\n", slips, ("\n</function>\n</tool_call>", "\n</function>"))
        )


class QwenXml(Format):
    name, signs, parser = "qwen-xml", (("<tool_call>", "<function=", "<parameter="),), QwenXmlParser
    opening, separator = "<tool_call>", "\n<tool_call>"

    def openings(self, names: Collection[str]) -> dict[str, str]:
        return super().openings(names) | {f"<function={name}>": f"\n<function={name}>" for name in names}

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        arguments = tagged_arguments(g, schema, lambda key, _: f"<parameter={key}>\n", "\n</parameter>\n")
        return g.around(f"\n<function={name}>\n", arguments, "</function>\n</tool_call>")
