"""Cutting a model's graph down to one rank's share.

An expert's width is cut into blocks, and every rank takes as many of every expert, so that all do the same work for
any routing. The blocks that are left over go round the ranks, expert by expert. Where an expert is a single block,
that is whole experts per rank.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph, Mixture, Value
from pymoe.kernels._kernels import PANEL_ROWS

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


def keep_share(logits: Value, rank: int, ranks: int) -> set[Matrix]:
    """Make the graph's ops multiply only the rank's share, and return those matrices. They are views of the file.

    Afterwards each layer's "down" gives the rank's part of the sum, with the "down" that it comes `after`, if any.
    """
    graph, head = logits.graph, logits.op
    for layer, mixture in graph.mixtures.items():
        graph.mixtures[layer] = replace(mixture, whole=mixture.matrices)
        _keep_experts(graph, mixture, rank, ranks)
    rows = head_rows(head.width, rank, ranks)
    head.matrices = (_keep_rows(head.matrices[0], len(rows), {0: rows.start}),)
    return {matrix for op in graph.ops if op.routing or op is head for matrix in op.matrices}


def _keep_experts(graph: Graph, mixture: Mixture, rank: int, ranks: int) -> None:
    glu, down = mixture.glu, mixture.down
    whole_glu, (whole_down,) = glu.matrices, down.matrices
    block = whole_down.format.block if whole_down.quantized else math.gcd(glu.width, PANEL_ROWS)
    parts = portions(glu.width, block, mixture.experts, rank, ranks, mixture.layer * mixture.experts)
    pairs = [(glu, down)]
    if len(parts) == 2:  # all slices of a matrix have one shape, so the odd blocks need ops of their own
        pairs.append((replace(glu), replace(down)))
        place = graph.ops.index(glu)
        graph.ops[place:place] = pairs[1]
        down.after = pairs[1][1]
    for (first, second), (width, starts) in zip(pairs, parts, strict=True):
        first.width, first.matrices = width, tuple(_keep_rows(matrix, width, starts) for matrix in whole_glu)
        hidden, routing = second.inputs
        assert hidden
        second.inputs = replace(hidden, op=first, width=width, step=width), routing
        second.matrices = (_keep_columns(whole_down, width, starts),)


def _keep_rows(matrix: Matrix, rows: int, starts: Starts) -> Matrix:
    def cut(wholes: np.ndarray | Sequence[np.ndarray]) -> list[np.ndarray]:
        return [whole[starts.get(expert, 0) :][:rows] for expert, whole in enumerate(wholes)]

    bias = None if matrix.bias is None else np.stack(cut(matrix.bias))
    return _share(matrix, cut(matrix.slices), bias, matrix.adapters_after(lambda a, b: (a, np.stack(cut(b)))), starts)


def _keep_columns(matrix: Matrix, columns: int, starts: Starts) -> Matrix:
    bias, size = None, matrix.format.row_bytes
    if matrix.bias is not None:  # added once, by whoever has the expert's first block
        bias = np.stack([whole * (starts.get(expert) == 0) for expert, whole in enumerate(matrix.bias)])
    slices = [whole[:, size(starts.get(expert, 0)) :][:, : size(columns)] for expert, whole in enumerate(matrix.slices)]

    def cut(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.stack([whole[:, starts.get(expert, 0) :][:, :columns] for expert, whole in enumerate(a)]), b

    return _share(matrix, slices, bias, matrix.adapters_after(cut), starts)


def _share(
    matrix: Matrix, slices: list[np.ndarray], bias: np.ndarray | None, adapters: tuple, starts: Starts
) -> Matrix:
    absent = frozenset(range(matrix.count)).difference(starts)
    return replace(matrix, slices=slices, bias=bias, adapters=adapters, absent=absent)
