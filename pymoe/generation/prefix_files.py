"""Prefixes on a disk, which outlive the process and are shared between processes. docs/prefixes.md has the format.

A full page of the KV cache is a file that is named by the hash of all that made it, so prefixes that begin alike share
files. A file appears whole, by a rename, and is never changed. Writers take turns under a lock; readers need none.
"""

import hashlib
import json
import os
import shutil
import struct
import tempfile
import threading
import time
import warnings
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from pymoe._version import __version__
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.layout import CacheLayout
from pymoe.engine.session_file import cache_traits, fill_rows, saved_pages, saved_rows
from pymoe.engine.threads import Guard, mend_after_fork
from pymoe.errors import InputError, PymoeError
from pymoe.files.sizes import format_size
from pymoe.generation.prefixes import Prefix

VERSION = 1
DEFAULT_BYTES = 20 * 10**9
#: Fewer tokens are evaluated as quickly as their files are read.
LEAST_TOKENS = 16
#: Every prompt is compared with each prefix of its scope.
MOST_PREFIXES = 1024
#: Waiting contexts hold memory, so when the disk falls this far behind, the oldest is not written.
_MOST_WAITING = 32
#: A write must leave this much of the disk, or a hundredth of a small one, to other programs.
_SPARED_BYTES = 1 << 30
_START = b"pymoe prefix" + struct.pack("<I", VERSION)
_COUNTS, _CHANGE, _CHECKSUM = struct.Struct("<II"), struct.Struct("<I32s"), struct.Struct("<I")
_SUFFIXES = _PREFIX, _PAGE, _PARTIAL = ".prefix", ".page", ".partial"
_BLOCK_BYTES = 4096


class _Damaged(Exception):
    """A file is not what its name says."""


