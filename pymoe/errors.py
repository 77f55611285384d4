"""The errors that pymoe raises on purpose. Each message is one line that names the cause."""


class PymoeError(Exception):
    """Base of every error raised on purpose."""


class ModelError(PymoeError):
    """A model cannot be found, is damaged, or is of a kind that pymoe does not run."""


class InputError(PymoeError, ValueError):
    """An argument, a text or a user's file is not acceptable."""


class ScheduleError(InputError):
    """A schedule is malformed or does not fit the model."""


class ContextError(InputError):
    """The tokens do not fit the context. `tokens` is their count, or a lower bound, where that is known."""

    def __init__(self, message: str = "", *, tokens: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
