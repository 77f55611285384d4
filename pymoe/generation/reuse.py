"""Prefix reuse: where a prompt starts from, and where its context is kept for later prompts.

Plain attention can resume at any position of a kept context. Recurrent and sliding-window layers forget, and resume
only at checkpoints. Each of those ends a step early and holds memory, so they are placed with care.
"""

import sys
from collections.abc import Iterator, Sequence

from pymoe.engine.picks import Picks
from pymoe.engine.runner import Runner
from pymoe.generation.job import Job
from pymoe.generation.prefix_files import PrefixFiles
from pymoe.generation.prefixes import Prefix, PrefixCache
from pymoe.results import Reuse

#: A prompt waits for another that is about to evaluate this many more of its tokens.
_WORTH_WAITING = 32
#: A checkpoint lies this far before the place where two prompts parted: the next question may begin less alike.
PARTING_MARGIN = 32
#: Guessed checkpoints are at least this far apart. A further step costs about what 100 tokens do.
LEAST_GAP = 256
#: They are at most this share of their position apart, so that a prompt reuses 80% of what it shares.
_MOST_LOST = 0.2
#: In a prompt with more new tokens than this, further steps hardly count.
LONG_PROMPT = 8192
#: The tokens of the earlier sequence that `Reuse.instead` shows.
_SHOWN = 16


class PrefixReuse:
    """Joins jobs to the prefix cache, to its files and to each other. One thread uses it at a time."""

    def __init__(self, runner: Runner, cache: PrefixCache, files: PrefixFiles | None = None) -> None:
        self._runner, self.cache, self.files = runner, cache, files
        self.forgets, self.is_on = runner.storage.layout.forgets, bool(cache.max_bytes or files)

    def start(self, job: Job, active: Sequence[Job], readers: Sequence[Job]) -> bool:
        """Give a job the longest prefix that there is. False if one of the `readers` will soon have a longer."""
        if job.context is None:
            job.context = self._runner.context(job.schedule)
            job.context.picks = Picks() if job.request.return_routed_experts else None
        if job.is_private:
            self._runner.steer(job.context, job.stretches)
            return True
        prompt, earlier = job.checkpoints.prompt, []
        if self._is_cached(job):
            found, earlier = self.cache.find(prompt), self.cache.prefixes()
            if found and len(found) > len(job.context):
                job.context = found
        shared = {peer: self._borrow(job, peer) for peer in active}
        for peer in readers:
            if shared[peer] - max(len(job.context), len(peer.context or ())) >= _WORTH_WAITING:
                peer.checkpoints.likely.add(shared[peer])
                return False
        in_memory = len(job.context)
        if self.files and self._is_stored(job):
            stored = self.files.prefixes(prompt.scope)
            job.context = self.files.find(stored, prompt, job.ids, job.context)
            earlier += stored.values()
        self._runner.steer(job.context, job.stretches)
        earlier += [peer.checkpoints.prompt for peer in active if shared[peer] and peer.has_begun]
        common, instead = _parting(prompt, earlier)
        if not job.sampled:
            restored = max(len(job.context) - in_memory, job.reuse.restored)
            job.reuse = Reuse(len(job.context), restored, max(common, len(job.context)), instead)
        if self.forgets and self._is_cached(job):
            self._place_checkpoints(job, common if instead else 0)
        return True

    def next_checkpoint(self, job: Job, start: int, stop: int) -> int:
        """The first position after `start`, and up to `stop`, at which the job's context is to be kept; else 0."""
        places = job.checkpoints.likely | job.checkpoints.guessed if self.forgets and not job.is_private else ()
        return min((place for place in places if start < place <= stop), default=0)

    def keep_checkpoint(self, job: Job) -> None:
        """Keep the context of a job that has just passed a checkpoint in its prompt."""
        assert job.context is not None
        is_likely = any(job.context.can_rewind(place) for place in job.checkpoints.likely if place)
        self._keep(job, is_guess=not is_likely)
        self._save(job)

    def keep_reply(self, job: Job) -> None:
        """Keep a checkpoint within a long reply, which a client may send back with a change near its end."""
        self._keep(job, is_guess=True)
        job.checkpoints.in_reply = max(job.sampled + LEAST_GAP, int(job.sampled / (1 - _MOST_LOST)))

    def hand_on(self, job: Job, others: Sequence[Job]) -> None:
        """Keep the context of a job that gives it up, and offer it to the `others` that have yet to begin."""
        if job.context and not job.is_private:
            self._keep(job)
            self._save(job)
            for other in others:
                if not other.has_begun:
                    self._borrow(other, job)

    def _is_cached(self, job: Job) -> bool:
        return self.is_on and job.request.cache_prompt and not job.is_private

    def _is_stored(self, job: Job) -> bool:
        """The files have no place for the experts that ran."""
        return self._is_cached(job) and not job.request.return_routed_experts

    def _keep(self, job: Job, is_guess: bool = False) -> None:
        if job.context and self.cache.max_bytes and self._is_cached(job):
            self.cache.keep(job.prefix(len(job.context)), job.context, job.checkpoints, is_guess)

    def _save(self, job: Job) -> None:
        if job.context and self.files and self._is_stored(job):
            self.files.save(job.prefix(len(job.context)), job.context)

    def _borrow(self, job: Job, peer: Job) -> int:
        """Start from a peer's context, if that is further on. Returns how many tokens their prompts share."""
        may_share = job.request is peer.request or (self._is_cached(job) and self._is_cached(peer))
        if job is peer or job.is_private or peer.is_private or not may_share:
            return 0
        shared = job.checkpoints.prompt.shared(peer.checkpoints.prompt)
        length = min(shared, len(peer.context or ()))
        if peer.context and length > len(job.context or ()) and peer.context.can_rewind(length):
            job.context = peer.context.fork(length)
        return shared

    def _place_checkpoints(self, job: Job, parting: int) -> None:
        """Add one where this prompt parts from an earlier one, and guesses for where the next will part from it."""
        places, start = job.checkpoints, len(job.context or ())
        if parting:
            # A checkpoint that served well is named too, so that the cache holds on to it.
            places.likely.add(parting - PARTING_MARGIN if parting - start > 2 * PARTING_MARGIN else start)
        places.guessed = {
            guess
            for guess in _guesses(start, len(places.prompt.ids))
            if not any(0 <= guess - place < LEAST_GAP // 4 for place in places.likely)
        }
        places.in_reply = job.sampled + LEAST_GAP if self.cache.max_bytes else sys.maxsize
        self._save(job)  # which marks its file as used


def _parting(prompt: Prefix, earlier: Sequence[Prefix]) -> tuple[int, tuple[int, ...]]:
    """How much the prompt shares with the closest of the `earlier` sequences, and how that one goes on."""
    own = [other for other in earlier if other.scope == prompt.scope]
    if (closest := max(own, key=lambda other: (prompt.shared(other), len(other.ids)), default=None)) is None:
        return 0, ()
    common = prompt.shared(closest)
    return common, tuple(closest.ids[common : common + _SHOWN].tolist()) if common < len(prompt.ids) else ()


def _guesses(start: int, end: int) -> Iterator[int]:
    """Positions at growing distances from a prompt's end, since prompts mostly part near it."""
    is_long = end - start > LONG_PROMPT
    place, gap = end, LEAST_GAP // 4 if is_long else 2 * LEAST_GAP
    while place > (LONG_PROMPT // 2 if is_long else end // 2):
        place -= min(gap, max(int(place * _MOST_LOST), LEAST_GAP))
        if place - start < LEAST_GAP:
            return
        yield place
        gap = 3 * (end - place)
