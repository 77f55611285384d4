"""Small graphs on NumPy arrays: a matrix, a layer's experts, or its router, run apart from a model's steps."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pymoe.engine.layout import CacheLayout
from pymoe.engine.policy import Policy
from pymoe.engine.program import Program, Run, bare_step, step_of
from pymoe.engine.store import Store
from pymoe.engine.threads import Guard
from pymoe.graph.functions import FeedForward, matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph, Mixture, Op, Value
from pymoe.kernels._runtime import Kind
from pymoe.system import reserve

CAPACITY = 512


class Product:
    """Runs the graph of `output` on rows of numbers, `capacity` at a time. Any thread may call it; calls take turns.

    The graph has one input of floats and, if tokens pick up to `max_k` experts, one of routing. It may read the cache
    that `layout` describes. `arena` gives the working memory.
    """

    def __init__(
        self,
        output: Value,
        store: Store,
        capacity: int = CAPACITY,
        max_k: int = 0,
        *,
        layout: CacheLayout | None = None,
        kept: Sequence[Op] = (),
        arena: Callable[[int], np.ndarray] = reserve,
    ) -> None:
        self.output, self.capacity, self.max_k = output, capacity, max_k
        self._store, self._layout, self._kept, self._arena, self._guard = store, layout, kept, arena, Guard()
        self._inputs = {op.holds: op for op in output.graph.ops if op.kind == Kind.INPUT}

    @classmethod
    def of(cls, matrix: Matrix, store: Store, cap: float = 0, capacity: int = CAPACITY) -> "Product":
        return cls(matmul(matrix, Graph().input(matrix.columns), cap), store, capacity)

    @classmethod
    def of_experts(
        cls, network: FeedForward, store: Store, max_k: int, arena: Callable[[int], np.ndarray] = reserve
    ) -> "Product":
        """The weighted sum of each token's picks."""
        graph = Graph()
        return cls(network(graph.input(network.up.columns), graph.input(0, "routing")), store, max_k=max_k, arena=arena)

    @cached_property
    def program(self) -> Program:
        """Compiled on first use, when the weights have been placed."""
        store = self._store
        return Program(
            self.output,
            store.kernels,
            store.workers,
            capacity=self.capacity,
            max_k=self.max_k,
            layout=self._layout,
            kept=self._kept,
            store=store,
            arena=self._arena,
        )

    def __call__(
        self,
        rows: np.ndarray,
        ids: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        counts: np.ndarray | None = None,
        *,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """[tokens, width] -> float32 [tokens, outputs]. Picks are [tokens, max_k]; `counts` says how many are used."""
        out = np.empty((len(rows), self.output.size), np.float32) if out is None else out
        with self._guard.lock:
            for start in range(0, len(rows), self.capacity):
                size = min(self.capacity, len(rows) - start)
                some = slice(start, start + size)
                self._rows[:size] = rows[some]
                if ids is not None:
                    numbers, picks, factors = self.program.routing(self._inputs["routing"], size)
                    numbers[:] = self.max_k if counts is None else counts[some]
                    picks[:], factors[:] = ids[some], 1 if weights is None else weights[some]
                self.program.run(bare_step(size, out[some]))
        return out

    def run(
        self, rows: np.ndarray, runs: Sequence[Run], forced: np.ndarray | None = None, groups: int = 0
    ) -> np.ndarray:
        """One step, for a graph that needs its tokens' ids, positions, policies or `groups` of pages."""
        out = np.empty((sum(run.wanted for run in runs), self.output.size), np.float32)
        with self._guard.lock:
            self._rows[: len(rows)] = rows
            self.program.run(step_of(runs, out, forced, groups))
        return out

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.program.floats(self.output.graph.whole(self._inputs["floats"]), self.capacity)[:, 0]


class Choice:
    """The engine's own choice among a router's logits, under every rule of a policy. One thread uses it at a time."""

    def __init__(
        self, mixture: Mixture, policy: Policy, store: Store, arena: Callable[[int], np.ndarray] = reserve
    ) -> None:
        graph, bias, schedule = Graph(layer=mixture.layer), mixture.route.inputs[1], policy.schedule
        self._policy, self._layer = policy, mixture.layer
        self.max_k = max(schedule[mixture.layer], mixture.count if schedule.spared else 0)
        source = graph.input(mixture.experts)
        inputs = source, bias and graph.constant(bias.op.options["array"])
        self._route = graph.record(Kind.ROUTE, inputs, 1, mixture.experts, holds="routing", **mixture.route.options).op
        # A program needs an output, though no token asks for it.
        self._product = Product(source.copy(), store, max_k=self.max_k, kept=[self._route], arena=arena)

    def __call__(self, logits: np.ndarray, positions: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """[tokens, experts] -> ids and weights [tokens, max_k], best first, padded with -1 and with 0."""
        shape, forced = (len(logits), self.max_k), self._policy.schedule.forced.get(self._layer)
        ids, weights = np.full(shape, -1, np.int64), np.zeros(shape, np.float32)
        for start in range(0, len(logits), CAPACITY):
            some, size, table = slice(start, start + CAPACITY), min(CAPACITY, len(logits) - start), None
            if forced:
                table = np.full((self._layer + 1, size, self.max_k), -1, np.int32)
                table[-1, :, : len(forced)] = forced
            runs = [Run([0], position, policies=self._policy.address) for position in positions[some]]
            self._product.run(logits[some], runs, table)
            counts, picks, factors = self._product.program.routing(self._route, size)
            used = np.arange(self.max_k) < counts[:, None]
            ids[some][used], weights[some][used] = picks[used], factors[used]
        return ids, weights
