"""The shape of most formats: reasoning in `<think>` tags, then content in which a marker opens tool calls."""

from typing import ClassVar

from pymoe.chat.parser import ReplyParser
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.results import ToolCall


class TaggedParser(ReplyParser):
    """As it stands, it reads plain text with reasoning. A format adds its markers and `_read_calls`."""

    call_markers: ClassVar[tuple[str, ...]] = ()
    #: How many newlines before a call are markup; None for all.
    newlines_before_call: ClassVar[int | None] = None

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        space = yield from scanner.skip()
        if (yield from scanner.take("<think>")):
            yield from scanner.skip("\n")
        elif self._in_reasoning:
            self._reasoning.write(space.lstrip("\n"))
        else:
            self._content.write(space)
            yield from self._read_answer()
            return
        closers = self.call_markers if self._tools and self.calls_close_reasoning else ()
        marker = yield from scanner.stream(self._reasoning.write, "</think>", *closers)
        self._reasoning.drop_newlines()
        if marker in closers:
            yield from self._try_calls(marker)
        else:
            yield from scanner.skip("\n")
        yield from self._read_answer(after_reasoning=True)

    def _read_answer(self, after_reasoning: bool = False) -> Reading[None]:
        markers = self._markers_in_content()
        while marker := (yield from self._scanner.stream(self._content.write, *markers)):
            yield from self._try_calls(marker)

    def _markers_in_content(self) -> tuple[str, ...]:
        return self.call_markers if self._tools else ()

    def _try_calls(self, marker: str) -> Reading[bool]:
        """Reads the calls that `marker` opened. What cannot be read becomes content."""
        self._scanner.record(marker)
        try:
            yield from self._read_calls(marker)
        except Unreadable:
            self._content.write(self._scanner.recorded())
            return False
        yield from self._scanner.skip()
        return True

    def _read_calls(self, marker: str) -> Reading[None]:
        raise NotImplementedError

    def _close(self, tag: str) -> Reading[None]:
        """Passes a closing tag. What it closes is complete, so the reply may as well end here."""
        yield from self._scanner.skip()
        if not (yield from self._scanner.take(tag)):
            if not self._scanner.ends_inside(tag):
                raise Unreadable
            yield from self._scanner.until()

    def _add_calls(self, *calls: ToolCall) -> None:
        super()._add_calls(*calls)
        self._content.drop_newlines(self.newlines_before_call)
