"""Harmony-XML, the format of Beam: Harmony's messages, with arguments in XML that the tool's schema types."""

from collections.abc import Collection
from typing import Any

from pymoe.chat.format import REPLY_START
from pymoe.chat.formats.harmony import ANALYSIS, END, FINAL, FINAL_JSON, START, Harmony
from pymoe.chat.lark import Lark, quoted
from pymoe.chat.messages import Message
from pymoe.chat.notations import Json
from pymoe.chat.parameters import Parameters
from pymoe.chat.parser import ReplyParser
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.chat.values import typed_value
from pymoe.results import ToolCall

CALL_HEADER = "<|channel|>analysis <|constrain|>xml<|message|>"
OPEN, CLOSE = '<rfl:parameter name="', "\n</rfl:parameter>"
_HEADERS = (ANALYSIS, FINAL, FINAL_JSON, " to=")
_STOPS = ("<|call|>", "<|return|>", "<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
_VALUE_ENDINGS = (CLOSE, *("\n" + marker for marker in (OPEN, END, *_STOPS)))


class _CutOff(Exception):
    """The input ended inside a header or a call, which is then dropped."""


class HarmonyXmlParser(ReplyParser):
    def _read(self) -> Reading[None]:
        try:
            yield from self._read_messages()
        except _CutOff:
            pass
        except Unreadable:
            if not self._calls:
                self._content.write(self._scanner.recorded())
                yield from self._scanner.stream(self._content.write)

    def _read_messages(self) -> Reading[None]:
        scanner = self._scanner
        while (header := (yield from self._expect(*_HEADERS))) == ANALYSIS:
            # The model sometimes writes <|constrain|> for END.
            marker = yield from scanner.stream(self._reasoning.write, END, *_STOPS, START, "<|constrain|>" + START)
            scanner.record()
            if not marker.endswith(START):
                yield from self._expect(START)
                scanner.record()
        if header != " to=":
            yield from scanner.stream(self._content.write, END, *_STOPS)
            return
        while self._tools:
            if (yield from self._read_call()) != START:
                yield from self._expect(START)
            yield from self._expect(" to=")

    def _read_call(self) -> Reading[str]:
        """Returns the marker that closed the call."""
        scanner = self._scanner
        name = (yield from self._expect(*(name + CALL_HEADER for name in self._tools))).removesuffix(CALL_HEADER)
        tool, arguments = self._tools[name], {}
        marker = yield from self._expect(OPEN, END, START, *_STOPS)
        while marker == OPEN:
            key = yield from self._read_key(tool)
            text, ending = yield from scanner.until(*_VALUE_ENDINGS)
            if not ending:
                raise Unreadable if text.endswith(_STOPS) else _CutOff
            kinds = frozenset({"string"}) if not tool.keys and len(tool.kinds(key)) > 1 else tool.kinds(key)
            arguments[key] = typed_value(text, kinds, None if ending == CLOSE else text.removesuffix("\n"))
            if ending == CLOSE:
                yield from scanner.take("\n")
                marker = yield from self._expect(OPEN, END, START, *_STOPS)
            else:
                marker = ending.removeprefix("\n")
        self._add_calls(ToolCall(name, arguments))
        return marker

    def _read_key(self, tool: Parameters) -> Reading[str]:
        if tool.keys and not any(option["additionalProperties"] for option in tool.arguments):
            return (yield from self._expect(*(f'{key}">\n' for key in tool.keys))).removesuffix('">\n')
        key, marker = yield from self._scanner.until('"', "<", "\n")
        if marker != '"' or not key:
            raise Unreadable if marker else _CutOff
        yield from self._expect(">\n")
        return key

    def _expect(self, *markers: str) -> Reading[str]:
        if marker := (yield from self._scanner.take(*markers)):
            return marker
        raise _CutOff if self._scanner.ends_inside(*markers) else Unreadable


class HarmonyXml(Harmony):
    parser_type, efforts = HarmonyXmlParser, ()

    def adapt(self, messages: list[Message]) -> None:
        """Its template takes messages as they are."""

    def openings(self, names: Collection[str]) -> dict[str, str]:
        return {f"{place} to=": " to=" for place in (REPLY_START, START)}

    def call(self, g: Lark, name: str, tool: Parameters) -> str:
        values, after_key, newline = Json(g, tool), '">\n', r'"\n"?'

        def member(key: str, schema: Any) -> str:
            return f"{g.around(OPEN, key, after_key)} {values.bare(schema, CLOSE)} {newline}"

        return f"{g.around(' to=', quoted(name), CALL_HEADER)} {values.arguments(member, '')}"


# Only the stop token tells a finished call from one that was cut off, so the parser reads the end.
HARMONY_XML = HarmonyXml(
    name="harmony-xml",
    signs=(("<|channel|>", "<|constrain|>xml", "rfl:parameter"),),
    thinking=None,
    end_markers=None,
    learns=False,
)
