"""What a token costs: the bytes that each op reads, and its multiply-adds. Weight floors only lower these."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pymoe.engine.layout import PAGE_POSITIONS, CacheLayout
from pymoe.graph.stages import plan_stages
from pymoe.graph.values import Graph, Op, Value
from pymoe.graph.window import Window
from pymoe.kernels import _runtime
from pymoe.kernels._runtime import Kind

#: About this many of a model's widest values are alive at once.
_LIVE_VALUES = 4


class Cost(NamedTuple):
    bytes: float
    multiply_adds: float


def weight_cost(op: Op, schedule: Sequence[int]) -> Cost:
    """The op's matrices, for one token."""
    if op.kind == Kind.EMBED:
        return Cost(op.heads * sum(matrix.slice_bytes // matrix.rows for matrix in op.matrices), 0)
    used = [(schedule[op.layer or 0] if op.routing else matrix.count, matrix) for matrix in op.matrices]
    return Cost(
        sum(slices * matrix.slice_bytes for slices, matrix in used),
        sum(slices * matrix.rows * matrix.columns for slices, matrix in used),
    )


def memory_cost(op: Op, layout: CacheLayout, positions: range) -> Cost:
    """The keys and values, or the recurrent state, that the op reads: the mean over tokens at those positions."""
    options = layout.options(op)
    if op.kind == Kind.SCAN:
        values = op.heads * op.width * options["key_width"]
        return Cost(4 * values, values * (3 if options["corrects"] else 2))
    if op.kind not in (Kind.ATTEND, Kind.RANK):
        return Cost(0, 0)
    window, near = Window(options["place"]["window"], options["place"]["chunked"]), options["near"]["window"]
    most = options["picks"] * options["segment"] or math.inf
    seen = sum(min((at + 1 - window.first_seen(at)) // options["stride"], most) + min(at + 1, near) for at in positions)
    entry_bytes = options["kv_heads"] * _runtime.span_bytes(options["shape"]) / PAGE_POSITIONS
    return Cost(seen / len(positions) * entry_bytes, seen / len(positions) * _entry_work(op))


def growth(op: Op) -> float:
    """The most multiply-adds that one more position in the context adds to the op, for each token."""
    if not op.after or op.kind not in (Kind.ATTEND, Kind.RANK) or "picks" in op.options:
        return 0
    return _entry_work(op) / op.after.options["window"].stride


def _entry_work(op: Op) -> int:
    assert op.after
    return op.options.get("raters", op.heads) * sum(op.after.options["widths"])


def working_bytes(graph: Graph) -> int:
    """About the memory that each token of a step takes while the step runs."""
    widths = (op.heads * op.width for op in graph.ops if op.layer is not None and op.kind != Kind.CONSTANT)
    picks = max((mixture.count * mixture.glu.width for mixture in graph.mixtures.values()), default=0)
    return 4 * (_LIVE_VALUES * max(widths, default=1) + picks)


def weight_bytes(logits: Value, schedule: Sequence[int]) -> int:
    """The bytes of matrices that decoding one token reads."""
    return int(sum(weight_cost(op, schedule).bytes for op in _running_ops(logits)))


def memory_bytes(logits: Value, layout: CacheLayout, positions: range) -> int:
    """The bytes of cache and state that decoding one token reads, as the mean over those positions."""
    return int(sum(memory_cost(op, layout, positions).bytes for op in _running_ops(logits)))


def _running_ops(logits: Value) -> list[Op]:
    return [op for stage in plan_stages(logits.graph, logits.op).stages for op in stage]
