"""Putting a stack of experts into a stored format, one matrix at a time."""

from collections.abc import Callable

import numpy as np

from pymoe import system
from pymoe.convert.recipes import format_for_width
from pymoe.crew import Crew
from pymoe.errors import InputError
from pymoe.files.formats import Format
from pymoe.kernels.quantize import WRITABLE


def checked_type(type: object, others: str = "") -> str:
    if not isinstance(type, str) or type.upper() not in WRITABLE:
        raise InputError(f"cannot store experts as {type!r:.80}; expected one of {', '.join(WRITABLE)}{others}")
    return type.upper()


def stacked(
    encoded: Callable[[int, Format], np.ndarray], shape: tuple[int, ...], type: str, threads: int | None
) -> tuple[Format, np.ndarray]:
    """uint8 [experts, rows, row bytes], in `type` or what stands in for it at that width."""
    count, rows, columns = shape
    format = format_for_width(type, columns)
    data = system.reserve(count * rows * format.row_bytes(columns)).reshape(count, rows, -1)

    def fill(expert: int) -> None:
        data[expert] = encoded(expert, format)

    # Each thread holds one matrix at full precision. A quarter of the stack bounds them on machines with many cores.
    with Crew(max(min(threads or system.default_threads(), count // 4), 1)) as pool:
        list(pool.map(fill, range(count)))
    return format, data
