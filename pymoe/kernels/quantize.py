"""From numbers to a stored format."""

import numpy as np
from numpy.typing import ArrayLike

from pymoe.crew import Crew
from pymoe.errors import InputError
from pymoe.files.formats import FORMATS, Format, format_named
from pymoe.kernels import _quantize
from pymoe.kernels.rounding import ROUNDED, round_matrix
from pymoe.system import default_threads

#: These have encoders of their own, which are quicker than the general one.
_DIRECT = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
WRITABLE = tuple(dict.fromkeys(_DIRECT + ROUNDED))

# A few milliseconds of work: worth a thread, and soon over after Ctrl-C.
_VALUES_PER_TASK = 1 << 19


def quantize(values: ArrayLike, type: int | str | Format, threads: int | None = None) -> np.ndarray:
    """Encode [..., columns] as uint8 [..., row bytes]. The bytes do not depend on the number of threads."""
    format = _writable_format(type)
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise InputError(f"threads is {threads!r}; expected a count of at least 1")
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" or not array.ndim:
        raise InputError(f"the values are {array.dtype} of shape {array.shape}; expected rows of real numbers")
    out = np.empty((*array.shape[:-1], format.row_bytes(array.shape[-1])), np.uint8)
    blocks, encoded = array.reshape(-1, format.block), out.reshape(-1, format.block_bytes)
    stride = _VALUES_PER_TASK // format.block

    def encode(start: int) -> None:
        part = np.require(blocks[start : start + stride], np.float32, ["C_CONTIGUOUS", "ALIGNED"])
        if format.name not in _DIRECT:
            encoded[start : start + stride] = round_matrix(part, format)
        elif not _quantize.encode(format.id, part, encoded[start : start + stride]):
            raise InputError(f"{format.name} cannot hold a value of magnitude {np.abs(part).max():g}")

    starts = range(0, len(blocks), stride)
    if len(starts) <= 1 or threads == 1:
        for start in starts:
            encode(start)
    else:
        with Crew(threads or default_threads()) as workers:
            list(workers.map(encode, starts))
    return out


def _writable_format(type: int | str | Format) -> Format:
    if isinstance(type, str):
        type = format_named(type)
    format = FORMATS.get(int(type)) if isinstance(type, int | np.integer) else type
    if not isinstance(format, Format) or format.name not in WRITABLE:
        raise InputError(f"cannot quantise to {getattr(format, 'name', type)}; the types are {', '.join(WRITABLE)}")
    return format
