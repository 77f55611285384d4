"""Where each layer keeps its keys, values and recurrent state in a sequence's memory."""

from typing import Any
from weakref import WeakKeyDictionary

from pymoe.errors import InputError, ModelError
from pymoe.graph.allocation import whole_lines
from pymoe.graph.values import Graph, Op
from pymoe.graph.window import Window
from pymoe.kernels import _runtime
from pymoe.kernels._runtime import Kind

CACHE_TYPES = ("i16", "f16", "q8_0")
PAGE_POSITIONS = _runtime.SPAN
#: The most tokens at the end of a step that every kind of cache can take back.
TENTATIVE = _runtime.JOURNAL
MAX_STATE_BYTES = 1 << 34

_NOWHERE = dict.fromkeys(("offset", "group", "window", "chunked"), 0)
_CACHE_DEFAULTS = {
    "near": _NOWHERE,
    "picks": 0,
    "segment": 1,
    "raters": 0,
    "own_segment": 0,
    "both_ways": 0,
    "scale": 1,
}
_STATE_DEFAULTS = dict.fromkeys(("taps", "key_heads", "key_width", "corrects", "decay_per_key", "keys_alternate"), 0)


class CacheLayout:
    """Layers with the same window form a group, and one page holds PAGE_POSITIONS entries of a whole group."""

    def __init__(self, graph: Graph, key_type: str = "i16", value_type: str = "i16") -> None:
        for name in (key_type, value_type):
            if name not in CACHE_TYPES:
                raise InputError(f"the cache type is {name!r}; expected one of {', '.join(CACHE_TYPES)}")
        self.types = key_type, value_type
        self.windows: list[Window] = []
        self.page_bytes: list[int] = []
        #: The recurrent state, and the journal of tentative tokens that follows it in memory.
        self.state_bytes = self.journal_bytes = 0
        # Sequences hold the layout, and must not keep the weights of a closed model.
        self._options: WeakKeyDictionary[Op, dict[str, Any]] = WeakKeyDictionary()
        #: The options of each layer that stores keys and values.
        self.layers: list[dict[str, Any]] = []
        for op in graph.ops:
            if op.kind == Kind.STORE:
                self._add_cache(op)
            elif op.kind in (Kind.CONV, Kind.SCAN):
                self._add_state(op)
        for op in graph.ops:
            if op.kind in (Kind.CONV, Kind.SCAN):
                self._add_journal(op)
        #: Whether a sequence loses what it would need to go back to any earlier position.
        self.forgets = bool(self.state_bytes) or any(window.size for window in self.windows)

    def options(self, op: Op) -> dict[str, Any]:
        """An op's options as the runtime takes them."""
        if not op.after or op.after.kind != Kind.STORE:
            return self._options.get(op) or dict(op.options)
        near = op.inputs[3] if op.kind == Kind.ATTEND else None
        return {**self._options[op.after], **op.options} | ({"near": self._options[near.op]["place"]} if near else {})

    def bytes_for(self, positions: int) -> int:
        """The memory of a sequence of that length, between steps."""
        pages = [len(window.pages(positions)) for window in self.windows]
        return self.state_bytes + sum(count * size for count, size in zip(pages, self.page_bytes, strict=True))

    def _add_cache(self, op: Op) -> None:
        window, heads, widths = op.options["window"], op.options["kv_heads"], op.options["widths"]
        if max(widths) > _runtime.HEAD_LIMIT:
            raise ModelError(f"layer {op.layer} has heads of {max(widths)} values; the limit is {_runtime.HEAD_LIMIT}")
        reader, in_keys = op.options["reader"], op.options["in_keys"]
        types = {"rank": ("i16", "i16"), "encode": ("i16", "i16"), "pool": ("f16", "f16")}.get(reader, self.types)
        # Tiles suit neither one copy that serves both products, nor entries that are read one by one.
        in_rows = reader == "gather" or (in_keys and reader == "attend")
        key_type, value_type = ("f16" if in_rows and name == "i16" else name for name in types)
        value_type = "keys" if in_keys else value_type
        if window not in self.windows:
            self.windows.append(window)
            self.page_bytes.append(0)
        group, shape = self.windows.index(window), (widths[0], widths[1], key_type, value_type)
        offset = 0 if reader == "encode" else self.page_bytes[group]  # an encoder's layers use one place in turn
        place = {"offset": offset, "group": group, "window": window.size, "chunked": window.chunked}
        self._options[op] = _CACHE_DEFAULTS | {
            "shape": shape,
            "place": place,
            "kv_heads": heads,
            "stride": window.stride,
        }
        self.layers.append(self._options[op])
        self.page_bytes[group] = max(self.page_bytes[group], offset + heads * _runtime.span_bytes(shape))

    def _add_state(self, op: Op) -> None:
        self._options[op] = {**_STATE_DEFAULTS, **op.options, "offset": self.state_bytes}
        if op.kind == Kind.CONV:
            floats = (op.options["taps"] - 1) * op.width
        else:
            floats = op.heads * op.options["key_width"] * _runtime.state_stride(op.width)
        self.state_bytes += whole_lines(4 * max(floats, 1))
        if self.state_bytes > MAX_STATE_BYTES:
            raise ModelError(f"the recurrent state passes {MAX_STATE_BYTES >> 30} GB in layer {op.layer}")

    def _add_journal(self, op: Op) -> None:
        options, floats = self._options[op], op.width
        if op.kind == Kind.SCAN:
            floats = op.heads * (
                op.width + options["key_width"] + (options["decay_per_key"] * options["key_width"] or 1) + 1
            )
        options["journal"] = self.state_bytes + self.journal_bytes
        self.journal_bytes += whole_lines(4 * TENTATIVE * floats)
