"""Choosing the next token from logits, in llama.cpp's order: penalties, DRY, top-k, top-p, min-p, temperature."""

from __future__ import annotations

import copy
import math
import random
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

import numpy as np

from pymoe.errors import InputError, ModelError
from pymoe.generation.penalties import Counts, Repeats
from pymoe.kernels._runtime import MOST_LEADERS, leaders
from pymoe.kernels.selection import largest

_NOT_NUMBERS = "the model gave logits that are not numbers; its file may be damaged"
_HUGE = 1e30  # leaves room to add in float32
# The type of each setting, its least and greatest value, and those in words.
_LIMITS: dict[str, tuple[type, float, float, str]] = {
    "temperature": (Real, 0, _HUGE, "a number from 0 up"),
    "top_k": (Integral, -math.inf, math.inf, "an integer"),
    "top_p": (Real, 0, 1, "a number from 0 to 1"),
    "min_p": (Real, 0, 1, "a number from 0 to 1"),
    "repeat_penalty": (Real, 1e-6, 1e6, "a number from 1e-6 to 1e6"),
    "repeat_last_n": (Integral, -1, 2**31, "a count of tokens, or -1 for all"),
    "presence_penalty": (Real, -1e6, 1e6, "a number from -1e6 to 1e6"),
    "frequency_penalty": (Real, -1e6, 1e6, "a number from -1e6 to 1e6"),
    "dry_multiplier": (Real, 0, 1e6, "a number from 0 to 1e6"),
    "dry_base": (Real, 1, 1e6, "a number from 1 to 1e6"),
    "dry_allowed_length": (Integral, 0, 2**31, "a count of tokens"),
    "dry_penalty_last_n": (Integral, -1, 2**31, "a count of tokens, or -1 for all"),
    "seed": (Integral, -math.inf, math.inf, "an integer"),
}
_FILE_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
_REPEAT_WINDOW = 64
_MOST_BREAKERS, _LONGEST_BREAKER = 256, 256
_BLOCK = 512  # about the square root of a large vocabulary, which makes the two running sums equally short


@dataclass(frozen=True)
class Sampling:
    """How to sample. Temperature 0 is greedy, `top_k` 0 or less is off, and a seed of None or -1 is random.

    `repeat_penalty` counts the last 64 tokens, the prompt's included. The presence and frequency penalties count the
    whole reply, and never the prompt. `repeat_last_n` gives all three another window. `logit_bias` maps token ids to
    amounts that are added to their logits; minus infinity bans a token.

    DRY ("don't repeat yourself") lowers the logit of a token that would extend a run of n >= `dry_allowed_length`
    tokens which has occurred before, by `dry_multiplier` * `dry_base` ** (n - `dry_allowed_length`).
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    seed: int | None = None
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        for name, (kind, _, _, expected) in _LIMITS.items():
            value = getattr(self, name)
            if name in ("seed", "repeat_last_n") and value is None:
                continue
            if not _fits(name, value):
                raise InputError(f"{name} is {value!r:.40}; expected {expected}")
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        object.__setattr__(self, "dry_sequence_breakers", _checked_breakers(self.dry_sequence_breakers))

    @property
    def penalises(self) -> bool:
        return bool(
            self.repeat_last_n != 0 and (self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty)
        )

    @classmethod
    def from_file(cls, metadata: Mapping[str, Any], **given: Any) -> Sampling:
        """The settings given, with the file's recommendations, or else the defaults, for those absent or None."""
        # A recommendation that cannot be followed is no reason to refuse the model.
        settings = {name: metadata[key] for name, key in _FILE_KEYS.items() if _fits(name, metadata.get(key))}
        settings |= {name: value for name, value in given.items() if value is not None}
        suppressed = np.ravel(metadata.get("tokenizer.ggml.suppress_tokens", ())).tolist()
        count = len(metadata.get("tokenizer.ggml.tokens", ())) if suppressed else 0
        banned = {token: -math.inf for token in suppressed if isinstance(token, int) and 0 <= token < count}
        settings["logit_bias"] = _checked_bias(settings.get("logit_bias")) | banned
        return cls(**settings)


