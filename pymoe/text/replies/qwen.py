"""Qwen's two formats, which others have adopted: JSON or XML between `<tool_call>` tags."""

from pymoe.text.replies.reply import ToolCall
from pymoe.text.replies.scanner import Reading
from pymoe.text.replies.tagged import TaggedParser
from pymoe.text.replies.values import call_from_object, parameter_kinds, strict_json, typed_value

# The templates write past values as Python does, and the models imitate them.
_JSON_OF_PYTHON = {"True": "true", "False": "false", "None": "null"}


class HermesParser(TaggedParser):
    call_markers = ("<tool_call>",)

    def _read_calls(self, marker: str) -> Reading[None]:
        yield from self._scanner.skip()
        call = call_from_object(strict_json((yield from self._scanner.bracketed())))
        yield from self._close("</tool_call>")
        self._add_calls(call)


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
        arguments = {}
        yield from scanner.skip()
        while (yield from scanner.expect("<parameter=", "</function>")) == "<parameter=":
            key = yield from scanner.before(">\n", "\n")
            text = (
                "" if (yield from scanner.take("</parameter>\n")) else (yield from scanner.before("\n</parameter>\n"))
            )
            kinds = parameter_kinds(self._tools[name], key)
            as_json = _JSON_OF_PYTHON.get(text) if ("null" if text == "None" else "boolean") in kinds else None
            arguments[key] = typed_value(text, kinds, as_json)
            yield from scanner.skip()
        self._add_calls(ToolCall(name, arguments))
        yield from scanner.skip()
        if not (yield from scanner.take("</tool_call>")) and scanner.ends_inside("</tool_call>"):
            yield from scanner.until()
