"""Calibration text, cut into chunks to search on and chunks to check the result on."""

from importlib.resources import files
from typing import NamedTuple

from pymoe.errors import InputError
from pymoe.quality.perplexity import text_chunks
from pymoe.text.tokenizer import Tokenizer

CHUNK_TOKENS, MOST_CHUNKS = 256, 20
SHORTEST_CHUNK, FEWEST_TOKENS = 16, 512
#: One chunk in this many is kept from the search.
_HELD_OUT = 4
#: Characters that are kept of a long text for each token wanted. Few texts have tokens a quarter as long.
_STRETCH = 24


class Calibration(NamedTuple):
    search: list[list[int]]
    check: list[list[int]]


def built_in_text() -> str:
    """Model-written: prose, code, dialogue, mathematics and six more languages."""
    return files("pymoe.quality").joinpath("calibration.txt").read_text("utf-8")


def split_text(tokenizer: Tokenizer, text: str, size: int = CHUNK_TOKENS, most: int = MOST_CHUNKS) -> Calibration:
    """At most `most` chunks, from all over the text. They are shorter than `size` if the text is."""
    if size < SHORTEST_CHUNK:
        raise InputError(f"the context size is {size}; tuning needs at least {SHORTEST_CHUNK}")
    if most < _HELD_OUT:
        raise InputError(f"the number of chunks is {most}; tuning needs at least {_HELD_OUT}")
    if len(text) > 2 * most * (stretch := size * _STRETCH):  # what no chunk would come from is not tokenised
        starts = (number * (len(text) - stretch) // (most - 1) for number in range(most))
        text = "\n".join(text[start : start + stretch] for start in starts)
    tokens = len(tokenizer.encode(text.removesuffix("\n"), parse_special=False))
    if tokens < FEWEST_TOKENS:
        raise InputError(f"the calibration text is too short: it has {tokens} tokens; expected {FEWEST_TOKENS} or more")
    chunks = text_chunks(tokenizer, text, min(size, tokens // _HELD_OUT))
    chunks = spread(chunks, most)
    return Calibration([c for n, c in enumerate(chunks) if n % _HELD_OUT != 2], chunks[2::_HELD_OUT])


def spread(chunks: list[list[int]], most: int) -> list[list[int]]:
    """Evenly spaced ones."""
    count = min(most, len(chunks))
    return [chunks[number * len(chunks) // count] for number in range(count)]
