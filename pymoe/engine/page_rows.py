"""Where each position lies in a page of the cache. This mirrors `pm_span` in csrc/kernels/attention.h."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from pymoe.engine.layout import PAGE_POSITIONS, CacheLayout
from pymoe.kernels import _runtime

_TILE = 16
#: Key width, value width, key type and value type.
Shape = tuple[int, int, str, str]


def layer_views(layout: CacheLayout, group: int, page: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each layer in a page: its memory as uint16 [heads, words], and the `row_words` that index it."""
    for layer in layout.layers:
        if layer["place"]["group"] == group:
            size = layer["kv_heads"] * _runtime.span_bytes(layer["shape"])
            memory = page[layer["place"]["offset"] :][:size]
            yield memory.view(np.uint16).reshape(layer["kv_heads"], -1), row_words(layer["shape"])


@cache
def row_words(shape: Shape) -> np.ndarray:
    """[PAGE_POSITIONS, words]: the 16-bit words of each position's key scale, value scale, key and value in a span."""
    key_width, value_width, key_type, value_type = shape
    keys, values = _in_rows(_word_count(key_width, key_type)), _in_rows(_word_count(value_width, value_type))
    if key_type == "i16":  # [position / 16][dimension / 2][position % 16][dimension % 2]
        keys = keys.reshape(PAGE_POSITIONS // _TILE, -1, _TILE, 2).transpose(0, 2, 1, 3).reshape(keys.shape)
    if value_type == "i16":  # [dimension / 16][position / 2][dimension % 16][position % 2]
        values = values.reshape(-1, PAGE_POSITIONS // 2, _TILE, 2).transpose(1, 3, 0, 2).reshape(values.shape)
    parts = [_in_rows(2), _in_rows(2), keys, values]
    starts = np.cumsum([0, *(part.size for part in parts)])
    assert 2 * starts[-1] == _runtime.span_bytes(shape)
    return np.hstack([start + part for start, part in zip(starts, parts, strict=False)])


def _in_rows(words: int) -> np.ndarray:
    return np.arange(PAGE_POSITIONS * words).reshape(PAGE_POSITIONS, words)


def _word_count(width: int, cache_type: str) -> int:
    return -(-width // 32) * {"i16": 32, "f16": 32, "q8_0": 17, "keys": 0}[cache_type]
