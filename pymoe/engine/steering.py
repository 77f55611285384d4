"""From what a call asks for (`prompt_expert_layers`, `add`, `replace`, `replay` and `lora`) to checked stretches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pymoe.engine.patching import site_of
from pymoe.engine.stretches import Patch, Picture, Stretch, Stretches
from pymoe.errors import InputError
from pymoe.graph.values import Graph, Mixture, Value
from pymoe.schedules.schedule import Schedule

#: From a tap's name to numbers: [width] for every token alike, or [tokens, width].
Patches: TypeAlias = Mapping[str, Any]
#: A `Trace`, a reply that has its `experts`, or integers [tokens, k] by layer.
Replay: TypeAlias = Any


class Steering:
    """One call's routing. What is given for each token goes with the prompt; the rest holds for the reply too.

    It keeps copies of the arrays, since the caller may change them while a reply is under way.
    """

    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        prompt_schedule: Schedule | None = None,
        add: Patches | None = None,
        replace: Patches | None = None,
        replay: Replay = None,
        adapter: str = "",
    ) -> None:
        self.schedule, self._prompt_schedule = schedule, schedule if prompt_schedule is None else prompt_schedule
        self._adapter = adapter
        self._patches = (*_patches(graph, replace, adds=False), *_patches(graph, add, adds=True))
        self._replay, self._replayed_ids = _replayed(graph, replay, self._prompt_schedule)

    def stretches(
        self,
        prompt: Sequence[int],
        before: Stretches | None = None,
        start: int = 0,
        pictures: Sequence[tuple[int, Picture]] = (),
    ) -> Stretches:
        """Those of a prompt and its reply, which follow the first `start` tokens of `before`.

        Each of the `pictures` comes with the position of its first token.
        """
        for patch in self._patches:
            if patch.is_per_token and len(patch.array) != len(prompt):
                raise InputError(
                    f"{_label(patch.adds, patch.name)} has rows for {len(patch.array)} tokens; expected {len(prompt)}, "
                    "or one vector for all"
                )
        lasting = tuple(patch for patch in self._patches if not patch.is_per_token)
        reading = Stretch(start, self._prompt_schedule, self._patches, self._replay_of(prompt, start), self._adapter)
        stretches, end = before or Stretches(), start + len(prompt)
        for place, picture in pictures:
            shown = dataclasses.replace(reading.part(place, place + picture.length), picture=picture)
            stretches, start = stretches.then(reading.part(start, place)).then(shown), place + picture.length
        stretches = stretches.then(reading.part(start, end))
        return stretches.then(Stretch(end, self.schedule, lasting, adapter=self._adapter))

    def _replay_of(self, prompt: Sequence[int], start: int) -> dict[int, np.ndarray]:
        """A trace is of a whole sequence, and may go on past the prompt. Bare arrays are of the prompt alone."""
        known = self._replayed_ids
        first, stop = (0, len(prompt)) if known is None else (start, start + len(prompt))
        for layer, experts in self._replay.items():
            if len(experts) < stop or (known is None and len(experts) > stop):
                raise InputError(f"replay has {len(experts)} tokens in layer {layer}; expected {stop}")
        for position, (theirs, ours) in enumerate(zip((known or [])[first:], prompt, strict=False), first):
            if theirs != ours:
                raise InputError(f"replay is a trace of other tokens: its token {position} is {theirs}, not {ours}")
        return {layer: experts[first:stop] for layer, experts in self._replay.items()}


def _label(adds: bool, name: object) -> str:
    return f"{'add' if adds else 'replace'}[{name!r:.60}]"


def _patches(graph: Graph, given: Patches | None, adds: bool) -> list[Patch]:
    if given is None:
        return []
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"{'add' if adds else 'replace'} is {given!r:.60}; expected a dict from taps' names to arrays")
    return [
        Patch(name, adds, _shaped(given[name], site_of(graph, name).value, _label(adds, name)))
        for name in sorted(given)
    ]


def _shaped(given: Any, value: Value, label: str) -> np.ndarray:
    """As `Patch.array`. A vector of one head's width holds for every head."""
    array, heads, width = _array(given, "fiu", label, "numbers"), value.head_count, value.width
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, order="C")
    if not np.isfinite(array).all():
        raise InputError(f"{label} holds NaN or infinity")
    if array.shape == (width,) or (heads > 1 and array.shape == (heads, width)):
        return np.broadcast_to(array, (heads, width))
    if array.shape[1:] in ((heads, width), (heads * width,)):
        return array.reshape(len(array), heads, width)
    each = f"{width}" if heads == 1 else f"{heads}, {width}"
    raise InputError(f"{label} has the shape {list(array.shape)}; expected [{each}] or [tokens, {each}]")


def _replayed(graph: Graph, given: Replay, schedule: Schedule) -> tuple[dict[int, np.ndarray], list[int] | None]:
    """The experts by layer, and the tokens that ran them if those are known."""
    if given is None:
        return {}, None
    by_layer, ids = getattr(given, "experts", given), None
    if not isinstance(by_layer, Mapping) or not by_layer:
        raise InputError(
            f"replay is {given!r:.60}; expected a trace, a reply made with return_routed_experts, or experts by layer"
        )
    for layer in by_layer:
        if layer not in graph.mixtures:
            raise InputError(f"replay names layer {layer!r:.20}, which has no experts")
    if by_layer is not given:
        ids = [*getattr(given, "prompt_tokens", ()), *given.tokens]
        for layer, mixture in graph.mixtures.items():
            logits = getattr(given, "router_logits", {}).get(layer)
            count = 0 if layer not in by_layer else mixture.experts if logits is None else logits.shape[1]
            if count != mixture.experts:
                raise InputError(
                    f"replay is a trace of another model: its layer {layer} has {count} experts, not {mixture.experts}"
                )
    checked = {layer: _experts(by_layer[layer], graph.mixtures[layer], schedule) for layer in sorted(by_layer)}
    return {int(layer): experts for layer, experts in checked.items()}, ids


def _experts(given: Any, mixture: Mixture, schedule: Schedule) -> np.ndarray:
    """Each row in descending order, which leaves the padding last. The router sorts them by its own ranking."""
    label = f"replay of layer {mixture.layer}"
    array = _array(given, "iu", label, "integers")
    if array.ndim != 2 or array.shape[1] > mixture.experts:
        raise InputError(f"{label} has the shape {list(array.shape)}; expected [tokens, k], k up to {mixture.experts}")
    if (wrong := array[(array < -1) | (array >= mixture.experts)]).size:
        raise InputError(f"{label} names expert {wrong[0]}; expected 0 to {mixture.experts - 1}, or -1 for none")
    array = np.ascontiguousarray(np.sort(array.astype(np.int32))[:, ::-1])
    if (twice := array[:, 1:][(array[:, 1:] == array[:, :-1]) & (array[:, 1:] >= 0)]).size:
        raise InputError(f"{label} names expert {twice[0]} twice for one token")
    if (banned := np.intersect1d(array, schedule.banned.get(mixture.layer, ()))).size:
        raise InputError(f"{label} names expert {int(banned[0])}, which the schedule bans")
    return array


def _array(given: Any, kinds: str, label: str, expected: str) -> np.ndarray:
    try:
        if (array := np.asarray(given)).dtype.kind in kinds:
            return array
    except (ValueError, TypeError, RuntimeError):  # rows of unequal lengths, or a tensor that NumPy cannot read
        pass
    raise InputError(f"{label} is {given!r:.60}; expected an array of {expected}")
