"""Running a model of which each rank of a group holds a share."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.engine.program import Program, Step
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Op
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.shares import keep_share


def share(engine: Engine, group: Group) -> set[Matrix]:
    """Cut a model down to this rank's share, with an exchange after each layer's experts. Returns the shares."""
    shares = keep_share(engine.runner.logits, group.rank, group.size)
    downs = [mixture.down for mixture in engine.graph.mixtures.values()]
    engine.store.exchanges |= dict.fromkeys(downs, Exchange(group))
    return shares


class _Views(NamedTuple):
    """[tokens, width] each: the rank's sums, those of its odd blocks, and room for every rank's."""

    sums: np.ndarray
    odd: np.ndarray | np.float32
    parts: list[np.ndarray]


class Exchange:
    """Turns each rank's part of the experts' sum into the whole. Every rank runs the same step at the same time."""

    stages = 0

    def __init__(self, group: Group) -> None:
        self._group, self._room = group, np.empty((group.size, 0), np.float32)
        # Kept from step to step: once a layer's weights have been through the caches, all Python is slow.
        self._views: WeakKeyDictionary[Program, dict[Op, _Views]] = WeakKeyDictionary()

    @np.errstate(all="ignore")  # the next router reports what is not finite
    def run(self, program: Program, step: Step, op: Op) -> None:
        group, rows = self._group, program.rows(step, op)
        sums, odd, parts = self._views_of(program, op, step.tokens)
        if isinstance(rows, slice):
            np.add(sums, odd, out=parts[group.rank])
            group.add_up(parts, sums)
        elif rows:
            total, parts = sums[rows], [part[: len(rows)] for part in parts]
            np.add(total, odd[rows] if isinstance(odd, np.ndarray) else odd, out=parts[group.rank])
            group.add_up(parts, total)
            sums[rows] = total

    def _views_of(self, program: Program, op: Op, tokens: int) -> _Views:
        known = self._views.setdefault(program, {})
        if op not in known or len(known[op].sums) != tokens:
            graph = program.output.graph
            sums = program.floats(graph.whole(op), tokens)[:, 0]
            odd = program.floats(graph.whole(op.after), tokens)[:, 0] if op.after else np.float32(0)
            if sums.size > self._room.shape[1]:
                self._room = np.empty((self._group.size, sums.size), np.float32)
            known[op] = _Views(sums, odd, [row[: sums.size].reshape(sums.shape) for row in self._room])
        return known[op]
