"""What commands share of the terminal: results go to stdout, and notes and progress to stderr."""

import argparse
import json
import math
import os
import sys
import threading
from typing import Any

from pymoe.errors import InputError, PymoeError
from pymoe.files.text import argument_text, decode_text, read_text
from pymoe.progress import progress_bar

__all__ = [
    "UsageError",
    "add_text_arguments",
    "note",
    "print_json",
    "printable",
    "progress_bar",
    "standard_input",
    "text_argument",
]

#: After this long, a command says that it is waiting for its input.
_PATIENT_SECONDS = 2.0


class UsageError(PymoeError):
    """The command line does not parse."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def printable(line: str) -> str:
    """Names and messages quote files from strangers, whose control characters must not reach a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def print_json(value: Any) -> None:
    """Print one JSON value. NumPy values and paths are welcome; NaN and infinities, which JSON lacks, become null."""
    print(json.dumps(_plain(value), ensure_ascii=False))


def add_text_arguments(parser: argparse.ArgumentParser, what: str = "the prompt", required: bool = True) -> None:
    """Add `-p TEXT | -f FILE`, to be read with `text_argument`."""
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("-p", "--prompt", metavar="TEXT", help=what)
    group.add_argument("-f", "--file", metavar="FILE", help=f"a file that holds {what}, or - for standard input")


def text_argument(args: argparse.Namespace) -> str:
    """The text given by `-p` or `-f`; empty if they are optional and neither was given."""
    if args.file == "-":
        return standard_input()
    if args.file is not None:
        return read_text(args.file)
    return argument_text(args.prompt or "", "the text given with -p")


def standard_input() -> str:
    """All the text of standard input, however slowly it comes."""
    if sys.stdin is None:
        raise InputError("standard input is closed")
    reminder = threading.Timer(
        _PATIENT_SECONDS, note, ["waiting for the end of standard input; < /dev/null gives none"]
    )
    reminder.start()
    try:
        return decode_text(sys.stdin.buffer.read(), "standard input")
    finally:
        reminder.cancel()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
