"""A graph compiled for the runtime: stages of ops, with a place in memory for every value."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pymoe import interrupts
from pymoe.engine.layout import CacheLayout
from pymoe.engine.threads import Workers
from pymoe.errors import ModelError
from pymoe.graph.allocation import CACHE_LINE, place, whole_lines
from pymoe.graph.matrix import Matrix
from pymoe.graph.stages import plan_stages
from pymoe.graph.values import WIDE_KINDS, Op, Value
from pymoe.kernels import _runtime
from pymoe.kernels._kernels import Kernels
from pymoe.kernels._runtime import Kind
from pymoe.system import reserve

_ABSENT = ("constant", 0, 0, 0)
_GROUP = 32


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


class Run(NamedTuple):
    """One sequence's tokens in a step, with the addresses and counts of `pm_sequence` in csrc/plan.h."""

    ids: Sequence[int]
    position: int = 0
    wanted: int = 0
    policies: int = 0
    pages: int = 0
    state_before: int = 0
    state_after: int = 0
    replayed: int = 0
    tentative: int = 0
    #: The last tokens before `ids`.
    earlier: Sequence[int] = ()


def step_of(
    runs: Sequence[Run], out: np.ndarray | None = None, forced: np.ndarray | None = None, page_groups: int = 0
) -> _runtime.Step:
    return _runtime.Step(runs, page_groups, address(out), address(forced))


def bare_step(rows: int, out: np.ndarray) -> _runtime.Step:
    """For a graph that takes its rows as inputs, and has no cache or router."""
    return step_of([Run([0] * rows, wanted=rows)], out)


