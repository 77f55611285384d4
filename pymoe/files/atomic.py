"""Writing a file whole or not at all, and never over an input."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pymoe.errors import InputError, PymoeError

#: What a checkpoint's folder is read for.
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")
#: How the names of working folders begin.
_STEM = ".pymoe-work."


def refuse_replacing(output: str | os.PathLike[str], *inputs: object) -> None:
    """Refuse an output that is one of the inputs, by any name or link.

    Folders among the `inputs` stand for their checkpoints. What names no file is skipped.
    """
    for given in inputs if os.path.isfile(output) else ():
        if isinstance(given, str | os.PathLike):
            is_folder = os.path.isdir(given)
            files = [file for file in Path(given).iterdir() if file.suffix in _CHECKPOINT_SUFFIXES] if is_folder else []
            for file in [given, *files]:
                if os.path.isfile(file) and os.path.samefile(file, output):
                    raise InputError(f"{output} is an input ({file}); choose another name for the output")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse an output that `write_whole` could not make, so that long work need not come first."""
    folder = Path(os.path.realpath(path)).parent
    if os.path.isdir(path) or not (os.path.exists(path) or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise InputError(f"cannot write {path}: expected a file in a folder that exists and is writable")


@contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once the block has ended without error. Until then, any old file stays."""
    path = Path(path)
    try:
        if path.exists() and (not os.path.isfile(os.path.realpath(path)) or _is_standard_output(path)):
            # Renaming would replace a pipe or a device. A folder fails here, before any work is done.
            with path.open("ab" if _is_standard_output(path) else "wb") as file:
                yield file
            return
        with _locked_folder(path) as folder:
            with (partial := folder / "file").open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move_into_place(partial, path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PymoeError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def working_folder(beside: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary folder on the output's disk, for files that the system's temporary folder may not hold."""
    try:
        with _locked_folder(beside) as folder:
            yield folder
    except OSError as error:
        if error.filename and _STEM not in str(error.filename):  # one of the block's inputs
            raise
        raise PymoeError(f"cannot write working files beside {beside}: {error.strerror or error}") from error


def move_into_place(finished: Path, path: str | os.PathLike[str]) -> None:
    """Rename a file from the `working_folder` of `path`. An old file's permissions stay, and so does a link to it."""
    with suppress(OSError):
        shutil.copymode(path, finished)
    finished.replace(os.path.realpath(path))


def _is_standard_output(path: Path) -> bool:
    with suppress(OSError):
        return path.is_symlink() and os.path.samestat(path.stat(), os.fstat(1))
    return False


@contextmanager
def _locked_folder(beside: str | os.PathLike[str]) -> Iterator[Path]:
    """A private folder that goes when the block ends. Its lock tells other writers that its owner is alive."""
    from filelock import FileLock

    parent = Path(os.path.realpath(beside)).parent  # a rename cannot cross file systems
    for other in parent.glob(f"{_STEM}*.partial"):
        # A folder with nothing but a lock may be so new that its owner has yet to take it.
        with suppress(OSError, NotImplementedError):
            is_begun = any(file.name != "lock" for file in other.iterdir()) or time.time() - other.stat().st_mtime > 60
            if is_begun and not other.is_symlink():
                with FileLock(other / "lock", timeout=0):
                    pass  # its owner has died. Windows cannot delete a lock that is held
                shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(".partial", _STEM, parent))
    lock = FileLock(folder / "lock", timeout=0, thread_local=False)
    try:
        with suppress(OSError, NotImplementedError):  # where a file system has no locks, nobody can sweep either
            lock.acquire()
        yield folder
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)
