"""A schedule: how many experts each layer runs, and whatever else changes its routing."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

from pymoe.files.atomic import write_whole

#: Of schedule files. One that needs nothing of the later version is written as version 1, which every release reads.
VERSION = 2
#: The fields that version 2 added.
LATER_FIELDS = ("expert_bias", "expert_gains", "prompt_schedule")
#: A file's name for each of a schedule's mappings, which it holds as a list with one entry for each block.
FILE_LISTS: dict[str, tuple[str, Any]] = {
    "floors": ("expert_floor", 0),
    "gains": ("expert_gain", 1),
    "banned": ("expert_ban", ()),
    "forced": ("expert_force", ()),
    "sizes": ("expert_size", ()),
    "biases": ("expert_bias", {}),
    "expert_gains": ("expert_gains", {}),
}


class Schedule(tuple[int, ...]):
    """One count for each block, 0 where it has no experts. Made by `Model.make_schedule`, and never changed.

    The mappings are by layer, and leave out the layers that they do not affect.
    """

    #: Keep the routed output at the size that the trained count gives it.
    rescale: bool
    #: Picks whose weight is below the floor are dropped, except a token's best.
    floors: Mapping[int, float]
    #: A factor on the layer's weights.
    gains: Mapping[int, float]
    #: Experts that are never picked, and experts that every token runs.
    banned: Mapping[int, tuple[int, ...]]
    forced: Mapping[int, tuple[int, ...]]
    #: For each expert, a and b: its output is expected to be exp(a + b * ln weight) times the usual size.
    #: Counts, floors and rescaling then go by weight times size.
    sizes: Mapping[int, tuple[tuple[float, ...], ...]]
    #: By expert: what is added to its router logit for the ranking alone, and a factor on its final weight.
    biases: Mapping[int, Mapping[int, float]]
    expert_gains: Mapping[int, Mapping[int, float]]
    #: This many tokens at the start of a sequence route as trained. Every later token attends to the first.
    spared: int
    #: The schedule of prompts, if they have their own. This one is then the replies'.
    prompt: "Schedule | None"
    #: What identifies the model that it was checked against, if any. It has no part in the routing.
    model: Mapping[str, Any]

    def __new__(
        cls,
        counts: Iterable[int],
        rescale: bool = False,
        floors: Mapping[int, float] | None = None,
        gains: Mapping[int, float] | None = None,
        banned: Mapping[int, Iterable[int]] | None = None,
        forced: Mapping[int, Iterable[int]] | None = None,
        sizes: Mapping[int, Iterable[Iterable[float]]] | None = None,
        spared: int = 0,
        model: Mapping[str, Any] | None = None,
        biases: Mapping[int, Mapping[int, float]] | None = None,
        expert_gains: Mapping[int, Mapping[int, float]] | None = None,
        prompt: "Schedule | None" = None,
    ) -> "Schedule":
        self = super().__new__(cls, counts)
        mappings: dict[str, dict[int, Any]] = {
            "floors": {layer: floor for layer, floor in (floors or {}).items() if floor},
            "gains": {layer: gain for layer, gain in (gains or {}).items() if gain != 1},
            "banned": {layer: tuple(sorted(set(ids))) for layer, ids in (banned or {}).items() if ids},
            "forced": {layer: tuple(ids) for layer, ids in (forced or {}).items() if ids},
            "sizes": {layer: tuple(map(tuple, rows)) for layer, rows in (sizes or {}).items() if rows},
            "biases": _by_expert(biases, neutral=0),
            "expert_gains": _by_expert(expert_gains, neutral=1),
        }
        self.__dict__.update({name: MappingProxyType(dict(sorted(m.items()))) for name, m in mappings.items()})
        self.__dict__.update(rescale=bool(rescale), spared=int(spared), model=dict(model or {}), prompt=None)
        if prompt is not None and prompt.key != self.key:
            self.__dict__.update(prompt=prompt.with_prompt(None))
        return self

    @property
    def options(self) -> dict[str, Any]:
        """What it holds besides counts, as keywords for the constructor. Empty for plain top-k."""
        parts = {name: value for name, value in vars(self).items() if value and name not in ("key", "model")}
        return _plain(parts)

    def with_prompt(self, prompt: "Schedule | None") -> "Schedule":
        options: dict[str, Any] = self.options | {"prompt": prompt}
        return Schedule(self, **options, model=self.model)

    @property
    def varies(self) -> bool:
        """Whether some tokens may run another number of experts than their layer's count."""
        return bool(self.floors or self.spared)

    @cached_property
    def key(self) -> str:
        """Equal for schedules that route a token alike, whatever their `prompt`. The prefix cache goes by it."""
        options = {name: value for name, value in self.options.items() if name != "prompt"}
        return json.dumps([list(self), options], sort_keys=True)

    def document(self) -> dict[str, Any]:
        """The routing, as a schedule file states it."""
        document = {"version": 1, "expert_layers": list(self), "expert_rescale": self.rescale}
        if self.spared:
            document["spared_tokens"] = self.spared
        for attribute, (name, neutral) in FILE_LISTS.items():
            if by_layer := _plain(getattr(self, attribute)):
                document[name] = [by_layer.get(layer, neutral) for layer in range(len(self))]
        if self.prompt:
            document["prompt_schedule"] = self.prompt.document()
        return document | ({"version": VERSION} if document.keys() & LATER_FIELDS else {})

    def save(self, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
        """Write a file for `expert_layers` to name. `notes` are further fields for people, which readers ignore."""
        fields = self.document() | {"model": self.model}
        fields |= {name: note for name, note in (notes or {}).items() if name not in fields}
        lines = (f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
        with write_whole(path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Schedule):
            return self.key == other.key and self.prompt == other.prompt
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a schedule cannot be changed; make another with Model.make_schedule")

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Schedule, **self.options, model=self.model), (tuple(self),)

    def __repr__(self) -> str:
        shown = self.options | ({"sizes": "{...}"} if self.sizes else {})
        return f"Schedule({list(self)}{''.join(f', {name}={value}' for name, value in shown.items())})"


def _by_expert(given: Mapping[int, Mapping[int, float]] | None, neutral: float) -> dict[int, Mapping[int, float]]:
    """Read-only copies, without the entries that change nothing."""
    layers = {
        layer: {expert: value for expert, value in sorted(values.items()) if value != neutral}
        for layer, values in (given or {}).items()
    }
    return {layer: MappingProxyType(values) for layer, values in layers.items() if values}


def _plain(value: Any) -> Any:
    """With dictionaries for read-only mappings, which neither JSON nor pickle takes."""
    return {key: _plain(entry) for key, entry in value.items()} if isinstance(value, Mapping) else value
