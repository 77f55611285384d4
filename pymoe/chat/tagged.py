"""The shape of most formats: reasoning in `<think>` tags, then content in which a marker opens tool calls."""

import re
from contextlib import suppress
from functools import cached_property
from itertools import islice

from pymoe.chat.layouts import Layout, is_tag, skip_markup, tags
from pymoe.chat.parser import ReplyParser
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.results import ToolCall

_MOST_MENTIONS = 16


class TaggedParser(ReplyParser):
    def _read(self) -> Reading[None]:
        scanner, (opening, closing) = self._scanner, self._markup.thinking or ("", "")
        yield from scanner.skip("\n" * self._markup.opens_with_newline)
        space = yield from scanner.skip()
        if (yield from scanner.take(opening)):
            yield from scanner.skip("\n")
        elif self._in_reasoning or (yield from scanner.peek(closing)):  # some models skip reasoning by closing it
            self._reasoning.write(space.lstrip("\n"))
        else:
            yield from self._read_answer(not self._markup.wraps_only_after_reasoning, space)
            return
        marker = yield from scanner.stream(self._reasoning.write, closing, *self._openers)
        if marker in self._openers and not self._markup.calls_close_reasoning:
            # It may only be thinking of a call. That shows when the reasoning goes on, or the reply ends.
            text, found = yield from scanner.until(closing)
            self._reasoning.write(marker + text if found else self._before_last_calls(marker + text))
            marker = found
        self._reasoning.drop_newlines()
        if marker in self._openers:
            yield from self._try_calls(marker)
        else:
            yield from scanner.skip("\n")
        yield from self._read_answer(True, (yield from scanner.skip()))

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The markers of calls. A model may leave out the one that opens a section of them."""
        layouts = self._markup.layouts if self._tools else ()
        inner = (layout.call_marker for layout in layouts if is_tag(layout.call_marker))
        return tuple(filter(None, {*(layout.marker for layout in layouts), *inner}))

    def _before_last_calls(self, text: str) -> str:
        """Sends the calls in which `text` ends, if it does, and returns what comes before them."""
        for opening in islice(re.finditer("|".join(map(re.escape, self._openers)), text), _MOST_MENTIONS):
            rest = type(self)(self._markup, self._tools)
            rest.push(text[opening.start() :])
            rest.finish()
            if rest.reply.tool_calls and not rest.reply.content:
                self._add_calls(*rest.reply.tool_calls)
                return text[: opening.start()]
        return text

    def _read_answer(self, may_be_wrapped: bool, space: str) -> Reading[None]:
        """`space` is the white space at its start, which has been read."""
        scanner, wrapping = self._scanner, (may_be_wrapped and self._markup.answer_tags) or ()
        if (yield from scanner.take(*wrapping[:1])):
            yield from scanner.skip("\n")
        else:
            self._content.write(space)
        while marker := (yield from scanner.stream(self._content.write, *self._openers, *wrapping[1:])):
            if marker in self._openers:
                yield from self._try_calls(marker)
                continue
            space = yield from scanner.skip()
            if (yield from scanner.peek(*self._openers)) or scanner.is_exhausted:
                self._content.drop_newlines()
            else:
                self._content.write(marker + space)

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
        scanner, layouts = self._scanner, self._markup.layouts
        if sections := [layout.opening.strip() for layout in layouts if layout.opening and layout.marker == marker]:
            yield from skip_markup(scanner, tags(sections[0].removeprefix(marker)))
        else:
            scanner.give_back(marker)
        closings = [tags(layout.closing) for layout in layouts if layout.closing.strip()]
        while True:
            yield from scanner.skip()
            layout, calls = yield from self._read_call()
            # A call is complete without its closing tags, if other markup follows or the reply ends.
            is_closed = not tags(layout.after_call) or (yield from skip_markup(scanner, tags(layout.after_call)))
            if not is_closed and not (yield from scanner.peek(*self._openers, *(closing[0] for closing in closings))):
                raise Unreadable
            self._add_calls(*calls)
            for closing in closings:
                if (yield from skip_markup(scanner, closing)):
                    return
            yield from skip_markup(scanner, tags(layout.separator))
            yield from scanner.skip()
            scanner.record()
            if not layout.opening:
                return

    def _read_call(self) -> Reading[tuple[Layout, list[ToolCall]]]:
        """Tries each layout that begins as the text does."""
        scanner, start = self._scanner, len(self._scanner.recorded())
        found = yield from scanner.peek(*(layout.call_marker for layout in self._markup.layouts))
        for layout in (layout for layout in self._markup.layouts if found.startswith(layout.call_marker)):
            scanner.give_back(scanner.recorded()[start:])
            with suppress(Unreadable):
                return layout, (yield from layout.read(scanner, self._tools))
        raise Unreadable

    def _add_calls(self, *calls: ToolCall) -> None:
        super()._add_calls(*calls)
        self._content.drop_newlines(self._markup.newlines_before_call)
