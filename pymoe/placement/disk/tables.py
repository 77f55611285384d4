"""Embedding tables that stay on the disk. Each step fetches the rows that its tokens name."""

from collections.abc import Callable, Sequence

import numpy as np

from pymoe import system
from pymoe.engine.program import Program, Run, Step
from pymoe.files.reader import SECTOR, Extent
from pymoe.graph.values import Op

_TABLE_BYTES = 16 << 20


class Table:
    """Reserved memory as long as the table, of which only the rows of recent tokens are there."""

    stages = 0

    def __init__(self, whole: Extent, stride: int, read: Callable[[list[tuple[Extent, np.ndarray]]], None]) -> None:
        self._whole, self._stride, self._read = whole, stride, read
        self.addresses = np.zeros((1, 1), np.uintp)
        self._forget()

    def run(self, program: Program, step: Step, op: Op) -> None:
        wanted = {row for run in step.runs for row in _rows(op, run)} - self._rows
        path, offset, size = self._whole
        starts = (row * self._stride for row in wanted)
        rows = (Extent(path, offset + start, min(self._stride, size - start)) for start in starts)
        self._read([(row, self._memory[row.offset - row.lead - offset + self._whole.lead :]) for row in rows])
        self._rows |= wanted

    def trim(self) -> None:
        """Between steps."""
        if len(self._rows) * (self._stride + SECTOR) > _TABLE_BYTES:
            self._forget()

    def _forget(self) -> None:
        memory = system.reserve(self._whole.span, huge=False)
        self._rows: set[int] = set()
        self._memory, self.addresses[0] = memory, memory.ctypes.data + self._whole.lead


def _rows(op: Op, run: Run) -> Sequence[int]:
    """A token's id, or for each head a hash of the n-gram that it ends. This mirrors `embed` in csrc/ops/rowwise.c."""
    if not op.inputs:
        return run.ids
    rules, (multipliers,) = (value.op.options["array"] for value in op.inputs if value)
    boundary, before = op.options["boundary"], len(multipliers) - 1
    ids = np.array([*[boundary] * before, *run.earlier, *run.ids][-before - len(run.ids) :], np.uint64)
    hashes, is_cut = [ids[before:] * multipliers[0]], np.zeros(len(run.ids), bool)
    for back in range(1, before + 1):
        earlier = ids[before - back : -back]
        is_cut |= earlier == boundary
        hashes.append(hashes[-1] ^ np.where(is_cut, np.uint64(boundary), earlier) * multipliers[back])
    return [row for length, count, first in rules for row in (hashes[int(length) - 1] % count + first).tolist()]
