"""Drafts from the context (prompt lookup): what came after an earlier occurrence of the last few tokens.

A reply that copies a passage often edits it. The drafter then finds its place again, and makes the same edit unasked
where the same tokens come next.
"""

from itertools import accumulate, count
from operator import mul
from typing import NamedTuple

from pymoe.engine.cache import Context
from pymoe.generation.drafts.drafter import Drafter, Rate

#: The lengths of the runs of tokens that are indexed, longest first.
_RUNS = (6, 2)
#: How often a match goes on, by the bit length of its length: 0, 1, 2 to 3, 4 to 7, and so on.
_PRIORS = (0, 0.2, 0.3, 0.5, 0.7, 0.85, 0.95)
#: The same for a match that resumes an earlier one after an edit.
_RESUMED_PRIORS = (0.2, 0.55, 0.75, 0.85, 0.9, 0.9, 0.95)
_LONGEST = 1 << (len(_PRIORS) - 2)
#: An edit ends a match of at least this many tokens, and takes out or puts in no more than that many.
_LEAST_COPIED, _LONGEST_EDIT = 6, 4
#: A resumed match gives way only to one that is longer than this.
_RESUMED_WORTH = 8


class _Break(NamedTuple):
    """Where the passage and its copy parted."""

    source: int
    position: int


class RepeatDrafter(Drafter):
    """It sees whether its guess was right even when that was not drafted, so learning costs no step."""

    def __init__(self) -> None:
        #: From the hash of a run to the position after its latest occurrence.
        self._index: dict[int, int] = {}
        self._rates = [[Rate(prior) for prior in priors] for priors in (_PRIORS, _RESUMED_PRIORS)]
        #: The `_matched` tokens before `_seen` are a copy, which should go on with `_inserted` and then from `_source`.
        self._seen = self._source = self._matched = 0
        self._inserted: list[int] = []
        self._is_resumed = False
        self._break: _Break | None = None
        #: By their first token, the tokens that an edit took out, and those that it put in.
        self._edits: dict[int, tuple[list[int], list[int]]] = {}

    def chances(self, ids: list[int], most: int) -> list[float]:
        self._catch_up(ids)
        lengths = range(self._matched, self._matched + most) if self._source else ()
        return list(accumulate((float(self._rate(length)) for length in lengths), mul))

    def propose(self, context: Context, ids: list[int], count: int) -> list[int]:
        draft, source = list(self._inserted), self._source
        while len(draft) < count:
            tokens, source = self._copy(ids, source) if source < len(ids) else ([draft[source - len(ids)]], source + 1)
            draft += tokens
        return draft[:count]

    def _copy(self, ids: list[int], source: int) -> tuple[list[int], int]:
        """What the passage's next tokens become in the copy, and the position after them."""
        old, new = self._edits.get(ids[source], ([], []))
        if old and ids[source : source + len(old)] == old:
            return new, source + len(old)
        return [ids[source]], source + 1

    def _rate(self, length: int) -> Rate:
        return self._rates[self._is_resumed][min(length, _LONGEST).bit_length()]

    def _catch_up(self, ids: list[int]) -> None:
        if not self._seen:
            self._seen = len(ids) - 1
            for run in _RUNS:
                runs = zip(*(ids[start:-1] for start in range(run)), strict=False)
                self._index.update(zip(map(hash, runs), count(run)))
        for end in range(self._seen + 1, len(ids) + 1):
            if self._source:
                self._follow(ids, end)
            if self._break:
                self._resume(ids, end, self._break)
            if self._source >= end:  # edits that shorten a copy have let it catch up with itself
                self._start(0, 0)
            for run in (run for run in _RUNS if run <= end):
                key = hash(tuple(ids[end - run : end]))
                source, self._index[key] = self._index.get(key, 0), end
                least = max(self._matched, _RESUMED_WORTH * self._is_resumed)
                if source and self._matched < _LONGEST and (matched := _match(ids, source, end)) > least:
                    self._start(source, matched)
        self._seen = len(ids)

    def _start(self, source: int, matched: int, is_resumed: bool = False) -> None:
        self._source, self._matched, self._inserted, self._is_resumed = source, matched, [], is_resumed

    def _follow(self, ids: list[int], end: int) -> None:
        """Check the token before `end` against the guess for it."""
        token, source = ids[end - 1], self._source
        (guess, *inserted), after = (self._inserted, source) if self._inserted else self._copy(ids, source)
        self._rate(self._matched).record(guess == token, 1)
        if guess != token and not self._inserted and token == ids[source]:  # the edit was not made this time
            del self._edits[token]
            guess, inserted, after = token, [], source + 1
        if guess == token:
            self._source, self._matched, self._inserted = after, self._matched + 1, inserted
        elif self._matched >= (1 if self._is_resumed else _LEAST_COPIED):
            # Most often one token has taken the place of another.
            self._break = _Break(source, end - 1)
            self._start(source + 1, 0, is_resumed=True)
        else:
            self._start(0, 0)

    def _resume(self, ids: list[int], end: int, last: _Break) -> None:
        """Seek the token before `end` in the passage, just after the break."""
        near, new = ids[last.source : min(last.source + _LONGEST_EDIT + 1, last.position)], ids[last.position : end - 1]
        if ids[end - 1] in near:
            old = near[: near.index(ids[end - 1])]
            if old and new:
                self._edits[old[0]] = old, new
            self._start(last.source + len(old) + 1, 1, is_resumed=True)
            self._break = None
        elif len(new) == _LONGEST_EDIT:
            self._break = None


def _match(ids: list[int], source: int, end: int) -> int:
    most = min(source, _LONGEST)
    return next((back for back in range(most) if ids[source - 1 - back] != ids[end - 1 - back]), most)