class PrefixFiles:
    """One model's view of a folder. One thread finds and saves; a thread of its own writes while there is work."""

    def __init__(self, engine: Engine, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_BYTES) -> None:
        from filelock import FileLock  # which is slow to import

        self._folder, self._max_bytes = _private_folder(folder), max_bytes
        self._turn = partial(FileLock, self._folder / "lock", mode=0o600)
        # The fingerprint only samples the weights, so a file that was edited is known by its time.
        files = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, engine.file.paths)]
        # Another release or instruction set may round differently.
        self._model = json.dumps([cache_traits(engine), files, __version__, engine.runner.kernels.name], sort_keys=True)
        self._known: dict[str, Prefix] = {}  # by the name of its file
        self._waiting: deque[tuple[Prefix, Context]] = deque(maxlen=_MOST_WAITING)
        self._writer: threading.Thread | None = None
        self._hiring, self._has_warned = Guard(), False
        mend_after_fork(self)

    def prefixes(self, scope: str) -> dict[str, Prefix]:
        """Those that any process has stored under a scope, by the names of their files."""
        try:
            names = [name for name in os.listdir(self._folder) if name.endswith(_PREFIX)]
        except OSError:
            return {}
        self._known, start = {name: self._known[name] for name in names if name in self._known}, self._scope_name(scope)
        for name in [name for name in names if name.startswith(start) and name not in self._known]:
            with suppress(_Damaged), self._opened(name) as reader:
                if self._prefix_name(prefix := reader.prefix(scope)) != name:
                    raise _Damaged
                self._known[name] = prefix
        return {name: prefix for name, prefix in self._known.items() if name.startswith(start)}

    def find(self, stored: Mapping[str, Prefix], prompt: Prefix, ids: list[int], base: Context) -> Context:
        """The longest start of the prompt that the `stored` prefixes give, or `base` if that is about as long."""
        lengths = {name: prompt.shared(prefix) for name, prefix in stored.items()}
        for name in sorted(lengths, key=lengths.__getitem__, reverse=True):
            if lengths[name] < len(base) + LEAST_TOKENS:
                break
            if lengths[name] == len(stored[name].ids) or not base.storage.layout.forgets:
                with suppress(_Damaged):
                    return self._read(name, stored[name], ids[: lengths[name]], base)
        return base

    def save(self, prefix: Prefix, context: Context) -> None:
        """Have the context written, or marked as used if it is there. A state is stored without its journal."""
        length = len(context) - (context.reach.tentative if context.storage.layout.forgets else 0)
        if length < LEAST_TOKENS or not context.can_rewind(length):
            return
        with self._hiring.lock:
            self._waiting.append((prefix.cut(length), context.fork(length)))
            if self._writer is None:
                # Not a daemon, so that a program which ends after one reply still stores its prompt.
                writer = threading.Thread(target=self._write_waiting, name="pymoe-prefixes", daemon=False)
                with suppress(RuntimeError):  # no thread can be had now; the next call tries again
                    writer.start()
                    self._writer = writer

    def flush(self) -> None:
        """Wait until all that was saved has been written."""
        if writer := self._writer:
            writer.join()

    def after_fork(self) -> None:
        self._waiting.clear()
        self._writer = None

    def _scope_name(self, scope: str) -> str:
        return hashlib.sha256(json.dumps([self._model, scope]).encode()).hexdigest()[:32]

    def _prefix_name(self, prefix: Prefix) -> str:
        return f"{self._scope_name(prefix.scope)}-{hashlib.sha256(_bytes(prefix)).hexdigest()[:32]}{_PREFIX}"

    def _page_names(self, prefix: Prefix, layout: CacheLayout) -> dict[tuple[int, int], str]:
        """By group and number, the files of the full pages that the token after the prefix will see."""
        names, length = {}, len(prefix.ids)
        for group, window in enumerate(layout.windows):
            digest = hashlib.sha256(f"{self._scope_name(prefix.scope)} {group} ".encode())
            for number in range(length // window.page):
                start, stop = number * window.page, (number + 1) * window.page
                changes = tuple(change for change in prefix.changes if start <= change[0] < stop)
                digest.update(_bytes(Prefix(prefix.scope, prefix.ids[start:stop], changes)))
                if number in window.pages(length):
                    names[group, number] = digest.hexdigest()[:32] + _PAGE
        return names

    @contextmanager
    def _opened(self, name: str) -> Iterator["_Reader"]:
        """A damaged file is deleted, so that it can be written again."""
        try:
            with open(self._folder / name, "rb") as file:
                yield _Reader(file, name)
        except OSError:
            raise _Damaged from None
        except _Damaged:
            self._delete([name])
            raise

    def _read(self, name: str, prefix: Prefix, ids: list[int], base: Context) -> Context:
        """The context of `ids`, which begin the stored prefix. It shares the full pages that `base` has."""
        context, storage = Context(base.storage, base.policy), base.storage
        layout, page_names = storage.layout, self._page_names(prefix, storage.layout)
        with self._opened(name) as reader:
            reader.prefix(prefix.scope)
            for group, number, _, used in saved_pages(layout, len(prefix.ids)):
                size, is_full = layout.windows[group].page, (group, number) in page_names
                if (number + 1) * size <= len(base) and number in base.pages[group]:
                    context.pages[group][number] = base.pages[group][number]
                    continue
                page = storage.page_pools[group].take()
                if not is_full:
                    fill_rows(layout, group, page.data, used, reader.take)
                if number * size < len(ids):
                    context.pages[group][number], page.filled = page, min(len(ids) - number * size, size)
                    if is_full:
                        with self._opened(page_names[group, number]) as page_reader:
                            page_reader.fill(page.data)
                            page_reader.check()
            if state := context.state and storage.state_pool.take():
                reader.fill(state.data[: layout.state_bytes])
            reader.check()
        context.commit(ids, state)
        return context.fork()  # which marks its pages as shared

    def _write_waiting(self) -> None:
        failure = None
        while waiting := self._next_waiting():
            try:
                _private_folder(self._folder.parent)  # which may have been deleted, to clear the cache
                with self._turn():
                    self._write(*waiting)
            except Exception as error:  # no reply is harmed, and a later one will only be slower
                failure = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if failure and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"a prompt was not stored in {self._folder.parent}: {failure}", RuntimeWarning, stacklevel=1)

    def _next_waiting(self) -> tuple[Prefix, Context] | None:
        with self._hiring.lock:
            if self._waiting:
                return self._waiting.popleft()
            self._writer = None
            return None

    def _write(self, prefix: Prefix, context: Context) -> None:
        """Write the files that are missing, the prefix's own last, and date all of them now."""
        found = {entry.name: entry.stat() for entry in os.scandir(self._folder) if entry.name.endswith(_SUFFIXES)}
        names = self._page_names(prefix, context.storage.layout)
        files: dict[str, list[Any]] = {name: [context.pages[g][number].data] for (g, number), name in names.items()}
        name = self._prefix_name(prefix)
        files[name] = [] if name in found else list(_prefix_parts(prefix, context, names))
        missing = [name for name in files if name not in found]
        needed = sum(_on_disk(len(_START) + sum(map(len, files[name])) + _CHECKSUM.size) for name in missing)
        self._make_room(needed, found, files)
        try:
            for name in missing:
                self._write_file(name, files[name])
        except BaseException:
            self._delete(missing)
            raise
        now = time.time_ns()
        for name in files:
            os.utime(self._folder / name, ns=(now, now))

    def _make_room(self, needed: int, found: Mapping[str, os.stat_result], spared: Collection[str]) -> None:
        """Delete the oldest files until `needed` more bytes fit. If they cannot, raise, and delete no prefix."""
        sizes = {name: _on_disk(status.st_size) for name, status in found.items() if not name.endswith(_PARTIAL)}
        self._delete(found.keys() - sizes.keys())  # their writers were killed, or they would hold the lock
        if (size := needed + sum(sizes.get(name, 0) for name in spared)) > self._max_bytes:
            raise PymoeError(f"it takes {format_size(size)}, and cache_dir_size is {format_size(self._max_bytes)}")
        # A page is never older than a prefix that needs it, so with pages last in a tie, it outlives them all.
        others = sorted(sizes.keys() - spared, key=lambda name: (found[name].st_mtime_ns, name.endswith(_PAGE)))
        size, count = needed + sum(sizes.values()), 1 + sum(name.endswith(_PREFIX) for name in others)
        oldest = []
        for name in others:
            if size > self._max_bytes or count > MOST_PREFIXES:
                oldest.append(name)
                size, count = size - sizes[name], count - name.endswith(_PREFIX)
        disk, growth = shutil.disk_usage(self._folder), needed - sum(map(sizes.__getitem__, oldest))
        if growth > 0 and disk.free - growth < min(_SPARED_BYTES, disk.total // 100):
            raise PymoeError("the disk is nearly full; free some of it, or lower cache_dir_size")
        self._delete(oldest)

    def _write_file(self, name: str, parts: Sequence[Any]) -> None:
        """There is no fsync: what a power cut leaves fails its checksum."""
        descriptor, unnamed = tempfile.mkstemp(_PARTIAL, dir=self._folder)  # for its owner alone
        try:
            with open(descriptor, "wb") as file:
                checksum = zlib.crc32(name.encode())
                for part in (_START, *parts):
                    checksum = zlib.crc32(part, checksum)
                    file.write(part)
                file.write(_CHECKSUM.pack(checksum))
            os.replace(unnamed, self._folder / name)
        finally:
            self._delete([unnamed])

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self._folder / name)


