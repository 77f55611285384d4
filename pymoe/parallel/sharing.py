"""Experts that live on all the ranks of a group, a part of each on each."""

import numpy as np

from pymoe.engine.placement import MappedExperts, Work
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph
from pymoe.parallel.group import Group
from pymoe.parallel.shares import head_rows, keep_share, value_of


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

    def run(self, work: Work) -> None:
        program, tokens, stage = work.program, work.tokens, 0
        for down, values in self._sums:
            stop = program.stage_of[down] + 1
            program.run(work.step, stage, stop)
            stage, rows = stop, work.rows(down)
            if rows:
                sums, *odd = (program.floats(value, tokens) for value in values)
                with np.errstate(all="ignore"):  # the next router reports what is not finite
                    sums[rows] = self._group.add_up(sums[rows] + odd[0][rows] if odd else sums[rows])
        program.run(work.step, stage)
        if len(work.logits):
            self._gather(work.logits)

    def _gather(self, logits: np.ndarray) -> None:
        group, (wanted, vocabulary) = self._group, logits.shape
        rows = [head_rows(vocabulary, rank, group.size) for rank in range(group.size)]
        if group.rank:
            return group.swap({0: np.ascontiguousarray(logits[:, : len(rows[group.rank])])}, {})
        parts = {rank: np.empty((wanted, len(rows[rank])), np.float32) for rank in group.others}
        group.swap({}, parts)
        for rank, part in parts.items():
            logits[:, rows[rank].start : rows[rank].stop] = part
