"""Private copies of matrices, in the file's layout or packed for this CPU."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from pymoe import system
from pymoe.crew import Crew
from pymoe.engine.fetching import choose_fetching
from pymoe.engine.store import Held, Store
from pymoe.graph.allocation import whole_lines
from pymoe.graph.matrix import Matrix
from pymoe.kernels._kernels import PACKED, PANEL_ROWS, Kernels
from pymoe.placement.disk.fetching import READERS
from pymoe.placement.weights import Files, stored_bytes

#: One thread copies this much in about 2 ms, which is as long as a step may have to wait for its turn.
_TASK_BYTES = 4 << 20

#: Rows [rows, row bytes] of the file, and the bytes that receive them.
_Part = tuple[np.ndarray, np.ndarray]


def packed_bytes(matrix: Matrix, kernels: Kernels) -> int:
    """0 where this CPU has no packed layout for the matrix's format."""
    return (matrix.count - len(matrix.absent)) * kernels.packed_bytes(matrix.format.id, matrix.rows, matrix.columns)


class Copier:
    """Copies the matrices of `plan`, packing those for which it says True, and puts each in the store once it is whole.

    With `files` they are read from there. Otherwise they come from the map, whose pages are let go of in their wake.
    On a machine of several NUMA nodes, each node gets its own rows of every packed slice.
    """

    def __init__(self, store: Store, plan: Mapping[Matrix, bool], files: Files | None = None) -> None:
        self._store, self._plan, self._files = store, plan, files
        sizes = {m: packed_bytes(m, store.kernels) if is_packed else stored_bytes(m) for m, is_packed in plan.items()}
        #: What the copies that are yet to be made will take.
        self.bytes_left, self._sizes = sum(sizes.values()), sizes
        self._nodes = store.workers.nodes
        self._packed_memory: list[np.ndarray] = []
        self._free: dict[int | None, np.ndarray] = {}

    def copy_all(self) -> None:
        for _ in self.rounds():
            pass

    def rounds(self) -> Iterator[None]:
        """Yields after each task for every thread. In the end it finds the quickest way to read what it has packed."""
        threads = READERS if self._files else min(self._store.workers.count, system.cpu_limit())
        crew = Crew(threads - 1, "pymoe-copier")
        for matrix, is_packed in self._plan.items():
            held, parts = self._packed(matrix) if is_packed else self._plain(matrix)
            tasks = [partial(self._copy, matrix, is_packed, some) for some in _in_tasks(parts)]
            for start in range(0, len(tasks), threads):
                if start:
                    yield
                crew.run(tasks[start : start + threads])
            self._store.put(matrix, held)
            self.bytes_left -= self._sizes[matrix]
            for index in () if self._files else matrix.present:
                system.let_go(matrix.slices[index])  # steps may have touched the pages again
            yield
        choose_fetching(self._packed_memory, self._store.kernels, self._store.workers)

    def _plain(self, matrix: Matrix) -> tuple[Held, list[_Part]]:
        addresses, width, parts = np.zeros((1, matrix.count), np.uintp), matrix.slices[0].shape[1], list[_Part]()
        memory = self._take(None, len(matrix.present), matrix.slice_bytes)
        for index, target in zip(matrix.present, memory, strict=True):
            addresses[0, index] = target.ctypes.data
            parts += _cut(matrix.slices[index], target, PANEL_ROWS * width)
        return Held(addresses, matrix.format.id, width, memory), parts

    def _packed(self, matrix: Matrix) -> tuple[Held, list[_Part]]:
        panel_bytes = self._store.kernels.packed_bytes(matrix.format.id, PANEL_ROWS, matrix.columns)
        homes, panels = len(self._nodes), -(-matrix.rows // PANEL_ROWS)
        addresses, kept, parts = np.zeros((homes, matrix.count), np.uintp), [], list[_Part]()
        for home, node in enumerate(self._nodes):
            first, stop = panels * home // homes, panels * (home + 1) // homes
            kept.append(memory := self._take(node, len(matrix.present), (stop - first) * panel_bytes))
            for index, target in zip(matrix.present, memory, strict=True):
                addresses[home, index] = target.ctypes.data
                parts += _cut(matrix.slices[index][first * PANEL_ROWS : stop * PANEL_ROWS], target, panel_bytes)
        self._packed_memory += kept
        return Held(addresses, matrix.format.id + PACKED, panel_bytes // PANEL_ROWS, kept), parts

    def _take(self, node: int | None, count: int, size: int) -> np.ndarray:
        """[count, size] on a node, or on all by turns. It is cut from one stretch, so that huge pages serve it all."""
        if node not in self._free:
            # Memory is taken only as it is written, so each stretch can be as long as all the copies together.
            self._free[node] = system.reserve(sum(whole_lines(size + 1) for size in self._sizes.values()))
            system.bind(self._free[node], node)
        taken, self._free[node] = self._free[node][: count * size], self._free[node][whole_lines(count * size) :]
        return taken.reshape(count, size)

    def _copy(self, matrix: Matrix, is_packed: bool, parts: list[_Part]) -> None:
        for view, target in parts:
            rows = self._files.copy_of(view) if self._files else view
            if is_packed:
                shape = rows.strides[0], len(rows), matrix.columns
                self._store.kernels.pack(matrix.format.id, rows.ctypes.data, *shape, target.ctypes.data)
            else:
                target.reshape(rows.shape)[:] = rows
            if not self._files:
                system.let_go(view)


def _cut(rows: np.ndarray, target: np.ndarray, panel_bytes: int) -> Iterator[_Part]:
    """Into parts of whole panels, none longer than a task."""
    panels = max(_TASK_BYTES // (PANEL_ROWS * rows.strides[0]), 1)
    for first in range(0, -(-len(rows) // PANEL_ROWS), panels):
        yield rows[first * PANEL_ROWS :][: panels * PANEL_ROWS], target[first * panel_bytes :][: panels * panel_bytes]


def _in_tasks(parts: list[_Part]) -> list[list[_Part]]:
    each = max(_TASK_BYTES // max((view.nbytes for view, _ in parts), default=1), 1)
    return [parts[start : start + each] for start in range(0, len(parts), each)]
