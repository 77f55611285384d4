"""GLM 4.5 to 4.7: a call is a name, then keys and values in tags."""

from typing import Any

from pymoe.chat.format import NEWLINES, Format, tagged_arguments
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, parameter_kinds, properties, typed_value
from pymoe.results import ToolCall


class GlmParser(TaggedParser):
    call_markers = ("<tool_call>",)
    end_markers = ("<|user|>", "<|observation|>")

    def _read(self) -> Reading[None]:
        yield from self._scanner.skip("\n")  # a turn opens with one, with or without reasoning
        yield from super()._read()

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip()
        name, tag = yield from scanner.until("<arg_key>", "</tool_call>", "\n", "<")
        name = name.rstrip()
        schema = self._schema(name)
        arguments: dict[str, Any] = {}
        while tag != "</tool_call>":
            if tag == "<arg_key>":
                key = yield from scanner.before("</arg_key>", "<")
                yield from scanner.skip()
                yield from scanner.expect("<arg_value>")
                following = [f"<arg_key>{other}</arg_key>" for other in properties(schema).keys() - {*arguments, key}]
                following += [f"</tool_call>{gap}<tool_call>{tool}" for tool in self._tools for gap in ("", "\n")]
                slips = {gap + tag: tag for tag in following for gap in ("", "\n")}
                text = yield from self._bare_value("</arg_value>", slips, ("\n</tool_call>", "</tool_call>"))
                arguments[key] = typed_value(text, parameter_kinds(schema, key))
            elif tag != "\n":
                raise Unreadable
            yield from scanner.skip()
            if (yield from scanner.peek("<tool_call>")):
                break
            tag = yield from scanner.expect("<arg_key>", "</tool_call>")
        self._add_calls(ToolCall(name, arguments))


class Glm(Format):
    name, signs, parser = "glm", (("<arg_key>", "<arg_value>"),), GlmParser
    opening = "<tool_call>"

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self._gap = "\n" if "</arg_key>\n" in template else ""  # 4.7 has no newlines
        self.separator = f"{self._gap}<tool_call>"

    def reasoning(self, g: Lark, prompt: str) -> str:
        return f"{'' if self.opens_reasoning(prompt) else NEWLINES} {super().reasoning(g, prompt)}"

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        gap = self._gap
        arguments = tagged_arguments(
            g, schema, lambda key, _: f"<arg_key>{key}</arg_key>{gap}<arg_value>", "</arg_value>", g.literal(gap)
        )
        return g.around(name + gap, arguments, "</tool_call>")
