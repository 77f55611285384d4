"""Putting tokens through a model, one step at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymoe import interrupts
from pymoe.engine.cache import Context, Storage
from pymoe.engine.costs import growth
from pymoe.engine.layout import TENTATIVE, CacheLayout
from pymoe.engine.policy import Policy
from pymoe.engine.program import Program, Run, step_of
from pymoe.engine.step import ExpertPlacement, Piece, Taps, Work
from pymoe.engine.threads import Guard, Workers
from pymoe.errors import InputError
from pymoe.graph.values import Value
from pymoe.kernels._runtime import EARLIER
from pymoe.kernels.isa import chosen_kernels
from pymoe.schedules.schedule import Schedule

#: Beyond this, a prompt gains little more from sharing each read of the weights.
BATCH_TOKENS = 512
#: `evaluate` never cuts this many tokens into several steps.
WHOLE_TOKENS = 32
#: Ctrl-C waits for the stage in progress. A slow core takes about half a second for this many multiply-adds.
STAGE_WORK = 3e10
#: The most logits that a step should make: a 262k vocabulary still gets 64 rows.
LOGIT_BYTES = 64 << 20
_CACHED_PROGRAMS = 4


class Runner:
    """Any thread may call `step`; steps take turns. A step that fails or is interrupted advances no context."""

    def __init__(self, logits: Value, layout: CacheLayout, workers: Workers, placement: ExpertPlacement) -> None:
        self.logits, self.graph, self.vocab_size = logits, logits.graph, logits.size
        self.kernels, self.workers, self.placement = chosen_kernels(), workers, placement
        self.storage = Storage(layout)
        self.batch_tokens = placement.batch_tokens or BATCH_TOKENS
        self.logit_rows = max(LOGIT_BYTES // (4 * self.vocab_size), 1)
        self._usual_slots = max((mixture.count for mixture in self.graph.mixtures.values()), default=0)
        self._fixed = {layer: m.fixed for layer, m in self.graph.mixtures.items() if m.fixed is not None}
        self._position_work = max(map(growth, self.graph.ops))
        self._programs: dict[tuple[object, ...], Program] = {}
        self._guard = Guard()

    @property
    def state(self) -> Value:
        """What the output matrix multiplies."""
        return self.graph.names["output_norm"]

    def context(self, schedule: Schedule) -> Context:
        return Context(self.storage, Policy(schedule, self.graph.mixtures))

    def is_one_step(self, tokens: int) -> bool:
        """Whether `evaluate` is sure to take that many tokens at once, and so to append all of them or none."""
        return tokens <= min(self.batch_tokens, WHOLE_TOKENS)

    def evaluate(
        self, context: Context, ids: Sequence[int], wanted: int = 1, taps: Taps | None = None, tentative: bool = False
    ) -> np.ndarray:
        """Append any number of tokens. Returns float32 [wanted, vocabulary] for the last of them.

        With `tentative`, the last few can be taken back.
        """
        self.check_ids(ids)
        logits, skipped = np.empty((wanted, self.vocab_size), np.float32), len(ids) - wanted
        start = 0
        while len(part := ids[start : start + self.step_tokens(len(context))]):
            rows = logits[max(start - skipped, 0) : max(start + len(part) - skipped, 0)]
            self.step([Piece(context, part, len(rows), tentative=tentative * min(len(part), TENTATIVE))], taps, rows)
            start += len(part)
        return logits

    def step(
        self,
        pieces: Sequence[Piece],
        taps: Taps | None = None,
        out: np.ndarray | None = None,
        *,
        as_states: bool = False,
        feed: np.ndarray | None = None,
    ) -> np.ndarray:
        """Run up to `batch_tokens` tokens from different contexts. Returns their wanted logits or states, in order.

        `feed` is [tokens, width], for a graph with an input.
        """
        tokens = sum(len(piece.ids) for piece in pieces)
        for piece in pieces:
            self.check_ids(piece.ids)
            assert 0 <= piece.tentative <= min(len(piece.ids), TENTATIVE)
            assert 0 <= piece.wanted <= len(piece.ids) and piece.context.storage is self.storage
        assert 0 < tokens <= self.batch_tokens and len({id(piece.context) for piece in pieces}) == len(pieces)
        shape = sum(piece.wanted for piece in pieces), self.state.size if as_states else self.vocab_size
        logits = np.empty(shape, np.float32) if out is None else out
        assert logits.shape == shape and logits.flags.c_contiguous

        with interrupts.Held(), self._guard.lock:
            program = self.program(max(_slots_for(piece) for piece in pieces), taps, as_states)
            if feed is not None:
                program.feed(feed)
            forced = self._forced(pieces, tokens, program.slots)
            states = self.storage.next_states(len(pieces))
            runs = [
                Run(
                    ids,
                    len(context),
                    wanted,
                    context.policy.address,
                    context.make_room(len(ids)),
                    context.state.address if context.state else 0,
                    state.address if state else 0,
                    context.reach.tentative,
                    tentative,
                    context.latest(EARLIER),
                )
                for (context, ids, wanted, _, tentative), state in zip(pieces, states, strict=True)
            ]
            step = step_of(runs, logits, forced, len(self.storage.page_pools))
            self.placement.run(Work(program, step, pieces, taps, logits))
            interrupts.allow()
            if taps:
                self._collect(program, taps, tokens)
            for piece, state in zip(pieces, states, strict=True):
                piece.context.commit(piece.ids, state, piece.tentative)
        return logits

    def check_ids(self, ids: Sequence[int]) -> None:
        if not len(ids):
            raise InputError("there are no tokens to evaluate")
        if min(ids) < 0 or max(ids) >= self.vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise InputError(f"the token id {wrong} is not in the vocabulary; expected 0 to {self.vocab_size - 1}")

    def program(self, slots: int = 0, taps: Taps | None = None, as_states: bool = False) -> Program:
        """Taps get a program of their own, so the ordinary one carries nothing for them."""
        slots = max(self._usual_slots, 1) if slots <= self._usual_slots else 1 << (slots - 1).bit_length()
        key = (slots, as_states, *((taps.routing, *taps.names) if taps else ()))
        program = self._programs.pop(key, None)
        if program is None:
            kept = [self.graph.names[name].op for name in taps.names] if taps else []
            kept += [mixture.route for mixture in self.graph.mixtures.values()] if taps and taps.routing else []
            program = Program(
                self.state if as_states else self.logits,
                self.kernels,
                self.workers,
                capacity=self.batch_tokens,
                slots=slots,
                layout=self.storage.layout,
                kept=kept,
                experts_apart=self.placement.pauses,
                copies=self.placement.copies,
            )
            if len(self._programs) == _CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program

    def step_tokens(self, position: int) -> int:
        """Fewer deep in a context, where attention is nearly all the work. Reading from a disk pays for long steps."""
        if self.placement.batch_tokens:
            return self.batch_tokens
        most = STAGE_WORK * self.workers.count / max(self._position_work * position, 1)
        return int(min(self.batch_tokens, max(most, WHOLE_TOKENS)))

    def _forced(self, pieces: Sequence[Piece], tokens: int, slots: int) -> np.ndarray | None:
        if not self._fixed and not any(piece.forced or piece.context.policy.schedule.forced for piece in pieces):
            return None
        table = np.full((max(self.graph.mixtures) + 1, tokens, slots), -1, np.int32)
        start = 0
        for context, ids, _, forced, _ in pieces:
            by_token = {layer: fixed[list(ids)] for layer, fixed in self._fixed.items()}
            chosen: dict[int, Any] = {**by_token, **context.policy.schedule.forced, **(forced or {})}
            for layer, experts in chosen.items():
                if np.max(experts) >= self.graph.mixtures[layer].experts:
                    raise InputError(f"layer {layer} has no expert {np.max(experts)}")
                table[layer, start : start + len(ids), : np.shape(experts)[-1]] = experts
            start += len(ids)
        return table

    def _collect(self, program: Program, taps: Taps, tokens: int) -> None:
        for name in taps.names:
            taps.values.setdefault(name, []).append(program.floats(self.graph.names[name], tokens).copy())
        for layer, mixture in self.graph.mixtures.items() if taps.routing else ():
            counts, experts, weights = program.routing(mixture.route, tokens)
            used = np.arange(counts.max()) < counts[:, None]
            taps.experts.setdefault(layer, []).append(np.where(used, experts[:, : used.shape[1]], -1))
            taps.weights.setdefault(layer, []).append(np.where(used, weights[:, : used.shape[1]], np.float32(0)))


def _slots_for(piece: Piece) -> int:
    slots = piece.context.policy.slots
    return max(slots, *(experts.shape[-1] for experts in piece.forced.values())) if piece.forced else slots
