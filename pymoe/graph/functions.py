"""Recording ops other than attention. Every size that C will trust is checked here."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pymoe.graph.matrix import Matrix
from pymoe.graph.options import Activation, Options
from pymoe.graph.values import Holding, Mixture, Value
from pymoe.kernels._runtime import Kind

#: The activations that have no gate.
UNGATED = ("squared_relu", "gelu", "exact_gelu")


def apply(function: Literal["silu", "gelu", "exact_gelu", "sigmoid", "softplus", "exp", "root"], x: Value) -> Value:
    """A function of each number. "gelu" is the approximation by tanh."""
    flat = x.heads(1) if x.contiguous else x
    return x.graph.record(Kind.APPLY, (flat,), flat.head_count, flat.width, function=function).heads(x.head_count)


def rms(x: Value, epsilon: float, weight: np.ndarray | None = None) -> Value:
    """Normalise each head. The weight is one head's or all heads'."""
    factors = None
    if weight is not None:
        if weight.size not in (x.width, x.size):
            raise x.mismatch(f"a norm of {weight.size} weights meets heads of {x.width} values")
        factors = x.graph.constant(weight.reshape(-1, x.width))
        factors = factors if weight.size == x.size else factors.repeated(x.head_count)
    return x.graph.record(
        Kind.NORM, (x, factors), x.head_count, x.width, divisor=x.width, epsilon=epsilon, centres=False
    )


def layer_norm(x: Value, epsilon: float, weight: np.ndarray, bias: np.ndarray | None = None) -> Value:
    """LayerNorm of all of `x`."""
    inputs = x.heads(1), x.graph.constant(weight), None if bias is None else x.graph.constant(bias)
    return x.graph.record(Kind.NORM, inputs, 1, x.size, divisor=x.size, epsilon=epsilon, centres=True)


def clamp(x: Value, low: float, high: float) -> Value:
    return x.graph.record(Kind.CLAMP, (x,), x.head_count, x.width, low=low, high=high)


def total(x: Value) -> Value:
    """The sum of each head."""
    return x.graph.record(Kind.SUM, (x,), x.head_count, 1, summed=x.width)


def balanced(logits: Value, rounds: int, epsilon: float) -> Value:
    """A square of positive weights, a head for each row, whose rows and columns each sum to about 1."""
    assert logits.head_count == logits.width
    return logits.graph.record(Kind.BALANCE, (logits,), logits.width, logits.width, rounds=rounds, epsilon=epsilon)


def unit_length(x: Value, epsilon: float) -> Value:
    return x.graph.record(Kind.NORM, (x, None), x.head_count, x.width, divisor=1, epsilon=epsilon, centres=False)


def join(first: Value, second: Value) -> Value:
    """Each head of `first`, followed by that head of `second`."""
    if first.head_count != second.head_count:
        raise first.mismatch(f"{first.head_count} heads are joined to {second.head_count}")
    width = first.width + second.width
    return first.graph.record(Kind.JOIN, (first, second), first.head_count, width, first_width=first.width)


def input_for(matrix: Matrix, x: Value, heads: int = 1) -> Value:
    """`x` in the form that the matrix multiplies. It is quantised once, however many matrices read it."""
    if x.size != heads * matrix.columns:
        raise x.mismatch(f"{matrix.name} takes {heads * matrix.columns} values, but is given {x.size}")
    x = x.heads(heads)
    if not matrix.quantized or x.op.holds == "blocks":
        return x
    key = ("quantize", x.op, x.head_count, x.width, x.offset, x.step)
    if key not in x.graph.shared:
        x.graph.share(key, x.graph.record(Kind.QUANTIZE, (x,), heads, x.width, holds="blocks"))
    return x.graph.shared[key]


def matmul(matrix: Matrix, x: Value, cap: float = 0) -> Value:
    """A matrix of several slices multiplies head by head."""
    inputs = (input_for(matrix, x, matrix.count),)
    return x.graph.record(Kind.MATMUL, inputs, matrix.count, matrix.rows, matrices=(matrix,), cap=cap)


def picked_matmul(matrix: Matrix, x: Value, routing: Value, max_k: int) -> Value:
    """The product with each expert that the routing names, as one head for each of its `max_k` picks."""
    inputs = (input_for(matrix, x), None, routing)
    return x.graph.record(Kind.MATMUL, inputs, max_k, matrix.rows, matrices=(matrix,), routing=routing.op, cap=0)


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate(x), up(x))): one network, or a layer's experts."""

    up: Matrix
    gate: Matrix | None
    down: Matrix
    activation: Activation = "swiglu"
    limit: float = 0
    #: The routing weight multiplies an expert's input instead of its output.
    weights_input: bool = False

    @classmethod
    def of(cls, mixture: Mixture) -> "FeedForward":
        """A layer's experts, to be run in another graph."""
        up, *gate, down = mixture.matrices
        options = mixture.glu.options
        return cls(
            up, gate[0] if gate else None, down, options["activation"], options["limit"], options["weights_input"]
        )

    def __call__(self, x: Value, routing: Value | None = None) -> Value:
        matrices = (self.up, self.gate) if self.gate else (self.up,)
        for matrix in matrices:
            if (matrix.count, matrix.rows) != (self.down.count, self.down.columns):
                raise x.mismatch(f"{matrix.name} does not give what {self.down.name} takes")
        if (self.gate is None) != (self.activation in UNGATED) or (routing is None and self.down.count > 1):
            raise x.mismatch(f"{self.up.name} lacks a gate or a router")
        options: Options = {
            "activation": self.activation,
            "limit": self.limit,
            "quantized": self.down.quantized,
            "weights_input": self.weights_input and routing is not None,
        }
        inputs = (input_for(matrices[0], x), input_for(matrices[-1], x), routing)
        holds: Holding = "blocks" if self.down.quantized else "floats"
        hidden = x.graph.record(
            Kind.GLU, inputs, 1, self.up.rows, matrices, holds, routing.op if routing else None, **options
        )
        if routing is None:
            return matmul(self.down, hidden)
        return x.graph.record(
            Kind.DOWN, (hidden, routing), 1, self.down.rows, (self.down,), routing=routing.op, **options
        )


