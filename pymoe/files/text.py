"""Text files as people save them."""

import codecs
import os
import re
from pathlib import Path

from pymoe.errors import InputError

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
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
    encoding = next((encoding for marks, encoding in _MARKS if content.startswith(marks)), None)
    encoding = encoding or _unmarked_utf16(content) or "utf-8"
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


def _unmarked_utf16(content: bytes) -> str | None:
    """Mostly Latin text in UTF-16 has a zero in every other byte, which leaves no doubt."""
    even, odd = content[0::2].count(0), content[1::2].count(0)
    if max(even, odd) * 4 <= len(content) or min(even, odd) * 20 > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
