"""Text files as people save them."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pymoe.errors import InputError

# Unmarked UTF-16 in Greek, Cyrillic or Hebrew is valid UTF-8 as well, in which every other byte is a control code.
_NOT_TEXT = re.compile(r"\x00|(?:[\x01-\x06].){3}", re.DOTALL)


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with no byte-order mark and with `\\n` ending its lines."""
    try:
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return decode_text(content, str(path))


def decode_text(content: bytes, name: str) -> str:
    """As `read_text`, for bytes that came from `name`."""
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not valid {encoding.upper()} at byte {error.start}, and its encoding cannot be told; "
            "save it as UTF-8"
        ) from None
    if _NOT_TEXT.search(text):
        raise InputError(f"{name} is binary, or its encoding cannot be told; save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def text_lines(stream: TextIO, name: str) -> Iterator[str]:
    """As `read_text`, line by line as they arrive. Nothing may have been read from the stream yet."""
    if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.BufferedReader):
        stream.reconfigure(encoding=json.detect_encoding(stream.buffer.peek(4)[:4]), errors="replace", newline=None)
    for line in stream:
        if "\0" in line:
            raise InputError(f"{name} is binary, or its encoding cannot be told; save it as UTF-8")
        yield line.removesuffix("\n")


def as_cell(value: object) -> object:
    """For a CSV file: text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_formula = isinstance(value, str) and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in ("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
