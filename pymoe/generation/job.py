"""One reply under way: from each step's logits to a token and an event."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from pymoe.chat.constraints import Constraint
from pymoe.engine.cache import Context
from pymoe.engine.head import Logits
from pymoe.engine.step import Taps
from pymoe.errors import InputError
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.request import Request
from pymoe.generation.sampler import Sampler, Sampling, log_odds
from pymoe.generation.writers import Writer
from pymoe.results import Event, FinishReason, Logprob, Timings, Usage
from pymoe.schedules.schedule import Schedule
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
        schedule: Schedule,
        sampling: Sampling,
        constraint: Constraint,
        writer: Writer,
        tokenizer: Tokenizer,
        drafters: list[Drafter],
    ) -> None:
        self.request, self.prompt, self.schedule = request, prompt, schedule
        self._most, self._writer, self._tokenizer = most, writer, tokenizer
        self._sampler, self._constraint = Sampler(sampling, prompt), constraint
        self.drafters = drafters
        self._needs_all = bool(request.hooks) or request.alternatives is not None
        self._reach = sampling.reach
        #: The prompt and the tokens generated, without one that ends generation.
        self.ids = list(prompt)
        #: The first token of the prompt whose log-probability is wanted, or else the end.
        self.scored = min(request.score_from or len(prompt), len(prompt))
        #: What may come from other contexts. The token before a scored or sampled one must run, for its logits.
        self.reusable = np.array(prompt[: self.scored - 1], np.int32)
        #: Jobs share prefixes only within a scope.
        self.scope = repr((schedule.key, request.cache_salt))
        #: Lengths at which later prompts are likely to resume.
        self.marks = {*marks, len(self.reusable)}
        #: A private job's context is its caller's: it neither takes from others nor gives. Taps need one.
        self.is_private = False
        self.taps: Taps | None = None
        self.context: Context | None = None

        self.events: deque[Event] = deque()
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.sampled = self.cached = self.drafted = self.accepted = 0
        self.prompt_seconds = self.decode_seconds = 0.0
        self.has_begun = self.is_awaited = self.cancelled = self.done = False
        #: Called, in any thread, when there is more to read.
        self.on_news: Callable[[], object] = lambda: None

    @property
    def unread(self) -> int:
        """Tokens of the prompt that have yet to be evaluated."""
        return max(len(self.prompt) - len(self.context or ()), 0)

    @property
    def room(self) -> int:
        """The most tokens that it may still gain."""
        return self._most - self.sampled

    @property
    def is_resting(self) -> bool:
        return len(self.events) >= UNREAD_EVENTS and not self.is_awaited

    @property
    def usage(self) -> Usage:
        return Usage(len(self.prompt), self.cached, self.sampled)

    def score(self, logits: np.ndarray) -> None:
        """Take float32 [tokens, vocabulary] for the next scored tokens of the prompt."""
        start = self.scored + len(self.prompt_logprobs)
        self.prompt_logprobs += map(self._logprob, logits, self.prompt[start : start + len(logits)])

    def advance(self, step: Logits, row: int) -> None:
        """Take the row of logits that follows `ids`."""
        if not self._most:
            return self._emit("length", None, None, [])
        if not self.sampled:
            self._constraint = self._constraint.copy()
        allowed = self._constraint.allowed()
        logits = step.whole[row] if self._needs_all or allowed is not None else step.row(row, self._reach)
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

    def result(self) -> Any:
        """A `Reply` to a conversation, or else a `Completion`."""
        read, written = len(self.prompt) - self.cached, max(self.sampled - 1, 0)
        seconds = self.prompt_seconds, self.decode_seconds
        reading, writing = (count / time if time else 0 for count, time in zip((read, written), seconds, strict=True))
        return self._writer.result(
            tokens=self.ids[len(self.prompt) :],
            prompt_tokens=list(self.prompt),
            finish_reason=self.finish_reason or "cancelled",
            usage=self.usage,
            timings=Timings(*seconds, reading, writing, self.drafted, self.accepted),
            logprobs=list(self.logprobs),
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
        def data(id: int) -> bytes:
            return self._tokenizer.token_bytes(id) if id < len(self._tokenizer) else b""

        chosen, likeliest = log_odds(logits, token, self.request.alternatives or 0)
        return Logprob(token, data(token), chosen, tuple(Logprob(id, data(id), odds) for id, odds in likeliest))
