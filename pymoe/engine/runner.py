"""Putting tokens through a model, one step at a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pymoe import interrupts, system
from pymoe.engine.buffers import Buffer
from pymoe.engine.cache import Context, Storage
from pymoe.engine.costs import growth, working_bytes
from pymoe.engine.head import OutputHead
from pymoe.engine.layout import TENTATIVE, CacheLayout
from pymoe.engine.patching import run_patched, site_of
from pymoe.engine.picks import Picks, by_weight
from pymoe.engine.policy import Policy
from pymoe.engine.program import Program, Run, Step, step_of
from pymoe.engine.step import Piece, Taps
from pymoe.engine.store import Store
from pymoe.engine.stretches import Stretches
from pymoe.engine.threads import Guard
from pymoe.errors import InputError
from pymoe.graph.functions import join
from pymoe.graph.values import Graph, Value
from pymoe.kernels._runtime import EARLIER
from pymoe.schedules.schedule import Schedule

#: The tokens of a step, where each picks a quarter of the experts or more. Each expert then gets 128 of them or more,
#: beyond which a prompt gains little from sharing each read of the weights. Sparser models take longer steps.
BATCH_TOKENS = 512
_MOST_LENGTHENING = 8
#: A longer step's values take at most this share of the available memory.
_WORKING_SHARE = 1 / 32
#: `evaluate` never cuts this many tokens into several steps.
WHOLE_TOKENS = 32
#: Ctrl-C waits for the stage in progress. A slow core takes about half a second for this many multiply-adds.
STAGE_WORK = 3e10
#: The most logits that a step should make: a 262k vocabulary still gets 64 rows.
LOGIT_BYTES = 64 << 20
_CACHED_PROGRAMS = 6
#: In a step's table of forced experts, as a token's first: run none. -1 there leaves the choice to the router.
_RUN_NONE = -2
_NO_NAMES: frozenset[str] = frozenset()
_NOTHING = nullcontext()


class States(NamedTuple):
    """float32 [wanted, width] each: what the output head multiplies, and what a draft head takes."""

    final: np.ndarray
    drafting: np.ndarray


class Runner:
    """Any thread may take a step; steps take turns. A step that fails or is interrupted advances no context.

    A step ends at the final states, and `head` makes logits of those. Where only the logits are wanted, and this
    process has the whole head, its product is simply the step's last stage.

    Decoding pushes Python out of every cache, so each call on the path of one token costs microseconds, on one core.
    """

    def __init__(
        self, logits: Value, layout: CacheLayout, store: Store, adapters: Mapping[str, int] | None = None
    ) -> None:
        """`adapters` has the number for each key that a stretch may hold."""
        self.logits, self.graph, self.vocab_size = logits, logits.graph, vocabulary_size(logits)
        self._adapters = adapters or {"": 0}
        self.store, self.kernels, self.workers = store, store.kernels, store.workers
        self.storage = Storage(layout)
        self.batch_tokens = _batch_tokens(self.graph)
        self.logit_rows = max(LOGIT_BYTES // (4 * self.vocab_size), 1)
        #: Wraps every step from its start to its commit: to announce it to other ranks, or to lean its routing.
        self.around: Callable[[Sequence[Piece], Taps | None], AbstractContextManager[object]] | None = None
        #: Not where MPI ranks share the output matrix, nor for an encoder, which has none.
        self.has_whole_head = not self.graph.whole_sequence
        state = self.graph.names["output_norm"]
        drafting = self.graph.shared.get("draft_state", state)
        self.state_width, self.drafting_width = state.size, drafting.size
        self._states = state.copy() if drafting.op is state.op else join(state.heads(1), drafting)
        self._usual_max_k = max((mixture.count for mixture in self.graph.mixtures.values()), default=0) or 1
        self._fixed = {layer: m.fixed for layer, m in self.graph.mixtures.items() if m.fixed is not None}
        self._position_work = max(map(growth, self.graph.ops))
        self._programs: dict[tuple[object, ...], Program] = {}
        self._memory, self._guard = np.empty(0, np.uint8), Guard()

    @cached_property
    def head(self) -> OutputHead:
        self.refuse_encoder()
        return OutputHead(self.logits.op.matrices[0], self.logits.op.options["cap"], self.store)

    def refuse_encoder(self) -> None:
        if self.graph.whole_sequence:
            raise InputError("the model is an encoder, which predicts no tokens; it can embed or rerank texts")

    def context(self, schedule: Schedule) -> Context:
        return Context(self.storage, Policy(schedule, self.graph.mixtures))

    def steer(self, context: Context, stretches: Stretches) -> Context:
        """Have each further token of the context evaluated as the stretch at its position says."""
        context.stretches = None if stretches.is_plain else stretches
        self._set_schedule(context, stretches.at(len(context)).schedule)
        return context

    def is_one_step(self, tokens: int) -> bool:
        """Whether `evaluate` is sure to take that many tokens at once, and so to append all of them or none."""
        return tokens <= min(self.batch_tokens, WHOLE_TOKENS)

    def evaluate(
        self, context: Context, ids: Sequence[int], wanted: int = 1, taps: Taps | None = None, tentative: bool = False
    ) -> np.ndarray:
        """Append any number of tokens. Returns float32 [wanted, vocabulary] for the last of them.

        With `tentative`, the last few can be taken back.
        """
        if len(ids) == 1:
            return self.step([Piece(context, ids, wanted, tentative=int(tentative))], taps)
        self.check_ids(ids)
        logits, skipped = np.empty((wanted, self.vocab_size), np.float32), len(ids) - wanted
        start = 0
        while len(part := ids[start : start + self.step_tokens(context)]):
            rows = logits[max(start - skipped, 0) : max(start + len(part) - skipped, 0)]
            self.step([Piece(context, part, len(rows), tentative=tentative * min(len(part), TENTATIVE))], taps, rows)
            start += len(part)
        return logits

    def step(self, pieces: Sequence[Piece], taps: Taps | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """Run up to `batch_tokens` tokens from different contexts. Returns their wanted logits, in order."""
        if self.has_whole_head and not (taps and taps.variation):
            return self._advance(pieces, taps, self.logits, out)
        logits = self._room_for_logits(pieces) if out is None else out
        self._advance(pieces, taps, self._states, then=lambda states: self._make_logits(states, logits))
        return logits

    def step_for_drafts(
        self, pieces: Sequence[Piece], taps: Taps | None, whole: Sequence[bool]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """As `step`, and each piece's states for a draft head: of all its tokens if `whole`, else of the wanted."""
        logits = self._room_for_logits(pieces)
        wider = [p._replace(wanted=len(p.ids)) if is_whole else p for p, is_whole in zip(pieces, whole, strict=True)]
        ends = list(accumulate(piece.wanted for piece in wider))
        rows = [row for piece, end in zip(pieces, ends, strict=True) for row in range(end - piece.wanted, end)]
        out = self._advance(wider, taps, self._states, then=lambda states: self._make_logits(states[rows], logits))
        drafting = out[:, -self.drafting_width :]
        return logits, [drafting[end - piece.wanted : end] for piece, end in zip(wider, ends, strict=True)]

    def states(self, pieces: Sequence[Piece], taps: Taps | None = None, feed: np.ndarray | None = None) -> States:
        """A step that makes no logits. `feed` is [tokens, width], for a graph with an input."""
        out = self._advance(pieces, taps, self._states, feed=feed)
        return States(out[:, : self.state_width], out[:, -self.drafting_width :])

    def check_ids(self, ids: Sequence[int]) -> None:
        if not len(ids):
            raise InputError("there are no tokens to evaluate")
        if min(ids) < 0 or max(ids) >= self.vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise InputError(f"the token id {wrong} is not in the vocabulary; expected 0 to {self.vocab_size - 1}")

    def program(
        self,
        max_k: int = 0,
        taps: Taps | None = None,
        capacity: int = 0,
        output: Value | None = None,
        patched: frozenset[str] = _NO_NAMES,
    ) -> Program:
        """Taps and patches get a program of their own, so the ordinary one carries nothing for them."""
        max_k = self._usual_max_k if max_k <= self._usual_max_k else 1 << (max_k - 1).bit_length()
        output = output or (self.logits if self.has_whole_head else self._states)
        key = max_k, capacity, output.op, patched, taps and (taps.routing, *taps.names)
        program = self._programs.pop(key, None)
        if program is None:
            read, written = (
                [site_of(self.graph, name) for name in names] for names in ((taps and taps.names) or (), patched)
            )
            experts = [site for site in read + written if site.mixture]
            kept = [site.value.op for site in read + experts]
            kept += [mixture.route for mixture in self.graph.mixtures.values()] if taps and taps.routing else []
            program = Program(
                output,
                self.kernels,
                self.workers,
                capacity=capacity or max(self.batch_tokens, self.graph.whole_sequence),
                max_k=max_k,
                layout=self.storage.layout,
                kept=kept,
                patched={site.value.op for site in written},
                experts_apart=bool(experts),
                store=self.store,
                arena=self._arena,
            )
            if len(self._programs) == _CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program

    def step_tokens(self, context: Context) -> int:
        """How many tokens of a prompt the context should take in its next step, which must stay within one stretch.

        Fewer deep in a context, where attention is nearly all the work. Reading from a disk pays for long steps.
        """
        if together := self.tokens_together(context):
            return together
        position, most = len(context), self.batch_tokens
        if context.stretches:
            most = min(most, context.stretches.end_of(position) - position)
        if self.store.disk:
            return most
        work = STAGE_WORK * self.workers.count / max(self._position_work * position, 1)
        return int(min(most, max(work, WHOLE_TOKENS)))

    def tokens_together(self, context: Context) -> int:
        """How many of the context's next tokens see each other both ways, and so may not be parted among steps."""
        stretch = context.stretches and context.stretches.at(len(context))
        if stretch and stretch.picture and stretch.picture.together:
            return stretch.start + stretch.picture.length - len(context)
        return self.graph.whole_sequence

    def _set_schedule(self, context: Context, schedule: Schedule) -> None:
        if schedule is not context.policy.schedule and schedule != context.policy.schedule:
            context.policy = Policy(schedule, self.graph.mixtures)

    def _steered(self, piece: Piece) -> Piece:
        """The piece with what its context asks for at its positions."""
        context, start, stop = piece.context, len(piece.context), len(piece.context) + len(piece.ids)
        if context.stretches:
            assert stop <= context.stretches.end_of(start)
            whole = context.stretches.at(start)
            stretch, picture, rows = (
                whole.part(start, stop),
                whole.picture,
                slice(start - whole.start, stop - whole.start),
            )
            self._set_schedule(context, stretch.schedule)
            piece = piece._replace(
                forced=stretch.replay or piece.forced,
                patches=(
                    *(patch.rows(rows) for patch in (picture.patches if picture else ())),
                    *stretch.patches,
                    *piece.patches,
                ),
                adapter=self._adapters[stretch.adapter],
                together=bool(picture and picture.together),
                grids=context.stretches.grids,
            )
        return piece._replace(records=bool(context.picks))

    def _arena(self, size: int) -> np.ndarray:
        """Programs take turns, so they share their working memory."""
        if size > len(self._memory):
            self._memory = system.reserve(size + size // 2)
        return self._memory[:size]

    def _room_for_logits(self, pieces: Sequence[Piece]) -> np.ndarray:
        return np.empty((sum(piece.wanted for piece in pieces), self.vocab_size), np.float32)

    def _make_logits(self, states: np.ndarray, logits: np.ndarray) -> None:
        if len(logits):
            self.head(states[:, : self.state_width], logits)
            self.store.has_answered = True

    def _advance(
        self,
        pieces: Sequence[Piece],
        taps: Taps | None,
        output: Value,
        out: np.ndarray | None = None,
        feed: np.ndarray | None = None,
        then: Callable[[np.ndarray], None] | None = None,
    ) -> np.ndarray:
        """The one step. Returns the wanted rows of `output`, which `then` gets before the contexts advance."""
        tokens = wanted = max_k = 0
        whole = self.graph.whole_sequence
        is_forced, records, contexts, patched = bool(self._fixed), False, set(), _NO_NAMES
        for piece in pieces:
            context, count = piece.context, len(piece.ids)
            if context.stretches or context.picks:
                piece = self._steered(piece)
                pieces = [piece if other.context is context else other for other in pieces]
            if piece.patches or piece.records:
                records, patched = records or piece.records, patched.union(patch.name for patch in piece.patches)
            self.check_ids(piece.ids)
            assert 0 <= piece.tentative <= TENTATIVE and piece.tentative <= count >= piece.wanted >= 0
            if whole and (len(context) or count > whole):
                raise InputError(f"an encoder takes each text whole, alike for all its tokens, and of at most {whole}")
            assert context.storage is self.storage and context not in contexts
            contexts.add(context)
            tokens, wanted, max_k = tokens + count, wanted + piece.wanted, max(max_k, context.policy.max_k)
            if piece.forced or context.policy.schedule.forced:
                is_forced, max_k = True, max([max_k, *(each.shape[-1] for each in (piece.forced or {}).values())])
        varied = Policy(taps.variation.schedule, self.graph.mixtures) if taps and taps.variation else None
        assert len(pieces) == 1 if varied else 0 < tokens <= max(self.batch_tokens, whole)
        if out is None:
            out = np.empty((wanted, output.size), np.float32)
        else:
            assert out.shape == (wanted, output.size) and out.flags.c_contiguous

        with interrupts.Held(), self._guard.lock:
            asked = Taps(taps.names if taps else (), routing=True) if records else taps
            max_k, capacity = (max(max_k, varied.max_k), tokens) if varied else (max_k, 0)
            program = self.program(max_k, asked, capacity, output, patched)
            if feed is not None:
                program.feed(feed)
            forced = self._forced(pieces, tokens, program.max_k) if is_forced else None
            buffers = self.storage.next_states(len(pieces))
            step = step_of(list(map(self._run_of, pieces, buffers)), out, forced, len(self.storage.page_pools))
            expert_outputs: dict[str, np.ndarray] = {}
            with self.around(pieces, taps) if self.around else _NOTHING:
                if taps and varied:
                    self._run_varied(program, step, pieces[0].context.policy, varied, taps, out[:, : self.state_width])
                elif patched or taps:
                    expert_outputs = run_patched(program, step, pieces, taps.names if taps else ())
                else:
                    program.run(step)
                if then:
                    then(out)
                elif wanted and output is self.logits:
                    self.store.has_answered = True
                interrupts.allow()
                if taps:
                    self._collect(program, taps, tokens, expert_outputs)
                if records:
                    self._record_picks(program, pieces, tokens)
                for number, piece in enumerate(pieces):
                    piece.context.commit(piece.ids, buffers[number], piece.tentative)
        return out

    def _run_of(self, piece: Piece, next_state: Buffer | None) -> Run:
        context = piece.context
        return Run(
            piece.ids,
            len(context),
            piece.wanted,
            context.policy.address,
            context.make_room(len(piece.ids)),
            context.state.address if context.state else 0,
            next_state.address if next_state else 0,
            context.reach.tentative,
            piece.tentative,
            context.latest(EARLIER),
            self._adapters[""] if piece.adapter is None else piece.adapter,
            piece.together or bool(self.graph.whole_sequence),
            piece.grids,
        )

    def _run_varied(
        self, program: Program, step: Step, policy: Policy, varied: Policy, taps: Taps, final: np.ndarray
    ) -> None:
        """Branch off before each layer's router, so that the layers below it run only once."""
        assert taps.variation
        done = 0
        for layer in sorted(taps.variation.layers):
            stage = program.stage_of[self.graph.mixtures[layer].route]
            program.run(step, done, stage)
            # Caches and states need no saving: a stage that runs again writes the same places anew.
            arena, record, done = program.arena.copy(), policy.records[layer].copy(), stage
            try:
                policy.records[layer] = varied.records[layer]
                program.run(step, stage)
            finally:
                program.arena[:], policy.records[layer] = arena, record
            taps.varied[layer] = final.copy()
        program.run(step, done)

    def _forced(self, pieces: Sequence[Piece], tokens: int, max_k: int) -> np.ndarray:
        table = np.full((max(self.graph.mixtures) + 1, tokens, max_k), -1, np.int32)
        start = 0
        for context, ids, _, forced, *_ in pieces:
            by_token = {layer: fixed[list(ids)] for layer, fixed in self._fixed.items()}
            chosen: dict[int, Any] = {**by_token, **context.policy.schedule.forced, **(forced or {})}
            for layer, experts in chosen.items():
                if np.max(experts, initial=0) >= self.graph.mixtures[layer].experts:
                    raise InputError(f"layer {layer} has no expert {np.max(experts)}")
                rows = table[layer, start : start + len(ids)]
                rows[:, : np.shape(experts)[-1]] = experts
                rows[rows[:, 0] < 0, 0] = _RUN_NONE
            start += len(ids)
        return table

    def _collect(self, program: Program, taps: Taps, tokens: int, expert_outputs: dict[str, np.ndarray]) -> None:
        for name in taps.names:
            value = self.graph.names.get(name)
            taps.values.setdefault(name, []).append(
                program.floats(value, tokens).copy() if value else expert_outputs[name]
            )
        for layer, mixture in self.graph.mixtures.items() if taps.routing else ():
            counts, experts, weights = program.routing(mixture.route, tokens)
            used = np.arange(counts.max()) < counts[:, None]
            taps.experts.setdefault(layer, []).append(np.where(used, experts[:, : used.shape[1]], -1))
            taps.weights.setdefault(layer, []).append(np.where(used, weights[:, : used.shape[1]], np.float32(0)))

    def _record_picks(self, program: Program, pieces: Sequence[Piece], tokens: int) -> None:
        routings = (program.routing(mixture.route, tokens) for mixture in self.graph.mixtures.values())
        experts = by_weight(*map(np.stack, zip(*routings, strict=True)))
        for (context, ids, *_), end in zip(pieces, accumulate(len(piece.ids) for piece in pieces), strict=True):
            if context.picks:
                context.picks = Picks(len(context), Buffer(experts[:, end - len(ids) : end].copy()), context.picks)


def _batch_tokens(graph: Graph) -> int:
    sparsity = max((mixture.experts / max(mixture.count, 1) for mixture in graph.mixtures.values()), default=1)
    tokens = BATCH_TOKENS * min(round(sparsity / 4), _MOST_LENGTHENING)
    if tokens > BATCH_TOKENS:
        tokens = min(tokens, int(_WORKING_SHARE * system.available_memory()) // working_bytes(graph) // 64 * 64)
    return max(tokens, BATCH_TOKENS)


def vocabulary_size(logits: Value) -> int:
    """An encoder has no logits, so its embedding table says."""
    return logits.graph.names["token_embd"].op.matrices[0].rows if logits.graph.whole_sequence else logits.size
