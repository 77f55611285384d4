"""How fast a model would run here, from its costs and from how fast this machine multiplies each of its formats."""

import time
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from pymoe.engine.costs import memory_cost, weight_cost
from pymoe.engine.product import Product
from pymoe.engine.runner import Runner
from pymoe.engine.store import Store
from pymoe.engine.threads import workers
from pymoe.files.formats import Format, format_named
from pymoe.graph.matrix import Matrix
from pymoe.graph.stages import plan_stages
from pymoe.placement.copies import Copier, packed_bytes
from pymoe.system import reserve

#: The probe for one token is larger than the CPU's caches. With more tokens, a smaller one takes as long.
_COLUMNS, _PROBE_BYTES, _MOST_PROBE_TOKENS = 2048, 192 << 20, 64
#: A step also runs its small ops, waits between its stages, and starts many short streams.
_OVERHEAD = 1.15
#: Attention multiplies 16-bit values, at half the rate of Q8_0's bytes, and takes an exponential of each score.
_ATTENTION_WORK = 2.5


class Machine(NamedTuple):
    """How this machine would run the model."""

    threads: int
    #: Whether weights are packed, in the formats that this CPU has a layout for.
    packs: bool


def tokens_per_second(runner: Runner, schedule: Sequence[int], positions: range, machine: Machine) -> float:
    """For one step at those positions: decode if there is one, and prefill if there are more."""
    tokens, plan, bytewise = len(positions), plan_stages(runner.graph, runner.logits.op), format_named("Q8_0")
    seconds = 0.0
    for op in (op for stage in plan.stages for op in stage):
        if multiply_adds := weight_cost(op, schedule).multiply_adds:
            rows = 1 if op in plan.tail else tokens  # a prompt wants only its last logits
            matrix = op.matrices[0]
            sharing = rows * schedule[op.layer or 0] // matrix.count if op.routing else rows
            seconds += rows * multiply_adds * _seconds_per_product(matrix.format, _probed(sharing), machine)
        elif (cost := memory_cost(op, runner.storage.layout, positions)).bytes:
            # The tokens of a step share one reading of the cache, and the slower of reading and arithmetic counts.
            reading = cost.bytes * _seconds_per_product(bytewise, 1, machine)
            arithmetic = cost.multiply_adds * _seconds_per_product(bytewise, _MOST_PROBE_TOKENS, machine)
            seconds += max(reading, tokens * _ATTENTION_WORK * arithmetic)
    return tokens / seconds / _OVERHEAD


def dense_tokens_per_second(weights: float, format: Format, sharing: int, machine: Machine) -> float:
    """For a model that is known only by the weights that a token meets, where `sharing` tokens share each."""
    return 1 / (weights * _seconds_per_product(format, sharing, machine) * _OVERHEAD)


def _probed(tokens: int) -> int:
    """The nearest power of two below, so that a few probes serve all ops."""
    return min(1 << max(tokens.bit_length() - 1, 0), _MOST_PROBE_TOKENS)


@cache
def _seconds_per_product(format: Format, tokens: int, machine: Machine) -> float:
    """For each weight and token, where that many tokens share a matrix."""
    size, store = format.row_bytes(_COLUMNS), Store(workers(machine.threads))
    weights = reserve(_PROBE_BYTES // tokens // size * size).reshape(1, -1, size)
    weights.fill(0x11)  # small and finite in every format
    matrix = Matrix("probe", format, weights)
    if machine.packs and packed_bytes(matrix, store.kernels):
        Copier(store, {matrix: True}).copy_all()
    product, seconds = Product.of(matrix, store, capacity=tokens), []
    rows, out = np.ones((tokens, _COLUMNS), np.float32), np.empty((tokens, matrix.rows), np.float32)
    for _ in range(7):
        start = time.perf_counter()
        product(rows, out=out)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)) / (out.size * _COLUMNS)
