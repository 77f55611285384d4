"""Turning what a user asks for into a schedule that fits the model."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pymoe.errors import ScheduleError
from pymoe.graph.values import Mixture
from pymoe.schedules.file import Stored, read_schedule
from pymoe.schedules.schedule import Schedule
from pymoe.schedules.syntax import parse_counts

Entry = TypeVar("Entry")
ExpertLayers: TypeAlias = int | str | os.PathLike[str] | Sequence[int] | np.ndarray
#: The same for every layer, one for each block, or by layer.
PerLayer: TypeAlias = float | Sequence[float] | Mapping[int, float]
Experts: TypeAlias = Mapping[int, Iterable[int]]
#: By layer, and then by expert.
PerExpert: TypeAlias = Mapping[int, Mapping[int, float]]

_MOST_GAIN = 1000
_MOST_BIAS = 1e30  # leaves room to add in float32


class ScheduleRules:
    """`counts` are the file's, one for each block. The last `drafts` blocks never run; a list may omit them."""

    def __init__(
        self, mixtures: Mapping[int, Mixture], counts: Sequence[int], drafts: int, identity: Mapping[str, Any]
    ) -> None:
        self.mixtures, self.counts, self.drafts, self.identity = mixtures, counts, drafts, identity

    def make(
        self,
        expert_layers: ExpertLayers,
        expert_rescale: bool | None = None,
        expert_floor: PerLayer | None = None,
        expert_gain: PerLayer | None = None,
        expert_ban: Experts | None = None,
        expert_force: Experts | None = None,
        expert_size: Mapping[int, Any] | Sequence[Any] | None = None,
        spared_tokens: int | None = None,
        expert_bias: PerExpert | None = None,
        expert_gains: PerExpert | None = None,
        prompt_schedule: ExpertLayers | Stored | None = None,
    ) -> Schedule:
        """An option that is None stays as `expert_layers` has it, if that is a schedule or names a file.

        Counts and floors that are given by hand are rescaled unless `expert_rescale` is False. The floor, the sizes
        and the spared tokens are the reply's alone; the other options hold for a prompt's schedule too.
        """
        if isinstance(expert_layers, os.PathLike) or (isinstance(expert_layers, str) and _names_file(expert_layers)):
            expert_layers = self.make(**read_schedule(expert_layers, self.identity))
        base = expert_layers if isinstance(expert_layers, Schedule) else Schedule(())
        counts = self._counts(expert_layers)
        if not isinstance(expert_rescale, bool | np.bool_ | None):
            raise ScheduleError(f"expert_rescale is {expert_rescale!r:.40}; expected true or false")

        prompt: Any = base.prompt if prompt_schedule is None else prompt_schedule
        if isinstance(prompt, Stored):
            prompt = self.make(**prompt)
        elif prompt is not None:
            shared = expert_rescale, None, expert_gain, expert_ban, expert_force
            prompt = self.make(prompt, *shared, expert_bias=expert_bias, expert_gains=expert_gains)

        def by_layer(
            name: str, given: Any, inherited: Any, check: Callable[[Any, str, Mixture], Entry]
        ) -> dict[int, Entry]:
            entries = self._by_layer(name, inherited if given is None else given)
            return {
                layer: check(entry, f"{name} of layer {layer}", self.mixtures[layer])
                for layer, entry in entries.items()
            }

        if isinstance(expert_floor, Real):  # one for all leaves out the layers that have no ranking
            if expert_floor and not self.mixtures:
                raise ScheduleError("the model has no experts to schedule")
            expert_floor = {layer: expert_floor for layer, mixture in self.mixtures.items() if mixture.fixed is None}
        floors = by_layer("expert_floor", expert_floor, base.floors, lambda entry, name, _: _real(entry, name, 1))
        gains = by_layer("expert_gain", expert_gain, base.gains, lambda entry, name, _: _real(entry, name, _MOST_GAIN))
        banned = by_layer("expert_ban", expert_ban, base.banned, _expert_ids)
        forced = by_layer("expert_force", expert_force, base.forced, _expert_ids)
        sizes = by_layer("expert_size", expert_size, base.sizes, _size_lines)
        biases = by_layer("bias", expert_bias, base.biases, partial(_per_expert, least=-_MOST_BIAS, most=_MOST_BIAS))
        each_gain = by_layer(
            "expert_gain", expert_gains, base.expert_gains, partial(_per_expert, least=0, most=_MOST_GAIN)
        )
        spared = base.spared if spared_tokens is None else spared_tokens
        if not _is_integer(spared) or not 0 <= spared <= 1 << 30:
            raise ScheduleError(f"spared_tokens is {spared!r:.40}; expected a number of tokens from 0 to {1 << 30}")
        if expert_rescale is None:
            # The trained routing has nothing to rescale, and a schedule that departs from it has made its choice.
            has_chosen = base is expert_layers and self._departs(base, base.floors)
            expert_rescale = base.rescale or (not has_chosen and self._departs(counts, floors))
        for layer, ids in forced.items():
            counts[layer] = len(ids) or counts[layer]
        rules = floors, gains, banned, forced, sizes, spared, self.identity, biases, each_gain, prompt
        schedule = Schedule(counts, expert_rescale, *rules)
        for mixture in self.mixtures.values():
            _check_layer(mixture, schedule)
        return schedule

    def _departs(self, counts: Sequence[int], floors: Mapping[int, float]) -> bool:
        """Whether a token may run another number of experts than was trained."""
        return any(floors.values()) or any(counts[layer] != mixture.count for layer, mixture in self.mixtures.items())

    def _counts(self, given: Any) -> list[int]:
        if isinstance(given, str):
            given = parse_counts(given, self.counts, self.mixtures)
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if _is_integer(given):
            if given and not self.mixtures:
                raise ScheduleError("the model has no experts to schedule")
            fixed = {layer: mixture.count for layer, mixture in self.mixtures.items() if mixture.fixed is not None}
            given = [fixed.get(layer, given) for layer in range(len(self.counts))]
        if not isinstance(given, Sequence) or isinstance(given, bytes | bytearray) or not all(map(_is_integer, given)):
            raise ScheduleError(
                f"the schedule is {given!r:.60}; expected a count, one for each block, ranges or a file"
            )
        self._check_length("the schedule", given)
        return [int(given[layer]) if layer in self.mixtures else 0 for layer in range(len(self.counts))]

    def _check_length(self, name: str, entries: Sequence[Any]) -> None:
        if len(entries) not in (len(self.counts), len(self.counts) + self.drafts):
            raise ScheduleError(
                f"{name} has {len(entries)} entries; expected one for each of the {len(self.counts)} blocks"
            )

    def _by_layer(self, name: str, given: Any) -> dict[int, Any]:
        if isinstance(given, Mapping):
            for layer in given:
                if not _is_integer(layer) or layer not in self.mixtures:
                    raise ScheduleError(f"{name} names layer {layer!r:.20}, which has no experts")
            return {int(layer): entry for layer, entry in given.items()}
        if isinstance(given, np.ndarray):
            given = given.tolist()
        if not isinstance(given, list | tuple):
            return dict.fromkeys(self.mixtures, given)
        self._check_length(name, given)
        return {layer: given[layer] for layer in self.mixtures}


