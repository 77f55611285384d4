"""A sequence that grows as tokens are evaluated."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from pymoe.engine.loaded import Engine
from pymoe.engine.session_file import write_session
from pymoe.errors import ContextError, InputError, PymoeError
from pymoe.schedules.schedule import Schedule


class Session:
    """Made by `Model.session`. One thread uses it at a time; different sessions may be used at once."""

    def __init__(self, engine: Callable[[], Engine], schedule: Schedule, ctx_size: int) -> None:
        self.schedule, self.ctx_size = schedule, ctx_size
        self._engine = engine
        self._context = engine().runner.context(schedule)
        self._in_use = threading.Lock()

    def __len__(self) -> int:
        return len(self._context)

    @property
    def tokens(self) -> list[int]:
        return list(self._context.tokens)

    def eval(self, ids: Iterable[int]) -> np.ndarray:
        """Append tokens and return float32 [vocabulary] for the last. On any error or Ctrl-C, none are appended."""
        tokens, runner = token_list(ids), self._engine().runner
        with self._exclusively():
            check_fit(len(self) + len(tokens), self.ctx_size)
            # A step is all or nothing. Several run on a fork, which then takes the session's place.
            context = self._context if runner.is_one_step(len(tokens)) else self._context.fork()
            logits = runner.evaluate(context, tokens)[0]
            self._context = context
        return logits

    def reset(self) -> None:
        """Forget every token."""
        with self._exclusively():
            self._context.rewind(0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, the schedule and the cache to a file, for `Model.load_session`."""
        with self._exclusively():
            write_session(path, self._engine(), self._context)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise PymoeError("the session is in use by another thread; give each thread a session of its own")
        try:
            yield
        finally:
            self._in_use.release()


def token_list(ids: Iterable[int]) -> list[int]:
    if not isinstance(ids, str | bytes):
        try:
            return [token.__index__() for token in (ids.tolist() if isinstance(ids, np.ndarray) else ids)]
        except (TypeError, AttributeError):
            pass
    raise InputError(f"the token ids are {ids!r:.60}; expected a flat sequence of integers")


def check_fit(tokens: int, ctx_size: int) -> None:
    if tokens > ctx_size:
        raise ContextError(f"{tokens} tokens do not fit the context, which holds {ctx_size}")
