"""A checkpoint's config.json, read with its types checked."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pymoe.errors import InputError, ModelError
from pymoe.files import text
from pymoe.files.config import MAX_INTEGER, MAX_REAL, REQUIRED
from pymoe.files.metadata import describe

MAX_HEAD_SIZE = 1 << 16


def read_text(path: Path) -> str:
    """The text of one of a checkpoint's files."""
    try:
        return text.read_text(path)
    except InputError as error:
        raise ModelError(str(error)) from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """The object in a JSON file; empty if the file is optional and absent."""
    if not required and not path.exists():
        return {}
    try:
        content = text.read_json(path)
    except InputError as error:
        raise ModelError(str(error)) from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds {describe(content)}; expected a JSON object")
    return content


class Settings:
    """Readers take the first of `names` that is set, since families spell settings differently. Null is not set."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.path = path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def count(self, *names: str, default: Any = REQUIRED, least: int = 0, most: int = MAX_INTEGER) -> int:
        expected = f"an integer from {least} to {most}"
        return self._read(names, default, lambda value: type(value) is int and least <= value <= most, expected)

    def real(self, *names: str, default: Any = REQUIRED) -> float:
        value = self._read(
            names, default, lambda value: type(value) in (int, float) and abs(value) <= MAX_REAL, "a finite number"
        )
        return default if value is None else float(value)

    def flag(self, name: str, default: Any = REQUIRED) -> bool:
        return self._read((name,), default, lambda value: isinstance(value, bool), "true or false")

    def text(self, *names: str, default: Any = REQUIRED) -> str:
        return self._read(names, default, lambda value: isinstance(value, str), "a string")

    def entries(self, name: str, default: Any = REQUIRED) -> list[Any]:
        return self._read((name,), default, lambda value: isinstance(value, list), "a list")

    def counts(self, name: str, default: Any = REQUIRED) -> list[int]:
        return [self.but(**{name: entry}).count(name) for entry in self.entries(name, default)]

    def section(self, *names: str) -> "Settings":
        return Settings(self._read(names, {}, lambda value: isinstance(value, dict), "an object"), self.path)

    def per_layer(self, name: str, *allowed: Any) -> list[Any]:
        def accepts(value: Any) -> bool:
            return isinstance(value, list) and len(value) == self.layers and all(entry in allowed for entry in value)

        return self._read((name,), REQUIRED, accepts, f"{self.layers} entries, each one of {json.dumps(allowed)}")

    def expect(self, **allowed: Any) -> None:
        """Refuse settings that GGUF has no key for, unless unset or at the value (or in the tuple) it implies."""
        for name, values in allowed.items():
            choices = values if isinstance(values, tuple) else (values,)
            if name in self and self.values[name] not in choices:
                raise ModelError(
                    f"{self.path}: {name} is {describe(self.values[name])}; "
                    f"a GGUF file of this architecture can express only {' or '.join(map(json.dumps, choices))}"
                )

    def but(self, **changes: Any) -> "Settings":
        return Settings(self.values | changes, self.path)

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", least=1)

    @property
    def blocks(self) -> int:
        """The layers, and the draft blocks that `Checkpoint` found after them."""
        return self.count("block_count", default=self.layers)

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads", least=1)

    @property
    def head_size(self) -> int:
        size = self.count("head_dim", default=0) or self.count("hidden_size") // self.heads
        if not 0 < size <= MAX_HEAD_SIZE:
            raise ModelError(f"{self.path} implies heads of {size} values; expected 1 to {MAX_HEAD_SIZE}")
        return size

    @property
    def experts(self) -> int:
        return self.count("num_local_experts", "num_experts", "n_routed_experts", default=0)

    @property
    def rope(self) -> "Settings":
        """The rotation's settings, wherever this version of transformers put them."""
        outer = {name: self.values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        rope = Settings(outer, self.path).but(**self.section("rope_parameters", "rope_scaling").values)
        return rope.but(rope_type=rope.text("rope_type", "type", default="default"))

    def _read(self, names: tuple[str, ...], default: Any, accepts: Callable[[Any], bool], expected: str) -> Any:
        for name in names:
            if name in self:
                if not accepts(self.values[name]):
                    raise ModelError(f"{self.path}: {name} is {describe(self.values[name])}; expected {expected}")
                return self.values[name]
        if default is REQUIRED:
            raise ModelError(f"{self.path} lacks the setting {names[0]}")
        return default
