"""How fast a model would decode here, from how fast this machine streams each of its formats."""

import time
from collections.abc import Sequence
from functools import cache

import numpy as np

from pymoe.engine.costs import weight_cost
from pymoe.engine.program import Program, bare_step
from pymoe.engine.threads import workers
from pymoe.files.formats import Format
from pymoe.graph.functions import matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels.isa import chosen_kernels
from pymoe.system import reserve

_COLUMNS, _PROBE_BYTES = 2048, 192 << 20
#: A step also attends, waits between its stages, and starts many short streams.
_OVERHEAD = 1.15


def tokens_per_second(graph: Graph, schedule: Sequence[int]) -> float:
    ops = (op for op in graph.ops if op.matrices)
    return 1 / _OVERHEAD / sum(weight_cost(op, schedule).bytes / _bytes_per_second(op.matrices[0].format) for op in ops)


@cache
def _bytes_per_second(format: Format) -> float:
    size = format.row_bytes(_COLUMNS)
    weights = reserve(_PROBE_BYTES // size * size).reshape(1, -1, size)
    weights.fill(0x11)  # small and finite in every format
    product = matmul(Matrix("probe", format, weights), Graph().input(_COLUMNS))
    program, seconds = Program(product, chosen_kernels(), workers(None), capacity=1), []
    out = np.empty(product.size, np.float32)
    for _ in range(7):
        start = time.perf_counter()
        program.run(bare_step(1, out))
        seconds.append(time.perf_counter() - start)
    return weights.nbytes / float(np.median(seconds))
