"""Small graphs that take rows of numbers and give rows of numbers."""

import numpy as np

from pymoe.engine.layout import CacheLayout
from pymoe.engine.program import Program, Run, bare_step, step_of
from pymoe.engine.runner import Runner
from pymoe.graph.functions import matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph, Value


class Product:
    """Runs on a runner's threads, and may read the cache that `layout` describes. One thread uses it at a time."""

    def __init__(self, output: Value, runner: Runner, capacity: int = 64, layout: CacheLayout | None = None) -> None:
        copies = runner.placement.copies
        self._program = Program(output, runner.kernels, runner.workers, capacity=capacity, layout=layout, copies=copies)

    @classmethod
    def of(cls, matrix: Matrix, runner: Runner, cap: float = 0) -> "Product":
        return cls(matmul(matrix, Graph().input(matrix.columns).named("input"), cap), runner)

    def __call__(self, rows: np.ndarray, run: Run | None = None, page_groups: int = 0) -> np.ndarray:
        program = self._program
        out = np.empty((len(rows), program.output.size), np.float32)
        for start in range(0, len(rows), program.capacity):
            program.feed(some := rows[start : start + program.capacity])
            program.run(step_of([run], out[start:], None, page_groups) if run else bare_step(len(some), out[start:]))
        return out
