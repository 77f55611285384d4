"""GLM 4.5 to 4.7: a call is a name, then keys and values in tags."""

from pymoe.text.replies.reply import ToolCall
from pymoe.text.replies.scanner import Reading, Unreadable
from pymoe.text.replies.tagged import TaggedParser
from pymoe.text.replies.values import parameter_kinds, typed_value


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
        arguments = {}
        while tag != "</tool_call>":
            if tag == "<arg_key>":
                key = yield from scanner.before("</arg_key>", "<")
                yield from scanner.skip()
                yield from scanner.expect("<arg_value>")
                arguments[key] = typed_value((yield from scanner.before("</arg_value>")), parameter_kinds(schema, key))
            elif tag != "\n":
                raise Unreadable
            yield from scanner.skip()
            tag = yield from scanner.expect("<arg_key>", "</tool_call>")
        self._add_calls(ToolCall(name, arguments))
