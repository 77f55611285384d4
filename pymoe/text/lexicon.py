"""Finding the text of special tokens inside other text."""

import re
from collections.abc import Iterator, Mapping


class Lexicon:
    """A set of strings with their ids.

    One regular expression of all the strings would take too long to compile, as vocabularies reserve thousands.
    So it only finds their first two characters, and a dictionary does the rest.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        lengths: dict[str, set[int]] = {}
        for text in filter(None, ids):
            lengths.setdefault(text[:2], set()).add(len(text))
        self._lengths = {
            head: sorted(sizes | lengths.get(head[0], set()), reverse=True) for head, sizes in lengths.items()
        }
        self._heads = re.compile("|".join(map(re.escape, sorted(lengths, key=len, reverse=True))) or "(?!)")

    def find(self, text: str, position: int = 0) -> tuple[int, int, int] | None:
        """The start, end and id of the first string from `position` on; of several that start there, the longest."""
        while head := self._heads.search(text, position):
            start = head.start()
            for length in self._lengths[head.group()]:
                candidate = text[start : start + length]
                if candidate in self._ids:
                    return start, start + len(candidate), self._ids[candidate]
            position = start + 1
        return None

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the strings in `text`, and the text between them, in order."""
        position = 0
        while found := self.find(text, position):
            start, end, token = found
            if start > position:
                yield text[position:start]
            yield token
            position = end
        if position < len(text):
            yield text[position:]
