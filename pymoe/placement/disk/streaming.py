"""Experts that stay on the disk, behind a cache of bounded size."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from pymoe import system
from pymoe.engine.policy import Policy
from pymoe.engine.step import ExpertPlacement, ExpertReads, Work
from pymoe.files.model_file import ModelFile, Tensor
from pymoe.files.reader import SECTOR, Extent, Reader
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph, Mixture
from pymoe.placement.disk.division import Division, Footprint, extent_of, matrix_room, slot_bytes
from pymoe.placement.disk.slots import ABSENT, Slots

#: Requests under way at once: enough to fill a solid-state disk's queues.
READERS = 8
#: Experts that may be read ahead of the sums. Each takes a slot, so a prompt displaces no more than these at a time.
_AHEAD = 32
_REQUEST_BYTES = 8 << 20
_TABLE_BYTES = 16 << 20


class StreamedExperts(ExpertPlacement):
    """Nothing is read through the file's map. `margin` is a lead, in router logits, for experts that are here."""

    pauses = True
    reads: ExpertReads

    def __init__(
        self, file: ModelFile, graph: Graph, footprint: Footprint, division: Division, margin: float = 0
    ) -> None:
        self.batch_tokens, self.reads, self._margin = division.batch_tokens, ExpertReads(division.budget), margin
        self._disk = _Disk(Reader(file, direct=True))
        self._shared = _copy_shared(self._disk, graph, footprint)
        self._tables = [_Table(matrix, tensor) for matrix, tensor in footprint.tables.items()]
        self._layers: list[_Layer] = []
        for size, count in division.slots.items():
            mixtures = [mixture for mixture in footprint.mixtures if slot_bytes(mixture) == size]
            firsts = list(accumulate((mixture.experts for mixture in mixtures), initial=0))
            slots, memory = Slots(count, firsts.pop()), system.reserve(count * size).reshape(count, size)
            system.interleave(memory)
            self._layers += [_Layer(*pair, slots, memory, footprint) for pair in zip(mixtures, firsts, strict=True)]
        self._layers.sort(key=lambda layer: layer.mixture.layer)

    def run(self, work: Work) -> None:
        program, step = work.program, work.step
        self._disk.settle()
        self.check_file()
        for table in self._tables:
            table.fetch(self._disk, {token for piece in work.pieces for token in piece.ids})
        stage = 0
        with self._preferring_residents(work):
            for layer in self._layers:
                glu = program.stage_of[layer.mixture.glu]
                program.run(step, stage, glu)
                self._run_experts(layer, work, glu)
                stage = glu + 2
            program.run(step, stage)
        self.check_file()

    def check_file(self) -> None:
        self._disk.reader.check_unchanged()

    def close(self) -> None:
        self._disk.close()

    def _run_experts(self, layer: "_Layer", work: Work, glu: int) -> None:
        """Run "glu" on experts as they arrive, and "down" on them in ascending order, which is the order of the sum."""
        program, step, slots = work.program, work.step, layer.slots
        picked = layer.picked(work)
        here = slots.hold(picked + layer.first, _AHEAD // 4)
        ready, missing = picked[here].tolist(), deque(picked[~here].tolist())
        self.reads.hits += len(ready)
        unsummed, hidden = deque(picked.tolist()), set()
        arriving: deque[tuple[int, int, list[Future[None]]]] = deque()
        if not unsummed:
            program.run(step, glu + 1, glu + 2)  # the sums are zero
        while unsummed:
            for slot in slots.take(min(len(missing), _AHEAD - len(arriving))):
                expert = missing.popleft()
                arriving.append((expert, slot, [self._disk.start(*part) for part in layer.parts(expert, slot)]))
                self.reads.misses += 1
                self.reads.bytes_read += layer.mixture.expert_bytes
            while arriving and (not ready or all(read.done() for read in arriving[0][2])):
                expert, slot, reads = arriving.popleft()
                for read in reversed(reads):
                    read.result()
                slots.fill(slot, layer.first + expert)
                ready.append(expert)
            layer.show(ready)
            program.run(step, glu, glu + 1)
            hidden.update(ready)
            ready, wave, first_wave = [], [], len(unsummed) == len(picked)
            while unsummed and unsummed[0] in hidden:
                wave.append(unsummed.popleft())
            if wave:
                layer.show(wave)
                program.run(step, glu + 1, glu + 2, keep_sums=not first_wave)
                slots.release([layer.first + expert for expert in wave])

    @contextmanager
    def _preferring_residents(self, work: Work) -> Iterator[None]:
        """Only in steps too short to want every expert anyway, and only in layers that ban none."""
        changed: list[tuple[Policy, int]] = []
        try:
            for layer in self._layers if self._margin else ():
                if work.tokens * layer.mixture.count <= layer.mixture.experts:
                    number, address = layer.mixture.layer, layer.prefer_residents(self._margin)
                    for policy in (piece.context.policy for piece in work.pieces):
                        if number not in policy.preferences:
                            changed.append((policy, number))
                            policy.records["preference"][number] = address
            yield
        finally:
            for policy, number in changed:
                policy.records["preference"][number] = 0


class _Disk:
    """Reads on threads of their own."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._start_afresh()

    def start(self, extent: Extent, memory: np.ndarray) -> Future[None]:
        self._started.append(read := self._threads.submit(self.reader.read, extent, memory))
        return read

    def read(self, parts: Sequence[tuple[Extent, np.ndarray]]) -> None:
        if len(parts) == 1:
            return self.reader.read(*parts[0])
        for read in [self.start(*part) for part in parts]:
            read.result()

    def settle(self) -> None:
        """A step that failed may have left reads under way, into slots that the next one will use."""
        if self._process != os.getpid():
            self._start_afresh()  # a forked child has none of the threads
        wait([read for read in self._started if not read.done()])
        self._started.clear()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start_afresh(self) -> None:
        self._threads, self._process = ThreadPoolExecutor(READERS, "pymoe-reader"), os.getpid()
        self._started: list[Future[None]] = []


class _Layer:
    """One layer's experts: where each is in the file, and where in a slot its matrices go."""

    def __init__(self, mixture: Mixture, first: int, slots: Slots, memory: np.ndarray, footprint: Footprint) -> None:
        self.mixture, self.first, self.slots, self._memory = mixture, first, slots, memory
        self._slot_of = slots.slot_of[first : first + mixture.experts]
        self._locator = footprint.locator
        self._starts = list(accumulate(map(matrix_room, mixture.matrices[:-1]), initial=0))
        # A map begins on a page, so an address tells how far into a sector its bytes begin.
        self._in_first_slot = [
            memory.ctypes.data + start + (matrix.addresses % SECTOR).astype(np.intp)
            for matrix, start in zip(mixture.matrices, self._starts, strict=True)
        ]
        self._preference = np.zeros(mixture.experts, np.float32)
        self.show([])

    def picked(self, work: Work) -> np.ndarray:
        """The experts that the step wants, ascending."""
        rows = work.rows(self.mixture.glu)
        counts, ids, _ = work.program.routing(self.mixture.route, work.tokens)
        counts, ids = counts[rows], ids[rows]
        picks = np.bincount(ids[np.arange(ids.shape[1]) < counts[:, None]], minlength=self.mixture.experts)
        if len(counts):
            self.slots.note_picks(slice(self.first, self.first + len(picks)), picks, len(counts))
        return np.flatnonzero(picks)

    def parts(self, expert: int, slot: int) -> Iterator[tuple[Extent, np.ndarray]]:
        for matrix, start in zip(self.mixture.matrices, self._starts, strict=True):
            extent = self._locator.extent(matrix.slices[expert])
            assert extent
            yield extent, self._memory[slot, start:]

    def show(self, experts: list[int]) -> None:
        """Let the runtime see these experts, and no others."""
        shifts = self._slot_of[experts] * self._memory.shape[1]
        for matrix, addresses in zip(self.mixture.matrices, self._in_first_slot, strict=True):
            matrix.addresses.fill(0)
            matrix.addresses[experts] = addresses[experts] + shifts

    def prefer_residents(self, margin: float) -> int:
        """Returns the address of what to add to the ranking."""
        route = self.mixture.route
        if (route.inputs[1] is not None and not route.options["biases_logits"]) or route.options["groups"] > 1:
            # Such a router ranks scores. This is a sigmoid's steepest slope, or a softmax's at an even share.
            margin *= 1 / self.mixture.experts if route.options["scoring"] == "softmax" else 0.25
        self._preference[:] = margin * (self._slot_of != ABSENT)
        return self._preference.ctypes.data


class _Table:
    """Embeddings, in reserved memory of which only the rows of recent tokens are there."""

    def __init__(self, matrix: Matrix, tensor: Tensor) -> None:
        self._matrix, self._whole = matrix, extent_of(tensor)
        self._row_bytes = tensor.nbytes // matrix.rows
        self._most_rows = _TABLE_BYTES // (self._row_bytes + SECTOR)
        self._forget()

    def fetch(self, disk: _Disk, tokens: set[int]) -> None:
        if len(self._rows) > self._most_rows:
            self._forget()
        path, offset, _ = self._whole
        rows = [Extent(path, offset + token * self._row_bytes, self._row_bytes) for token in tokens - self._rows]
        disk.read([(row, self._memory[row.offset - row.lead - offset + self._whole.lead :]) for row in rows])
        self._rows |= tokens

    def _forget(self) -> None:
        self._rows: set[int] = set()
        self._memory = system.reserve(self._whole.span, huge=False)
        self._matrix.addresses[0] = self._memory.ctypes.data + self._whole.lead


def _copy_shared(disk: _Disk, graph: Graph, footprint: Footprint) -> np.ndarray:
    """The system could drop mapped pages to make room, and then every token would read them again."""
    memory, used = system.reserve(footprint.shared_bytes), 0
    system.interleave(memory)
    shifts, parts = {}, []
    for tensor in footprint.shared:
        path, offset, size = whole = extent_of(tensor)
        shifts[tensor] = memory.ctypes.data + used + whole.lead - tensor.data.ctypes.data
        for start in range(0, whole.span, _REQUEST_BYTES):
            part = Extent(path, offset - whole.lead + start, min(_REQUEST_BYTES, whole.lead + size - start))
            parts.append((part, memory[used + start :]))
        used += whole.span
    disk.read(parts)
    routed = {matrix for mixture in footprint.mixtures for matrix in mixture.matrices}
    for matrix in {matrix for op in graph.ops for matrix in op.matrices} - routed:
        tensors = map(footprint.locator.tensor_at, addresses := matrix.addresses.tolist())
        matrix.addresses[:] = [at + (shifts.get(it, 0) if it else 0) for at, it in zip(addresses, tensors, strict=True)]
    return memory