@dataclass(frozen=True)
class Rope:
    """Pair j turns by (the position + `shift`) times `frequencies[j]`, and grows by `magnitude`."""

    frequencies: tuple[float, ...]
    adjacent: bool
    magnitude: float = 1
    shift: int = 0
    #: It turns the last values of each head, not the first.
    at_end: bool = False
    #: For each pair, what turns it within an image: 0 for the image's position, 1 for the row, 2 for the column.
    axes: tuple[int, ...] = ()

    def shifted(self, shift: int) -> "Rope":
        return replace(self, shift=shift)

    def __call__(self, x: Value) -> Value:
        graph, pairs = x.graph, len(self.frequencies)
        start = x.width - 2 * pairs if self.at_end else 0
        if 2 * pairs > x.width:
            raise x.mismatch(f"RoPE turns {2 * pairs} values of a head of {x.width}")
        if not pairs:
            return x
        options: Options = {"start": start, "pairs": pairs, "adjacent": self.adjacent, "magnitude": self.magnitude}
        options["shift"] = self.shift
        if self not in graph.shared:
            frequencies = graph.constant(np.array(self.frequencies), np.float64)
            axes = graph.constant(np.array(self.axes), np.int32) if self.axes else None
            graph.share(self, graph.record(Kind.ANGLES, (frequencies, axes), 1, 2 * pairs, **options))
        return graph.record(Kind.ROPE, (x, graph.shared[self]), x.head_count, x.width, **options)


def rotate(x: Value, turns: Value, adjacent: bool = False) -> Value:
    """RoPE of whole heads by given angles. `turns` has a cosine for each pair, and then a sine for each."""
    if turns.size != x.width or x.width % 2:
        raise x.mismatch(f"heads of {x.width} values are turned by {turns.size // 2} angles")
    options: Options = {"start": 0, "pairs": x.width // 2, "adjacent": adjacent, "magnitude": 1, "shift": 0}
    return x.graph.record(Kind.ROPE, (x, turns.heads(1)), x.head_count, x.width, **options)


def tempered(x: Value, strength: float, length: int, shift: int, power: bool = False) -> Value:
    """`x` times 1 + strength * ln(1 + floor(n)), or with `power` (1 + n)^strength; n = (position + shift) / length."""
    return x * x.graph.record(Kind.TEMPERATURE, (), 1, 1, strength=strength, length=length, shift=shift, power=power)


def convolve(x: Value, kernel: np.ndarray, bias: np.ndarray | None = None) -> Value:
    """SiLU of a causal convolution along the sequence. `kernel` is [channels, taps], oldest tap first."""
    graph, taps = x.graph, kernel.shape[1]
    inputs = (
        x.heads(1),
        graph.constant(kernel.reshape(x.size, taps).T),
        None if bias is None else graph.constant(bias),
    )
    return graph.record(Kind.CONV, inputs, 1, x.size, taps=taps)


def scan(
    queries: Value,
    keys: Value,
    values: Value,
    decay: Value,
    strength: Value,
    *,
    corrects: bool,
    keys_alternate: bool = False,
) -> Value:
    """The recurrence of Mamba-2, or with `corrects` the delta rule. `decay` is per head, or per head and key value.

    Value head i reads key head i // (heads per key head), or with `keys_alternate` i % (key heads).
    """
    heads = values.head_count
    decay, strength = decay.heads(heads), strength.heads(heads)
    alike = (queries.head_count, queries.width) == (keys.head_count, keys.width)
    if not alike or heads % keys.head_count or decay.width not in (1, keys.width) or strength.width != 1:
        raise values.mismatch(f"{heads} value heads meet {keys.head_count} key heads of {keys.width}")
    options: Options = {"key_heads": keys.head_count, "key_width": keys.width, "decay_per_key": decay.width > 1}
    options["corrects"], options["keys_alternate"] = corrects, keys_alternate
    inputs = (queries, keys, values, decay, strength)
    return values.graph.record(Kind.SCAN, inputs, heads, values.width, **options)
