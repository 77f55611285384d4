"""A step of a model: what goes into it, and what it can report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymoe.engine.cache import Context
from pymoe.engine.stretches import Patch
from pymoe.schedules.schedule import Schedule


class Piece(NamedTuple):
    """Tokens to append to one context, of which the last `wanted` get logits."""

    context: Context
    ids: Sequence[int]
    wanted: int = 1
    #: By layer, integers [len(ids), k]: the experts that each token must run, padded with -1. A row of -1 runs none.
    forced: Mapping[int, np.ndarray] | None = None
    #: How many of the last, up to TENTATIVE, the context must be able to take back afterwards.
    tentative: int = 0
    patches: Sequence[Patch] = ()
    #: Whether the step must keep the experts that each token ran.
    records: bool = False
    #: The number of its adapter, or 0 for none. None is the model's default.
    adapter: int | None = None
    #: As in `Run`.
    together: bool = False
    grids: np.ndarray | None = None


class Variation(NamedTuple):
    """Asks what the final states would be if one of the `layers`, and no other, routed as in `schedule`."""

    schedule: Schedule
    layers: Sequence[int]


@dataclass
class Taps:
    """Asks a step for values by name and for each layer's routing, and receives them: an array for every step."""

    names: Sequence[str] = ()
    routing: bool = False
    #: Only for a step of one piece, which may then be of any length.
    variation: Variation | None = None
    #: float32 [tokens, heads, width].
    values: dict[str, list[np.ndarray]] = field(default_factory=dict)
    #: By layer, [tokens, the step's largest count], best first, padded with -1 and with 0.
    experts: dict[int, list[np.ndarray]] = field(default_factory=dict)
    weights: dict[int, list[np.ndarray]] = field(default_factory=dict)
    #: By layer, the last step's final states [wanted, width] under the variation.
    varied: dict[int, np.ndarray] = field(default_factory=dict)

    def asked(self) -> "Taps":
        """The same questions, with no answers yet."""
        return Taps(list(self.names), self.routing, self.variation)
