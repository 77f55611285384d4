"""The kernels, on NumPy arrays.

`type` is a `gguf.GGMLQuantizationType` or its name. Quantised data is uint8 with a row's bytes last, as the gguf
package holds it. Quantised weights meet activations rounded to int8 in groups of 32; float weights meet float32.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from pymoe.engine.program import Program, bare_step
from pymoe.engine.threads import workers
from pymoe.errors import InputError
from pymoe.files.formats import FORMATS, Format, format_named
from pymoe.graph.functions import matmul, picked_matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels import isa as kernels
from pymoe.kernels.quantize import quantize

__all__ = ["dequantize", "isa", "mul_mat", "mul_mat_id", "quantize"]

_STEP_PICKS = 1 << 14
_PLAIN_TYPES = {"F32": np.float32, "F16": np.float16}
# Threads end with their last user, and these calls should not start them anew each time.
_lasting_workers = lru_cache(maxsize=1, typed=True)(workers)


def isa() -> str:
    """The instruction set in use."""
    return kernels.chosen_kernels().name


def dequantize(data: np.ndarray, type: int | str) -> np.ndarray:
    """[..., row bytes] -> float32 [..., columns]."""
    format = _format(type)
    return kernels.dequantize(_stored(data, format, "data", None), format)


def mul_mat(weights: np.ndarray, type: int | str, x: ArrayLike, *, threads: int | None = None) -> np.ndarray:
    """[rows, row bytes] and [tokens, columns] -> float32 [tokens, rows]."""
    format = _format(type)
    return _multiply(_stored(weights, format, "weights", 2)[None], format, x, None, threads)[:, 0]


def mul_mat_id(
    weights: np.ndarray, type: int | str, x: ArrayLike, ids: ArrayLike, *, threads: int | None = None
) -> np.ndarray:
    """[experts, rows, row bytes], [tokens, columns] and [tokens, k] -> float32 [tokens, k, rows].

    Tokens are grouped by expert, and only the experts that `ids` names are read.
    """
    format = _format(type)
    stack, picks = _stored(weights, format, "weights", 3), _array(ids, "ids", "iu", "integers [tokens, k]")
    if picks.size and not 0 <= picks.min() <= picks.max() < len(stack):
        raise InputError(f"ids run from {picks.min()} to {picks.max()}; expected 0 to {len(stack) - 1}")
    return _multiply(stack, format, x, picks, threads)


def _multiply(
    stack: np.ndarray, format: Format, x: ArrayLike, ids: np.ndarray | None, threads: int | None
) -> np.ndarray:
    inputs = _array(x, "x", "fiu", "real numbers [tokens, columns]")
    columns = stack.shape[2] // format.block_bytes * format.block
    if inputs.shape[1] != columns:
        raise InputError(f"x has {inputs.shape[1]} columns; the weights have {columns}")
    if ids is not None and len(ids) != len(inputs):
        raise InputError(f"ids has {len(ids)} rows; x has {len(inputs)} tokens")
    max_k = 1 if ids is None else ids.shape[1]
    if not (stack.size and len(inputs) and max_k):
        return np.zeros((len(inputs), max_k, stack.shape[1]), np.float32)

    graph, matrix = Graph(), Matrix("weights", format, stack)
    source, routing = graph.input(columns), graph.input(0, "routing")
    product = matmul(matrix, source) if ids is None else picked_matmul(matrix, source, routing, max_k)
    capacity = min(len(inputs), max(_STEP_PICKS // max_k, 1))
    program = Program(product, kernels.chosen_kernels(), _lasting_workers(threads), capacity=capacity, max_k=max_k)
    out = np.empty((len(inputs), max_k, matrix.rows), np.float32)
    for start in range(0, len(inputs), capacity):
        count = min(capacity, len(inputs) - start)
        program.floats(source, count)[:, 0] = inputs[start : start + count]
        if ids is not None:
            counts, picks, _ = program.routing(routing.op, count)
            counts[:], picks[:] = max_k, ids[start : start + count]
        program.run(bare_step(count, out[start:]))
    return out


def _format(type: int | str) -> Format:
    format = format_named(type) if isinstance(type, str) else FORMATS.get(type) if hasattr(type, "__index__") else None
    if format is None or not kernels.has_kernels(format):
        known = ", ".join(other.name for other in FORMATS.values() if kernels.has_kernels(other))
        raise InputError(
            f"there are no kernels for the type {format.name if format else repr(type)}; the types are {known}"
        )
    return format


def _array(values: ArrayLike, name: str, kinds: str, expected: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length; expected {expected}") from None
    if array.ndim != 2 or (array.dtype.kind not in kinds and array.size):
        raise InputError(f"{name} is {array.dtype} of shape {array.shape}; expected {expected}")
    return array


def _stored(data: np.ndarray, format: Format, name: str, dimensions: int | None) -> np.ndarray:
    """The data as bytes. It is copied only if a row's bytes are not together, or rows run backwards."""
    if not isinstance(data, np.ndarray) or data.dtype not in (np.uint8, _PLAIN_TYPES.get(format.name, np.uint8)):
        found = data.dtype if isinstance(data, np.ndarray) else f"a {data.__class__.__name__}"
        raise InputError(f"{name} is {found}; expected a uint8 array of {format.name} blocks")
    if not data.ndim or data.ndim != (dimensions or data.ndim):
        raise InputError(f"{name} has shape {data.shape}; expected {dimensions or 'one or more'} dimensions")
    if data.strides[-1] != data.itemsize or min(data.strides) < 0:
        data = data.copy()
    data = data.view(np.uint8)
    if data.shape[-1] % format.block_bytes:
        raise InputError(f"a row of {name} has {data.shape[-1]} bytes; {format.name} blocks have {format.block_bytes}")
    return data
