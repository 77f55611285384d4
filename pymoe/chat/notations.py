"""Grammars for a tool's arguments, in each way that formats write values. An object's members come in any order."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from pymoe.chat.lark import ANY_TEXT, COLON, COMMA, Lark, quoted
from pymoe.chat.parameters import Options, Parameters
from pymoe.chat.schemas import Schema, standalone
from pymoe.errors import InputError

#: Makes the expression for a member from that of its key, and its schema.
Member = Callable[[str, Any], str]

PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
_ESCAPE = r"""\\["\\bfnrt]|\\u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}"""
_JSON_STRING = rf'/"([^"\\\x00-\x1f]|{_ESCAPE})*"/'
_PYTHON_STRING = rf"/'([^'\\\x00-\x1f]|{_ESCAPE}|\\'|\\x[0-9a-f]{{2}})*'/"
_UNESCAPED = r"/[^'\\\x00-\x1f]*/"
#: A key that stands without quotes, and is not among a schema's properties.
_BARE_KEY = r"""/[^\x00-\x20\/:=,{}<>"'()\[\]]([^\x00-\x1f:=,{}<>"'()\[\]]{0,254}[^\x00-\x20:=,{}<>"'()\[\]])?/"""
#: Keywords that only llguidance enforces, and so only in JSON.
_JSON_ONLY = ("allOf", "prefixItems", "patternProperties", "minProperties", "maxProperties")

_DAY = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_DAY}|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL, _BYTE, _GROUP = (
    "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?",
    r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)",
    "[0-9a-fA-F]",
)
#: The formats that llguidance knows in JSON, for strings that stand without quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)(@)?|@)".replace("@", _HOURS),
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        ["G(:G){7}", "::(G(:G){0,6})?", "G(:G){6}::", *(f"G(:G){{{n}}}::(G(:G){{0,{5 - n}}})?" for n in range(6))]
    ).replace("G", _GROUP + "{1,4}"),
    "uuid": "G{8}(-G{4}){3}-G{12}".replace("G", _GROUP),
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:C*(#C*)?".replace("C", r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})"),
}


class Notation:
    """The values that the parts of one tool's schema allow. A subclass says how strings and objects are written."""

    comma = f"/{COMMA}/"
    #: Whether `True`, `False` and `None` may stand for JSON's words.
    has_python_words = True

    def __init__(self, g: Lark, tool: Parameters) -> None:
        self.g, self.tool = g, tool
        self._rules: dict[int, str] = {}
        self._waiting: list[tuple[str, Any]] = []

    def value(self, schema: Any) -> str:
        """Parts of a schema wait in a queue, since they may nest deeper than Python's stack."""
        if id(schema) not in self._rules:
            self._rules[id(schema)] = self.g.reserve()
            self._waiting.append((self._rules[id(schema)], schema))
            if len(self._waiting) == 1:
                for name, part in self._waiting:
                    self.g.define(name, self.any_of(self.tool.options(part), part))
                self._waiting = []
        return self._rules[id(schema)]

    def any_of(self, options: Options, schema: Any) -> str:
        """A value that fits one of the `options` of `schema`."""
        writers = {"string": self.string, "array": self.array, "object": self.object}
        return self.g.either(writers.get(option["type"], self.scalar)(option) for option in self._checked(options))

    def arguments(self, member: Member, separator: str) -> str:
        """The tool's arguments, with keys that stand without quotes."""
        options = self._checked(self.tool.arguments)
        return self.g.either(self.members(option, member, separator) or '""' for option in options)

    def members(self, option: Schema, member: Member, separator: str, is_quoted: bool = False) -> str:
        g, fits = self.g, self.tool.options
        others = "patternProperties" in option or option.get("additionalProperties", True)
        required = self.required_keys(option)
        schemas = dict.fromkeys(required, others) | dict(option.get("properties", {}))
        keys = {key: g.lexeme(self.key(key) if is_quoted else quoted(key)) for key in schemas}
        unlisted = " & ~".join([f"({self.key(None) if is_quoted else _BARE_KEY})", *keys.values()])
        listed = {key: g.rule(member(keys[key], s)) for key, s in schemas.items() if key in required or fits(s)}
        optional = [rule for key, rule in listed.items() if key not in required]
        repeated = g.rule(member(g.lexeme(unlisted), others)) if fits(others) else ""
        return g.any_order([listed[key] for key in required], optional, repeated, separator)

    def required_keys(self, option: Schema) -> list[str]:
        return list(dict.fromkeys(option.get("required", ())))

    def key(self, key: str | None) -> str:
        """The lexeme of a key in quotes, or of any."""
        return _JSON_STRING if key is None else quoted(json.dumps(key, ensure_ascii=False))

    def string(self, option: Schema) -> str:
        raise NotImplementedError

    def object(self, option: Schema) -> str:
        raise NotImplementedError

    def array(self, option: Schema) -> str:
        return f'"[" {self.items(option, lambda item: item, self.comma)} "]"'

    def items(self, option: Schema, wrap: Callable[[str], str], separator: str) -> str:
        schema = True if "prefixItems" in option else option.get("items", True)
        least, most = option.get("minItems", 0), option.get("maxItems", math.inf) if self.tool.options(schema) else 0
        if least > most:
            raise InputError("the schema cannot be enforced: it has a list that nothing fits")
        if not most:
            return ""
        item, limit = wrap(self.value(schema)), "" if most == math.inf else most - 1
        more = f"({separator} {item}){{{max(least - 1, 0)},{limit}}}" if most > 1 else ""
        return f"({item} {more}){'' if least else '?'}"

    def scalar(self, option: Schema) -> str:
        """A number, a boolean or null."""
        if words := _words(option):
            return " | ".join(map(quoted, self._with_python_words(words)))
        return " | ".join([self.g.json(option, lenient=not self.tool.is_strict), *_with_exponent(option)])

    def shape(self, option: Schema) -> str:
        """The lexeme of the text of a string that has no escapes."""
        from llguidance import regex_to_lark

        shapes = [" | ".join(map(quoted, option["enum"]))] if "enum" in option else []
        if option.get("format") in _FORMATS:
            shapes.append(f"/{regex_to_lark(_FORMATS[option['format']], 'dw')}/")
        if pattern := option.get("pattern"):  # it may match anywhere, unless it has anchors
            outside = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", pattern)
            before, after = ("" if anchor in outside else ANY_TEXT for anchor in "^$")
            shapes.append(f"{before} /{regex_to_lark(pattern, 'dw')}/ {after}")
        if option.get("minLength") or "maxLength" in option:
            shapes.append(f"/(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})/")
        return " & ".join(f"({shape})" for shape in shapes) or ANY_TEXT

    def bare(self, schema: Any, closing: str) -> str:
        """A value in which a string is bare text, and then `closing`."""
        options = self._checked(self.tool.options(schema))
        shapes = [self.shape(option) for option in options if option["type"] == "string"]
        if not shapes:
            return f"{self.value(schema)} {self.g.literal(closing)}"
        if ANY_TEXT in shapes:
            return self.g.text_through(closing)
        # A word could also be the start of the text, so one lexeme holds both.
        shapes += [quoted(word) for option in options for word in self._with_python_words(_words(option))]
        others = [option for option in options if option["type"] != "string" and not _words(option)]
        rest = [f"{self.any_of(others, schema)} {self.g.literal(closing)}"] if others else []
        return self.g.either([self.g.text_through(closing, " | ".join(f"({shape})" for shape in shapes)), *rest])

    def _with_python_words(self, words: list[str]) -> list[str]:
        return words + [PYTHON_WORDS[word] for word in words if self.has_python_words]

    def _checked(self, options: Options) -> Options:
        if not options:
            raise InputError("the schema cannot be enforced: it has a part that nothing fits")
        if self.tool.is_strict and (keyword := _json_only(options)):
            raise InputError(f"the schema cannot be enforced: the model writes no JSON here, which {keyword} needs")
        return options


