"""Metadata that a user supplies in place of a file's: `--override-kv` and `override_kv`."""

import csv
import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from pymoe.errors import InputError
from pymoe.files.metadata import describe

#: In a key, this stands for the name of the model's architecture.
ARCHITECTURE = "{arch}"
#: Keys for tokenizing and sampling, which are read only once they are needed.
_READ_LATER = ("general.", "tokenizer.")
_ITEM = re.compile(r"\s*(?P<key>[^=\s]+)\s*=\s*(?P<type>\w+):(?P<value>.*)", re.DOTALL)


def parse_overrides(arguments: Iterable[str] | None) -> dict[str, Any]:
    """Read `KEY=TYPE:VALUE` arguments. Commas separate both overrides and the entries of an array."""
    overrides = {}
    for argument in arguments or ():
        for item in _items(argument):
            match = _ITEM.fullmatch(item)
            if not match:
                raise InputError(f"the override {describe(item)} is malformed; expected KEY=TYPE:VALUE")
            overrides[match["key"]] = _value(match["key"], match["type"], match["value"])
    return overrides


def checked_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Overrides in the form of a file's `stored` metadata: keys are whole, and sequences of numbers are arrays."""
    if not isinstance(overrides, Mapping):
        raise InputError(f"override_kv is {describe(overrides)}; expected a dict from key to value")
    checked = {key: _checked(key, value) for key, value in overrides.items()}
    architecture = str(checked.get("general.architecture", (stored or {}).get("general.architecture")))
    return {key.replace(ARCHITECTURE, architecture): value for key, value in checked.items()}


def refuse_unread(overrides: Iterable[str], stored: Collection[str], asked: Collection[str]) -> None:
    """Refuse an override of a key that the file lacks and that nobody `asked` for while building the model."""
    for key in overrides:
        if key not in stored and key not in asked and not key.startswith(_READ_LATER):
            like = difflib.get_close_matches(key, {*stored, *asked}, 1, 0.8)
            hint = f"; was {like[0]} meant?" if like else ""
            raise InputError(f"the override of {describe(key)} would have no effect on this model as it is set{hint}")


def _items(argument: str) -> list[str]:
    """The fields of a CSV row, where a field that opens no override continues the one before."""
    try:
        fields = next(csv.reader([argument])) if re.search(r'(^|,)"[^=\s"]+=\w+:', argument) else argument.split(",")
    except csv.Error as error:
        raise InputError(f"the override {describe(argument)} is malformed: {error}") from None
    items: list[str] = []
    for field in fields:
        if not items or _ITEM.fullmatch(field):
            items.append(field)
        else:
            items[-1] += f",{field}"
    return items


def _value(key: str, type: str, text: str) -> Any:
    if type == "str":
        return text
    readers: dict[str, Any] = {"int": int, "float": _finite, "bool": {"true": True, "false": False}.__getitem__}
    if type not in readers:
        raise InputError(f"the override of {key} has the type {type!r}; expected int, float, bool or str")
    values = []
    for entry in text.strip().removesuffix(",").split(","):
        try:
            values.append(readers[type](entry.strip()))
        except (ValueError, KeyError):
            expected = {"int": "an integer", "float": "a finite number", "bool": "true or false"}[type]
            raise InputError(f"the override of {key} has the value {describe(entry)}; expected {expected}") from None
    return values if len(values) > 1 else values[0]


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _is_number(value: object) -> bool:
    if isinstance(value, int):
        return -(1 << 63) <= value < 1 << 63
    return isinstance(value, float | np.integer | np.floating | np.bool_)


def _checked(key: str, value: Any) -> Any:
    if not isinstance(key, str):
        raise InputError(f"override_kv has the key {describe(key)}; expected a string")
    if isinstance(value, str) or _is_number(value):
        return value
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1):
        if all(_is_number(entry) for entry in value):
            return np.array(value)
        if all(isinstance(entry, str) for entry in value):
            return list(value)
    raise InputError(
        f"the override of {key} is {describe(value)}; expected a 64-bit number, a bool, a string or a list of one kind"
    )
