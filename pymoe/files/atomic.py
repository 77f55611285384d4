"""Writing a file whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pymoe.errors import PymoeError


@contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once the block has ended without error. Until then, any old file stays."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            # Renaming would replace a pipe or a device. A folder fails here, before any work is done.
            with path.open("wb") as file:
                yield file
        else:
            with _renamed_when_done(path) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PymoeError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _renamed_when_done(path: Path) -> Iterator[BinaryIO]:
    # Beside the target, since a rename cannot cross file systems; shortened, since names are limited to 255 bytes.
    partial = path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