class Sampler:
    """The sampling state of one sequence: its random stream and the tokens that penalties count.

    `spell` gives a token's bytes, in which DRY seeks its breakers.
    """

    def __init__(
        self, sampling: Sampling, prompt_ids: Sequence[int] = (), spell: Callable[[int], bytes] = lambda token: b""
    ) -> None:
        self.sampling = sampling
        self._random = random.Random(None if sampling.seed in (None, -1) else sampling.seed)
        self._bias_ids = np.array(list(sampling.logit_bias), np.int64)
        self._bias = np.array(list(sampling.logit_bias.values()), np.float32)
        window, self._penalises = sampling.repeat_last_n, sampling.penalises
        repeats = 0 if sampling.repeat_penalty == 1 else _REPEAT_WINDOW if window is None else window
        replied = 0 if not sampling.presence_penalty and not sampling.frequency_penalty else window
        self._recent, self._reply = Counts(repeats, prompt_ids), Counts(-1 if replied is None else replied)
        self._repeats = None
        if sampling.dry_multiplier and sampling.dry_penalty_last_n:
            self._repeats = Repeats(sampling.dry_penalty_last_n, sampling.dry_sequence_breakers, spell, prompt_ids)

    def sample(
        self, logits: np.ndarray, allowed: np.ndarray | None = None, admits: Callable[[int], bool] | None = None
    ) -> int:
        """Draws a token from `logits` [vocab], which stay as they are, among those true in `allowed` [vocab].

        One that `admits` refuses is struck out, and another is drawn.
        """
        scores = self._adjusted(np.asarray(logits, np.float32), allowed)
        while True:
            token = int(scores.argmax())
            best = float(scores[token])
            if math.isnan(best):
                raise ModelError(_NOT_NUMBERS)
            if best == -math.inf:
                raise InputError("no token can be sampled: the grammar and logit_bias together rule out all of them")
            if self.sampling.temperature > 0 and best < math.inf:
                token = self._draw(scores, best)
            if not admits or admits(token):
                if self._penalises:
                    self._recent.add(token)
                    self._reply.add(token)
                if self._repeats:
                    self._repeats.add(token)
                return token
            scores = np.where(np.arange(scores.size) == token, np.float32(-np.inf), scores)

    def rehearsal(self) -> Callable[[np.ndarray], int]:
        """Draws as the next calls of `sample` will, but for a grammar and newer penalties. Nothing changes here."""
        other = copy.copy(self)
        other._random = copy.copy(self._random)

        def draw(logits: np.ndarray) -> int:
            best = float((scores := self._adjusted(logits, None))[token := int(scores.argmax())])
            return other._draw(scores, best) if self.sampling.temperature > 0 and math.isfinite(best) else token

        return draw

    def _adjusted(self, logits: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if allowed is None and not self._penalises and not self._repeats and not self._bias.size:
            return logits
        scores = logits.copy()
        if self._bias.size:
            if (token := self._bias_ids.max()) >= scores.size:
                raise InputError(f"logit_bias names token {token}; expected ids from 0 to {scores.size - 1}")
            scores[self._bias_ids] += self._bias
        if self._penalises:
            self._penalise(scores)
        if self._repeats:
            self._penalise_repeats(scores, self._repeats)
        if allowed is not None:
            # A model's head may be padded past its vocabulary, and so past the mask.
            scores[allowed.size :] = -np.inf
            np.putmask(scores[: allowed.size], ~allowed[: scores.size], -np.inf)
        return scores

    def _penalise(self, scores: np.ndarray) -> None:
        s, (ids, _) = self.sampling, self._recent.arrays()
        ids = ids[ids < scores.size]  # a prompt may hold the ids of a padded table
        seen = scores[ids]
        scores[ids] = np.where(seen > 0, seen / s.repeat_penalty, seen * s.repeat_penalty)
        ids, counts = self._reply.arrays()
        scores[ids] = scores[ids] - counts * s.frequency_penalty - s.presence_penalty

    def _penalise_repeats(self, scores: np.ndarray, repeats: Repeats) -> None:
        s = self.sampling
        ids, lengths = repeats.longest(s.dry_allowed_length)
        with np.errstate(over="ignore"):
            amounts = np.minimum(s.dry_multiplier * s.dry_base ** (lengths - s.dry_allowed_length), _HUGE)
        scores[ids[ids < scores.size]] -= amounts[ids < scores.size]

    def _draw(self, scores: np.ndarray, best: float) -> int:
        s = self.sampling
        if 0 < s.top_k <= MOST_LEADERS:
            return self._draw_among(leaders(np.ascontiguousarray(scores), s.top_k), best)
        ids = largest(scores, s.top_k) if 0 < s.top_k < scores.size else None
        gaps = (scores if ids is None else scores[ids]) - np.float32(best)
        if s.top_p < 1 or s.min_p > 0:
            kept = _likeliest(gaps, s.top_p, s.min_p)
            ids, gaps = kept if ids is None else ids[kept], gaps[kept]
        with np.errstate(over="ignore"):  # a gap that overflows has no weight anyway
            gaps *= np.float32(1 / max(s.temperature, 1 / _HUGE))
        index = _quantile_index(np.exp(gaps, out=gaps), self._random.random())
        return int(index if ids is None else ids[index])

    def _draw_among(self, candidates: list[tuple[int, float]], best: float) -> int:
        """The same for a few (token, score), best first. After a step, NumPy's code is in no cache and costs more."""
        s, kept = self.sampling, []
        chances = [math.exp(score - best) for _, score in candidates]
        room = s.top_p * sum(chances) if s.top_p < 1 else math.inf
        for (token, score), chance in zip(candidates, chances, strict=True):
            if chance < s.min_p:
                break
            kept.append((token, math.exp((score - best) / s.temperature)))
            if (room := room - chance) <= 0:
                break
        kept.sort()
        mass = list(accumulate(weight for _, weight in kept))
        return kept[bisect_right(mass, self._random.random() * mass[-1], hi=len(kept) - 1)][0]


def log_odds(logits: np.ndarray, token: int, alternatives: int) -> tuple[float, list[tuple[int, float]]]:
    """The token's log-probability, and the likeliest tokens with theirs, best first."""
    best = logits.max()
    if not np.isfinite(best):
        raise ModelError(_NOT_NUMBERS)
    log_total = float(best) + float(np.log(np.exp(logits - best).sum()))
    ids = largest(logits, alternatives) if alternatives else np.zeros(0, int)
    likeliest = ids[np.argsort(-logits[ids], kind="stable")].tolist()
    return float(logits[token]) - log_total, [(id, float(logits[id]) - log_total) for id in likeliest]


def _likeliest(gaps: np.ndarray, top_p: float, min_p: float) -> np.ndarray:
    """The indices that top-p and min-p keep, of scores whose best is 0. Only those above a floor are sorted."""
    floor = math.log(min_p) if min_p else -_HUGE
    if top_p == 1:
        return np.flatnonzero(gaps >= floor)
    total = float(np.exp(gaps).sum())
    # All the tokens below this weight together hold less than top-p leaves out.
    negligible = math.log((1 - top_p) * total / gaps.size) - 1e-3
    kept = np.flatnonzero(gaps >= max(floor, negligible))
    mass = np.cumsum(np.sort(np.exp(gaps[kept]))[::-1], dtype=np.float64)
    return kept[largest(gaps[kept], int(mass.searchsorted(top_p * total)) + 1)]


def _quantile_index(weights: np.ndarray, share: float) -> int:
    """Where the running sum of `weights` passes `share` of their total. Running sums are slow, so blocks go first."""
    start = 0
    if weights.size > _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)).astype(np.float64)
        mass = np.cumsum(sums)
        block = int(mass.searchsorted(share * mass[-1], side="right"))
        share = min(max(1 - (mass[block] - share * mass[-1]) / sums[block], 0), 1 - 1e-12)
        start = block * _BLOCK
    mass = np.cumsum(weights[start : start + _BLOCK], dtype=np.float64)
    return start + int(mass.searchsorted(share * mass[-1], side="right"))


