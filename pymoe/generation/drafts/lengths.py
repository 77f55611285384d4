"""How many tokens to draft, from what steps have cost and how likely each guess is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_USUAL_EXPONENT = 0.6
_MEMORY = 0.98
#: The kernels multiply two tokens straight from the weights, so such a step costs less than the power law says.
_USUAL_PAIR = 1.25
#: After this many steps of one size comes one without drafts, so that their cost can be told.
_MOST_ALIKE = 24
#: A gain smaller than this is within the error of the estimates.
_LEAST_GAIN = 1.03


class Offer(NamedTuple):
    """A drafter's `chances` and `seconds`."""

    chances: Sequence[float]
    seconds: float = 0


class StepCosts:
    """A step of n tokens takes `single` * n ** `exponent`: more tokens pick more experts, but share the other weights.

    A step of two takes `single` * `pair`. Both are fitted to the changes from one step to the next, which depth and
    other programs hardly affect.
    """

    def __init__(self) -> None:
        self.single, self.exponent, self.pair, self._alike = math.inf, _USUAL_EXPONENT, _USUAL_PAIR, 0
        self._last: tuple[int, float] | None = None
        self._squares = self._products = 0.0

    def cost(self, tokens: int) -> float:
        """In steps of one token."""
        return self.pair if tokens == 2 else tokens**self.exponent

    def record(self, tokens: int, seconds: float) -> None:
        self._alike = self._alike + 1 if self._last and tokens == self._last[0] else 0
        if self._last and not self._alike and 2 in (tokens, self._last[0]):
            (_, paired), (other, took) = sorted([(tokens, seconds), self._last], key=lambda step: step[0] != 2)
            change = min(max(self.cost(other) * paired / took, 1), 2) - self.pair
            self.pair += 0.1 * min(change, 0.3)  # a cold or disturbed step may be far slower
        elif self._alike and tokens == 1 and self.pair > _USUAL_PAIR:  # so that drafts get tried again
            self.pair -= 0.001
        elif self._last and not self._alike:
            more, slower = math.log(tokens / self._last[0]), math.log(seconds / self._last[1])
            self._squares = _MEMORY * self._squares + more * more
            self._products = _MEMORY * self._products + more * more * min(max(slower / more, -0.5), 1.5)
            self.exponent = min(max((self._products + 2 * _USUAL_EXPONENT) / (self._squares + 2), 0.1), 0.9)
        single = seconds / self.cost(tokens)
        self.single = 0.8 * self.single + 0.2 * single if self._last else single
        self._last = tokens, seconds

    def best_lengths(self, offers: Sequence[Offer], room: int) -> tuple[float, list[int]]:
        """For one step of as many replies as offers: the gain, and a length for each, at most `room` together."""
        ranked = sorted((-chance, reply) for reply, offer in enumerate(offers) for chance in offer.chances)[:room]
        ranked = ranked if (self._alike + 1) % _MOST_ALIKE else []
        plain = len(offers) / self.cost(len(offers))
        tokens, drafting, best, taken = float(len(offers)), 0.0, _LEAST_GAIN, 0
        for count, (chance, reply) in enumerate(ranked, 1):
            tokens, drafting = tokens - chance, drafting + offers[reply].seconds / self.single
            if (gain := tokens / (self.cost(len(offers) + count) + drafting) / plain) > best:
                best, taken = gain, count
        chosen = [reply for _, reply in ranked[:taken]]
        return best, [chosen.count(reply) for reply in range(len(offers))]
