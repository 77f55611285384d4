"""From a graph to stages: drop what nobody reads, and start everything else as early as it can start."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from pymoe.graph.values import REMEMBERING_KINDS, WIDE_KINDS, Graph, Op
from pymoe.kernels._runtime import Kind


@dataclass(frozen=True)
class Plan:
    #: Each is wide ops that do not depend on each other, or a chain of row ops in order.
    stages: list[list[Op]]
    #: Ops that only the output depends on. They run for the tokens whose output is wanted.
    tail: frozenset[Op]


def plan_stages(
    graph: Graph, output: Op, kept: Collection[Op] = (), experts_apart: bool = False, patched: Collection[Op] = ()
) -> Plan:
    """`kept` ops run for every token. With `experts_apart`, a routed "glu" and its "down" are stages of their own.

    What a `patched` op writes is read only in later stages, so that Python can change it first.
    """
    for_all = _with_sources(graph, {op for op in graph.ops if op.kind in REMEMBERING_KINDS} | set(kept))
    needed = _with_sources(graph, for_all | {output})

    # Row chains have even levels and wide stages odd ones. A chain may read what it has just written.
    levels: dict[Op, int] = {}
    stages: defaultdict[tuple[int, ...], list[Op]] = defaultdict(list)
    for number, op in enumerate(graph.ops):
        if op not in needed:
            continue
        level = max((levels.get(source, 0) for source in op.sources), default=0)  # a cache may be another graph's
        level = levels[op] = (level + 1) | 1 if op.kind in WIDE_KINDS else level + level % 2
        if op in patched:
            levels[op] |= 1
        if experts_apart and op.kind == Kind.DOWN:
            stages[level, number, 0].append(op.sources[0])
            stages[level, number, 1].append(op)
        elif op.kind not in (Kind.CONSTANT, Kind.INPUT) and not (experts_apart and op.kind == Kind.GLU and op.routing):
            stages[level,].append(op)
    return Plan([stages[key] for key in sorted(stages)], frozenset(needed - for_all))


def _with_sources(graph: Graph, ops: set[Op]) -> set[Op]:
    for op in reversed(graph.ops):
        if op in ops:
            ops.update(op.sources)
    return ops
