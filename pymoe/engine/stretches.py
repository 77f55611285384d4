"""What changes along a sequence: each stretch of tokens has its own routing, patches and adapter, or shows an image."""

import hashlib
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pymoe.schedules.schedule import Schedule

_START = attrgetter("start")


class Patch(NamedTuple):
    """Adds to an intermediate value, or replaces it."""

    #: As a tap's.
    name: str
    adds: bool
    #: float32 [heads, width] for every token alike, or [tokens, heads, width].
    array: np.ndarray

    @property
    def is_per_token(self) -> bool:
        return self.array.ndim == 3

    def rows(self, rows: slice) -> "Patch":
        return self._replace(array=self.array[rows]) if self.is_per_token else self


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, as the tokens that stand for it. It is encoded only if a step needs it, and not if a prefix has it."""

    #: A digest of the image and of what encodes it.
    key: str
    length: int
    encode: Callable[[], Sequence[Patch]]
    #: Its rows and columns of tokens, if RoPE goes by those.
    grid: tuple[int, int] | None = None
    #: Whether its tokens see each other both ways, so that one step must take them all.
    together: bool = False

    @cached_property
    def patches(self) -> Sequence[Patch]:
        return self.encode()


@dataclass(frozen=True, eq=False)
class Stretch:
    """How the tokens from `start` on are evaluated. Arrays with a row for each token begin there."""

    start: int
    schedule: Schedule
    patches: tuple[Patch, ...] = ()
    #: By layer, int32 [tokens, k]: the experts that each token runs, padded with -1.
    replay: Mapping[int, np.ndarray] = field(default_factory=dict)
    #: A key from `Adapters`.
    adapter: str = ""
    picture: Picture | None = None

    @property
    def is_per_token(self) -> bool:
        return bool(self.replay or self.picture) or any(patch.is_per_token for patch in self.patches)

    @cached_property
    def key(self) -> str:
        """Equal for stretches that evaluate their tokens alike."""
        digest = hashlib.sha256(
            (self.schedule.key + self.adapter + (self.picture.key if self.picture else "")).encode()
        )
        for what, array in (*((patch[:2], patch.array) for patch in self.patches), *self.replay.items()):
            digest.update(repr((what, array.shape)).encode() + array.tobytes())
        return digest.hexdigest()

    def part(self, start: int, stop: int) -> "Stretch":
        """For the tokens at those positions alone."""
        rows = slice(start - self.start, stop - self.start)
        replay = {layer: experts[rows] for layer, experts in self.replay.items()}
        return replace(self, start=start, patches=tuple(patch.rows(rows) for patch in self.patches), replay=replay)


class Stretches(tuple[Stretch, ...]):
    """Those of one sequence, in order. The first starts at 0, and the last has no end."""

    @classmethod
    def of(cls, schedule: Schedule, adapter: str = "") -> "Stretches":
        return cls([Stretch(0, schedule, adapter=adapter)])

    @property
    def is_plain(self) -> bool:
        """Whether one schedule says all."""
        return len(self) == 1 and not (self[0].patches or self[0].is_per_token or self[0].adapter)

    @cached_property
    def grids(self) -> np.ndarray | None:
        """int32 [images, 3]: the start, rows and columns of each image that RoPE takes as a grid."""
        found = [(each.start, *each.picture.grid) for each in self if each.picture and each.picture.grid]
        return np.array(found, np.int32) if found else None

    def at(self, position: int) -> Stretch:
        return self[bisect_right(self, position, key=_START) - 1]

    def end_of(self, position: int) -> int:
        """Where the stretch that holds that position ends."""
        following = bisect_right(self, position, key=_START)
        return self[following].start if following < len(self) else sys.maxsize

    def then(self, stretch: Stretch) -> "Stretches":
        """These up to the start of another, and that from there on."""
        before = self[: bisect_right(self, stretch.start - 1, key=_START)]
        goes_on = before and not stretch.is_per_token and before[-1].key == stretch.key
        return Stretches(before if goes_on else (*before, stretch))

    def parts(self, length: int) -> list[tuple[Stretch, int]]:
        """Those of the first `length` tokens, each with its end."""
        ends = [min(self.end_of(stretch.start), length) for stretch in self]
        return [(each.part(each.start, end), end) for each, end in zip(self, ends, strict=True) if each.start < length]
