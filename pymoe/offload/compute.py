"""One layer's experts, or its choice of them, as a small compiled program on NumPy arrays."""

from weakref import WeakValueDictionary

import numpy as np

from pymoe import system
from pymoe.engine.policy import Policy
from pymoe.engine.program import Program, Run, bare_step, step_of
from pymoe.engine.threads import Guard, workers
from pymoe.errors import InputError
from pymoe.graph.functions import FeedForward
from pymoe.graph.values import Graph, Mixture
from pymoe.kernels._runtime import Kind
from pymoe.kernels.isa import chosen_kernels

STEP_TOKENS = 512
#: Multiply-adds that take one core about 2 ms, which is what a call loses when two pools spin on the same CPUs.
BRIEF_WORK = 1 << 26

# Layers run one after another, so those whose programs need as much scratch share it, and it stays in the cache.
_arenas: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
_guard = Guard()


def _shared_arena(size: int) -> np.ndarray:
    return _arenas.setdefault(size, system.reserve(size))


class LayerExperts:
    """Compiled on first use for each number of picks and threads. Any thread may call it; calls take turns.

    With `threads` None, a long call uses every core, and a brief one only the CPUs that the caller leaves free.
    """

    def __init__(self, network: FeedForward, threads: int | None) -> None:
        self.network, self._threads, self._cpus = network, workers(threads).count, system.cpu_limit()
        self._gives_way = threads is None
        self._pick_work = network.down.rows * network.down.columns * (3 if network.gate else 2)
        self.count, self.width = network.down.count, network.up.columns
        graph = Graph()
        self._source, self._routing = graph.input(self.width), graph.input(0, "routing")
        self._output = network(self._source, self._routing)
        self._programs: dict[tuple[int, int], Program] = {}

    def __call__(self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, spinning: int = 0) -> np.ndarray:
        """[tokens, width], [tokens, k] and [tokens, k] -> float32 [tokens, outputs]. Ids -1 and `count` are none.

        `spinning` counts the caller's other threads that hold a CPU while they wait for work.
        """
        tokens, slots = ids.shape
        if not ids.size:
            return np.zeros((tokens, self._output.size), np.float32)
        counts = None
        if ids.min() < 0 or ids.max() >= self.count:
            counts, ids, weights = self._without_gaps(ids, weights)
        out = np.empty((tokens, self._output.size), np.float32)
        threads = self._threads
        if self._gives_way and ids.size * self._pick_work < BRIEF_WORK:
            threads = max(min(threads, self._cpus - spinning), 1)
        with _guard.lock:
            program = self._programs.get((slots, threads)) or self._compile(slots, threads)
            for start in range(0, tokens, STEP_TOKENS):
                rows, size = slice(start, start + STEP_TOKENS), min(STEP_TOKENS, tokens - start)
                program.floats(self._source, size)[:, 0] = x[rows]
                numbers, picks, factors = program.routing(self._routing.op, size)
                numbers[:], picks[:], factors[:] = slots if counts is None else counts[rows], ids[rows], weights[rows]
                program.run(bare_step(size, out[rows]))
        return out

    def __deepcopy__(self, memo: object) -> "LayerExperts":
        return self  # the weights never change, and programs hold their addresses

    def _compile(self, slots: int, threads: int) -> Program:
        self._programs[slots, threads] = Program(
            self._output, chosen_kernels(), workers(threads), capacity=STEP_TOKENS, slots=slots, arena=_shared_arena
        )
        return self._programs[slots, threads]

    def _without_gaps(self, ids: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if ids.min() < -1 or ids.max() > self.count:
            raise InputError(f"expert ids run from {ids.min():.0f} to {ids.max():.0f}; expected 0 to {self.count - 1}")
        absent = (ids < 0) | (ids == self.count)
        order = np.argsort(absent, axis=1, kind="stable")
        return (~absent).sum(axis=1), np.take_along_axis(ids, order, 1), np.take_along_axis(weights, order, 1)


class LayerChoice:
    """The engine's own choice among a router's logits, under every rule that a schedule can hold."""

    def __init__(self, mixture: Mixture, policy: Policy) -> None:
        graph, bias = Graph(layer=mixture.layer), mixture.route.inputs[1]
        self._policy, self._layer, self.spared = policy, mixture.layer, policy.schedule.spared
        self.slots = max(policy.schedule[mixture.layer], mixture.count if self.spared else 0)
        self._source = graph.input(mixture.experts)
        inputs = self._source, bias and graph.constant(bias.op.options["array"])
        self._route = graph.record(Kind.ROUTE, inputs, 1, mixture.experts, holds="routing", **mixture.route.options).op
        self._program = Program(
            self._source.copy(),  # a program needs an output, though no token asks for it
            chosen_kernels(),
            workers(1),
            capacity=STEP_TOKENS,
            slots=self.slots,
            kept=[self._route],
            arena=_shared_arena,
        )

    def __call__(self, logits: np.ndarray, positions: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """[tokens, experts] -> ids and weights [tokens, k], padded with -1 and with 0."""
        shape, forced = (len(logits), self.slots), self._policy.schedule.forced.get(self._layer)
        ids, weights = np.full(shape, -1, np.int64), np.zeros(shape, np.float32)
        with _guard.lock:
            for start in range(0, len(logits), STEP_TOKENS):
                rows, size = slice(start, start + STEP_TOKENS), min(STEP_TOKENS, len(logits) - start)
                self._program.floats(self._source, size)[:, 0] = logits[rows]
                table = None
                if forced:
                    table = np.full((self._layer + 1, size, self.slots), -1, np.int32)
                    table[-1, :, : len(forced)] = forced
                runs = [Run([0], at, policies=self._policy.address) for at in positions[rows]]
                self._program.run(step_of(runs, forced=table))
                counts, picks, factors = self._program.routing(self._route, size)
                used = np.arange(self.slots) < counts[:, None]
                ids[rows][used], weights[rows][used] = picks[used], factors[used]
        return ids, weights

    def __deepcopy__(self, memo: object) -> "LayerChoice":
        return self
