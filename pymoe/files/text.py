"""Users' text: the one place where bytes from files, pipes and arguments are decoded."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import webencodings

from pymoe.errors import InputError


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, decoded as by `decode_text`."""
    try:
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return decode_text(content, str(path))


def read_json(path: str | os.PathLike[str]) -> Any:
    """The value in a JSON file. An error names the file and the place in it."""
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def decode_text(content: bytes, name: str) -> str:
    """Decode strictly, as UTF-8 or as the UTF-16 that a byte-order mark declares. Errors call the source `name`.

    The result has no mark, and `\\n` ends its lines.
    """
    return "".join(_decoded([content], name))


def argument_text(argument: str, name: str) -> str:
    """As `decode_text`, for a command's argument, whose stray bytes Python keeps as surrogates. Line ends stay."""
    return "".join(_decoded([argument.encode("utf-8", "surrogateescape")], name, translate=False))


def text_lines(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """As `decode_text`, but each line, without its end, as soon as its bytes have arrived."""
    begun = ""
    for text in _decoded(chunks, name):
        *lines, begun = (begun + text).split("\n")
        yield from lines
    if begun:
        yield begun


def _decoded(chunks: Iterable[bytes], name: str, translate: bool = True) -> Iterator[str]:
    decoder, line = io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", "strict"), translate), 1
    for chunk in chain(filter(None, chunks), [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(f"{name} is not valid {error.encoding.upper()} in line {line}; save it as UTF-8") from None
        if "\0" in text:
            raise InputError(f"{name} holds a null character, so it is not text in UTF-8; save it as UTF-8")
        line += text.count("\n")
        yield text


def as_cell(value: object) -> object:
    """For a CSV file: text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_formula = isinstance(value, str) and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in ("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
