"""What a token costs: the bytes that each op reads, and its multiply-adds. Weight floors only lower these."""

from collections.abc import Sequence
from typing import NamedTuple

from pymoe.engine.layout import PAGE_POSITIONS, CacheLayout
from pymoe.graph.functions import Window
from pymoe.graph.stages import plan_stages
from pymoe.graph.values import Op, Value
from pymoe.kernels import _runtime
from pymoe.kernels._runtime import Kind


class Cost(NamedTuple):
    bytes: float
    multiply_adds: float


def weight_cost(op: Op, schedule: Sequence[int]) -> Cost:
    """The op's matrices, for one token."""
    if op.kind == Kind.EMBED:
        return Cost(sum(matrix.slice_bytes // matrix.rows for matrix in op.matrices), 0)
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
    if op.kind != Kind.ATTEND:
        return Cost(0, 0)
    window = Window(options["window"], options["chunked"])
    seen = sum(position + 1 - window.first_seen(position) for position in positions) / len(positions)
    position_bytes = options["kv_heads"] * _runtime.span_bytes(options["shape"]) / PAGE_POSITIONS
    return Cost(seen * position_bytes, seen * op.heads * sum(options["shape"][:2]))


def weight_bytes(logits: Value, schedule: Sequence[int]) -> int:
    """The bytes of matrices that decoding one token reads."""
    return int(sum(weight_cost(op, schedule).bytes for op in _running_ops(logits)))


def memory_bytes(logits: Value, layout: CacheLayout, positions: range) -> int:
    """The bytes of cache and state that decoding one token reads, as the mean over those positions."""
    return int(sum(memory_cost(op, layout, positions).bytes for op in _running_ops(logits)))


def _running_ops(logits: Value) -> list[Op]:
    return [op for stage in plan_stages(logits.graph, logits.op).stages for op in stage]
