"""A sequence that grows as tokens are evaluated."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from pymoe.engine.cache import Context
from pymoe.engine.picks import Picks
from pymoe.engine.session_file import write_session
from pymoe.engine.steering import Patches, Replay, Steering
from pymoe.engine.stretches import Stretches
from pymoe.engine.threads import Guard
from pymoe.errors import ContextError, InputError, PymoeError
from pymoe.generation.generator import Generator, Text, token_list
from pymoe.generation.request import Request, without
from pymoe.generation.sealed import Sealed
from pymoe.results import Completion
from pymoe.schedules.rules import ExpertLayers
from pymoe.schedules.schedule import Schedule

#: Where a cache forgets, a session keeps this many earlier contexts to rewind to, at least that many tokens apart.
_CHECKPOINTS, _APART = 4, 64


class _State(NamedTuple):
    """Replaced whole, so that no interruption can leave half of a change."""

    context: Context
    #: The session's tokens that follow the context's. They run with the next ones.
    owed: list[int]
    #: How each of its tokens was routed, so that one which is evaluated again gives the same.
    stretches: Stretches
    earlier: tuple[Context, ...] = ()

    def kept(self) -> tuple[Context, ...]:
        """The earlier contexts, once this one is among them."""
        return (*self.earlier[1 - _CHECKPOINTS :], self.context) if self.context.storage.layout.forgets else ()

    def rewound(self, length: int) -> "_State":
        """Its context is its own, and may be advanced."""
        ids, contexts = (self.context.tokens + self.owed)[:length], (*self.earlier, self.context)
        context = max(
            (context for context in contexts if context.can_rewind(min(len(context), length))),
            key=len,
            default=None,
        )
        context = context.fork(min(len(context), length)) if context else self.context.fork(0)
        earlier = tuple(other for other in self.earlier if len(other) <= length)
        return _State(context, ids[len(context) :], self.stretches, earlier)


class Session(Sealed):
    """Made by `Model.session`. One thread uses it at a time; different sessions may be used at once.

    On an error or Ctrl-C, a call leaves it as it was.
    """

    def __init__(
        self,
        generator: Callable[[], Generator],
        context: Context,
        stretches: Stretches,
        schedule: Schedule,
        adapter: str,
        ctx_size: int,
    ) -> None:
        self._generator, self._state, self._ctx_size = generator, _State(context, [], stretches), ctx_size
        self._schedule, self._adapter, self._in_use = schedule, adapter, Guard()

    def __len__(self) -> int:
        return len(self._state.context) + len(self._state.owed)

    @property
    def schedule(self) -> Schedule:
        """That of the next tokens. Assign any form of schedule to change it; the tokens so far keep theirs."""
        return self._schedule

    @schedule.setter
    def schedule(self, expert_layers: ExpertLayers) -> None:
        self._schedule = self._schedule_for(expert_layers)

    @property
    def ctx_size(self) -> int:
        """The most tokens that it may hold. Assign another number to change it."""
        return self._ctx_size

    @ctx_size.setter
    def ctx_size(self, ctx_size: int) -> None:
        size = self._generator().engine.context_size(ctx_size)
        check_fit(len(self), size)
        self._ctx_size = size

    @property
    def tokens(self) -> list[int]:
        return self._state.context.tokens + self._state.owed

    def eval(
        self,
        ids: Iterable[int],
        expert_layers: ExpertLayers | None = None,
        *,
        add: Patches | None = None,
        replace: Patches | None = None,
        replay: Replay = None,
    ) -> np.ndarray:
        """Append tokens and return float32 [vocabulary] for the last. The other arguments hold for them alone."""
        tokens, runner = token_list(ids), self._generator().engine.runner
        with self._lock():
            runner.check_ids(tokens)
            check_fit((length := len(self)) + len(tokens), self.ctx_size)
            context, owed, stretches, earlier = self._state
            schedule, last = self._schedule_for(expert_layers), stretches[-1]
            is_same = last.schedule is schedule and last.start <= length and not last.patches and not last.replay
            if not (is_same and last.adapter == self._adapter and add is None and replace is None and replay is None):
                steering = Steering(runner.graph, schedule, None, add, replace, replay, self._adapter)
                stretches = steering.stretches(tokens, stretches, length)
            wants_checkpoint = len(tokens) > 1 or len(context) - len(earlier[-1] if earlier else ()) >= _APART
            # A step is all or nothing. Several run on a fork, which then takes the session's place.
            if owed or not runner.is_one_step(len(tokens)) or (wants_checkpoint and runner.storage.layout.forgets):
                context, earlier = context.fork(), self._state.kept()
            logits = runner.evaluate(runner.steer(context, stretches), owed + tokens, tentative=True)[0]
            self._state = _State(context, [], stretches, earlier)
        return logits

    def generate(
        self,
        prompt: Text = (),
        max_tokens: int | None = None,
        *,
        expert_layers: ExpertLayers | None = None,
        **options: Any,
    ) -> Completion:
        """As `Model.generate`, after the session's tokens. The prompt and the tokens generated join them."""
        options = without(options, "n", "score_from", "lora") | {"max_tokens": max_tokens}
        generator, request = self._generator(), Request.of(options, is_chat=False)
        steering = generator.steering(request, self._schedule_for(expert_layers), self._adapter)
        with self._lock():
            new = generator.ids(prompt, self.ctx_size, continues=bool(len(self)))
            ids, stretches = self.tokens + new, steering.stretches(new, self._state.stretches, len(self))
            context = self._state.rewound(min(len(self), max(len(ids) - 1, 0))).context
            if request.return_routed_experts and not context.picks:  # the earlier tokens must run again
                context = context.fork(0)
                context.picks = Picks()
            completion = generator.resume(context, ids, stretches, request, self.ctx_size)
            self._state = _State(context, (ids + completion.tokens)[len(context) :], stretches, self._state.kept())
        return completion

    def fork(self) -> "Session":
        """A session that goes its own way from here. The two share memory for as long as they can."""
        with self._lock():
            state = self._state._replace(context=self._state.context.fork())
            other = Session(
                self._generator, state.context, state.stretches, self._schedule, self._adapter, self.ctx_size
            )
            other._state = state
        return other

    __copy__ = fork

    def __deepcopy__(self, memo: object) -> "Session":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's and the tokens, which are evaluated again with the next ones."""
        return _unpickled, (
            self._generator,
            self.tokens,
            self._state.stretches,
            self._schedule,
            self._adapter,
            self.ctx_size,
        )

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens. What a cache has forgotten is evaluated again with the next tokens."""
        with self._lock():
            if not hasattr(length, "__index__") or not 0 <= length <= len(self):
                raise InputError(f"cannot rewind to {length!r:.40} tokens; expected 0 to {len(self)}")
            context, owed, _, earlier = self._state
            if not owed and context.can_rewind(length) and all(len(other) <= length for other in earlier):
                context.rewind(int(length))
            else:
                self._state = self._state.rewound(int(length))

    def reset(self) -> None:
        """Forget every token."""
        self.rewind(0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, their routing and the cache to a file, for `Model.load_session`."""
        engine = self._generator().engine
        with self._lock():
            context, owed, stretches, _ = self._state
            if owed or (context.state and context.reach.tentative):  # a plain step settles both
                context, owed, *_ = self._state.rewound(len(self) - 1)
                engine.runner.evaluate(engine.runner.steer(context, stretches), owed + self.tokens[-1:], wanted=0)
            write_session(path, engine, (context, stretches, self._schedule, self._adapter))

    def _schedule_for(self, expert_layers: ExpertLayers | None) -> Schedule:
        return self._schedule if expert_layers is None else self._generator().engine.rules.make(expert_layers)

    def _lock(self) -> Any:
        if self._in_use.lock.locked():
            raise PymoeError("the session is in use by another thread; give each thread a session of its own")
        return self._in_use.lock


def _unpickled(
    generator: Callable[[], Generator],
    tokens: list[int],
    stretches: Stretches,
    schedule: Schedule,
    adapter: str,
    ctx_size: int,
) -> Session:
    session = Session(generator, generator().engine.runner.context(schedule), stretches, schedule, adapter, ctx_size)
    session._state = session._state._replace(owed=tokens)
    return session


def check_fit(tokens: int, ctx_size: int) -> None:
    if tokens > ctx_size:
        raise ContextError(f"{tokens} tokens do not fit the context, which holds {ctx_size}", tokens=tokens)