class Program:
    """Runs steps of up to `capacity` tokens, each routed to at most `slots` experts. One thread uses it at a time.

    The outputs of `kept` ops can be read after a run. With `experts_apart`, each layer's "glu" and "down" are two
    stages of their own that can be run again and again, as experts come and go. Products read the `copies` of
    the matrices that have one.
    """

    def __init__(
        self,
        output: Value,
        kernels: Kernels,
        workers: Workers,
        *,
        capacity: int,
        slots: int = 0,
        layout: CacheLayout | None = None,
        kept: Collection[Op] = (),
        experts_apart: bool = False,
        copies: Mapping[Matrix, Matrix] | None = None,
        arena: Callable[[int], np.ndarray] = reserve,
    ) -> None:
        self.capacity, self.slots, self.workers, self.output = capacity, slots, workers, output
        kept_ops, self._copies = set(kept), copies or {}
        plan = plan_stages(output.graph, output.op, kept_ops, experts_apart)
        self.stages, self.tail = plan.stages, plan.tail
        self.stage_of = {op: number for number, stage in enumerate(plan.stages) for op in stage}
        compiled = {op: self._compile(op, layout, op in plan.tail) for op in self.stage_of}

        local_bytes, value_bytes = self._place_values(kept_ops, experts_apart)
        workspaces, workspace_bytes = place(
            {op: (stage, stage, compiled[op].workspace_bytes(capacity)) for op, stage in self.stage_of.items()}
        )
        for op, target in compiled.items():
            whole = Value(output.graph, op, op.heads, op.width, 0, op.width)
            target.place(
                [self._place_of(value) for value in op.inputs], self._place_of(whole), value_bytes + workspaces[op]
            )

        scratch_bytes = max(target.scratch_bytes() for target in compiled.values())
        room_bytes = -(-(_runtime.ROOM_HEAD + local_bytes + scratch_bytes) // 4096) * 4096
        self.arena = arena(value_bytes + workspace_bytes)
        self.rooms = reserve(room_bytes * workers.count)
        stages = [[compiled[op] for op in stage] for stage in plan.stages]
        self._program = _runtime.Program(
            kernels, stages, address(self.arena), address(self.rooms), room_bytes, local_bytes, workers.count
        )

    def run(self, step: _runtime.Step, start: int = 0, stop: int | None = None, keep_sums: bool = False) -> None:
        """Run stages [start, stop). The runtime comes back now and then, which lets Ctrl-C and other models in."""
        stop = len(self.stages) if stop is None else stop
        while start < stop:
            interrupts.allow()
            start, bad_router = self.workers.run(self._program, step, start, stop, keep_sums)
            if bad_router is not None:
                raise ModelError(f"the router of layer {bad_router} met NaN or infinity; the weights may be damaged")

    def feed(self, rows: np.ndarray) -> None:
        """Write [tokens, width] to the graph's only input."""
        self.floats(self.output.graph.names["input"], len(rows))[:, 0] = rows

    def floats(self, value: Value, tokens: int) -> np.ndarray:
        """A view [tokens, heads, width] of a value in the arena."""
        _, offset, stride, step = self._place_of(value)
        return np.ndarray((tokens, value.head_count, value.width), np.float32, self.arena, offset, (stride, step, 4))

    def routing(self, op: Op, tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of the counts [tokens], ids [tokens, slots] and weights. Slots past a token's count hold anything."""
        shape, strides = (tokens, 1 + 2 * self.slots), (self._stride(op), 4)
        words = np.ndarray(shape, np.int32, self.arena, self._arena_offsets[op], strides)
        return words[:, 0], words[:, 1 : 1 + self.slots], words[:, 1 + self.slots :].view(np.float32)

    def take_timings(self) -> list[tuple[int, int, int]]:
        """For each stage since the last call: nanoseconds, those of them on one thread, and barriers."""
        return self._program.take_timings()

    def _compile(self, op: Op, layout: CacheLayout | None, tail: bool) -> _runtime.Op:
        slots = self.slots if op.routing or op.kind == Kind.ROUTE else 0
        options = layout.options(op) if layout else op.options
        matrices = [_describe(each if op.kind == Kind.EMBED else self._copies.get(each, each)) for each in op.matrices]
        return _runtime.Op(op.kind, options, matrices, op.layer or 0, op.heads, op.width, slots, tail)

    def _place_values(self, kept: set[Op], experts_apart: bool) -> tuple[int, int]:
        """Values that never leave a row chain get one row in each thread's room, and the others a row per token."""
        order = {op: number for number, op in enumerate(self.stage_of)}
        last_reader = {source: op for op in order for source in (op, *op.sources)}
        if experts_apart:
            for down in (op for op in order if op.kind == Kind.DOWN):
                for source in down.sources[0].sources:
                    last_reader[source] = max(last_reader[source], down, key=order.__getitem__)
        local, shared = {}, {}
        for op in self.output.graph.ops:
            if op.kind == Kind.CONSTANT or op is self.output.op or (op not in last_reader and op not in kept):
                continue
            first = self.stage_of.get(op, -1)
            last = len(self.stages) if op in kept else self.stage_of[last_reader[op]]
            if first == last and op.kind not in WIDE_KINDS:
                local[op] = order[op], order[last_reader[op]], self._stride(op)
            else:
                rows = self.capacity * (self.slots if _has_pick_rows(op) else 1)
                # A few more lines, so that the first rows of different values fall in different cache sets.
                shared[op] = first, last, rows * self._stride(op) + 5 * CACHE_LINE
        self._local_offsets, local_bytes = place(local)
        self._arena_offsets, arena_bytes = place(shared)
        return local_bytes, arena_bytes

    def _stride(self, op: Op) -> int:
        size = whole_lines(4 + 8 * self.slots if op.holds == "routing" else _bytes_of(op, op.heads * op.width))
        return size + CACHE_LINE if size % 1024 == 0 else size  # rows a power of two apart would share cache sets

    def _place_of(self, value: Value | None) -> tuple[str, int, int, int]:
        if value is None:
            return _ABSENT
        op = value.op
        offset, step = _bytes_of(op, value.offset), _bytes_of(op, value.step)
        if op.kind == Kind.CONSTANT:
            return "constant", address(op.options["array"]) + offset, 0, step
        if op is self.output.op:
            return "output", offset, _bytes_of(op, op.heads * op.width), step
        if op in self._local_offsets:
            return "local", self._local_offsets[op] + offset, 0, step
        if _has_pick_rows(op):
            return "arena", self._arena_offsets[op], 0, self._stride(op)
        return "arena", self._arena_offsets[op] + offset, self._stride(op), step


def _has_pick_rows(op: Op) -> bool:
    return op.kind == Kind.GLU and op.routing is not None


def _bytes_of(op: Op, count: int) -> int:
    return count // _GROUP * _runtime.BLOCK_BYTES if op.holds == "blocks" else 4 * count


def _describe(matrix: Matrix) -> tuple[int, ...]:
    tables = address(matrix.addresses), address(matrix.scales), address(matrix.bias)
    return (
        *tables,
        matrix.slices[0].strides[0],
        matrix.format.id,
        matrix.count,
        matrix.rows,
        matrix.columns,
        matrix.woven,
    )
