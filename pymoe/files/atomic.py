"""Writing a file whole or not at all, and never over an input."""

import fcntl
import glob
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pymoe.errors import InputError, PymoeError

#: What a checkpoint's folder is read for.
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


def refuse_replacing(output: str | os.PathLike[str], *inputs: object) -> None:
    """By any name or link. Folders among the `inputs` stand for their checkpoints; what names no file is skipped."""
    for given in inputs if os.path.isfile(output) else ():
        if isinstance(given, str | os.PathLike):
            is_folder = os.path.isdir(given)
            files = [file for file in Path(given).iterdir() if file.suffix in _CHECKPOINT_SUFFIXES] if is_folder else []
            for file in [given, *files]:
                if os.path.isfile(file) and os.path.samefile(file, output):
                    raise InputError(f"{output} is an input ({file}); choose another name for the output")


@contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once the block has ended without error. Until then, any old file stays."""
    path = Path(path)
    try:
        target = Path(os.path.realpath(path))  # a link stays, and leads to the new file
        if path.exists() and (not target.is_file() or _is_standard_output(path)):
            # Renaming would replace a pipe or a device. A folder fails here, before any work is done.
            with path.open("ab" if _is_standard_output(path) else "wb") as file:
                yield file
        else:
            with _renamed_when_done(target) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PymoeError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def working_folder(beside: str | os.PathLike[str]) -> Iterator[Path]:
    """For files as large as the output, which the system's temporary folder may not hold."""
    parent, stem = Path(beside).absolute().parent, ".pymoe-work."
    _sweep(parent, stem)
    folder = parent / f"{stem}{os.urandom(6).hex()}.partial"
    try:
        folder.mkdir()
        with _locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Whether the lock was had. It ends with the process, however that ends."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = True
    except OSError:
        is_ours = False
    try:
        yield is_ours
    finally:
        os.close(descriptor)


def _is_standard_output(path: Path) -> bool:
    with suppress(OSError):
        return path.is_symlink() and os.path.samestat(path.stat(), os.fstat(1))
    return False


@contextmanager
def _renamed_when_done(path: Path) -> Iterator[BinaryIO]:
    # Beside the target, since a rename cannot cross file systems; shortened, since names are limited to 255 bytes.
    stem = f".{path.name[:48]}."
    _sweep(path.parent, stem)
    partial = path.with_name(f"{stem}{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(OSError):
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _sweep(folder: Path, stem: str) -> None:
    """Remove what killed writers left. A live one holds a lock, or has only just made its file."""
    for partial in folder.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError), _locked(partial) as is_ours:
            is_begun = any(partial.iterdir()) if partial.is_dir() else partial.stat().st_size
            if is_ours and (is_begun or time.time() - partial.stat().st_mtime > 60):
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
