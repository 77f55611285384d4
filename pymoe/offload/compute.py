"""One layer's experts, or its choice of them, as a small compiled program on NumPy arrays."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from pymoe import system
from pymoe.engine.policy import Policy
from pymoe.engine.product import Choice, Product
from pymoe.engine.store import Store
from pymoe.engine.threads import Guard, workers
from pymoe.errors import InputError
from pymoe.graph.functions import FeedForward
from pymoe.graph.values import Mixture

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
        self._products: dict[tuple[int, int], Product] = {}

    def __call__(self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, spinning: int = 0) -> np.ndarray:
        """[tokens, width], [tokens, k] and [tokens, k] -> float32 [tokens, outputs]. Ids -1 and `count` are none.

        `spinning` counts the caller's other threads that hold a CPU while they wait for work.
        """
        tokens, max_k = ids.shape
        if not ids.size:
            return np.zeros((tokens, self.network.down.rows), np.float32)
        counts = None
        if ids.min() < 0 or ids.max() >= self.count:
            counts, ids, weights = self._without_gaps(ids, weights)
        threads = self._threads
        if self._gives_way and ids.size * self._pick_work < BRIEF_WORK:
            threads = max(min(threads, self._cpus - spinning), 1)
        with _guard.lock:
            if (max_k, threads) not in self._products:
                store = Store(workers(threads))
                self._products[max_k, threads] = Product.of_experts(self.network, store, max_k, _shared_arena)
            return self._products[max_k, threads](x, ids, weights, counts)

    def __deepcopy__(self, memo: object) -> "LayerExperts":
        return self  # the weights never change, and programs hold their addresses

    def _without_gaps(self, ids: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if ids.min() < -1 or ids.max() > self.count:
            raise InputError(f"expert ids run from {ids.min():.0f} to {ids.max():.0f}; expected 0 to {self.count - 1}")
        absent = (ids < 0) | (ids == self.count)
        order = np.argsort(absent, axis=1, kind="stable")
        return (~absent).sum(axis=1), np.take_along_axis(ids, order, 1), np.take_along_axis(weights, order, 1)


class LayerChoice(Choice):
    """A `Choice` that any thread may call."""

    def __init__(self, mixture: Mixture, policy: Policy) -> None:
        super().__init__(mixture, policy, Store(workers(1)), _shared_arena)
        self.spared = policy.schedule.spared

    def __call__(self, logits: np.ndarray, positions: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        with _guard.lock:
            return super().__call__(logits, positions)

    def __deepcopy__(self, memo: object) -> "LayerChoice":
        return self