def _fits(name: str, value: Any) -> bool:
    kind, least, greatest, _ = _LIMITS[name]
    if isinstance(value, bool) or not isinstance(value, kind):
        return False
    number: Any = value
    return bool(least <= number <= greatest)


def _checked_breakers(given: Any) -> tuple[str, ...]:
    fits = isinstance(given, list | tuple) and len(given) <= _MOST_BREAKERS
    if not fits or not all(isinstance(each, str) and 0 < len(each) <= _LONGEST_BREAKER for each in given):
        raise InputError(
            f"dry_sequence_breakers is {given!r:.60}; "
            f"expected a list of up to {_MOST_BREAKERS} strings, of 1 to {_LONGEST_BREAKER} characters each"
        )
    return tuple(given)


def _checked_bias(bias: Any) -> dict[int, float]:
    """`bias` with integer keys; JSON can only give them as strings."""
    if bias is None:
        return {}
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias is of type {type(bias).__name__}; expected a mapping from token ids to numbers")
    checked = {}
    for token, amount in bias.items():
        if not (str(token).isdecimal() and len(str(token)) < 12):
            raise InputError(f"logit_bias has the key {token!r:.40}; expected a token id")
        if not isinstance(amount, (int, float, np.number)) or not (amount == -math.inf or -_HUGE <= amount <= _HUGE):
            raise InputError(f"logit_bias of token {token} is {amount!r:.40}; expected a number")
        checked[int(token)] = float(amount)
    return checked
