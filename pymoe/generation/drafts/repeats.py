"""Drafts from the context: what came after an earlier occurrence of the last few tokens."""

from itertools import accumulate, count, cycle, islice
from operator import mul

from pymoe.engine.cache import Context
from pymoe.generation.drafts.drafter import Drafter, Rate

#: The lengths of the runs of tokens that are indexed, longest first.
_RUNS = (6, 2)
#: How often a match goes on, by the bit length of its length: 1, 2 to 3, 4 to 7, and so on.
_PRIORS = (0, 0.2, 0.3, 0.5, 0.7, 0.85, 0.95)
_LONGEST = 1 << (len(_PRIORS) - 2)


class RepeatDrafter(Drafter):
    """It sees whether its guess was right even when that was not drafted, so learning costs no step."""

    def __init__(self) -> None:
        #: From the hash of a run to the position after its latest occurrence.
        self._index: dict[int, int] = {}
        self._rates = [Rate(prior) for prior in _PRIORS]
        #: The `_matched` tokens before `_source` are the same as those before `_seen`.
        self._seen = self._source = self._matched = 0

    def chances(self, ids: list[int], most: int) -> list[float]:
        self._catch_up(ids)
        lengths = range(self._matched, self._matched + most) if self._matched else ()
        return list(accumulate((float(self._rate(length)) for length in lengths), mul))

    def propose(self, context: Context, ids: list[int], count: int) -> list[int]:
        return list(islice(cycle(ids[self._source : self._source + count]), count))

    def _rate(self, length: int) -> Rate:
        return self._rates[min(length, _LONGEST).bit_length()]

    def _catch_up(self, ids: list[int]) -> None:
        if not self._seen:
            self._seen = len(ids) - 1
            for run in _RUNS:
                runs = zip(*(ids[start:-1] for start in range(run)), strict=False)
                self._index.update(zip(map(hash, runs), count(run)))
        for end in range(self._seen + 1, len(ids) + 1):
            if self._matched:
                goes_on = ids[self._source] == ids[end - 1]
                self._rate(self._matched).record(goes_on, 1)
                self._source, self._matched = self._source + 1, (self._matched + 1) * goes_on
            for run in (run for run in _RUNS if run <= end):
                key = hash(tuple(ids[end - run : end]))
                source, self._index[key] = self._index.get(key, 0), end
                if source and self._matched < _LONGEST and (matched := _match(ids, source, end)) > self._matched:
                    self._source, self._matched = source, matched
        self._seen = len(ids)


def _match(ids: list[int], source: int, end: int) -> int:
    most = min(source, _LONGEST)
    return next((back for back in range(most) if ids[source - 1 - back] != ids[end - 1 - back]), most)
