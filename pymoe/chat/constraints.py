"""What one reply may say next, token by token."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import reduce
from typing import Any

import numpy as np

from pymoe.chat.format import REPLY_START
from pymoe.chat.template import Prompt
from pymoe.errors import InputError
from pymoe.text.tokenizer import Tokenizer


class Constraint:
    """As it stands, anything goes. One is compiled for a request, and each of its replies gets a `copy`."""

    #: Whether it gives way to a hook or a bias that leaves none of its tokens.
    is_advice = False

    def copy(self) -> "Constraint":
        return self

    def allowed(self) -> np.ndarray | None:
        """bool [vocabulary], or None if `admits` decides."""
        return None

    def admits(self, token: int) -> bool:
        return True

    def accept(self, token: int) -> None:
        """Move past the token that was sampled."""


class Grammar(Constraint):
    """Any of some llguidance matchers. They run side by side: one lexer could not tell them apart where they begin
    alike. Once one is complete, the tokens that end generation are allowed."""

    def __init__(self, matchers: list[Any], vocabulary_size: int, byte_tokens: Mapping[int, int], kind: str) -> None:
        """`kind` is what errors call it."""
        self._matchers, self._size, self._byte_tokens, self._kind = matchers, vocabulary_size, byte_tokens, kind
        self._check()

    def __or__(self, other: "Grammar") -> "Grammar":
        return Grammar(self._matchers + other._matchers, self._size, self._byte_tokens, self._kind)

    def copy(self) -> "Grammar":
        return Grammar([matcher.deep_copy() for matcher in self._matchers], self._size, self._byte_tokens, self._kind)

    def after(self, *pieces: bytes | int) -> "Grammar | None":
        """A copy that has moved past ordinary text and control tokens, if they fit."""
        grammar = self.copy()
        try:
            for piece in pieces:
                for token in [piece] if isinstance(piece, int) else map(self._byte_tokens.__getitem__, piece):
                    grammar.accept(token)
        except (InputError, KeyError):
            return None
        return grammar

    def allowed(self) -> np.ndarray:
        bits = reduce(np.bitwise_or, (np.frombuffer(m.compute_bitmask(), np.uint8) for m in self._matchers))
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        # A matcher that has stopped allows only the end, so it drops out if another goes on.
        going = [matcher for matcher in self._matchers if not matcher.is_stopped() and matcher.consume_token(token)]
        self._matchers = going or [matcher for matcher in self._matchers if not matcher.is_error()] or self._matchers
        self._check()

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise InputError(f"the {self._kind} cannot be enforced: {_reason(matcher.get_error())}")


class _Watch(Constraint):
    """Follows a reply's text, for markers and for whether it is inside its reasoning."""

    is_advice = True

    def __init__(
        self, prompt: Prompt, tokenizer: Tokenizer, thinking: Iterable[str], others: Iterable[str] = ()
    ) -> None:
        self._tokenizer, self._thinking = tokenizer, [marker.encode() for marker in thinking]
        self._is_thinking = bool(self._thinking) and prompt.in_reasoning
        self._tail = b"" if prompt.begun else REPLY_START.encode()
        self._tail_length = max(map(len, [*self._thinking, *(marker.encode() for marker in others)]), default=1)

    def copy(self) -> Any:
        return copy(self)

    def accept(self, token: int) -> None:
        if self._thinking and self._past(self._thinking[self._is_thinking], token) is not None:
            self._is_thinking = not self._is_thinking
        self._tail = (self._tail + self._tokenizer.token_bytes(token))[-self._tail_length :]

    def _past(self, marker: bytes, token: int) -> bytes | None:
        """What the token has beyond the marker, if it completes that."""
        text = self._tail + self._tokenizer.token_bytes(token)
        start = text.find(marker, max(len(self._tail) - len(marker) + 1, 0))
        return None if start < 0 else text[start + len(marker) :]


class OnceOpened(_Watch):
    """Free text until it opens a call, and from there the grammar of `calls`. Until then, no mask is computed."""

    def __init__(self, calls: Grammar, openings: Mapping[str, str], prompt: Prompt, tokenizer: Tokenizer) -> None:
        thinking = None if prompt.format.calls_close_reasoning else prompt.format.thinking
        super().__init__(prompt, tokenizer, thinking or (), openings)
        self._calls, self._openings = calls, {opening.encode(): start for opening, start in openings.items()}
        self._open: Grammar | None = None

    def allowed(self) -> np.ndarray | None:
        try:
            return self._open.allowed() if self._open else None
        except InputError:  # too much work for llguidance, which is no reason to lose a reply that asked for none
            self._open = None
            return None

    def admits(self, token: int) -> bool:
        """A token that completes an opening may run on into the call."""
        return (text := self._call_text(token)) is None or self._calls.after(*text) is not None

    def accept(self, token: int) -> None:
        if self._open:
            try:
                self._open.accept(token)
            except InputError:
                self._open = None
        elif (text := self._call_text(token)) is not None:
            self._open = self._calls.after(*text)
        super().accept(token)

    def _call_text(self, token: int) -> list[bytes | int] | None:
        """How much of a call stands written, if this token opens one."""
        for opening, start in () if self._is_thinking or self._open else self._openings.items():
            if (rest := self._past(opening, token)) is not None:
                pieces = self._tokenizer.controls.split(start)
                return [*(piece.encode() if isinstance(piece, str) else piece for piece in pieces), rest]
        return None


class Budgeted(_Watch):
    """Another constraint, with the reasoning closed once it has had `budget` tokens."""

    def __init__(self, inner: Constraint, budget: int, prompt: Prompt, tokenizer: Tokenizer) -> None:
        thinking = prompt.format.thinking or prompt.format.thought_message or ()
        super().__init__(prompt, tokenizer, thinking)
        self._inner, self._left, self.is_advice = inner, budget, inner.is_advice
        self._closing = tokenizer.encode(thinking[1], add_special=False, continues=True) if thinking else []

    def copy(self) -> "Budgeted":
        other = copy(self)
        other._inner = self._inner.copy()
        return other

    def allowed(self) -> np.ndarray | None:
        allowed = self._inner.allowed()
        if not self._is_thinking or self._left > 0:
            return allowed
        forced = np.arange(len(self._tokenizer)) == self._closing[-self._left % len(self._closing)]
        return forced if allowed is None or (allowed & forced).any() else allowed

    def admits(self, token: int) -> bool:
        return self._inner.admits(token)

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        self._left = self._left - 1 if self._is_thinking else max(self._left, 0)
        super().accept(token)


def _reason(message: str) -> str:
    """llguidance's message without its position in, and quotation of, a grammar that the user never saw."""
    lines = message.strip().splitlines() or [""]
    line = lines[0].partition("): ")[2] if lines[0].startswith("at ") else lines[0]
    detail = next((later for later in lines if later.startswith("error: ")), "") if line.endswith(":") else ""
    return f"{line:.300} {detail.removeprefix('error: '):.200}".rstrip()