class Json(Notation):
    has_python_words = False

    def any_of(self, options: Options, schema: Any) -> str:
        if _json_only(options):  # then members come in the schema's order
            return self.g.json(standalone(schema, self.tool.schema), lenient=not self.tool.is_strict)
        return super().any_of(options, schema)

    def whole(self) -> str:
        """The tool's arguments as one object."""
        return self.any_of(self.tool.arguments, {"anyOf": self.tool.arguments})

    def string(self, option: Schema) -> str:
        return self.g.json(option, lenient=not self.tool.is_strict)

    def object(self, option: Schema) -> str:
        members = self.members(option, lambda key, each: f"{key} /{COLON}/ {self.value(each)}", self.comma, True)
        return f'"{{" {members} "}}"'


class JsonOrPython(Json):
    """Many templates write past values as Python does, and their models imitate them."""

    has_python_words = True

    def key(self, key: str | None) -> str:
        return f"{super().key(key)} | {_PYTHON_STRING if key is None else quoted(repr(key))}"

    def string(self, option: Schema) -> str:
        in_quotes = f'"\'" (({self.shape(option)}) & {_UNESCAPED}) "\'"'
        return f"{super().string(option)} | {_PYTHON_STRING if len(option) == 1 else self.g.lexeme(in_quotes)}"


def _json_only(options: Options) -> str | None:
    """A keyword of these options that only JSON can be held to, if they have one."""
    for option in options:
        found = [key for key in _JSON_ONLY if key in option] + ["items"] * isinstance(option.get("items"), list)
        if found := found + ["enum"] * ("enum" in option and option["type"] in ("array", "object")):
            return found[0]
    return None


def _words(option: Schema) -> list[str]:
    """JSON's words for the booleans or the null that an option allows."""
    every: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return list(map(json.dumps, option.get("enum", every[option["type"]]))) if option["type"] in every else []


def _with_exponent(option: Schema) -> Iterable[str]:
    """Numbers such as 1e-05, in each decade that lies within the bounds. llguidance writes bounded ones in full."""
    if option["type"] != "number" or len(option) == 1 or option.keys() & {"enum", "multipleOf", "allOf"}:
        return
    least = max((v for k, v in option.items() if k.endswith("inimum") and type(v) is not bool), default=-math.inf)
    most = min((v for k, v in option.items() if k.endswith("aximum") and type(v) is not bool), default=math.inf)
    for sign, low, high in ("", least, most), ("-", -most, -least):
        powers = [power for power in range(-99, 100) if low < 10.0**power and 10.0 ** (power + 1) <= high]
        if exponents := "|".join(f"-0?{-power}" if power < 0 else rf"\+?0?{power}" for power in powers):
            yield rf"/{sign}[1-9](\.[0-9]{{1,14}})?[eE]({exponents})/"
