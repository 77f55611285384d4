"""Ctrl-C, put off to places where it can do no harm. Python would raise it between any two instructions."""

import _signal as signal
import threading
from types import FrameType
from typing import Any

from pymoe.system import after_fork

# `signal` wraps `_signal` only to turn numbers into enums, which would take a quarter of Python's time in a step.


class _Hold:
    """Stands in for the handler of SIGINT. Only the main thread runs handlers, so only it holds."""

    def __init__(self, usual: Any) -> None:
        self.usual, self.thread, self.is_pressed, self.firmness = usual, threading.get_ident(), False, 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pressed = True

    def deliver(self) -> None:
        if self.is_pressed:
            self.is_pressed = False
            self.usual(signal.SIGINT, None)


#: The hold in force. Asking `signal` for it would cost more than all else that a nested block does.
_hold: _Hold | None = None


class Held:
    """In this block, Ctrl-C waits for `allow` or for the end. A `firm` block allows nothing. Blocks may nest."""

    __slots__ = ("_firm", "_is_outermost", "_own")

    def __init__(self, firm: bool = False) -> None:
        self._firm = firm

    def __enter__(self) -> None:
        global _hold
        own, self._is_outermost = _hold, False
        if own is None:
            if threading.get_ident() == threading.main_thread().ident and callable(
                usual := signal.getsignal(signal.SIGINT)
            ):
                signal.signal(signal.SIGINT, own := _Hold(usual))
                _hold, self._is_outermost = own, True
        elif own.thread != threading.get_ident():
            own = None
        if own is not None:
            own.firmness += self._firm
        self._own = own

    def __exit__(self, *exception: object) -> None:
        global _hold
        if (own := self._own) is not None:
            own.firmness -= self._firm
            if self._is_outermost:
                _hold = None
                signal.signal(signal.SIGINT, own.usual)
                own.deliver()


def allow() -> None:
    """Act on a Ctrl-C that is being held. Callers must be able to take any exception here."""
    if (hold := _hold) and hold.is_pressed and not hold.firmness and hold.thread == threading.get_ident():
        hold.deliver()


def _after_fork() -> None:
    """A child that another thread forked has nobody to end the hold."""
    global _hold
    if _hold and _hold.thread != threading.get_ident():
        usual, _hold = _hold.usual, None
        signal.signal(signal.SIGINT, usual)


after_fork(_after_fork)
