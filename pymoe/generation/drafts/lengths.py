"""How many tokens to draft, from what steps have cost and how likely each guess is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_USUAL_EXPONENT = 0.6
_MEMORY = 0.98
#: A gain smaller than this is within the error of the estimates.
_LEAST_GAIN = 1.03


class Offer(NamedTuple):
    """A drafter's `chances` and `seconds`."""

    chances: Sequence[float]
    seconds: float = 0


class StepCosts:
    """A step of n tokens takes `single` * n ** `exponent`: more tokens pick more experts, but share the other weights.

    The exponent is fitted to the changes from one step to the next, which depth and other programs hardly affect.
    """

    def __init__(self) -> None:
        self.single, self.exponent = math.inf, _USUAL_EXPONENT
        self._last: tuple[int, float] | None = None
        self._squares = self._products = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        if self._last and tokens != self._last[0]:
            more, slower = math.log(tokens / self._last[0]), math.log(seconds / self._last[1])
            self._squares = _MEMORY * self._squares + more * more
            self._products = _MEMORY * self._products + more * more * min(max(slower / more, -0.5), 1.5)
            self.exponent = min(max((self._products + 2 * _USUAL_EXPONENT) / (self._squares + 2), 0.1), 0.9)
        single = seconds / tokens**self.exponent
        self.single = 0.8 * self.single + 0.2 * single if self._last else single
        self._last = tokens, seconds

    def best_lengths(self, offers: Sequence[Offer], room: int) -> tuple[float, list[int]]:
        """For one step of as many replies as offers: the gain, and a length for each, at most `room` together."""
        ranked = sorted((-chance, reply) for reply, offer in enumerate(offers) for chance in offer.chances)[:room]
        plain = len(offers) ** (1 - self.exponent)
        tokens, drafting, best, taken = float(len(offers)), 0.0, _LEAST_GAIN, 0
        for count, (chance, reply) in enumerate(ranked, 1):
            tokens, drafting = tokens - chance, drafting + offers[reply].seconds / self.single
            if (gain := tokens / ((len(offers) + count) ** self.exponent + drafting) / plain) > best:
                best, taken = gain, count
        chosen = [reply for _, reply in ranked[:taken]]
        return best, [chosen.count(reply) for reply in range(len(offers))]
