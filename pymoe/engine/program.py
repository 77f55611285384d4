"""A graph compiled for the runtime: stages of ops, with a place in memory for every value."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pymoe import interrupts
from pymoe.engine.layout import CacheLayout
from pymoe.engine.store import Held, Store, Transfer
from pymoe.engine.threads import Workers
from pymoe.errors import ModelError
from pymoe.graph.allocation import CACHE_LINE, place, whole_lines
from pymoe.graph.matrix import Matrix
from pymoe.graph.stages import plan_stages
from pymoe.graph.values import WIDE_KINDS, Op, Value
from pymoe.kernels import _runtime
from pymoe.kernels._kernels import Kernels
from pymoe.kernels._runtime import Kind, address
from pymoe.system import reserve

_ABSENT = ("constant", 0, 0, 0)
_GROUP = 32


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
    adapter: int = 0
    #: Whether these tokens see each other both ways.
    together: bool = False
    #: int32 [images, 3]: `pm_grid`.
    grids: np.ndarray | None = None


class Step(_runtime.Step):
    runs: Sequence[Run]

    @property
    def tokens(self) -> int:
        return sum(len(run.ids) for run in self.runs)


class RouterError(ModelError):
    """A router met numbers that are not finite. Every MPI rank meets them in the same place."""


def step_of(
    runs: Sequence[Run], out: np.ndarray | None = None, forced: np.ndarray | None = None, page_groups: int = 0
) -> Step:
    step = Step(runs, page_groups, address(out), address(forced))
    step.runs = runs
    return step


def bare_step(rows: int, out: np.ndarray) -> Step:
    """For a graph that takes its rows as inputs, and has no cache or router."""
    return step_of([Run([0] * rows, wanted=rows)], out)


class Program:
    """Runs steps of up to `capacity` tokens, each routed to at most `max_k` experts. One thread uses it at a time.

    The outputs of `kept` ops can be read after a run, and those of `patched` ops changed after their stages.
    Products read their matrices wherever the `store` holds them.
    """

    def __init__(
        self,
        output: Value,
        kernels: Kernels,
        workers: Workers,
        *,
        capacity: int,
        max_k: int = 0,
        layout: CacheLayout | None = None,
        kept: Collection[Op] = (),
        patched: Collection[Op] = (),
        experts_apart: bool = False,
        store: Store | None = None,
        arena: Callable[[int], np.ndarray] = reserve,
    ) -> None:
        self.capacity, self.max_k, self.workers, self.output = capacity, max_k, workers, output
        self._kernels, self._layout, self._store = kernels, layout, store or Store(workers)
        self._version = self._store.version
        self._held = {op: self._store.held(op) for op in output.graph.ops if op.matrices}
        fetches = {op: held.fetch for op, (held, *_) in self._held.items() if held and held.fetch}
        # Experts that come and go need "glu" and "down" as stages of their own, which can be run again and again.
        kept_ops, experts_apart = set(kept), experts_apart or any(fetch.stages for fetch in fetches.values())
        plan = plan_stages(output.graph, output.op, kept_ops, experts_apart, patched)
        self.stages, self.tail = plan.stages, plan.tail
        self.stage_of = {op: number for number, stage in enumerate(plan.stages) for op in stage}
        self._transfers = self._list_transfers(fetches)
        self._compiled = {op: self._compile(op) for op in self.stage_of}

        self._local_bytes, value_bytes = self._place_values(kept_ops, experts_apart)
        workspaces, workspace_bytes = place(
            {op: (stage, stage, self._compiled[op].workspace_bytes(capacity)) for op, stage in self.stage_of.items()}
        )
        self._workspaces = {op: value_bytes + offset for op, offset in workspaces.items()}
        scratch_bytes = max(target.scratch_bytes() for target in self._compiled.values())
        self._room_bytes = -(-(_runtime.ROOM_HEAD + self._local_bytes + scratch_bytes) // 4096) * 4096
        self.arena = arena(value_bytes + workspace_bytes)
        self.rooms = reserve(self._room_bytes * workers.count)
        self._link(self.stage_of)

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        """Run stages [start, stop), with the fetches and exchanges that their ops need."""
        store, stop, done = self._store, len(self.stages) if stop is None else stop, start
        store.runs += 1
        with store.turn.lock:
            if self._version != store.version:
                self._follow_store()
            disk = store.disk if self._transfers else None
            if disk:
                disk.begin()
            for before, own, transfer, op in self._transfers:
                if start <= own < stop:
                    self.run_stages(step, done, before)
                    transfer.run(self, step, op)
                    done = before + transfer.stages
            self.run_stages(step, done, stop)
            if disk:
                disk.check_file()

    def run_stages(self, step: Step, start: int, stop: int, keep_sums: bool = False) -> None:
        """Only the runtime's part. It comes back now and then, which lets Ctrl-C and other models in."""
        while start < stop:
            interrupts.allow()
            start, bad_router = self.workers.run(self._program, step, start, stop, keep_sums)
            if bad_router is not None:
                raise RouterError(f"the router of layer {bad_router} met NaN or infinity; the weights may be damaged")

    def rows(self, step: Step, op: Op) -> slice | list[int]:
        """The step's tokens for which an op runs."""
        if op not in self.tail or all(run.wanted == len(run.ids) for run in step.runs):
            return slice(None)
        ends = accumulate(len(run.ids) for run in step.runs)
        return [row for run, end in zip(step.runs, ends, strict=True) for row in range(end - run.wanted, end)]

    def feed(self, rows: np.ndarray) -> None:
        """Write [tokens, width] to the graph's only input."""
        self.floats(self.output.graph.names["input"], len(rows))[:, 0] = rows

    def floats(self, value: Value, tokens: int) -> np.ndarray:
        """A view [tokens, heads, width] of a value in the arena."""
        _, offset, stride, step = self._place_of(value)
        return np.ndarray((tokens, value.head_count, value.width), np.float32, self.arena, offset, (stride, step, 4))

    def routing(self, op: Op, tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of the counts [tokens], ids [tokens, max_k] and weights. Places past a token's count hold anything."""
        shape, strides = (tokens, 1 + 2 * self.max_k), (self._stride(op), 4)
        words = np.ndarray(shape, np.int32, self.arena, self._arena_offsets[op], strides)
        return words[:, 0], words[:, 1 : 1 + self.max_k], words[:, 1 + self.max_k :].view(np.float32)

    def take_timings(self) -> list[tuple[int, int, int]]:
        """For each stage since the last call: nanoseconds, those of them on one thread, and barriers."""
        return self._program.take_timings()

    def _list_transfers(self, fetches: dict[Op, Transfer]) -> list[tuple[int, int, Transfer, Op]]:
        """In order, each with the stage that it comes before, and its op's. A "glu" fetches for its "down" too."""
        found = []
        for op, stage in self.stage_of.items():
            if op in fetches and op.kind != Kind.DOWN:
                found.append((stage, stage, fetches[op], op))
            if op in self._store.exchanges:
                found.append((stage + 1, stage, self._store.exchanges[op], op))
        return sorted(found, key=lambda transfer: transfer[:2])

    def _compile(self, op: Op) -> _runtime.Op:
        max_k = self.max_k if op.routing or op.kind == Kind.ROUTE else 0
        options = self._layout.options(op) if self._layout else dict(op.options)
        matrices = list(map(_describe, op.matrices, self._held.get(op, ())))
        return _runtime.Op(op.kind, options, matrices, op.layer or 0, op.heads, op.width, max_k, op in self.tail)

    def _link(self, new: Collection[Op]) -> None:
        """Give newly compiled ops their places in memory, and hand all the stages to the runtime."""
        for op in new:
            operands = [self._place_of(value) for value in op.inputs]
            self._compiled[op].place(operands, self._place_of(self.output.graph.whole(op)), self._workspaces[op])
        stages = [[self._compiled[op] for op in stage] for stage in self.stages]
        memory = address(self.arena), address(self.rooms), self._room_bytes, self._local_bytes
        self._program = _runtime.Program(self._kernels, stages, *memory, self.workers.count, len(self.workers.nodes))

    def _follow_store(self) -> None:
        """Move to the matrices that have been packed since the last run."""
        with interrupts.Held(firm=True):
            self._version = self._store.version
            now = {op: self._store.held(op) for op in self._held}
            changed = [op for op, held in now.items() if held != self._held[op] and op in self.stage_of]
            self._held = now
            self._compiled |= {op: self._compile(op) for op in changed}  # a layout needs no more room than another
            if changed:
                self._link(changed)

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
                rows = self.capacity * (self.max_k if _has_pick_rows(op) else 1)
                # A few more lines, so that the first rows of different values fall in different cache sets.
                shared[op] = first, last, rows * self._stride(op) + 5 * CACHE_LINE
        self._local_offsets, local_bytes = place(local)
        self._arena_offsets, arena_bytes = place(shared)
        return local_bytes, arena_bytes

    def _stride(self, op: Op) -> int:
        size = whole_lines(4 + 8 * self.max_k if op.holds == "routing" else _bytes_of(op, op.heads * op.width))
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


def _describe(matrix: Matrix, held: Held | None) -> tuple[int, ...]:
    """`pm_matrix` in csrc/plan.h."""
    held = held or Held.mapped(matrix)
    tables = address(held.addresses), address(matrix.scales), address(matrix.bias)
    rank = int(matrix.adapter_table[..., 2].max()) if matrix.adapters else 0
    adapters = address(matrix.adapter_table) if rank else 0, rank
    return *tables, held.stride, held.type, matrix.count, matrix.rows, matrix.columns, len(held.addresses), *adapters
