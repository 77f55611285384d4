"""One reply under way: from each step's logits to a token and an event."""

import json
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pymoe.chat.constraints import Constraint
from pymoe.engine.cache import Context
from pymoe.engine.step import Taps
from pymoe.engine.stretches import Stretches
from pymoe.errors import InputError
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.prefixes import Checkpoints, Prefix
from pymoe.generation.request import Request
from pymoe.generation.sampler import Sampler, Sampling, log_odds
from pymoe.generation.writers import Writer
from pymoe.results import Event, FinishReason, Logprob, Reuse, Timings, Usage
from pymoe.text.tokenizer import Tokenizer

#: Others' steps take a reply no further than this many events beyond what its reader has asked for.
UNREAD_EVENTS = 16


class Job:
    """Whoever turns the scheduler appends to its lists and sets `done` last, so others may read them as they grow."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        marks: tuple[int, ...],
        most: int,
        stretches: Stretches,
        sampling: Sampling,
        constraint: Constraint,
        writer: Writer,
        tokenizer: Tokenizer,
        new_drafters: Callable[[], list[Drafter]],
    ) -> None:
        self.request, self.prompt, self.stretches, self.schedule = request, prompt, stretches, stretches[-1].schedule
        self._most, self._writer, self._tokenizer = most, writer, tokenizer
        self._sampler, self._constraint = Sampler(sampling, prompt, partial(_spelling, tokenizer)), constraint
        self._new_drafters, self.drafters = new_drafters, new_drafters()
        #: The prompt and the tokens generated, without one that ends generation.
        self.ids = list(prompt)
        #: The first token of the prompt whose log-probability is wanted, or else the end.
        self.scored = min(request.score_from or len(prompt), len(prompt))
        self._scope = json.dumps([request.cache_salt, stretches[0].key, bool(request.return_routed_experts)])
        self._changes = tuple((stretch.start, stretch.key) for stretch in stretches[1:])
        reusable = self.scored - 1  # the token before a scored or sampled one must run, for its logits
        self.checkpoints = Checkpoints(self.prefix(reusable), {*marks[-1:], reusable}, {*marks, reusable})
        #: A private job's context is its caller's: it neither takes from others nor gives. Taps need one.
        self.is_private = False
        self.taps: Taps | None = None
        self.context: Context | None = None

        self.events: deque[Event] = deque()
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.experts: dict[int, np.ndarray] = {}
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.reuse = Reuse()
        self.sampled = self.drafted = self.accepted = 0
        self.prompt_seconds = self.decode_seconds = 0.0
        self.has_slot = self.has_begun = self.is_decoding = self.cancelled = self.done = False
        #: Whether somebody waits for its end, and whether somebody reads its events.
        self.is_awaited = self.has_reader = False
        #: Until this time, by `time.monotonic`, it keeps its slot even if it rests.
        self.held_until = 0.0
        self._most_unread = UNREAD_EVENTS
        #: Called, in any thread, when there is more to read.
        self.on_news: Callable[[], object] = lambda: None

    @property
    def unread(self) -> int:
        """Tokens that must be evaluated before the next is sampled."""
        return len(self.ids) - len(self.context or ())

    @property
    def room(self) -> int:
        """The most tokens that it may still gain."""
        return self._most - self.sampled

    @property
    def is_resting(self) -> bool:
        return len(self.events) >= self._most_unread and not self.is_awaited

    @property
    def is_wanted(self) -> bool:
        """Whether somebody waits for its next token."""
        return self.is_awaited or (self.has_reader and not self.events)

    @property
    def has_work(self) -> bool:
        """Whether taking steps is sure to advance it."""
        return not self.done and not self.is_resting and (self.has_slot or self.is_wanted)

    @property
    def may_lose_slot(self) -> bool:
        return self.is_resting and time.monotonic() > self.held_until

    @property
    def usage(self) -> Usage:
        return Usage(len(self.prompt), self.reuse.cached, self.sampled)

    def prefix(self, length: int) -> Prefix:
        """The key of the context of its first `length` tokens."""
        return Prefix(self._scope, np.array(self.ids[:length], np.int32), self._changes)

    def set_aside(self) -> None:
        """Prepare to go on without its context, by reading its tokens as a prompt.

        It will then run twice as far ahead, so that streams which are read in turn seldom change places.
        """
        self.has_begun = self.is_decoding = False
        self.scored, self.drafters, self._most_unread = len(self.ids), self._new_drafters(), 2 * self._most_unread
        self.checkpoints.prompt = self.prefix(len(self.ids) - 1)

    def score(self, logits: np.ndarray) -> None:
        """Take float32 [tokens, vocabulary] for the next scored tokens of the prompt."""
        start = self.scored + len(self.prompt_logprobs)
        self.prompt_logprobs += map(self._logprob, logits, self.prompt[start : start + len(logits)])

    def advance(self, logits: np.ndarray) -> None:
        """Take the row of logits that follows `ids`."""
        if not self._most:
            return self._emit("length", None, None, [])
        if not self.sampled:
            self._constraint = self._constraint.copy()
        allowed = self._constraint.allowed()
        token = self._sample(logits, allowed)
        ends = token in self._tokenizer.stop_ids
        self.sampled += 1
        has_logprob = self.request.alternatives is not None and not (ends and self._writer.is_chat)
        logprobs = [self._logprob(logits, token)] if has_logprob else []
        if ends:
            return self._emit("stop", None, token, logprobs)
        self.ids.append(token)
        self.logprobs += logprobs
        self._emit("length" if self.sampled == self._most else None, token, None, logprobs)

    def rehearsal(self) -> Callable[[np.ndarray], int | None]:
        """Guesses the next tokens, each from a row of logits, and changes nothing. None is a token that ends it."""
        draw, tokenizer = self._sampler.rehearsal(), self._tokenizer
        return lambda logits: None if (token := draw(logits[: len(tokenizer)])) in tokenizer.stop_ids else token

    def result(self) -> Any:
        """A `Reply` to a conversation, or else a `Completion`."""
        read, written = len(self.prompt) - self.reuse.cached, max(self.sampled - 1, 0)
        seconds = self.prompt_seconds, self.decode_seconds
        reading, writing = (count / time if time else 0 for count, time in zip((read, written), seconds, strict=True))
        return self._writer.result(
            tokens=self.ids[len(self.prompt) :],
            prompt_tokens=list(self.prompt),
            finish_reason=self.finish_reason or "cancelled",
            usage=self.usage,
            timings=Timings(*seconds, reading, writing, self.drafted, self.accepted),
            logprobs=list(self.logprobs),
            experts=dict(self.experts),
        )

    def _sample(self, logits: np.ndarray, allowed: np.ndarray | None) -> int:
        for hook in self.request.hooks:
            shape, changed = logits.shape, hook(list(self.ids), logits := logits.copy())
            logits = logits if changed is None else np.asarray(changed, np.float32)
            if logits.shape != shape or np.isnan(logits).any():
                raise InputError(f"logits_processor gave NaN or the shape {logits.shape}; expected {shape} numbers")
        # Embedding tables may be padded past the vocabulary.
        logits, constraint = logits[: len(self._tokenizer)], self._constraint
        try:
            token = self._sampler.sample(logits, allowed, constraint.admits)
        except InputError:
            if not constraint.is_advice:
                raise
            token = self._sampler.sample(logits)
        constraint.accept(token)
        return token

    def _emit(self, reason: FinishReason | None, token: int | None, end: int | None, logprobs: list[Logprob]) -> None:
        parts = self._writer.write(token, end, is_last=reason is not None)
        if reason == "stop" or self._writer.stops.stopped:
            reason = "tool_calls" if self._writer.calls else "stop"
        if reason:
            self.finish_reason, self._constraint = reason, Constraint()
        if any(parts) or logprobs or reason:
            self.events.append(Event(*parts, logprobs, reason))

    def _logprob(self, logits: np.ndarray, token: int) -> Logprob:
        data = partial(_spelling, self._tokenizer)
        chosen, likeliest = log_odds(logits, token, self.request.alternatives or 0)
        return Logprob(token, data(token), chosen, tuple(Logprob(id, data(id), odds) for id, odds in likeliest))


def _spelling(tokenizer: Tokenizer, token: int) -> bytes:
    """A token's bytes. The rows that pad an embedding table have none."""
    return tokenizer.token_bytes(token) if token < len(tokenizer) else b""
