"""Experts that stay on the disk, behind a cache of bounded size."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np

from pymoe import system
from pymoe.crew import Crew
from pymoe.engine.engine import Engine
from pymoe.engine.program import Program, Step
from pymoe.engine.step import Piece, Taps
from pymoe.engine.store import ExpertReads, Held
from pymoe.files.reader import SECTOR, Extent
from pymoe.graph.values import Mixture, Op
from pymoe.placement.disk.division import Division, Footprint, frame_bytes, matrix_room
from pymoe.placement.disk.frames import ABSENT, Frames
from pymoe.placement.disk.tables import Table
from pymoe.placement.weights import Experts, Files

#: Requests under way at once: enough to fill a solid-state disk's queues.
READERS = 8
#: Experts that may be read ahead of the sums. Each takes a frame, so a prompt displaces no more than these at a time.
_AHEAD = 32


def keep_on_disk(
    engine: Engine, footprint: Footprint, files: Files, division: Division, reads: ExpertReads, margin: float
) -> None:
    """Make the disk the home of the experts and the embeddings, so that none is read through the file's map.

    `margin` is a lead, in router logits, for experts that are in memory.
    """
    store, readers, tables, cached = engine.store, _Readers(files), [], {}
    for matrix in footprint.tables:
        tables.append(table := Table(footprint.extent(matrix.slices[0]), matrix.stride, readers.read))
        store.put(matrix, Held(table.addresses, matrix.format.id, matrix.stride, fetch=table), is_table=True)
    for size, count in division.frames.items():
        layers = [layer for layer in footprint.layers if frame_bytes(layer) == size]
        firsts = list(accumulate((layer.matrices[0].count for layer in layers), initial=0))
        frames, memory = Frames(count, firsts.pop()), system.reserve(count * size).reshape(count, size)
        system.bind(memory)
        for layer, first in zip(layers, firsts, strict=True):
            cached[layer.down] = fetch = _CachedExperts(layer, first, frames, memory, footprint, readers, reads)
            for matrix, addresses in zip(layer.matrices, fetch.shown, strict=True):
                store.put(matrix, Held(addresses[None], matrix.format.id, matrix.stride, fetch=fetch))
    store.disk, store.reads, engine.runner.batch_tokens = _Disk(files, readers, tables), reads, division.batch_tokens
    if margin:
        mixtures = {m.layer: (m, cached[m.down]) for m in engine.graph.mixtures.values() if m.down in cached}
        engine.runner.around = partial(_preferring_residents, mixtures, margin)


class _Readers:
    """Reads on threads of their own."""

    def __init__(self, files: Files) -> None:
        self._files, self._crew = files, Crew(READERS, "pymoe-reader")
        self._started: list[Future[None]] = []
        self._process = os.getpid()

    def start(self, *parts: tuple[Extent, np.ndarray]) -> Future[None]:
        self._started.append(read := self._crew.submit(_read, self._files, parts))
        return read

    def read(self, parts: Sequence[tuple[Extent, np.ndarray]]) -> None:
        if len(parts) == 1:
            return self._files.read(*parts[0])
        for read in [self.start(*parts[first::READERS]) for first in range(min(len(parts), READERS))]:
            read.result()

    def settle(self) -> None:
        """Wait for the reads that a failed step left under way, into frames that the next one will use."""
        if self._process == os.getpid():  # a forked child has none of the threads
            wait([read for read in self._started if not read.done()])
        self._started, self._process = [], os.getpid()


def _read(files: Files, parts: Sequence[tuple[Extent, np.ndarray]]) -> None:
    for part in parts:
        files.read(*part)


class _Disk:
    def __init__(self, files: Files, readers: _Readers, tables: Sequence[Table]) -> None:
        self._files, self._readers, self._tables = files, readers, tables

    def begin(self) -> None:
        self._readers.settle()
        self.check_file()
        for table in self._tables:
            table.trim()

    def check_file(self) -> None:
        self._files.check_unchanged()


class _CachedExperts:
    """One layer's experts, numbered from `first` among those that share the `frames` of `memory`."""

    stages = 2

    def __init__(
        self,
        layer: Experts,
        first: int,
        frames: Frames,
        memory: np.ndarray,
        footprint: Footprint,
        readers: _Readers,
        reads: ExpertReads,
    ) -> None:
        self._layer, self._first, self._frames, self._memory = layer, first, frames, memory
        self._footprint, self._readers, self._reads = footprint, readers, reads
        self._is_present = layer.matrices[0].addresses != 0
        self._frame_of = frames.frame_of[first : first + len(self._is_present)]
        self._starts = list(accumulate(map(matrix_room, layer.matrices[:-1]), initial=0))
        # A map begins on a page, so an address tells how far into a sector its bytes begin.
        self._in_first_frame = [
            memory.ctypes.data + start + (matrix.addresses % SECTOR).astype(np.intp)
            for matrix, start in zip(layer.matrices, self._starts, strict=True)
        ]
        #: For each matrix, the table of addresses that the runtime reads.
        self.shown = [np.zeros(matrix.count, np.uintp) for matrix in layer.matrices]

    @property
    def is_resident(self) -> np.ndarray:
        return self._frame_of != ABSENT

    def run(self, program: Program, step: Step, op: Op) -> None:
        """Run "glu" on experts as they arrive, and "down" on them in ascending order, which is the order of the sum."""
        glu, frames, picked = program.stage_of[op], self._frames, self._picked(program, step, op)
        here = frames.hold(picked + self._first, _AHEAD // 4)
        ready, missing = picked[here].tolist(), deque(picked[~here].tolist())
        self._reads.hits += len(ready)
        unsummed, hidden = deque(picked.tolist()), set()
        arriving: deque[tuple[int, int, list[Future[None]]]] = deque()
        if not unsummed:
            self._show([])
            program.run_stages(step, glu + 1, glu + 2)  # the sums are zero
        while unsummed:
            for frame in frames.take(min(len(missing), _AHEAD - len(arriving))):
                expert = missing.popleft()
                arriving.append((expert, frame, list(map(self._readers.start, self._parts(expert, frame)))))
                self._reads.misses += 1
                self._reads.bytes_read += self._layer.expert_bytes
            while arriving and (not ready or all(read.done() for read in arriving[0][2])):
                expert, frame, reads = arriving.popleft()
                for read in reversed(reads):
                    read.result()
                frames.fill(frame, self._first + expert)
                ready.append(expert)
            self._show(ready)
            program.run_stages(step, glu, glu + 1)
            hidden.update(ready)
            ready, wave, first_wave = [], [], len(unsummed) == len(picked)
            while unsummed and unsummed[0] in hidden:
                wave.append(unsummed.popleft())
            if wave:
                self._show(wave)
                program.run_stages(step, glu + 1, glu + 2, keep_sums=not first_wave)
                frames.release([self._first + expert for expert in wave])

    def _picked(self, program: Program, step: Step, glu: Op) -> np.ndarray:
        """The experts that the step wants, ascending."""
        assert glu.routing
        rows, experts = program.rows(step, glu), len(self._is_present)
        counts, ids, _ = program.routing(glu.routing, step.tokens)
        counts, ids = counts[rows], ids[rows]
        picks = np.bincount(ids[np.arange(ids.shape[1]) < counts[:, None]], minlength=experts) * self._is_present
        if len(counts):
            self._frames.note_picks(slice(self._first, self._first + experts), picks, len(counts))
        return np.flatnonzero(picks)

    def _parts(self, expert: int, frame: int) -> Iterator[tuple[Extent, np.ndarray]]:
        for matrix, start in zip(self._layer.matrices, self._starts, strict=True):
            yield self._footprint.extent(matrix.slices[expert]), self._memory[frame, start:]

    def _show(self, experts: list[int]) -> None:
        """Let the runtime see these experts, and no others."""
        shifts = self._frame_of[experts] * self._memory.shape[1]
        for shown, addresses in zip(self.shown, self._in_first_frame, strict=True):
            shown.fill(0)
            shown[experts] = addresses[experts] + shifts


@contextmanager
def _preferring_residents(
    layers: Mapping[int, tuple[Mixture, _CachedExperts]], margin: float, pieces: Sequence[Piece], _: Taps | None
) -> Iterator[None]:
    """Give the experts in memory a lead in each router's ranking, for one step.

    Steps that are long enough to want every expert anyway are left alone, and so are layers that ban some.
    """
    tokens = sum(len(piece.ids) for piece in pieces)
    short = {layer: pair for layer, pair in layers.items() if tokens * pair[0].count <= pair[0].experts}
    leads = {layer: _lead(mixture, margin) * cached.is_resident for layer, (mixture, cached) in short.items()}
    policies = [piece.context.policy for piece in pieces]
    changed = [(policy, layer) for policy in policies for layer in leads if layer not in policy.preferences]
    try:
        for policy, layer in changed:
            policy.records["preference"][layer] = leads[layer].ctypes.data
        yield
    finally:
        for policy, layer in changed:
            policy.records["preference"][layer] = 0


def _lead(mixture: Mixture, margin: float) -> np.float32:
    route = mixture.route
    if (route.inputs[1] is not None and not route.options["biases_logits"]) or route.options["groups"] > 1:
        # Such a router ranks scores. This is a sigmoid's steepest slope, or a softmax's at an even share.
        margin *= 1 / mixture.experts if route.options["scoring"] == "softmax" else 0.25
    return np.float32(margin)