class _Reader:
    """Reads one file, and sums it up. The sum begins with the file's name, so no file can pass for another."""

    def __init__(self, file: BufferedReader, name: str) -> None:
        self._file, self._checksum = file, zlib.crc32(name.encode())
        if self.take(len(_START)) != _START:
            raise _Damaged

    def prefix(self, scope: str) -> Prefix:
        tokens, changes = _COUNTS.unpack(self.take(_COUNTS.size))
        if 4 * tokens + _CHANGE.size * changes > os.fstat(self._file.fileno()).st_size:
            raise _Damaged
        ids = np.frombuffer(self.take(4 * tokens), "<i4")
        listed = _CHANGE.iter_unpack(self.take(_CHANGE.size * changes))
        return Prefix(scope, ids, tuple((start, key.hex()) for start, key in listed))

    def take(self, size: int) -> bytearray:
        self.fill(data := bytearray(size))
        return data

    def fill(self, memory: Any) -> None:
        if self._file.readinto(memory) != len(memory):
            raise _Damaged
        self._checksum = zlib.crc32(memory, self._checksum)

    def check(self) -> None:
        if self._file.read(_CHECKSUM.size + 1) != _CHECKSUM.pack(self._checksum):
            raise _Damaged


def _prefix_parts(prefix: Prefix, context: Context, full_pages: Collection[tuple[int, int]]) -> Iterator[Any]:
    """The bytes of a prefix's own file. Of a page that is not full, it has the sequence's positions alone."""
    layout = context.storage.layout
    yield _bytes(prefix)
    for group, number, _, used in saved_pages(layout, len(context)):
        if (group, number) not in full_pages:
            yield from saved_rows(layout, group, context.pages[group][number].data, used)
    if context.state:
        yield context.state.data[: layout.state_bytes]


def _private_folder(parent: str | os.PathLike[str]) -> Path:
    """Make this version's folder in the user's, so that only its owner can enter."""
    if not isinstance(parent, str | os.PathLike) or not os.fspath(parent):
        raise InputError(f"cache_dir is {parent!r:.60}; expected the path of a folder")
    folder = Path(os.path.expanduser(parent)).absolute() / f"prefixes-v{VERSION}"
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        folder.chmod(0o700)  # fails for a folder that another user has made
    except (OSError, ValueError) as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        raise InputError(f"cannot use {os.fspath(parent)!r:.200} as cache_dir: {reason}") from None
    return folder


def _bytes(prefix: Prefix) -> bytes:
    changes = b"".join(_CHANGE.pack(start, bytes.fromhex(key)) for start, key in prefix.changes)
    return _COUNTS.pack(len(prefix.ids), len(prefix.changes)) + prefix.ids.astype("<i4").tobytes() + changes


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
