"""Ending a stream of text at the first of some strings."""

from collections.abc import Iterable
from itertools import compress

from pymoe.errors import InputError


class StopStrings:
    """Passes text on up to the first stop string to be complete, however the text is cut into pieces.

    If it `includes` the stop string, that is passed on too.
    """

    def __init__(self, stops: str | Iterable[str] | None = None, includes: bool = False) -> None:
        if stops is None:
            stops = ()
        self._stops = list(stops) if isinstance(stops, Iterable) and not isinstance(stops, str) else [stops]
        for stop in self._stops:
            if not isinstance(stop, str):
                raise InputError(f"stop holds a value of type {type(stop).__name__}; expected strings")
        self._stops = [stop for stop in self._stops if stop]
        self._includes, self._held = includes, ""
        self._is_shown: list[bool] = []  # for each character held
        #: The stop string that was found.
        self.stopped: str | None = None

    def name(self, token: str) -> bool:
        """Whether a stop string holds that token's text, or is the beginning of it."""
        return any(token in stop or token.startswith(stop) for stop in self._stops)

    def push(self, text: str, is_hidden: bool = False) -> str:
        """The text that can no longer be part of a stop string. Hidden text is searched, but not passed on."""
        if not self._stops or self.stopped:
            return "" if is_hidden or self.stopped else text
        self._is_shown += [not is_hidden] * len(text)
        text = self._held = self._held + text
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if not found:
            return self._release(unfinished_start(text, self._stops))
        _, start, self.stopped = min(found)
        before, self._held = self._release(start), ""
        return before + self.stopped if self._includes else before

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text


def unfinished_start(text: str, markers: Iterable[str], position: int = 0) -> int:
    """Where the longest tail of `text[position:]` starts that more text could make into a marker; else the end."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(position, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
