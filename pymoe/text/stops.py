"""Ending a stream of text at the first of some strings."""

from collections.abc import Iterable

from pymoe.errors import InputError


class StopStrings:
    """Passes text on up to the first stop string to be complete, however the text is cut into pieces."""

    def __init__(self, stops: str | Iterable[str] | None = None) -> None:
        if stops is None:
            stops = ()
        self._stops = list(stops) if isinstance(stops, Iterable) and not isinstance(stops, str) else [stops]
        for stop in self._stops:
            if not isinstance(stop, str):
                raise InputError(f"stop holds a value of type {type(stop).__name__}; expected strings")
        self._stops = [stop for stop in self._stops if stop]
        self._held = ""
        #: The stop string that was found.
        self.stopped: str | None = None

    def push(self, text: str) -> str:
        """The text that can no longer be part of a stop string."""
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            _, start, self.stopped = min(found)
            return text[:start]
        safe = unfinished_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held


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