def _names_file(text: str) -> bool:
    """Counts and ranges never do, even if there is a file of that name."""
    is_counts = not text.strip("0123456789,:- \t\r\n")
    return not is_counts and (text.lower().endswith(".json") or os.path.isfile(text))


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _real(value: Any, name: str, most: float, least: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < least or not value <= most:
        raise ScheduleError(f"{name} is {value!r:.40}; expected a number from {least} to {most}")
    return float(value)


def _expert_ids(value: Any, name: str, mixture: Mixture) -> tuple[int, ...]:
    ids = list(value) if isinstance(value, Iterable) else [math.nan]
    if not all(_is_integer(id) and 0 <= id < mixture.experts for id in ids):
        raise ScheduleError(f"{name} is {value!r:.60}; expected a list of experts from 0 to {mixture.experts - 1}")
    return tuple(dict.fromkeys(map(int, ids)))


def _per_expert(value: Any, name: str, mixture: Mixture, least: float, most: float) -> dict[int, float]:
    """A number for each of some experts. Their ids may be decimal strings, as JSON's keys are."""
    if not isinstance(value, Mapping):
        raise ScheduleError(f"{name} is {value!r:.40}; expected a mapping from experts to numbers")
    found = {}
    for key, number in value.items():
        expert = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
        if not _is_integer(expert) or not 0 <= expert < mixture.experts:
            raise ScheduleError(f"{name} names expert {key!r:.20}; expected 0 to {mixture.experts - 1}")
        found[int(expert)] = _real(number, f"{name}, expert {expert},", most, least)
    return found


def _size_lines(value: Any, name: str, mixture: Mixture) -> list[list[float]]:
    try:
        lines = np.array(value)
    except ValueError:  # rows of unequal lengths
        lines = np.array(None)
    fits = lines.dtype.kind in "fi" and lines.shape in ((0,), (mixture.experts, 2))
    if not fits or not np.all(np.abs(lines) <= 1000):
        raise ScheduleError(
            f"{name} is {value!r:.40}; expected two numbers from -1000 to 1000 for each of {mixture.experts} experts"
        )
    return lines.astype(float).tolist()


def _check_layer(mixture: Mixture, schedule: Schedule) -> None:
    layer = mixture.layer
    count, banned, forced = schedule[layer], schedule.banned.get(layer, ()), schedule.forced.get(layer, ())
    limit, is_ranked = (
        mixture.experts if forced else mixture.limit,
        layer in schedule.floors or layer in schedule.biases,
    )
    if mixture.fixed is not None and (count != mixture.count or is_ranked or banned or forced):
        raise ScheduleError(
            f"layer {layer} takes its {mixture.count} experts from a table of token ids, so there is no ranking to "
            "cut or extend; its routing cannot change"
        )
    if not 0 <= count <= limit:
        why = f" (its router picks within groups, of {mixture.experts} in all)" if limit < mixture.experts else ""
        raise ScheduleError(f"layer {layer} cannot run {count} experts; expected 0 to {limit}{why}")
    if count > mixture.experts - len(banned):
        raise ScheduleError(
            f"layer {layer} cannot run {count} experts: {len(banned)} of its {mixture.experts} are banned"
        )
    if both := set(banned) & set(forced):
        raise ScheduleError(f"expert {min(both)} of layer {layer} is both banned and forced")
