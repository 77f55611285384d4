"""Saved sessions. Version 2 is, with every number little-endian:

    MAGIC, the version and the header's length (uint32 each), the header (JSON), the tokens (int32),
    the stretches' arrays, the cache, the recurrent state, and the SHA-256 of all that.

The header has the `schedule` of the next tokens, and the `stretches` of those so far. Each of those has its start, its
place among the header's `schedules`, and the shapes of its arrays: `replace` and `add` (float32) by name, and `replay`
(int32) by layer. The arrays follow in that order. The header and a stretch may have the key of an `adapter` other than
the model's default. Version 1 has no stretches: its `schedule` holds for all tokens.

The cache goes by group of layers, page, layer, head and position, from the first page that the next token will see.
Only the sequence's own positions are written: the rest of a page may hold what another sequence left there.
"""

import hashlib
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from pymoe.adapters.choice import BASE
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.layout import CacheLayout
from pymoe.engine.page_rows import layer_views
from pymoe.engine.steering import Steering
from pymoe.engine.stretches import Stretch, Stretches
from pymoe.errors import ContextError, InputError
from pymoe.files.atomic import refuse_replacing, write_whole
from pymoe.schedules.file import parse_document
from pymoe.schedules.schedule import Schedule

MAGIC, VERSION = b"pymoe session\n\0\0", 2
_START = struct.Struct(f"<{len(MAGIC)}sII")
_DIGEST_BYTES = 32
_ARRAY_TYPES = {"replace": "<f4", "add": "<f4", "replay": "<i4"}
#: A context, the stretches of its tokens, and the schedule and the adapter of the next ones.
Saved = tuple[Context, Stretches, Schedule, str]


def write_session(path: str | os.PathLike[str], engine: Engine, saved: Saved) -> None:
    """A recurrent context must have no tentative tokens: the file has no journal."""
    assert not (saved[0].state and saved[0].reach.tentative)
    refuse_replacing(path, *engine.file.paths)
    digest = hashlib.sha256()
    with write_whole(path) as file:
        for part in _parts(engine, *saved):
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def read_session(path: str | os.PathLike[str], engine: Engine, ctx_size: int) -> Saved:
    if not os.path.isfile(path):
        raise InputError(f"there is no session file {os.fspath(path)!r:.200}")
    try:
        with open(path, "rb") as file:
            return _Reader(file, os.fspath(path)).session(engine, ctx_size)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _parts(engine: Engine, context: Context, stretches: Stretches, schedule: Schedule, adapter: str) -> Iterator[bytes]:
    own = [(stretch, _arrays(stretch)) for stretch, _ in stretches.parts(len(context))]
    numbers = {each: number for number, each in enumerate(dict.fromkeys(stretch.schedule for stretch, _ in own))}
    fields = {
        "length": len(context),
        "schedule": schedule.document(),
        "adapter": adapter,
        "schedules": [each.document() for each in numbers],
        "stretches": [
            {"start": stretch.start, "schedule": numbers[stretch.schedule], "adapter": stretch.adapter}
            | {kind: {name: array.shape for name, array in named.items()} for kind, named in arrays.items()}
            for stretch, arrays in own
        ],
        "model": cache_traits(engine),
    }
    header, layout = json.dumps(fields).encode(), context.storage.layout
    yield _START.pack(MAGIC, VERSION, len(header)) + header
    yield np.array(context.tokens, "<i4").tobytes()
    for _, arrays in own:
        for kind, type in _ARRAY_TYPES.items():
            yield from (array.astype(type).tobytes() for array in arrays[kind].values())
    for group, number, _, used in saved_pages(layout, len(context)):
        yield from saved_rows(layout, group, context.pages[group][number].data, used)
    if context.state:
        yield context.state.data[: layout.state_bytes].tobytes()


def _arrays(stretch: Stretch) -> dict[str, dict[Any, np.ndarray]]:
    """As a call would give them."""
    arrays: dict[str, dict[Any, np.ndarray]] = {"replace": {}, "add": {}, "replay": dict(stretch.replay)}
    for name, adds, array in stretch.patches:
        arrays["add" if adds else "replace"][name] = array[0] if array.shape[:-1] == (1,) else array
    return arrays


def saved_pages(layout: CacheLayout, length: int) -> Iterator[tuple[int, int, int, int]]:
    """The group and number of each page that is saved, and its counts of positions and of entries."""
    for group, window in enumerate(layout.windows):
        for number in window.pages(length):
            filled = min(length - number * window.page, window.page)
            yield group, number, filled, filled // window.stride


def saved_rows(layout: CacheLayout, group: int, page: np.ndarray, used: int) -> Iterator[bytes]:
    """For each layer, the first `used` entries of a page."""
    for memory, words in layer_views(layout, group, page):
        yield memory.take(words[:used], axis=1).tobytes()


def fill_rows(layout: CacheLayout, group: int, page: np.ndarray, used: int, take: Callable[[int], Any]) -> None:
    """Put back what `saved_rows` gave. `take` reads a number of bytes."""
    for memory, words in layer_views(layout, group, page):
        rows = take(2 * len(memory) * words[:used].size)
        memory[:, words[:used]] = np.frombuffer(rows, np.uint16).reshape(len(memory), *words[:used].shape)


