"""Upper bounds on what a template's operators, filters and methods may allocate, known before they run."""

import math
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from string import Formatter
from typing import Any

from pymoe.chat.allowance import ITEM, MAX_LENGTH

Length = Callable[[Any], int]
_ESCAPE = 10  # the longest way to write one character: \U0010ffff
_MAX_INTEGER_BITS = 1 << 12


def _names(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


#: These make nothing larger than what they are given. `tojson` counts its own output.
FREE = _names(
    "- / // abs attr copy count cycle changed d default dict endswith find first get items keys last length next "
    "random range reset startswith tojson values isalnum isalpha isascii isdecimal isdigit islower isnumeric isspace "
    "istitle isupper"
)
#: These copy a text, or parts of it. Searching backwards or for a set of characters may take quadratic time.
_COPYING = _names(
    "float index int lstrip partition removeprefix removesuffix rfind rindex rpartition rstrip safe string strip trim"
)
#: These write a few characters for each one, or pad.
_RESPELLING = _names(
    "capitalize casefold center e encode escape forceescape ljust lower rjust swapcase truncate upper zfill"
)
#: These make an object for each item of a list or character of a text.
_ITEMWISE = _names("batch dictsort list map max min reject rejectattr reverse select selectattr slice unique")
#: These may make an object for each character of their argument's text.
_PARSING = _names("from_json splitlines title urlencode wordcount wordwrap")
#: Tests that apply `%`, which formats if it is given text.
MODULO_TESTS = ("odd", "even", "divisibleby")


def text_length(value: Any, length: Length) -> int:
    """The most characters in `str(value)`."""
    return len(value) if isinstance(value, str) else _ESCAPE * length(value)


def cost(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], length: Length) -> float:
    """The most characters that an operation may allocate. A method's object is its first argument."""
    value, *others = *arguments, *keywords.values()
    if name in ("+", "*", "**"):
        return _arithmetic(name, value, others[0], length)
    if name in ("%", "format", "format_map", *MODULO_TESTS):
        return _formatting(value, others, length) if name == "format" or isinstance(value, (str, bytes)) else 0
    text, count = text_length(value, length), len(value) if isinstance(value, Sized) else 1
    # A number among the other arguments may be a width, and a text may be written once for each item.
    widths = sum(abs(other) for other in others if isinstance(other, int))
    extra = sum(text_length(other, length) for other in others if not isinstance(other, (int, type(None))))
    if name in _COPYING:
        return text * (1 + extra // 64) + extra
    if name in _RESPELLING:
        return 6 * (text + extra) + widths
    if name in _ITEMWISE:
        return ITEM * (count + widths * (name in ("batch", "slice"))) + extra
    if name in _PARSING:
        return text * (ITEM + extra)
    if name in ("sort", "groupby", "sum"):  # keys are copied, once for each attribute that is named
        return (ITEM * count + length(value)) * (1 + extra) + (count * length(value) // 64 if extra else 0)
    if name == "join":
        return ITEM * count + text + count * extra
    if name == "indent":
        breaks = sum(map(value.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")) if isinstance(value, str) else text
        return text + (breaks + 1) * (ITEM + widths + extra)
    if name in ("replace", "split", "rsplit") and isinstance(value, str):
        sought = arguments[1] if len(arguments) > 1 else keywords.get("old", keywords.get("sep"))
        found = value.count(sought) if isinstance(sought, str) else text // (1 if name == "replace" else 2)
        return text * (1 + extra // 64 * (name == "rsplit")) + found * (extra if name == "replace" else ITEM)
    return (text + extra + widths) ** 2  # whatever else there is, it is held to small arguments


def _arithmetic(operator: str, left: Any, right: Any, length: Length) -> float:
    if operator == "+":
        return length(left) + length(right)
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        return math.inf if bits > _MAX_INTEGER_BITS else 0
    repeated, times = (right, left) if isinstance(left, int) else (left, right)
    return length(repeated) * times if isinstance(repeated, Sized) and isinstance(times, int) else 0


def _formatting(form: Any, values: Sequence[Any], length: Length) -> float:
    """Each field of `%` or `str.format` may write all the values, at the greatest width that the form names."""
    if not isinstance(form, str) or ITEM * len(form) > MAX_LENGTH:
        return math.inf
    specifications = re.findall(r"[%)][-+ #]*([\d.*]*)", form) if "%" in form else []
    with suppress(ValueError):  # braces that do not pair: `str.format` stops there too, and `%` passes over them
        specifications += (spec or "" for _, field, spec, _ in Formatter().parse(form) if field is not None)
    if re.search(r"[*{]|\d{9}", every := " ".join(specifications).replace("*<", "").replace("*>", "")):
        return math.inf  # a width that comes from the values
    written = sum(text_length(value, length) for value in values) * (_ESCAPE if re.search("![ra]|%[^sd]", form) else 1)
    return len(form) + len(specifications) * (written + 2 * max(map(int, re.findall(r"\d+", every)), default=0))
