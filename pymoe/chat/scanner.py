"""Reading text that has not all arrived.

A parser is a generator that reads straight through a reply with `yield from`. Where the next step depends on text
still to come, the scanner yields, and the parser sleeps until it is fed. So the result cannot depend on where the
text was cut, and nothing is read twice.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from pymoe.text.stops import unfinished_start

T = TypeVar("T")
Reading = Generator[None, None, T]

WHITESPACE = " \t\r\n"


class Unreadable(Exception):
    """What began like a tool call is not one."""


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._recorded: list[str] = []
        self.closed = False

    @property
    def is_exhausted(self) -> bool:
        return self.closed and self._position == len(self._text)

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def record(self, start: str = "") -> None:
        """Begins anew the record of what is read, which a failed call gives back as content."""
        self._recorded = [start]

    def recorded(self) -> str:
        return "".join(self._recorded)

    def give_back(self, text: str) -> None:
        """Unread the end of what was read."""
        if text:
            self._text, self._position = text + self._text[self._position :], 0
            self._recorded = [self.recorded().removesuffix(text)]

    def peek(self, *markers: str) -> Reading[str]:
        """The longest marker that comes next, or an empty string."""
        while not self.closed and self.ends_inside(*markers):
            yield
        return max((marker for marker in markers if self._text.startswith(marker, self._position)), key=len, default="")

    def take(self, *markers: str) -> Reading[str]:
        """As `peek`, and passes the marker."""
        marker = yield from self.peek(*markers)
        return self._advance(self._position + len(marker))

    def expect(self, *markers: str) -> Reading[str]:
        """As `take`, where one of the markers has to come."""
        if not (marker := (yield from self.take(*markers))):
            raise Unreadable
        return marker

    def ends_inside(self, *markers: str) -> bool:
        """Whether the unread text is only the beginning of a marker, or is empty."""
        left = len(self._text) - self._position
        return any(left < len(marker) and marker.startswith(self._text[self._position :]) for marker in markers)

    def skip(self, characters: str = WHITESPACE) -> Reading[str]:
        """Passes a run of these characters, and returns it."""
        pieces = []
        while True:
            end = self._position
            while end < len(self._text) and self._text[end] in characters:
                end += 1
            pieces.append(self._advance(end))
            if end < len(self._text) or self.closed:
                return "".join(pieces)
            yield

    def stream(self, sink: Callable[[str], object], *markers: str) -> Reading[str]:
        """Hands text to `sink` up to the first marker, which is passed and returned, or else to the end."""
        pattern = _any_of(markers)
        while True:
            settled = len(self._text) if self.closed else unfinished_start(self._text, markers, self._position)
            found = pattern.search(self._text, self._position)
            if found and found.start() < settled:
                sink(self._advance(found.start()))
                return self._advance(found.end())
            sink(self._advance(settled))
            if self.closed:
                return ""
            yield

    def until(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text up to the first marker, and that marker, which is empty if the input ended first."""
        pieces: list[str] = []
        marker = yield from self.stream(pieces.append, *markers)
        return "".join(pieces), marker

    def before(self, marker: str, *forbidden: str) -> Reading[str]:
        """The text up to `marker`, which has to come, and before any of `forbidden`."""
        text, found = yield from self.until(marker, *forbidden)
        if found != marker:
            raise Unreadable
        return text

    def quoted(self, quote: str) -> Reading[str]:
        """The rest of a string, with its escapes as they are. The closing quote is passed."""
        pieces: list[str] = []
        while (marker := (yield from self.stream(pieces.append, quote, "\\" + quote, "\\\\"))) != quote:
            if not marker:
                raise Unreadable
            pieces.append(marker)
        return "".join(pieces)

    def bracketed(self) -> Reading[str]:
        """The text from the bracket that comes next to its partner. Brackets in quoted strings do not count."""
        pieces = [(yield from self.expect(*"{[("))]
        depth = 1
        while depth:
            marker = yield from self.stream(pieces.append, *"{[()]}<\"'")
            if marker in ("", "<"):  # outside a string, `<` begins the next tag: a closing bracket was forgotten
                raise Unreadable
            pieces.append(marker)
            if marker in "\"'":
                pieces += (yield from self.quoted(marker)), marker
            else:
                depth += 1 if marker in "{[(" else -1
        return "".join(pieces)

    def _advance(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        self._recorded.append(text)
        return text


@lru_cache(maxsize=256)
def _any_of(markers: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
