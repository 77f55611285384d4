"""Experts that live on all the ranks of a group, a part of each on each."""

from typing import NamedTuple

import numpy as np

from pymoe.engine.program import Program
from pymoe.engine.step import Work
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph, Op
from pymoe.placement.mapped import MappedExperts
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.shares import head_rows, keep_share, value_of


class _Exchange(NamedTuple):
    down: Op
    #: The stage before which it takes place.
    stop: int
    #: [tokens, width] each: the rank's sums, those of its odd blocks, and room for every rank's.
    sums: np.ndarray
    odd: np.ndarray
    parts: list[np.ndarray]


class SharedExperts(MappedExperts):
    """Every rank runs the same step at the same time. Only rank 0 gets whole logits."""

    def __init__(self, file: ModelFile, graph: Graph, group: Group) -> None:
        keep_share(file, graph, group.rank, group.size)
        super().__init__(file, graph)
        self._group = group
        self._sums = [
            (mixture.down, [value_of(graph, op) for op in (mixture.down, mixture.down.after) if op])
            for mixture in graph.mixtures.values()
        ]
        self._prepared: tuple[Program, int, list[_Exchange]] | None = None

    def run(self, work: Work) -> None:
        program, step, group, stage = work.program, work.step, self._group, 0
        with np.errstate(all="ignore"):  # the next router reports what is not finite
            for down, stop, sums, odd, parts in self._exchanges(program, work.tokens):
                program.run(step, stage, stop)
                stage, rows = stop, work.rows(down)
                if isinstance(rows, slice):
                    np.add(sums, odd, out=parts[group.rank])
                    group.add_up(parts, sums)
                elif rows:
                    total, parts = sums[rows], [part[: len(rows)] for part in parts]
                    np.add(total, odd[rows], out=parts[group.rank])
                    group.add_up(parts, total)
                    sums[rows] = total
        program.run(step, stage)
        if len(work.logits):
            self._gather(work.logits)

    def _exchanges(self, program: Program, tokens: int) -> list[_Exchange]:
        """Kept from step to step: once a layer's weights have been through the caches, all Python is slow."""
        if not self._prepared or self._prepared[:2] != (program, tokens):
            exchanges, widest = [], max((down.width for down, _ in self._sums), default=0)
            room = np.empty((self._group.size, tokens * widest), np.float32)
            for down, values in self._sums:
                sums, *odd = (program.floats(value, tokens)[:, 0] for value in values)
                parts = [row[: sums.size].reshape(sums.shape) for row in room]
                rest = odd[0] if odd else np.broadcast_to(np.float32(0), sums.shape)
                exchanges.append(_Exchange(down, program.stage_of[down] + 1, sums, rest, parts))
            self._prepared = program, tokens, exchanges
        return self._prepared[2]

    def _gather(self, logits: np.ndarray) -> None:
        group, vocabulary = self._group, logits.shape[1]
        if group.rank:
            return group.hand_in(np.ascontiguousarray(logits[:, : len(head_rows(vocabulary, group.rank, group.size))]))
        rows = {rank: head_rows(vocabulary, rank, group.size) for rank in group.others}
        targets = {rank: logits[:, its.start : its.stop] for rank, its in rows.items()}
        if len(logits) == 1:
            return group.collect(targets)
        parts = {rank: np.empty(target.shape, np.float32) for rank, target in targets.items()}
        group.collect(parts)
        for rank, part in parts.items():
            targets[rank][:] = part
