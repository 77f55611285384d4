"""Writing grammars in llguidance's dialect of Lark. Each method returns an expression to build others from."""

import json
from collections.abc import Iterable
from typing import Any

from pymoe.chat.schemas import LENIENCY
from pymoe.chat.values import Schema
from pymoe.text.tokenizer import Tokenizer

# Forcing tokenizes the start that two markers share, and so rules out a marker that is a single token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"
# With free whitespace, a small model can fill its whole reply with it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Yet a model that is denied the line break it wants goes astray, so an answer may have one between two tokens.
_INDENTED = {"whitespace_pattern": r"\n[ \t]{0,40}| "}


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._definitions: dict[str, str] = {}
        self._texts: dict[str, str] = {}

    def source(self, start: str) -> str:
        rules = {"start": start, **self._definitions}
        return "\n".join([_OPTIONS, *(f"{name}: {body}" for name, body in rules.items())])

    def rule(self, body: str = "", name: str | None = None) -> str:
        """Names an expression. A rule that refers to itself is named first, and given its body in a second call."""
        name = name or f"r{len(self._definitions)}"
        self._definitions[name] = body
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """Exactly this markup. Its control tokens have to be those tokens, not their spelling."""
        pieces = self._tokenizer.controls.split(text)
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _quoted(piece) for piece in pieces)

    def around(self, before: str, expression: str, after: str = "") -> str:
        return f"{self.literal(before)} {expression} {self.literal(after)}"

    def text_through(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker not in self._texts:
            number = len(self._definitions)
            if found := self._tokenizer.controls.find(marker):  # text cannot hold a control token, so it ends there
                text = self.rule(f"{_ANY_TEXT} {_quoted(marker[: found[0]])}", f"T{number}")
                self._texts[marker] = f"{text} {self.literal(marker[found[0] :])}"
            else:
                self.rule(f"{_ANY_TEXT} {_quoted(marker)}", f"t{number}[lazy]")
                self._texts[marker] = f"t{number}"
        return self._texts[marker]

    def json(self, schema: Any, root: Schema | None = None, *, indented: bool = False) -> str:
        """JSON that fits `schema`, which may refer to the definitions in `root`."""
        definitions = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
        options = {
            **(_INDENTED if indented else _COMPACT),
            **(LENIENCY if (root or schema).get("x-guidance") is LENIENCY else {}),
        }
        return self.rule("%json " + json.dumps({**definitions, **schema, "x-guidance": options}, allow_nan=False))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
