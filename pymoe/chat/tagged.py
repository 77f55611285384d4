"""The shape of most formats: reasoning in `<think>` tags, then content in which a marker opens tool calls."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import ClassVar

from pymoe.chat.parser import ReplyParser
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.results import ToolCall

_MOST_MENTIONS = 16


class TaggedParser(ReplyParser):
    """As it stands, it reads plain text with reasoning. A format adds its markers and `_read_calls`."""

    call_markers: ClassVar[tuple[str, ...]] = ()
    thinking: ClassVar[tuple[str, str]] = ("<think>", "</think>")
    #: How many newlines before a call are markup; None for all.
    newlines_before_call: ClassVar[int | None] = None

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        space = yield from scanner.skip()
        if (yield from scanner.take(self.thinking[0])):
            yield from scanner.skip("\n")
        elif self._in_reasoning:
            self._reasoning.write(space.lstrip("\n"))
        else:
            self._content.write(space)
            yield from self._read_answer()
            return
        marker = yield from scanner.stream(self._reasoning.write, self.thinking[1], *self._openers())
        if marker in self.call_markers and not self.calls_close_reasoning:
            # It may only be thinking of a call. That shows when the reasoning goes on, or the reply ends.
            text, closing = yield from scanner.until(self.thinking[1])
            self._reasoning.write(marker + text if closing else self._before_last_calls(marker + text))
            marker = closing
        self._reasoning.drop_newlines()
        if marker in self.call_markers:
            yield from self._try_calls(marker)
        else:
            yield from scanner.skip("\n")
        yield from self._read_answer(after_reasoning=True)

    def _openers(self) -> tuple[str, ...]:
        return self.call_markers if self._tools else ()

    def _before_last_calls(self, text: str) -> str:
        """Sends the calls in which `text` ends, if it does, and returns what comes before them."""
        tools = [{"name": name, "parameters": schema} for name, schema in self._tools.items()]
        for opening in islice(re.finditer("|".join(map(re.escape, self.call_markers)), text), _MOST_MENTIONS):
            rest = type(self)(tools)
            rest.push(text[opening.start() :])
            rest.finish()
            if rest.reply.tool_calls and not rest.reply.content:
                self._add_calls(*rest.reply.tool_calls)
                return text[: opening.start()]
        return text

    def _read_answer(self, after_reasoning: bool = False) -> Reading[None]:
        markers = self._markers_in_content()
        while marker := (yield from self._scanner.stream(self._content.write, *markers)):
            yield from self._try_calls(marker)

    def _markers_in_content(self) -> tuple[str, ...]:
        return self._openers()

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

    def _close(self, tag: str, *later: str) -> Reading[None]:
        """Passes a closing tag. What it closes is complete, so the reply may as well end here, or go on to `later`."""
        yield from self._scanner.skip()
        if not (yield from self._scanner.take(tag)) and not (yield from self._scanner.peek(*later)):
            if not self._scanner.ends_inside(tag):
                raise Unreadable
            yield from self._scanner.until()

    def _bare_value(self, closing: str, slips: Mapping[str, str], last: tuple[str, ...]) -> Reading[str]:
        """The text up to `closing`, or if that was forgotten, up to markup that cannot be the value's own.

        `slips` maps such markup to the end of it that is left unread. Any of `last` counts at the reply's very end.
        """
        text, ending = yield from self._scanner.until(closing, *slips)
        if not ending:
            if not (ending := next((tags for tags in last if text.rstrip().endswith(tags)), "")):
                raise Unreadable
            text, slips = text.rstrip().removesuffix(ending), {ending: ending}
        self._scanner.give_back(slips.get(ending, ""))
        return text

    def _add_calls(self, *calls: ToolCall) -> None:
        super()._add_calls(*calls)
        self._content.drop_newlines(self.newlines_before_call)


class SectionParser(TaggedParser):
    """A section of calls, each between tags of its own. `call_markers` open the section and a call."""

    #: What closes the section, and what closes a call.
    closers: ClassVar[tuple[str, str]]

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner, (section_begin, call_begin), (section_end, call_end) = self._scanner, self.call_markers, self.closers
        yield from scanner.skip()
        if marker == section_begin:
            yield from scanner.expect(call_begin)
        while True:
            call = yield from self._read_call()
            yield from self._close(call_end, call_begin, section_end)
            self._add_calls(call)
            yield from scanner.skip()
            if not (yield from scanner.take(call_begin)):
                break
        yield from self._close(section_end)

    def _read_call(self) -> Reading[ToolCall]:
        """What stands between a call's tags."""
        raise NotImplementedError
