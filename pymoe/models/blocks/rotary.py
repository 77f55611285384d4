"""RoPE's frequencies, from the file's keys."""

import math

import numpy as np

from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.graph.functions import Rope
from pymoe.models.blocks.network import Layer

NO_ROPE = Rope((), adjacent=True)


def rotary(
    layer: Layer,
    *,
    adjacent: bool,
    local: bool = False,
    divided: bool = True,
    truncate: bool = True,
    scaled: bool = True,
    halved: bool = False,
    base: str = "rope.freq_base",
) -> Rope:
    """A layer's RoPE. Pairs are `adjacent` values, or else half the rotated width apart.

    `local` layers prefer keys that end in "_swa". `divided` applies `rope_freqs`, and `scaled` the file's linear or
    YaRN scaling, whose `truncate` holds unless the file says otherwise. `halved` rotates half of the stated width.
    """
    config = layer.config

    def key(name: str) -> str:
        return f"{name}_swa" if local and f"{name}_swa" in config else name

    head = config.integer(key("attention.key_length"), layer.head_width, most=1 << 16)
    width = config.integer(key("rope.dimension_count"), head, most=min(head, 1 << 16)) // (1 + halved)
    theta = _positive(config, key(base), 10000)
    frequencies = theta ** (-2 * np.arange(width // 2) / max(width, 1))
    if divided and "rope_freqs" in layer.network:
        divisors = layer.network.vector("rope_freqs", width // 2 * (1 + halved))[: width // 2]
        if not np.all(divisors > 0):
            raise ModelError("rope_freqs.weight holds a value that is not positive")
        frequencies = frequencies / divisors

    kind, factor, magnitude = config.text("rope.scaling.type", "linear"), scaling_factor(config), 1.0
    kind = kind if scaled else "none"
    if kind == "linear":
        frequencies = frequencies / factor
    elif kind == "yarn":
        slowed = _yarn_ramp(config, width, theta, truncate)
        frequencies = frequencies * (1 - slowed + slowed / factor)
        magnitude = _yarn_magnitude(config) * config.real("rope.scaling.attn_factor", 1)
    elif kind != "none":
        raise ModelError(f"{config.full_key('rope.scaling.type')} is {kind!r}; expected none, linear or yarn")
    return Rope(tuple(frequencies.tolist()), adjacent, magnitude, axes=_axes(config, len(frequencies)))


def _axes(config: Config, pairs: int) -> tuple[int, ...]:
    """Qwen's multimodal RoPE deals the pairs to time, rows and columns in turn, until each has its section's count."""
    if "rope.dimension_sections" not in config:
        return ()
    sections = config.listed("rope.dimension_sections", 3)
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


def llama3_divisors(s: Settings) -> np.ndarray | None:
    """Pairs that turn few times within the original context are slowed by `factor`, with a ramp to those left alone."""
    rope = s.rope
    if rope.text("rope_type") != "llama3":
        return None
    frequencies = np.power(rope.real("rope_theta", default=10000), -np.arange(0, s.head_size, 2) / s.head_size)
    turns = rope.count("original_max_position_embeddings", default=8192) * frequencies / (2 * np.pi)
    few, many = rope.real("low_freq_factor", default=1), rope.real("high_freq_factor", default=4)
    kept = np.clip((turns - few) / max(many - few, 1e-9), 0, 1)
    return 1 / ((1 - kept) / rope.real("factor", default=8) + kept)


def scaling_factor(config: Config) -> float:
    key = "rope.scaling.factor" if "rope.scaling.factor" in config else "rope.scale_linear"
    return _positive(config, key, 1) if config.real(key, 0) else 1


def original_context(config: Config) -> int:
    """The context length before RoPE was stretched."""
    return config.integer("rope.scaling.original_context_length", 0) or config.integer("context_length", least=1)


def _yarn_magnitude(config: Config) -> float:
    """The factor on the rotated values. Models with a log multiplier scale whole scores instead, or nothing."""
    usual = 1 + 0.1 * math.log(max(scaling_factor(config), 1))
    default = 1 if config.real("rope.scaling.yarn_log_multiplier", 0) else usual
    stated = config.real("rope.scaling.yarn_attn_factor", default)
    # llama.cpp's converter also puts vLLM's `attn_factor` here, which publishers set to cancel the usual factor.
    return 1 if math.isclose(stated * usual, 1, rel_tol=1e-5) else stated


def _yarn_ramp(config: Config, width: int, theta: float, truncate: bool) -> np.ndarray:
    """For each pair: 0 if it keeps its frequency, up to 1 if it is slowed by the whole factor."""
    original = original_context(config)

    def pair_that_turns(times: float) -> float:
        return width * math.log(original / (2 * math.pi * times)) / (2 * math.log(theta) or 1e-9)

    low: float = pair_that_turns(_positive(config, "rope.scaling.yarn_beta_fast", 32))
    high: float = pair_that_turns(_positive(config, "rope.scaling.yarn_beta_slow", 1))
    if config.flag("rope.scaling.yarn_truncate", truncate):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    kept = 1 - np.clip((np.arange(width // 2) - low) / max(high - low, 0.001), 0, 1)
    extrapolation = config.real("rope.scaling.yarn_ext_factor", 1)
    return 1 - kept * (1 if extrapolation < 0 else extrapolation)  # to llama.cpp, a negative one is unset


def _positive(config: Config, key: str, default: float) -> float:
    if (value := config.real(key, default)) < 1e-9:
        raise ModelError(f"{config.full_key(key)} is {value}; expected a positive number")
    return value