def cache_traits(engine: Engine) -> dict[str, Any]:
    """Everything but the schedule that decides what a cache holds."""
    engine.store.check_file()
    prefix, layout = f"{engine.config.architecture}.", engine.runner.storage.layout
    keys = (key for key in engine.metadata if key.startswith(prefix) and key != f"{prefix}expert_used_count")
    return {
        "architecture": engine.config.architecture,
        "fingerprint": engine.file.fingerprint,
        "adapter": None if engine.adapters.default == BASE else engine.adapters.default,
        "trained expert count": [mixture.count for mixture in engine.graph.mixtures.values()],
        "cache type": list(layout.types),
        "cache layout": [[layer["place"]["group"], layer["kv_heads"], *layer["shape"]] for layer in layout.layers],
        "state size": layout.state_bytes,
        **{key: np.asarray(engine.metadata[key]).tolist() for key in keys},
    }


class _Reader:
    """Sizes come from the model and the count of tokens. No offset or address comes from the file."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self._digest = file, name, hashlib.sha256()
        self._left = os.fstat(file.fileno()).st_size

    def session(self, engine: Engine, ctx_size: int) -> Saved:
        header = self._header()
        self._check_model(header["model"], cache_traits(engine))
        length = header["length"]
        schedule = self._schedule(engine, header.get("schedule"))
        adapter = self._adapter(engine, header)
        tokens = np.frombuffer(self._take(4 * length), "<i4").tolist()
        if length > ctx_size:
            raise ContextError(f"{self._name} has {length} tokens, but the context holds {ctx_size}")
        if not all(0 <= token < engine.vocab_size for token in tokens):
            raise self._damaged("it has tokens that are not in the vocabulary")
        stretches, context = (
            self._stretches(engine, header, tokens) or Stretches.of(schedule, adapter),
            engine.runner.context(schedule),
        )
        self._fill(context, tokens)
        if self._left != _DIGEST_BYTES or self._digest.digest() != self._file.read(_DIGEST_BYTES):
            raise self._damaged("its checksum does not match")
        return context, stretches, schedule, adapter

    def _adapter(self, engine: Engine, entry: dict[str, Any]) -> str:
        if (key := str(entry.get("adapter", ""))) not in engine.adapters.numbers:
            raise InputError(f"{self._name} was saved with a LoRA adapter that this model was not loaded with")
        return key

    def _schedule(self, engine: Engine, document: object) -> Schedule:
        return engine.rules.make(**parse_document(json.dumps(document), self._name, {}))

    def _stretches(self, engine: Engine, header: dict[str, Any], tokens: list[int]) -> Stretches:
        """They pass the same checks as a call's arguments."""
        stretches = Stretches()
        try:
            schedules = [self._schedule(engine, document) for document in header.get("schedules", ())]
            listed = header.get("stretches", ())
            for entry, (start, end) in zip(
                listed, pairwise([*(each["start"] for each in listed), len(tokens)]), strict=True
            ):
                if not 0 <= start < end or bool(start) != bool(stretches):
                    raise ValueError
                arrays = {kind: self._arrays(entry[kind], type) for kind, type in _ARRAY_TYPES.items()}
                replay = {int(layer): experts for layer, experts in arrays.pop("replay").items()} or None
                schedule, adapter = schedules[entry["schedule"]], self._adapter(engine, entry)
                steering = Steering(engine.graph, schedule, None, arrays["add"], arrays["replace"], replay, adapter)
                stretches = steering.stretches(tokens[start:end], stretches, start)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged("its header cannot be read") from None
        return stretches

    def _arrays(self, shapes: dict[str, list[int]], type: str) -> dict[str, np.ndarray]:
        return {
            name: np.frombuffer(self._take(4 * math.prod(shape)), type).reshape(shape) for name, shape in shapes.items()
        }

    def _header(self) -> dict[str, Any]:
        magic, version, size = _START.unpack(self._take(_START.size)) if self._left >= _START.size else (b"", 0, 0)
        if magic != MAGIC:
            raise InputError(f"{self._name} is not a session file")
        if not 1 <= version <= VERSION:
            raise InputError(f"{self._name} has version {version}; this pymoe reads versions 1 to {VERSION}")
        text = self._take(size)
        try:
            header = json.loads(text)
            if type(header["length"]) is int and header["length"] >= 0 and isinstance(header["model"], dict):
                return header
        except (ValueError, RecursionError, KeyError, TypeError):
            pass
        raise self._damaged("its header cannot be read")

    def _check_model(self, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
        for name in ours | theirs:
            if theirs.get(name) != ours.get(name):
                raise InputError(
                    f"{self._name} was saved from another model or with other settings: "
                    f"its {name!r:.80} is {theirs.get(name)!r:.60}, and this one's is {ours.get(name)!r:.60}"
                )

    def _fill(self, context: Context, tokens: list[int]) -> None:
        storage = context.storage
        for group, number, filled, used in saved_pages(storage.layout, len(tokens)):
            page = context.pages[group][number] = storage.page_pools[group].take()
            page.filled = filled
            fill_rows(storage.layout, group, page.data, used, self._take)
        if state := context.state and storage.state_pool.take():
            state.data[: storage.layout.state_bytes] = np.frombuffer(self._take(storage.layout.state_bytes), np.uint8)
        context.commit(tokens, state)

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= self._left or len(data := self._file.read(size)) < size:
            raise self._damaged("it ends too soon")
        self._left -= size
        self._digest.update(data)
        return data

    def _damaged(self, reason: str) -> InputError:
        return InputError(f"{self._name} is damaged: {reason}")
