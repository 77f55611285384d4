"""Writing grammars in llguidance's dialect of Lark. Each method returns an expression to build others from.

llguidance's lexer is greedy and never goes back: where one lexeme is the start of another, it is lost as soon as the
text goes on like the other. So markup is a lexeme for each character, and only names, keys and values are longer.
"""

import json
from collections.abc import Iterable, Sequence

from pymoe.chat.schemas import Schema
from pymoe.text.tokenizer import Tokenizer

# Forcing tokenizes the start that two markers share, and so rules out a marker that is a single token.
_OPTIONS = '%llguidance {"no_forcing": true}'
ANY_TEXT = "/(?s:.*)/"
NEWLINES = r'"\n"{0,2}'
COMMA, COLON = ", ?", ": ?"
# With free whitespace, a small model can fill its whole reply with it.
_COMPACT = {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}
# Yet a model that is denied the line break it wants goes astray, so an answer may have one between two tokens.
_INDENTED = {"whitespace_pattern": r"\n[ \t]{0,40}| "}
_STATE_BITS = 64  # of a parametric rule


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._definitions: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = {"start": start, **self._definitions}
        return "\n".join([_OPTIONS, *(f"{name}: {body}" for name, body in rules.items())])

    def reserve(self) -> str:
        """The name for a rule that refers to itself, or is `define`d later."""
        return self.define(f"r{len(self._definitions)}", "")

    def define(self, name: str, body: str) -> str:
        self._definitions[name] = body
        return name

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def lexeme(self, body: str) -> str:
        """Strings and regular expressions, which `&` and `~` may combine, as one lexeme."""
        return self._named("T", body)

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def literal(self, text: str) -> str:
        """Exactly this markup. Its control tokens have to be those tokens, not their spelling."""
        pieces = self._tokenizer.controls.split(text)
        parts = (f"<[{piece}]>" if isinstance(piece, int) else " ".join(map(quoted, piece)) for piece in pieces)
        return self.rule(" ".join(parts)) if text else ""

    def around(self, before: str, expression: str, after: str = "") -> str:
        return f"{self.literal(before)} {expression} {self.literal(after)}"

    def text_through(self, marker: str, shape: str = ANY_TEXT) -> str:
        """Text that matches the lexeme `shape`, and then the marker, which does not occur before."""
        if found := self._tokenizer.controls.find(marker):  # text cannot hold a control token, so it ends there
            return f"{self.lexeme(f'({shape}) {quoted(marker[: found[0]])}')} {self.literal(marker[found[0] :])}"
        body = f"({shape}) {quoted(marker)}"
        body += "" if shape == ANY_TEXT else f" & ~({ANY_TEXT} {quoted(marker)} /(?s:.+)/)"
        return self._named("t", body, "[lazy]")

    def json(self, schema: Schema, *, indented: bool = False, lenient: bool = False) -> str:
        """JSON that fits `schema`. If `lenient`, keywords that llguidance does not know are passed over."""
        options = {"lenient": lenient, "json_allow_general_unicode_escapes": True}
        guided = {**schema, "x-guidance": options | (_INDENTED if indented else _COMPACT)}
        return self.rule("%json " + json.dumps(guided, allow_nan=False))

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        return self.lexeme(f"/{regex_to_lark(pattern, '')}/")

    def nested(self, grammar: str) -> str:
        """A user's whole grammar, in Lark or in llama.cpp's GBNF."""
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            return self.rule(f"%lark {{\n{any_to_lark(grammar)}\n}}")
        except Exception as error:  # the converter raises nothing narrower
            raise ValueError(f"it has no rule `start` as in Lark, and as GBNF: {error!s:.200}") from None

    def any_order(self, required: Sequence[str], optional: Sequence[str], repeated: str, separator: str) -> str:
        """Each of `required` once, each of `optional` at most once, and any number of `repeated`, in any order.

        The rule has a bit for each that has come. Past the last bit, optional ones may repeat, and required ones
        come at the end.
        """
        counted, needed = [*required, *optional][:_STATE_BITS], min(len(required), _STATE_BITS)
        free = [*optional[len(counted) - needed :], *filter(None, [repeated])]
        name = f"r{len(self._definitions)}"
        last = " ".join(f"{separator} {part}" for part in required[_STATE_BITS:]) or '""'
        steps = [f"{separator} {part} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, part in enumerate(counted)]
        steps += [f"{separator} {part} {name}::_" for part in free]
        if not counted:
            return f"({repeated} ({separator} {repeated})*)?" if repeated else ""
        self.define(f"{name}::_", "\n | ".join([last + f" %if is_ones([0:{needed}])" * bool(needed), *steps]))
        firsts = [f"{part} {name}::{1 << bit:#x}" for bit, part in enumerate(counted)]
        return self.either([*firsts, *(f"{part} {name}::0x0" for part in free), *['""'] * (not needed)])

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._definitions)}"
            self.define(name + options, body)
        return self._names[prefix, body]


def quoted(text: str) -> str:
    """Exactly this text, as one lexeme."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
