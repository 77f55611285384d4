"""Sizes in bytes as users write them. Every flag and argument that takes one reads it here."""

import re
from decimal import Decimal

from pymoe.errors import InputError

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([KMGT])(i?)B?|(B))?\s*", re.I | re.ASCII)
_PREFIXES = ("", "K", "M", "G", "T")


def parse_size(size: int | str, name: str, least: int = 1, unit: int = 1) -> int:
    """Bytes, from a text such as 1500M, 4GB or 4.5GiB, or from a bare number, which counts `unit` bytes.

    K, M, G and T are powers of 1,000, like the sizes that pymoe prints. Ki, Mi, Gi and Ti are powers of 1,024.
    """
    count = -1
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary, in_bytes = match.groups("")
        scale = (1024 if binary else 1000) ** _PREFIXES.index(prefix.upper()) if prefix or in_bytes else unit
        count = int(Decimal(number) * scale)
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        count = int(size) * unit
    if count < least:
        raise InputError(f"{name} is {size!r:.40}; expected a size such as 1500M, 4G or 4GiB")
    return count


def format_size(size: int) -> str:
    """A short text that `parse_size` reads as this size, or a little more."""
    power = max(power for power in range(len(_PREFIXES)) if not power or size >= 10 * 1000**power)
    return f"{-(-size // 1000**power)}{_PREFIXES[power]}"
