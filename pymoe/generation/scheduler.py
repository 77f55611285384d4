"""Continuous batching: every step advances all the replies under way, and reads a piece of the waiting prompts.

It has no thread of its own. Whoever waits for a reply turns it, for everybody. Only callers that may not block get a
thread, and only while they have replies under way.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from queue import SimpleQueue

import numpy as np

from pymoe import interrupts
from pymoe.engine.head import Logits, OutputHead
from pymoe.engine.layout import TENTATIVE
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece
from pymoe.engine.threads import Guard
from pymoe.errors import InputError, PymoeError
from pymoe.generation.drafts.lengths import Offer, StepCosts
from pymoe.generation.job import Job
from pymoe.generation.prefixes import PrefixCache, shared_length

#: Waking a reader takes a core from the kernels, so fast tokens are announced a few at a time.
NEWS_SECONDS = 0.04
#: Prompts get this fraction of a step while others stream, and the oldest prompt is sure of this fraction of that.
_SHARE = 4
#: A prompt waits for another that is about to evaluate this many more of its tokens.
_WORTH_WAITING = 32

Batch = Sequence[tuple[Job, Piece]]


@dataclass
class Activity:
    """What a model has generated since it was opened, and how busy it is now."""

    slots: int
    steps: int = 0
    seconds: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    running: int = 0
    waiting: int = 0
    cache_bytes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """Any thread may submit, wait and cancel."""

    def __init__(self, runner: Runner, prefixes: PrefixCache, slots: int, head: OutputHead | None = None) -> None:
        if not hasattr(slots, "__index__") or not 1 <= slots <= runner.batch_tokens // 2:
            raise InputError(f"the number of parallel replies is {slots!r}; expected 1 to {runner.batch_tokens // 2}")
        self.prefixes, self.slots, self._runner = prefixes, slots, runner
        self._totals, self._head, self._costs = Activity(slots), head, StepCosts()
        self._jobs: dict[Job, None] = {}  # oldest first
        self._turn, self._hiring = Guard(), Guard()
        self._turner: int | None = None
        self._helper: threading.Thread | None = None
        self._attended: set[Job] = set()
        self._bells: set[SimpleQueue[None]] = set()
        self._news_time = 0.0

    @property
    def activity(self) -> Activity:
        jobs = sum(not job.cancelled for job in list(self._jobs))
        running = min(jobs, self.slots)
        return replace(self._totals, running=running, waiting=jobs - running, cache_bytes=self.prefixes.bytes)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._jobs.update(dict.fromkeys(jobs))

    def cancel(self, job: Job) -> None:
        """It ends before the next step. Any code may call this, a finalizer too."""
        job.cancelled = True
        job.on_news()
        self._ring()

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Take steps until `is_ready`, or sleep while another thread does."""
        if self._turner == threading.get_ident():
            raise PymoeError("a logits_processor cannot wait for a reply from its own model")
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            self._bells.add(bell)
            while not is_ready() and not self._take_turn(is_ready):
                bell.get()
        finally:
            self._bells.discard(bell)

    def attend(self, job: Job) -> None:
        """See the job to its end with nobody waiting."""
        job.is_awaited = True
        with self._hiring.lock:
            self._attended.add(job)
            if not (self._helper and self._helper.is_alive()):
                self._helper = threading.Thread(target=self._help, name="pymoe-scheduler", daemon=True)
                self._helper.start()

    def step(self) -> None:
        """The caller has the turn."""
        jobs = list(self._jobs)
        for job in jobs:
            if job.cancelled:
                self._release(job, ())
        active = list(islice((job for job in jobs if not job.done and not job.is_resting), self.slots))
        batch = self._plan(active)
        # Taps receive every token of a step.
        for members in [m for m in batch if not m[0].taps], *([m] for m in batch if m[0].taps):
            if members:
                self._evaluate(members)
        for job in active:
            if job.finish_reason or job.error:
                self._release(job, active)
        if time.perf_counter() - self._news_time >= NEWS_SECONDS:
            self._announce(active)

    def _take_turn(self, is_ready: Callable[[], object]) -> bool:
        with interrupts.Held():
            if not self._turn.lock.acquire(blocking=False):
                return False
            try:
                self._turner = threading.get_ident()
                if self._turn.is_broken:
                    self._turn.is_broken = False
                    self._fail_begun(PymoeError("the process forked while another thread worked on this reply"))
                while not is_ready():
                    try:
                        self.step()
                    except MemoryError as error:  # in bookkeeping; later jobs may still succeed
                        self._fail_begun(error)
            finally:
                self._turner = None
                self._turn.lock.release()
                self._ring()
        return True

    def _help(self) -> None:
        def is_idle() -> bool:
            self._attended.difference_update([job for job in list(self._attended) if job.done])
            return not self._attended

        while True:
            self.wait(is_idle)
            with self._hiring.lock:
                if is_idle():
                    self._helper = None
                    return

    def _plan(self, active: list[Job]) -> Batch:
        batch = [(job, Piece(job.context, job.ids[-1:])) for job in active if job.context and not job.unread]
        readers: list[Job] = []
        for job in (job for job in active if job.unread):
            if job.has_begun or self._seat(job, active, readers):
                readers.append(job)
        if not readers:
            return self._with_drafts(batch)
        self._announce(active)  # the step will be a long one
        room = max(self._runner.batch_tokens // (_SHARE if batch else 1), 1)
        rows, oldest = self._runner.logit_rows, readers[0]
        kept = min(oldest.unread, max(room // _SHARE, 1))
        for job in sorted(readers, key=lambda job: job.unread):
            kept = 0 if job is oldest else kept
            if room > kept and (piece := self._prompt_piece(job, room - kept, rows)):
                batch.append((job, piece))
                room, rows = room - len(piece.ids), rows - piece.wanted
        return batch

    def _with_drafts(self, batch: Batch) -> Batch:
        """Each reply's most promising drafter competes for the step's room."""
        room, best = min(self._runner.batch_tokens, self._runner.logit_rows) - len(batch), []
        for job, _ in batch:
            most = min(TENTATIVE, job.room - 1, room)
            offers = [(Offer(drafter.chances(job.ids, most), drafter.seconds), drafter) for drafter in job.drafters]
            if len(offers) > 1:
                offers.sort(key=lambda pair: -self._costs.best_lengths(pair[:1], most)[0])
            best.append(offers[0] if offers else (Offer(()), None))
        if not any(offer.chances for offer, _ in best):
            return batch
        drafted, (_, lengths) = [], self._costs.best_lengths([offer for offer, _ in best], room)
        for (job, piece), (_, drafter), length in zip(batch, best, lengths, strict=True):
            start = time.perf_counter()
            try:
                draft = drafter.propose(piece.context, job.ids, length) if drafter and length else []
            except (PymoeError, MemoryError):  # a damaged drafter is no reason to lose the reply
                draft, job.drafters = [], []
            job.decode_seconds += time.perf_counter() - start
            drafted.append((job, Piece(piece.context, [*piece.ids, *draft], 1 + len(draft), tentative=len(draft))))
        return drafted

    def _seat(self, job: Job, active: list[Job], readers: list[Job]) -> bool:
        """Give a job the best start that there is. False if one of the `readers` will soon have a better."""
        if job.context is None:
            job.context = self._runner.context(job.schedule)
        if job.is_private:
            return True
        found = self.prefixes.find(job.scope, job.reusable) if job.request.cache_prompt else None
        if found and len(found) > len(job.context):
            job.context, job.cached = found, len(found)
        shared = {peer: self._borrow(job, peer) for peer in active}
        for peer in readers:
            if shared[peer] - max(len(job.context), len(peer.context or ())) >= _WORTH_WAITING:
                peer.marks.add(shared[peer])
                return False
        return True

    def _borrow(self, job: Job, peer: Job) -> int:
        """Start from a peer's context, if that is further on. Returns how many tokens their prompts share."""
        are_cached = self.prefixes.max_bytes and job.request.cache_prompt and peer.request.cache_prompt
        may_share = are_cached or job.request is peer.request
        if job is peer or job.is_private or peer.is_private or job.scope != peer.scope or not may_share:
            return 0
        shared = shared_length(job.reusable, peer.reusable)
        length = min(shared, len(peer.context or ()))
        if peer.context and length > len(job.context or ()) and peer.context.can_rewind(length):
            job.context, job.cached = peer.context.fork(length), length
        return shared

    def _prompt_piece(self, job: Job, most: int, rows: int) -> Piece | None:
        """A context that forgets must stop while it can still go back to a mark."""
        assert job.context is not None
        start, first_wanted = len(job.context), job.scored - 1
        stop = min(start + min(most, self._runner.step_tokens(start)), len(job.prompt), max(start, first_wanted) + rows)
        mark = min((mark for mark in job.marks if start < mark <= stop), default=0)
        if keeps := bool(mark) and self._runner.storage.layout.forgets and not job.is_private:
            stop = min(stop, mark + TENTATIVE)
        tentative = min(stop - start, TENTATIVE) if keeps else 0
        wanted = max(stop - max(start, first_wanted), 0)
        return Piece(job.context, job.prompt[start:stop], wanted, tentative=tentative) if stop > start else None

    def _evaluate(self, batch: Batch) -> None:
        start = time.perf_counter()
        try:
            logits, states = self._run(batch)
        except Exception as error:
            if isinstance(error, MemoryError):
                self.prefixes.clear()
            if len(batch) == 1:
                batch[0][0].error = error
            # A failed step advances nothing, so each can be tried alone, and only the one at fault ends.
            for member in batch if len(batch) > 1 else ():
                self._evaluate([member])
            return
        row, were_read = 0, [not job.sampled for job, _ in batch]
        for (job, piece), own in zip(batch, states, strict=True):
            try:
                with interrupts.Held(firm=True):  # logits may yet have to be computed
                    self._record(job, piece, logits, row, own)
            except BaseException as error:  # a hook may raise anything, and it is for that job's caller
                job.error = error
            row += piece.wanted
        seconds = time.perf_counter() - start
        if not any(were_read):
            self._costs.record(row, seconds)
        self._totals.steps += 1
        self._totals.seconds += seconds
        for (job, _), was_read in zip(batch, were_read, strict=True):
            job.prompt_seconds += seconds * was_read
            job.decode_seconds += seconds * (not was_read)

    def _run(self, batch: Batch) -> tuple[Logits, Sequence[np.ndarray | None]]:
        """The wanted logits, and each piece's final states if the model has a use for them."""
        pieces, taps = [piece for _, piece in batch], batch[0][0].taps
        if self._head is None:
            return Logits(self._runner.step(pieces, taps)), [None] * len(batch)
        wider = [
            piece._replace(wanted=len(piece.ids)) if any(drafter.reads_prompt for drafter in job.drafters) else piece
            for job, piece in batch
        ]
        rows = self._runner.step(wider, taps, as_states=True)
        states = [rows[start:stop] for start, stop in pairwise(accumulate((p.wanted for p in wider), initial=0))]
        wanted = [own[len(own) - piece.wanted :] for own, piece in zip(states, pieces, strict=True)]
        return self._head.logits(np.concatenate(wanted)), states

    def _record(self, job: Job, piece: Piece, logits: Logits, row: int, states: np.ndarray | None) -> None:
        before, context = job.sampled, piece.context
        if before:
            kept = self._verify(job, piece, logits, row)
            states = None if states is None else states[:kept]
        else:
            self._totals.cached_tokens += 0 if job.has_begun else job.cached
            self._totals.prompt_tokens += len(piece.ids)
            job.has_begun = True
            if job.scored < len(job.prompt):
                job.score(logits.whole[row : row + piece.wanted])
            if piece.tentative and job.request.cache_prompt:
                self.prefixes.keep(job.scope, context, job.reusable, job.marks)
            if not job.unread:
                self._news_time = 0  # a first token never waits
                job.advance(logits, row + piece.wanted - 1)
        self._totals.generated_tokens += job.sampled - before
        try:
            for drafter in () if job.finish_reason else job.drafters:
                drafter.follow(context, job.ids, states)
        except (PymoeError, MemoryError):
            job.drafters = []

    def _verify(self, job: Job, piece: Piece, logits: Logits, row: int) -> int:
        """Sample on for as long as the draft has the same tokens. Returns how many of the piece's tokens stay."""
        kept = 1
        try:
            job.advance(logits, row)
            while kept < len(piece.ids) and not job.finish_reason and job.ids[-1] == piece.ids[kept]:
                kept += 1
                job.advance(logits, row + kept - 1)
        finally:
            piece.context.rewind(len(piece.context) - len(piece.ids) + kept)
        job.drafted, job.accepted = job.drafted + piece.tentative, job.accepted + kept - 1
        self._totals.drafted_tokens += piece.tentative
        self._totals.accepted_tokens += kept - 1
        return kept

    def _release(self, job: Job, active: Sequence[Job]) -> None:
        if job.context and not job.is_private and not job.error:
            if job.request.cache_prompt:
                self.prefixes.keep(job.scope, job.context, job.reusable, job.marks)
            for other in active:
                if not other.has_begun and not other.done:
                    self._borrow(other, job)
        if not job.is_private:
            job.context = None
        if isinstance(job.error, PymoeError | MemoryError):  # its frames would keep a step's contexts alive
            job.error = job.error.with_traceback(None)
        del self._jobs[job]
        job.done = True
        job.on_news()
        self._ring()

    def _fail_begun(self, error: Exception) -> None:
        self.prefixes.clear()
        for job in [job for job in list(self._jobs) if job.context is not None] or list(self._jobs)[:1]:
            job.error = error
            self._release(job, ())

    def _announce(self, active: Sequence[Job]) -> None:
        self._news_time = time.perf_counter()
        for job in active:
            if job.events:
                job.on_news()
        self._ring()

    def _ring(self) -> None:
        for bell in list(self._bells):
            if bell.empty():
                bell.put(None)
