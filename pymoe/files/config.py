"""A model's hyperparameters: its metadata, read by key without the architecture's prefix, and checked."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.metadata import describe

REQUIRED: Any = object()
MAX_INTEGER = (1 << 31) - 1
MAX_REAL = float(np.finfo(np.float32).max)
MAX_BLOCKS = 4096


class Config:
    """Each reader returns `default`, unchecked, for an absent key; without a default the key is required."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        architecture = metadata.get("general.architecture")
        if not isinstance(architecture, str):
            found = "missing" if architecture is None else describe(architecture)
            raise ModelError(f"general.architecture is {found}; expected the name of an architecture")
        self.architecture = architecture

    @cached_property
    def block_count(self) -> int:
        return self.integer("block_count", least=1, most=MAX_BLOCKS)

    @cached_property
    def layer_count(self) -> int:
        """The blocks that run: trailing draft blocks serve speculation only."""
        return self.block_count - self.integer("nextn_predict_layers", 0, most=self.block_count - 1)

    def full_key(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def __contains__(self, key: str) -> bool:
        return self.full_key(key) in self.metadata

    def raw(self, key: str, default: Any = REQUIRED) -> Any:
        if key in self:
            value = self.metadata[self.full_key(key)]
            return value.item() if isinstance(value, np.generic) else value
        if default is REQUIRED:
            raise ModelError(f"the model's metadata lacks the key {self.full_key(key)}")
        return default

    def integer(self, key: str, default: Any = REQUIRED, *, least: int = 0, most: int = MAX_INTEGER) -> int:
        return self._scalar(key, default, *_integer_rule(least, most, (int,)))

    def real(self, key: str, default: Any = REQUIRED) -> float:
        value = self._scalar(key, default, _is_real, "a finite number")
        return float(value) if key in self else value

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        value = self._scalar(key, default, _integer_rule(0, 1, (int, bool))[0], "true or false")
        return bool(value) if key in self else value

    def text(self, key: str, default: Any = REQUIRED) -> str:
        return self._scalar(key, default, lambda value: isinstance(value, str), "a string")

    def integers(self, key: str, default: Any = REQUIRED, *, least: int = 0, most: int = MAX_INTEGER) -> list[int]:
        """One per block: a scalar, stored or default, is repeated. An array of flags reads as 0 and 1."""
        return self._per_block(key, default, int, *_integer_rule(least, most, (int, bool)))

    def reals(self, key: str, default: Any = REQUIRED) -> list[float]:
        """One per block, as for `integers`."""
        return self._per_block(key, default, float, _is_real, "a finite number")

    def listed(self, key: str, fewest: int, *, least: int = 0, most: int = MAX_INTEGER) -> list[int]:
        """An array of at least `fewest` integers or flags."""
        value, (accepts, expected) = self.raw(key), _integer_rule(least, most, (int, bool))
        entries = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(entries, list | tuple) or len(entries) < fewest or not all(map(accepts, entries)):
            raise ModelError(f"{self.full_key(key)} is {describe(value)}; expected {fewest} or more, each {expected}")
        return [int(entry) for entry in entries]

    def _scalar(self, key: str, default: Any, accepts: Callable[[Any], bool], expected: str) -> Any:
        value = self.raw(key, default)
        if key in self and not accepts(value):
            raise ModelError(f"{self.full_key(key)} is {describe(value)}; expected {expected}")
        return value

    def _per_block(self, key: str, default: Any, kind: type, accepts: Callable[[Any], bool], expected: str) -> Any:
        value = self.raw(key, default)
        if key not in self:
            return [value] * self.block_count if isinstance(value, int | float) else value
        if not isinstance(value, np.ndarray | list | tuple):
            scalar = self._scalar(key, default, lambda value: accepts(value) and type(value) is not bool, expected)
            return [kind(scalar)] * self.block_count
        if len(value) != self.block_count:
            raise ModelError(
                f"{self.full_key(key)} has {len(value)} entries; expected one per block, {self.block_count} in all"
            )
        entries = value.tolist() if isinstance(value, np.ndarray) else value
        for block, entry in enumerate(entries):
            if not accepts(entry):
                raise ModelError(f"{self.full_key(key)} is {describe(entry)} for block {block}; expected {expected}")
        return [kind(entry) for entry in entries]


def _integer_rule(least: int, most: int, types: tuple[type, ...]) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) in types and least <= value <= most, f"an integer from {least} to {most}"


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and abs(value) <= MAX_REAL
