"""Private copies of the quantised matrices, in an order that spares the kernels a transposition."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pymoe import system
from pymoe.engine.step import ExpertPlacement
from pymoe.errors import InputError
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels._runtime import Kind
from pymoe.kernels.isa import chosen_kernels
from pymoe.kernels.weaving import weave
from pymoe.placement.disk.division import format_size
from pymoe.placement.mapped import FITTING_SHARE

_PIECE_ROWS = 4096


def weavable(graph: Graph) -> dict[Matrix, tuple[int, int]]:
    """With the rows in a strip and the leading bytes of each. There are none where the kernels gain nothing."""
    found = {m: chosen_kernels().weaving(m.format.id) for op in graph.ops if op.kind != Kind.EMBED for m in op.matrices}
    return {matrix: order for matrix, order in found.items() if order and matrix.rows % order[0] == 0}


class RepackedWeights(ExpertPlacement):
    def __init__(self, orders: dict[Matrix, tuple[int, int]]) -> None:
        size, free = sum(matrix.count * matrix.slice_bytes for matrix in orders), system.available_memory()
        if size > FITTING_SHARE * free:
            raise InputError(
                f"repacking takes {format_size(size)}, but only {format_size(free)} of memory is available"
            )
        self.copies = copies = {
            matrix: replace(
                matrix,
                slices=system.reserve(matrix.count * matrix.slice_bytes).reshape(matrix.count, matrix.rows, -1),
                woven=True,
            )
            for matrix in orders
        }

        def copy(matrix: Matrix, index: int, start: int) -> None:
            stored, woven = (each.slices[index][start : start + _PIECE_ROWS] for each in (matrix, copies[matrix]))
            weave(stored, woven, matrix.format.block_bytes, *orders[matrix])

        pieces = [
            (m, index, start) for m in orders for index in range(m.count) for start in range(0, m.rows, _PIECE_ROWS)
        ]
        with ThreadPoolExecutor(system.default_threads()) as workers:
            list(workers.map(copy, *zip(*pieces, strict=True)))
