"""Sharing bytes out among matrices and experts, so that the last byte buys as much wherever it goes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from pymoe.files.formats import Format, format_named

#: The squared error that each format leaves of normal weights, as a share of theirs.
ERRORS = {"Q2_K": 0.073, "Q3_K": 0.0215, "IQ4_XS": 0.0058, "Q4_K": 0.005, "Q5_K": 0.00128, "Q6_K": 0.00031}
ERRORS |= {"IQ4_NL": 0.0057, "Q4_0": 0.0066, "Q5_0": 0.0016, "Q8_0": 0.00003}
#: The time to unpack a weight where instructions are the limit (AVX2), as the bytes that take as long in Q4_K_M.
#: Below four bits, a format saves bytes but hardly any time.
_WORK = {"Q2_K": 0.5, "Q3_K": 0.58, "IQ4_XS": 0.565, "Q4_K": 0.53, "Q5_K": 0.71, "Q6_K": 0.67}
_WORK |= {"IQ4_NL": 0.59, "Q4_0": 0.55, "Q5_0": 0.74, "Q8_0": 0.84}


class Demand(NamedTuple):
    """One tensor."""

    width: int
    #: Values in the file, and values that a token reads under the trained routing.
    stored: int
    read: float
    is_routed: bool
    #: KL divergence for each unit of `ERRORS`.
    sensitivity: float


class Allocation(NamedTuple):
    formats: dict[str, Format]
    #: The share of the trained routing's expert bytes that a token reads.
    share: float
    #: The bytes that a token reads, or that its unpacking is worth if that is more.
    bytes_per_token: float
    size: float
    divergence: float


def allocations(
    demands: Mapping[str, Demand], routing: Sequence[tuple[float, float]], fixed: tuple[float, float], by_size: bool
) -> Iterator[Allocation]:
    """The best one for each price of a byte, and each (share, divergence) of `routing`.

    `fixed` is what the other tensors add to a token's bytes and to the size.
    """
    formats = [format_named(name) for name in ERRORS]
    widths, stored, read, is_routed, sensitivity = (
        np.array(column)[:, None] for column in zip(*demands.values(), strict=True)
    )
    density = np.array([format.block_bytes / format.block for format in formats])
    errors = np.where(widths % [format.block for format in formats], np.inf, sensitivity * list(ERRORS.values()))
    for (share, routing_error), weight_of_work in product(routing, [0] if by_size else [0, 0.5, 0.9]):
        used = read * np.where(is_routed, share, 1)
        reads, work, sizes = used * density, used * [_WORK[name] for name in ERRORS], stored * density
        # What the budget does not count still breaks ties: an embedding that is hardly read need not be large.
        costs = sizes if by_size else reads + (work - reads) * weight_of_work + sizes * 0.002
        for price in np.geomspace(1e-6, 1e3, 2000) / costs[:, 0].sum():
            best = np.arange(len(demands)), (errors + price * costs).argmin(1)
            chosen = dict(zip(demands, (formats[index] for index in best[1]), strict=True))
            per_token = max(reads[best].sum(), work[best].sum()) + fixed[0]
            totals = per_token, sizes[best].sum() + fixed[1], errors[best].sum() + routing_error
            yield Allocation(chosen, share, *map(float, totals))
