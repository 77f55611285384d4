"""The least error for every cost, given one choice to make in each layer: a multiple-choice knapsack.

Dynamic programming solves it for all budgets at once, which the chart and the search for a quality limit both need.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Choice(NamedTuple):
    """One way to route one layer, the experts that it runs on average, and the KL divergence that it should add."""

    most: int
    floor: float
    experts: float
    error: float


class Frontier:
    """`shares` are by layer: what one expert there costs, as a share of the cost of the trained routing."""

    def __init__(self, choices: Mapping[int, Sequence[Choice]], shares: Mapping[int, float]) -> None:
        # Costs are counted in 64ths of the dearest expert, so whole counts of equal experts add up exactly.
        self._unit = max(shares.values()) / 64
        self._steps = []
        errors = np.zeros(1)
        for layer, offered in choices.items():
            costs = [round(choice.experts * shares[layer] / self._unit) for choice in offered]
            best, taken = np.full(len(errors) + max(costs), np.inf), np.zeros(len(errors) + max(costs), np.int16)
            for number, (choice, cost) in enumerate(zip(offered, costs, strict=True)):
                span = slice(cost, cost + len(errors))
                better = errors + choice.error < best[span]
                best[span][better], taken[span][better] = errors[better] + choice.error, number
            errors = best
            self._steps.append((layer, offered, costs, taken))
        self._totals = np.flatnonzero(np.isfinite(errors))
        #: Every cost that can be reached, ascending, and the least error at exactly that cost.
        self.costs, self.errors = self._totals * self._unit, errors[self._totals]

    def at_cost(self, most: float, least: float = 0) -> int:
        """The best point in that range of costs, or the nearest below it."""
        stop = max(int(np.searchsorted(self.costs, most + self._unit / 2)), 1)
        start = min(int(np.searchsorted(self.costs, least)), stop - 1)
        return start + int(self.errors[start:stop].argmin())

    def at_error(self, most: float) -> int:
        """The cheapest point with no more error than that, or else the one with least."""
        return int((self.errors <= max(most, self.errors.min())).argmax())

    def choices(self, point: int) -> dict[int, Choice]:
        total, chosen = self._totals[point], {}
        for layer, offered, costs, taken in reversed(self._steps):
            chosen[layer] = offered[taken[total]]
            total -= costs[taken[total]]
        return chosen
