"""Ctrl-C, put off to places where it can do no harm. Python would raise it between any two instructions."""

import signal
import threading
from types import FrameType
from typing import Any


class _Hold:
    """Stands in for the handler of SIGINT. Only the main thread runs handlers, so only it uses this."""

    def __init__(self, usual: Any) -> None:
        self.usual, self.is_pressed, self.firmness = usual, False, 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pressed = True

    def deliver(self) -> None:
        if self.is_pressed:
            self.is_pressed = False
            self.usual(signal.SIGINT, None)


class Held:
    """In this block, Ctrl-C waits for `allow` or for the end. A `firm` block allows nothing. Blocks may nest."""

    def __init__(self, firm: bool = False) -> None:
        self._firm = firm

    def __enter__(self) -> None:
        handler = _handler()
        self._is_outermost = callable(handler) and not isinstance(handler, _Hold)
        self._hold = _Hold(handler) if self._is_outermost else handler
        if self._is_outermost:
            signal.signal(signal.SIGINT, self._hold)
        if isinstance(self._hold, _Hold):
            self._hold.firmness += self._firm

    def __exit__(self, *exception: object) -> None:
        if isinstance(self._hold, _Hold):
            self._hold.firmness -= self._firm
        if self._is_outermost:
            signal.signal(signal.SIGINT, self._hold.usual)
            self._hold.deliver()


def allow() -> None:
    """Act on a Ctrl-C that is being held. Callers must be able to take any exception here."""
    if isinstance(hold := _handler(), _Hold) and not hold.firmness:
        hold.deliver()


def _handler() -> Any:
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
