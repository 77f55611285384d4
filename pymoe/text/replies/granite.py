"""Granite 3: one marker, then a JSON list of all the calls."""

from pymoe.text.replies.scanner import Reading
from pymoe.text.replies.tagged import TaggedParser
from pymoe.text.replies.values import call_from_object, strict_json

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
        value = strict_json((yield from self._scanner.bracketed()))
        self._add_calls(*map(call_from_object, value if isinstance(value, list) else [value]))
        yield from self._scanner.skip()
        yield from self._scanner.take("</tool_call>")
