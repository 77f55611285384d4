"""The graph, its ops, and values: views of what an op leaves for each token."""

import weakref
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from pymoe.errors import ModelError
from pymoe.graph.matrix import Matrix
from pymoe.graph.options import Options
from pymoe.kernels._runtime import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: Cut into items for the threads. Every other op sees one token at a time.
WIDE_KINDS = frozenset({Kind.MATMUL, Kind.GLU, Kind.DOWN, Kind.ATTEND, Kind.POOL, Kind.RANK, Kind.CONV, Kind.SCAN})
#: These change a sequence's cache or state, so they run for every token.
REMEMBERING_KINDS = frozenset({Kind.STORE, Kind.CONV, Kind.SCAN})

#: Floats; int8 blocks for quantised weights to multiply; or a count, expert ids and their weights.
Holding: TypeAlias = Literal["floats", "blocks", "routing"]
Operand: TypeAlias = "Value | np.ndarray | float"


@dataclass(eq=False)
class Op:
    """A constant has its array in `options`. An input is written by Python before each step."""

    kind: Kind
    inputs: tuple["Value | None", ...]
    heads: int
    width: int
    options: Options
    matrices: tuple[Matrix, ...] = ()
    holds: Holding = "floats"
    #: The routing that picks among the matrices' slices. The output of a routed "glu" has a row for each pick.
    routing: "Op | None" = None
    #: An op that must come first although its output is not read: the "store" of the cache that this one reads.
    after: "Op | None" = None
    layer: int | None = None

    @property
    def sources(self) -> list["Op"]:
        return [value.op for value in self.inputs if value is not None] + ([self.after] if self.after else [])


@dataclass(frozen=True)
class Mixture:
    """One layer's routed experts."""

    layer: int
    route: Op
    glu: Op
    down: Op
    #: The count in the file, and the largest that the router allows.
    count: int
    limit: int
    #: int32 [vocabulary, count], where the token id fixes the experts.
    fixed: np.ndarray | None = None
    #: The matrices as the file has them, where the ops multiply only one rank's share.
    whole: tuple[Matrix, ...] = ()

    @property
    def experts(self) -> int:
        return self.down.matrices[0].count

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """Up, gate if there is one, and down."""
        return self.whole or self.glu.matrices + self.down.matrices

    @property
    def expert_bytes(self) -> int:
        return sum(matrix.slice_bytes for matrix in self.matrices)


