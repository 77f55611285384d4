"""Choose how one token's products read packed weights, by timing each way on this machine.

CPUs differ: some read fastest in one stream that is prefetched far ahead, and others in several streams at once.
The choice changes no result.
"""

import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from pymoe.engine.threads import Workers
from pymoe.files.formats import format_named
from pymoe.kernels import _runtime
from pymoe.kernels._kernels import PACKED, PANEL_ROWS, Kernels

#: Streams, and the bytes that are prefetched ahead of them: `pm_fetching` in csrc/kernels/products.h.
WAYS = (1, 8192), (1, 3072), (2, 4096), (2, 2048), (4, 4096)
#: With less memory to read, a trial would time the last-level cache.
LEAST_BYTES = 256 << 20
_TYPE, _ROWS, _COLUMNS = format_named("Q4_K").id, 768, 2048  # an expert of middling size
_THREAD_SLICES, _MOST_SLICES, _ROUNDS = 8, 128, 25
#: By how much another way must beat the first, so that noise does not choose.
_MARGIN = 1.01


def choose_fetching(buffers: Sequence[np.ndarray], kernels: Kernels, workers: Workers) -> None:
    """Set `kernels.fetching`. The byte buffers, which must be in memory, stand in for weights. Takes about 60 ms."""
    size = kernels.packed_bytes(_TYPE, _ROWS, _COLUMNS)
    if not size:
        return
    starts = [part.ctypes.data + at for part in buffers for at in range(0, part.nbytes - size + 1, size)]
    if len(starts) * size < LEAST_BYTES:
        return
    product, unread = _Trial(kernels, workers), cycle(starts)
    seconds = np.empty((_ROUNDS, len(WAYS)))
    for trial, way in np.ndindex(seconds.shape):
        product.slices[:] = list(islice(unread, len(product.slices)))
        kernels.fetching = WAYS[way]
        seconds[trial, way] = product.seconds()
    typical = np.median(seconds / seconds.mean(axis=1, keepdims=True), axis=0)  # the machine's speed drifts
    typical[0] /= _MARGIN
    kernels.fetching = WAYS[typical.argmin()]


class _Trial:
    """One token of zeros times some slices, whose addresses can be changed."""

    def __init__(self, kernels: Kernels, workers: Workers) -> None:
        self.slices = np.zeros(min(_THREAD_SLICES * workers.count, _MOST_SLICES), np.uintp)
        count, stride = len(self.slices), kernels.packed_bytes(_TYPE, 1, _COLUMNS) // PANEL_ROWS
        matrix = self.slices.ctypes.data, 0, 0, stride, _TYPE + PACKED, count, _ROWS, _COLUMNS, 1, 0, 0
        op = _runtime.Op(_runtime.Kind.MATMUL, {"cap": 0}, [matrix], 0, count, _ROWS, 0, False)
        room = -(-(_runtime.ROOM_HEAD + op.scratch_bytes()) // 4096) * 4096
        sizes = 4 * _COLUMNS, 4 * count * _ROWS, op.workspace_bytes(1), room * workers.count
        self._memory = [np.zeros(size, np.uint8) for size in sizes]
        token, out, arena, rooms = (part.ctypes.data for part in self._memory)
        op.place([("constant", token, 0, 0)], ("output", 0, 0, 4 * _ROWS), 0)
        self._program = _runtime.Program(kernels, [[op]], arena, rooms, room, 0, workers.count)
        self._step = _runtime.Step([([0], 0, 1, 0, 0, 0, 0, 0, 0, (), 0, False, None)], 0, out, 0)
        self._workers = workers

    def seconds(self) -> float:
        start = time.perf_counter()
        self._workers.run(self._program, self._step, 0, 1, False)
        return time.perf_counter() - start
