"""Cutting a model's graph down to one rank's share.

An expert's width is cut into blocks, and every rank takes as many of every expert, so that all do the same work for
any routing. The blocks that are left over go round the ranks, expert by expert. Where an expert is a single block,
that is whole experts per rank.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from pymoe import system
from pymoe.errors import PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.files.reader import Locator, Reader
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph, Mixture, Op, Value

#: The kernels take this many rows at a time.
_PANEL_ROWS = 32

#: By expert, the first of the hidden values that a rank computes. Experts that it has no part of are left out.
Starts = Mapping[int, int]


def portions(width: int, block: int, experts: int, rank: int, ranks: int, turn: int = 0) -> list[tuple[int, Starts]]:
    """A rank's part of a layer, as one or two widths with their starts. `turn` moves the blocks that are left over."""
    each, left = divmod(width // block, ranks)
    found: list[tuple[int, Starts]] = []
    if each:
        found.append((each * block, dict.fromkeys(range(experts), rank * each * block)))
    if left:
        places = ((expert, (rank - (turn + expert) * left) % ranks) for expert in range(experts))
        found.append((block, {expert: (each * ranks + place) * block for expert, place in places if place < left}))
    return found


def head_rows(rows: int, rank: int, ranks: int) -> range:
    return range(rows * rank // ranks, rows * (rank + 1) // ranks)


def keep_share(file: ModelFile, graph: Graph, rank: int, ranks: int) -> None:
    """Afterwards each layer's "down" gives the rank's part of the sum, with the "down" that it comes `after`, if any.

    The head writes the logits of the rank's rows at the start of each row of the output.
    """
    needed = sum(mixture.experts * mixture.expert_bytes for mixture in graph.mixtures.values()) // ranks
    if needed > (available := system.available_memory()):
        raise PymoeError(
            f"a rank's share of the experts is {needed >> 20:,} MiB, but {available >> 20:,} MiB are available; "
            "use more machines"
        )
    source = _Source(file)
    for mixture in graph.mixtures.values():
        _keep_experts(source, graph, mixture, rank, ranks)
    head = graph.ops[-1]
    (matrix,), rows = head.matrices, head_rows(head.width, rank, ranks)
    head.matrices = (_keep_rows(source, matrix, len(rows), {0: rows.start}),)


def _keep_experts(source: "_Source", graph: Graph, mixture: Mixture, rank: int, ranks: int) -> None:
    glu, down = mixture.glu, mixture.down
    whole_glu, (whole_down,) = glu.matrices, down.matrices
    block = whole_down.format.block if whole_down.quantized else math.gcd(glu.width, _PANEL_ROWS)
    parts = portions(glu.width, block, mixture.experts, rank, ranks, mixture.layer * mixture.experts)
    pairs = [(glu, down)]
    if len(parts) == 2:  # all slices of a matrix have one shape, so the odd blocks need ops of their own
        pairs.append((replace(glu), replace(down)))
        place = graph.ops.index(glu)
        graph.ops[place:place] = pairs[1]
        down.after = pairs[1][1]
    for (first, second), (width, starts) in zip(pairs, parts, strict=True):
        first.width, first.matrices = width, tuple(_keep_rows(source, matrix, width, starts) for matrix in whole_glu)
        second.inputs = (value_of(graph, first), *second.inputs[1:])
        second.matrices = (_keep_columns(source, whole_down, width, starts),)


def value_of(graph: Graph, op: Op) -> Value:
    return Value(graph, op, op.heads, op.width, 0, op.width)


def _keep_rows(source: "_Source", matrix: Matrix, rows: int, starts: Starts) -> Matrix:
    bias = None
    if matrix.bias is not None:
        bias = np.stack([whole[starts.get(expert, 0) :][:rows] for expert, whole in enumerate(matrix.bias)])
    shape = rows, matrix.slices[0].shape[1]
    return _compact(matrix, shape, starts, bias, lambda whole, start: source.read(whole[start : start + rows]))


def _keep_columns(source: "_Source", matrix: Matrix, columns: int, starts: Starts) -> Matrix:
    bias = None
    if matrix.bias is not None:  # added once, by whoever has the expert's first block
        bias = np.stack([whole * (starts.get(expert) == 0) for expert, whole in enumerate(matrix.bias)])
    size = matrix.format.row_bytes(columns)

    def cut(whole: np.ndarray, start: int) -> np.ndarray:
        return source.read(whole)[:, matrix.format.row_bytes(start) :][:, :size]

    return _compact(matrix, (matrix.rows, size), starts, bias, cut)


def _compact(
    matrix: Matrix,
    shape: tuple[int, int],
    starts: Starts,
    bias: np.ndarray | None,
    cut: Callable[[np.ndarray, int], np.ndarray],
) -> Matrix:
    memory = system.reserve(max(len(starts), 1) * math.prod(shape)).reshape(-1, *shape)
    system.interleave(memory)
    held = dict(zip(starts, memory, strict=False))
    for expert, start in starts.items():
        held[expert][:] = cut(matrix.slices[expert], start)
    slices = [held.get(expert, memory[0]) for expert in range(matrix.count)]
    share = Matrix(f"{matrix.name.removesuffix('.weight')}_part", matrix.format, slices, matrix.scales, bias)
    share.addresses[[expert for expert in range(matrix.count) if expert not in held]] = 0
    return share


class _Source:
    """Reads instead of touching the map, where a fault would bring the other ranks' neighbouring bytes in too."""

    def __init__(self, file: ModelFile) -> None:
        self._locator, self._reader = Locator(file), Reader(file, direct=False)
        self._buffer = system.reserve(0)

    def read(self, view: np.ndarray) -> np.ndarray:
        """The result lasts until the next call."""
        if (extent := self._locator.extent(view)) is None:
            return view
        if extent.span > len(self._buffer):
            self._buffer = system.reserve(extent.span)
        self._reader.read(extent, self._buffer)
        return self._buffer[extent.lead :][: extent.size].reshape(view.shape)
