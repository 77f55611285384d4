"""One step of the model for many replies: a token and its drafts for each that decodes, and pieces of the prompts."""

import time
from collections.abc import Sequence

import numpy as np

from pymoe import interrupts
from pymoe.engine.cache import Context
from pymoe.engine.layout import TENTATIVE
from pymoe.engine.picks import widened
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece
from pymoe.errors import InputError, PymoeError
from pymoe.generation.drafts.speculation import Speculation
from pymoe.generation.job import Job
from pymoe.generation.reuse import PrefixReuse
from pymoe.results import Activity

#: While replies decode, each waits for the whole step, so prompts get at most this many of its tokens.
SHARED_STEP_TOKENS = 128
#: Shorter prompts go first, but the oldest is sure of one in this many of the prompts' tokens.
_SHARE = 4

Batch = Sequence[tuple[Job, Piece]]


class Steps:
    """Plans a step, runs it, and gives each job its logits. One thread uses it at a time."""

    def __init__(self, runner: Runner, reuse: PrefixReuse, slots: int) -> None:
        if not hasattr(slots, "__index__") or not 1 <= slots <= runner.batch_tokens // 2:
            raise InputError(f"the number of parallel replies is {slots!r}; expected 1 to {runner.batch_tokens // 2}")
        self._runner, self._reuse = runner, reuse
        self.totals, self._speculation = Activity(slots), Speculation(runner)

    def take(self, active: list[Job]) -> None:
        batch = self._plan(active)
        for member in batch:
            if member[0].taps:  # taps receive every token of a step, so their job runs alone
                self._evaluate([member])
        if shared := [member for member in batch if not member[0].taps]:
            self._evaluate(shared)

    def _plan(self, active: list[Job]) -> Batch:
        batch: list[tuple[Job, Piece]] = []
        readers: list[Job] = []
        for job in active:
            if job.is_decoding:
                assert job.context is not None
                batch.append((job, Piece(job.context, job.ids[-1:])))
            elif job.has_begun or self._reuse.start(job, active, readers):
                readers.append(job)
        if not readers:
            jobs = [job for job, _ in batch]
            return list(zip(jobs, self._speculation.extend(jobs, [piece for _, piece in batch]), strict=True))
        runner, oldest = self._runner, readers[0]
        room, rows = self._prompt_room(len(batch)), runner.logit_rows
        kept = min(oldest.unread, max(room // _SHARE, 1))
        left = runner.batch_tokens - len(batch)
        for job in sorted(readers, key=lambda job: job.unread):
            kept = 0 if job is oldest else kept
            if room > kept and (piece := self._prompt_piece(job, room - kept, rows)) and len(piece.ids) <= left:
                batch.append((job, piece))
                room, left, rows = room - len(piece.ids), left - len(piece.ids), rows - piece.wanted
        return batch

    def _prompt_room(self, decoding: int) -> int:
        """The tokens that prompts may have in a step. One that reads experts from a disk is slow at any length."""
        if not decoding:
            return self._runner.batch_tokens
        share = max(self._runner.batch_tokens // _SHARE, 1)
        return share if self._runner.store.reads else min(share, SHARED_STEP_TOKENS)

    def _prompt_piece(self, job: Job, most: int, rows: int) -> Piece | None:
        """The prompt's next chunk, of at most `most` tokens, and with logits for at most `rows` of them.

        Recurrent and sliding-window caches can rewind only TENTATIVE tokens, so it ends that near any checkpoint.
        An image whose tokens see each other comes whole, even if that is more than `most`.
        """
        assert job.context is not None
        start = len(job.context)
        first_wanted = max(start, job.scored - 1)
        stop = min(start + min(most, self._runner.step_tokens(job.context)), len(job.ids), first_wanted + rows)
        tentative = 0
        if checkpoint := self._reuse.next_checkpoint(job, start, stop):
            stop = min(stop, checkpoint + TENTATIVE)
            tentative = min(stop - start, TENTATIVE)
        stop = max(stop, start + self._runner.tokens_together(job.context))
        wanted = max(stop - first_wanted, 0)
        return Piece(job.context, job.ids[start:stop], wanted, tentative=tentative) if stop > start else None

    def _evaluate(self, batch: Batch) -> None:
        start = time.perf_counter()
        try:
            batch, logits, states = self._run(batch)
        except Exception as error:
            if isinstance(error, MemoryError):
                self._reuse.cache.clear()
            if len(batch) == 1:
                batch[0][0].error = error
            # A failed step advances nothing, so each can be tried alone, and only the one at fault ends.
            for member in batch if len(batch) > 1 else ():
                self._evaluate([member])
            return
        row, generated, were_decoding = 0, self.totals.generated_tokens, [job.is_decoding for job, _ in batch]
        with interrupts.Held(firm=True):  # the contexts have advanced, so every job must follow
            for (job, piece), own in zip(batch, states, strict=True):
                try:
                    self._record(job, piece, logits, row, own)
                except BaseException as error:  # a hook may raise anything, and it is for that job's caller
                    job.error = error
                row += piece.wanted
        seconds = time.perf_counter() - start
        if all(were_decoding):
            self._speculation.record(row, self.totals.generated_tokens - generated, seconds)
        self.totals.steps += 1
        self.totals.seconds += seconds
        for (job, _), was_decoding in zip(batch, were_decoding, strict=True):
            if was_decoding:
                job.decode_seconds += seconds
            else:
                job.prompt_seconds += seconds

    def _run(self, batch: Batch) -> tuple[Batch, np.ndarray, Sequence[np.ndarray | None]]:
        """The batch as it ran, its wanted logits, and each piece's final states if a drafter has a use for them."""
        pieces, first, taps = [piece for _, piece in batch], batch[0][0], batch[0][0].taps
        if len(batch) == 1 and first.is_decoding and (ahead := self._speculation.run_ahead(first, pieces[0])):
            return [(first, ahead[0])], ahead[1], [None]
        if not any(drafter.reads_states for job, _ in batch for drafter in job.drafters):
            return batch, self._runner.step(pieces, taps), [None] * len(batch)
        whole = [any(drafter.reads_prompt for drafter in job.drafters) for job, _ in batch]
        return batch, *self._runner.step_for_drafts(pieces, taps, whole)

    def _record(self, job: Job, piece: Piece, logits: np.ndarray, row: int, states: np.ndarray | None) -> None:
        before = job.sampled
        if not job.is_decoding:
            self._read(job, piece, logits, row)
        elif piece.tentative:
            kept = self._verify(job, piece, logits, row)
            states = None if states is None else states[:kept]
        else:
            job.advance(logits[row])
        self.totals.generated_tokens += job.sampled - before
        if job.finish_reason:
            if job.request.return_routed_experts:
                self._gather_experts(job, piece.context)
            return
        try:
            for drafter in job.drafters:
                drafter.follow(piece.context, job.ids, states)
        except (PymoeError, MemoryError):
            job.drafters = []
        if job.sampled >= job.checkpoints.in_reply:
            self._reuse.keep_reply(job)

    def _gather_experts(self, job: Job, context: Context) -> None:
        """Give a finished job the experts of all its tokens, as in a trace. The last token may have yet to run."""
        if job.unread:
            self._runner.step([Piece(context, job.ids[-1:], wanted=0, tentative=1)])
        assert context.picks
        for layer, experts in context.picks.table(self._runner.graph.mixtures, len(context)).items():
            count = max(stretch.schedule[layer] for stretch in job.stretches if stretch.start < len(context))
            job.experts[layer] = widened(experts, count, -1)

    def _read(self, job: Job, piece: Piece, logits: np.ndarray, row: int) -> None:
        """Record a piece of a prompt, and sample after its last."""
        if not job.has_begun and not job.sampled:
            self.totals.cached_tokens += job.reuse.cached
        self.totals.prompt_tokens += len(piece.ids)
        job.has_begun = True
        if job.scored < len(job.ids):
            job.score(logits[row : row + piece.wanted])
        if piece.tentative:
            self._reuse.keep_checkpoint(job)
        if not job.unread:
            job.is_decoding = True
            job.advance(logits[row + piece.wanted - 1])

    def _verify(self, job: Job, piece: Piece, logits: np.ndarray, row: int) -> int:
        """Sample on for as long as the draft has the same tokens. Returns how many of the piece's tokens stay."""
        kept = 1
        try:
            job.advance(logits[row])
            while kept < len(piece.ids) and not job.finish_reason and job.ids[-1] == piece.ids[kept]:
                kept += 1
                job.advance(logits[row + kept - 1])
        finally:
            piece.context.rewind(len(piece.context) - len(piece.ids) + kept)
        job.drafted, job.accepted = job.drafted + piece.tentative, job.accepted + kept - 1
        self.totals.drafted_tokens += piece.tentative
        self.totals.accepted_tokens += kept - 1
        return kept