@dataclass(eq=False)
class Graph:
    """The values that it holds refer to it weakly. With no cycle, the weights' map ends with its last user."""

    ops: list[Op] = field(default_factory=list)
    #: The values that can be tapped.
    names: dict[str, "Value"] = field(default_factory=dict)
    mixtures: dict[int, Mixture] = field(default_factory=dict)
    #: Set for an encoder: the most tokens in a sequence, which must go through in one step.
    whole_sequence: int = 0
    #: The layer being recorded, and results that later ops may share.
    layer: int | None = None
    shared: dict[Any, "Value"] = field(default_factory=dict)

    def record(
        self,
        kind: Kind,
        inputs: tuple["Value | None", ...],
        heads: int,
        width: int,
        matrices: tuple[Matrix, ...] = (),
        holds: Holding = "floats",
        routing: Op | None = None,
        after: Op | None = None,
        **options: "Unpack[Options]",
    ) -> "Value":
        """Add an op to the layer being recorded, and return its output."""
        inputs = tuple(value and self._held(value) for value in inputs)
        self.ops.append(Op(kind, inputs, heads, width, options, matrices, holds, routing, after, self.layer))
        return self.whole(self.ops[-1])

    def whole(self, op: Op) -> "Value":
        """All of an op's output."""
        return Value(self, op, op.heads, op.width, 0, op.width)

    def share(self, key: Any, value: "Value") -> None:
        self.shared[key] = self._held(value)

    def name(self, name: str, value: "Value") -> None:
        name = name if self.layer is None or name.startswith("blk.") else f"blk.{self.layer}.{name}"
        self.names[name] = self._held(value)

    def constant(self, array: np.ndarray | float, dtype: type = np.float32) -> "Value":
        """The same for every token. A matrix has a row for each head; widths count 32-bit words."""
        array = np.require(np.atleast_2d(array), dtype, ["C_CONTIGUOUS", "ALIGNED"])
        return self.record(Kind.CONSTANT, (), array.shape[0], array[0].nbytes // 4, array=array)

    def input(self, width: int, holds: Holding = "floats") -> "Value":
        return self.record(Kind.INPUT, (), 1, width, holds=holds)

    def _held(self, value: "Value") -> "Value":
        return Value(weakref.proxy(self), value.op, value.head_count, value.width, value.offset, value.step)


@dataclass(frozen=True)
class Value:
    """For each token, `head_count` heads of `width` numbers, `step` apart, from `offset` in an op's output."""

    graph: Graph = field(repr=False, compare=False)
    op: Op = field(repr=False)
    head_count: int
    width: int
    offset: int
    step: int

    @property
    def size(self) -> int:
        return self.head_count * self.width

    @property
    def contiguous(self) -> bool:
        return self.head_count == 1 or self.step == self.width

    def named(self, name: str) -> "Value":
        self.graph.name(name, self)
        return self

    def copy(self) -> "Value":
        return self.graph.record(Kind.JOIN, (self,), self.head_count, self.width, first_width=self.width)

    def heads(self, count: int) -> "Value":
        """The same numbers, cut into `count` heads."""
        if count < 1 or self.size % count:
            raise self.mismatch(f"{self.size} values do not divide into {count} heads")
        if count == self.head_count:
            return self
        whole = self if self.contiguous else self.copy()
        return replace(whole, head_count=count, width=self.size // count, step=self.size // count)

    def head(self, index: int) -> "Value":
        return replace(self, head_count=1, offset=self.offset + index * self.step, step=self.width)

    def split(self, *widths: int) -> list["Value"]:
        """Cut each head into parts."""
        if sum(widths) != self.width or min(widths) < 1:
            raise self.mismatch(f"{self.width} values do not divide into parts of {list(widths)}")
        bounds = pairwise(accumulate(widths, initial=self.offset))
        return [replace(self, offset=start, width=stop - start) for start, stop in bounds]

    def repeated(self, heads: int) -> "Value":
        """One head standing for many."""
        return replace(self.heads(1), head_count=heads, step=0)

    def mismatch(self, what: str) -> ModelError:
        where = "" if self.graph.layer is None else f" in layer {self.graph.layer}"
        return ModelError(f"the model's sizes do not fit together{where}: {what}")

    def __add__(self, other: Operand) -> "Value":
        return self._pair(Kind.ADD, self._lift(other))

    def __mul__(self, other: Operand) -> "Value":
        """By as many numbers, by one head's worth, by one for each head, or by one in all."""
        if isinstance(other, int | float) and other == 1:
            return self
        factor = self._lift(other)
        if factor.size == 1:
            x = self.heads(1) if self.contiguous else self
            return self.graph.record(Kind.SCALE, (x, factor.repeated(x.head_count)), x.head_count, x.width).heads(
                self.head_count
            )
        if factor.width == 1 and factor.head_count == self.head_count:
            return self.graph.record(Kind.SCALE, (self, factor), self.head_count, self.width)
        return self._pair(Kind.MULTIPLY, factor)

    def _lift(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.graph.constant(other)

    def _pair(self, kind: Kind, other: "Value") -> "Value":
        if other.size == self.size:
            heads = next((value.head_count for value in (self, other) if not value.contiguous), 1)
            a, b = self.heads(heads), other.heads(heads)
        elif other.size == self.width:
            a, b = self, other.repeated(self.head_count)
        else:
            raise self.mismatch(f"{self.size} values meet {other.size}")
        return self.graph.record(kind, (a, b), a.head_count, a.width).heads(self.head_count)
