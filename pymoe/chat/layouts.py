"""Layouts of calls: the markup around names, keys and values. Each gives a grammar, a reader and a writer.

They are held to one rule: what a layout writes, its grammar allows and its reader reads back. Line breaks between tags
are free, since templates of one format differ in little else.
"""

import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from pymoe.chat.lark import COLON, COMMA, NEWLINES, Lark, quoted
from pymoe.chat.notations import PYTHON_WORDS, Json, JsonOrPython
from pymoe.chat.parameters import OfferedTools, Parameters
from pymoe.chat.scanner import WHITESPACE, Reading, Scanner, Unreadable
from pymoe.chat.values import call_from_object, json_object, loose_json, typed_value
from pymoe.results import ToolCall

#: In markup, these stand for a call's id and its number, which the model makes up.
ID, NUMBER = "\ue000", "\ue001"
_PATTERNS = {ID: "/[A-Za-z0-9_-]{1,32}/", NUMBER: "/[0-9]{1,6}/"}
_CHARACTERS = {ID: string.ascii_letters + string.digits + "_-", NUMBER: string.digits}
#: A tag may hold runs of brackets, as MiniMax's do, or run from `<|open|>` or `<|close|>` to `<|sep|>`, as Kimi's do.
_TAG_START, _TAG_END = r"(?<![\[\]])(?=<)(?!<\|sep)", r"(?<=>)(?<!\[>)(?<!<\|open\|>)(?<!<\|close\|>)|(?<=\w\])"
_DIVISIONS = re.compile(rf"( *\n\s*|[{ID}{NUMBER}])|{_TAG_START}|{_TAG_END}")
_JSON_WORDS = {python: word for word, python in PYTHON_WORDS.items()}


@lru_cache(maxsize=1024)
def pieces(markup: str) -> tuple[str, ...]:
    """Its tags, the text between them, and its line breaks."""
    return tuple(filter(None, _DIVISIONS.split(markup)))


def tags(markup: str) -> list[str]:
    """Its pieces without white space."""
    return [piece.strip() for piece in pieces(markup) if piece.strip()]


def is_tag(text: str) -> bool:
    return bool(re.search(r"<.+>$|^\[\w+\]$", text))


def skip_markup(scanner: Scanner, markup: Sequence[str]) -> Reading[bool]:
    """Passes those of the tags that come next. Returns whether any did, or the reply ended in one."""
    found = False
    for tag in markup:
        yield from scanner.skip()
        if tag in _CHARACTERS:
            yield from scanner.skip(_CHARACTERS[tag])
        elif (yield from scanner.take(tag)):
            found = True
        elif scanner.ends_inside(tag):
            yield from scanner.until()
            return True
    return found


@dataclass(frozen=True)
class Layout:
    """As it stands, a call is a name, `after_name` and a JSON object. A subclass has another body.

    Calls are `opening`, then each body between `before_call` and `after_call`, with `separator` between two, and then
    `closing`. If `is_list`, one `before_call` and `after_call` hold a bracketed list of bodies.
    """

    before_call: str = ""
    after_name: str = ""
    after_call: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    is_list: bool = False
    #: Of a format's layouts, a template that writes no calls gets the first whose sign is in its source.
    sign: str = ""

    @cached_property
    def call_marker(self) -> str:
        return "".join(tags(self.before_call)[:1])

    @cached_property
    def marker(self) -> str:
        """The text that opens calls."""
        return re.sub(r"(?<=>)[^<>]+$", "", self.opening.strip()) or self.call_marker

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls, each a name and arguments, as text."""
        bodies = [self.written_body(call["name"], call["arguments"]) for call in calls]
        each = (
            (self.before_call + body + self.after_call).replace(ID, f"call{number:05}").replace(NUMBER, str(number))
            for number, body in enumerate([f"[{', '.join(bodies)}]"] if self.is_list else bodies)
        )
        return self.opening + self.separator.join(each) + self.closing

    def written_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + self.after_name + json.dumps(arguments, ensure_ascii=False)

    def grammar(self, g: Lark, tools: Mapping[str, Parameters], parallel: bool) -> str:
        """One call of any of `tools`, or with `parallel` any number."""
        gap, body = self.gap(g), g.either(self.body(g, name, tool) for name, tool in tools.items())
        if self.is_list:
            body = f'{gap} "[" {gap} {body} {f"(/{COMMA}/ {gap} {body})*" * parallel} {gap} "]"'
        call = g.rule(f"{self.markup(g, self.before_call)} {body} {self.markup(g, ' ' + self.after_call)}")
        separator = self.markup(g, f" {self.separator} ")
        more = f"({separator if self.opening else g.either([separator, gap])} {call})*" * parallel
        return (
            f"{self.markup(g, self.opening and self.opening + ' ')} {call} {more} {self.markup(g, f' {self.closing} ')}"
        )

    def body(self, g: Lark, name: str, tool: Parameters) -> str:
        numbered, id, rest = self.after_name.rpartition(ID)  # only past calls have ids for certain
        optional = f"({self.markup(g, numbered + id)})?" if id else ""
        return f"{quoted(name)} {optional} {self.markup(g, rest + ' ')} {Json(g, tool).whole()}"

    def markup(self, g: Lark, text: str) -> str:
        """Where `text` has a line break, or space at an end, any `gap` may stand."""
        parts = re.split(rf"(^\s+|\s+$| *\n\s*|[{ID}{NUMBER}])", text)
        each = (self.gap(g) if part.isspace() else _PATTERNS.get(part) or g.literal(part) for part in parts)
        return g.rule(" ".join(each)) if text else ""

    def gap(self, g: Lark) -> str:
        """Up to two line breaks, or a space, or a line break and as much indentation as the layout has."""
        indents = re.findall(r"\n([ \t]+)", self.opening + self.before_call + self.after_name + self.separator)
        return g.either([NEWLINES, '" "', *(g.literal("\n" + indent) for indent in indents)])

    def read(self, scanner: Scanner, tools: OfferedTools) -> Reading[list[ToolCall]]:
        """Reads from `before_call` up to `after_call`."""
        yield from skip_markup(scanner, tags(self.before_call))
        yield from scanner.skip()
        if not (yield from scanner.take("[")):
            return [(yield from self.read_body(scanner, tools))]
        calls = []
        while True:
            yield from scanner.skip()
            calls.append((yield from self.read_body(scanner, tools)))
            yield from scanner.skip()
            has_comma = yield from scanner.take(",")
            yield from scanner.skip()
            if (yield from scanner.take("]")):
                return calls
            if not has_comma:
                raise Unreadable

    def read_body(self, scanner: Scanner, tools: OfferedTools) -> Reading[ToolCall]:
        name = tools.spellings[(yield from scanner.expect(*tools.spellings))]
        yield from skip_markup(scanner, tags(self.after_name))
        yield from scanner.skip()
        return ToolCall(name, (yield from self.read_arguments(scanner, tools[name], tools)))

    def read_arguments(self, scanner: Scanner, tool: Parameters, tools: OfferedTools) -> Reading[dict[str, Any]]:
        return json_object((yield from scanner.bracketed()))


@dataclass(frozen=True)
class JsonObjects(Layout):
    """A call is `{"name": NAME, "arguments": {...}}`."""

    arguments_key: str = "arguments"
    may_have_id: bool = False

    def written_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)

    def body(self, g: Lark, name: str, tool: Parameters) -> str:
        values = Json(g, tool)

        def member(key: str, value: str) -> str:
            return f"{values.key(key)} /{COLON}/ {value}"

        identity = member("id", g.around('"', _PATTERNS[ID], '"'))
        members = f"{member('name', values.key(name))} /{COMMA}/ {member(self.arguments_key, values.whole())}"
        return f'{self.gap(g)} "{{" {members} {f"(/{COMMA}/ {identity})?" * self.may_have_id} "}}"'

    def read_body(self, scanner: Scanner, tools: OfferedTools) -> Reading[ToolCall]:
        if not (yield from scanner.peek("{")):
            raise Unreadable
        return call_from_object(loose_json((yield from scanner.bracketed())))


@dataclass(frozen=True)
class TaggedArguments(Layout):
    """An argument is `before_key`, the key, `after_key`, the value and `after_value`.

    A string is bare text, and any other value is JSON. So the tool's schema tells them apart, unless the markup does.
    """

    before_key: str = ""
    after_key: str = ""
    #: The white space in it is part of the value's end, and not free.
    after_value: str = ""
    #: If the markup tells the type: what stands in place of `after_key` before a value that is not a string.
    after_typed_key: tuple[str, ...] = ()

    def written_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        text = name + self.after_name
        for key, value in arguments.items():
            after_key = self.after_key if isinstance(value, str) else (*self.after_typed_key, self.after_key)[0]
            value = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text += self.before_key + key + after_key + value + self.after_value
        return text

    def body(self, g: Lark, name: str, tool: Parameters) -> str:
        values = JsonOrPython(g, tool)

        def opened(markup: str) -> str:
            return f"{self.markup(g, markup.rstrip())} {g.literal(markup[len(markup.rstrip()) :])}"

        def member(key: str, schema: Any) -> str:
            start = f"{self.markup(g, ' ' + self.before_key)} {key}"
            if not self.after_typed_key:
                return f"{start} {opened(self.after_key)} {values.bare(schema, self.after_value)}"
            shapes = [values.shape(option) for option in tool.options(schema) if option["type"] == "string"]
            texts = [f"{opened(self.after_key)} {g.text_through(self.after_value, shape)}" for shape in shapes]
            typed = (
                f"{g.either(map(opened, self.after_typed_key))} {values.value(schema)} {g.literal(self.after_value)}"
            )
            return f"{start} {g.either(texts + [typed] * (len(shapes) < len(tool.options(schema))) or [typed])}"

        return f"{quoted(name)} {self.markup(g, self.after_name)} {values.arguments(member, '')}"

    def read_arguments(self, scanner: Scanner, tool: Parameters, tools: OfferedTools) -> Reading[dict[str, Any]]:
        arguments: dict[str, Any] = {}
        after_keys = {tags(markup)[0]: markup for markup in (self.after_key, *self.after_typed_key)}
        while (yield from scanner.take(self.before_key.strip())):
            key, tag = yield from scanner.until(*after_keys, "\n")
            if tag not in after_keys:
                raise Unreadable
            for later in tags(after_keys[tag])[1:]:
                yield from scanner.skip()
                yield from scanner.expect(later)
            yield from scanner.take(self.after_key[len(self.after_key.rstrip()) :])
            kinds = tool.kinds(key)
            if self.after_typed_key:
                kinds = frozenset({"string"} if after_keys[tag] == self.after_key else ())
            # JSON may hold the closing tag in a string.
            is_json = "string" not in kinds and (yield from scanner.peek("{", "["))
            text = (yield from scanner.bracketed()) if is_json else ""
            text += yield from self._read_text(
                scanner, {} if tool.is_strict else self._slips(tool, {*arguments, key}, tools)
            )
            arguments[key] = typed_value(text, kinds, _JSON_WORDS.get(text))
            yield from scanner.skip()
        if not (yield from scanner.peek(*filter(None, (*tags(self.after_call), self.call_marker)))):
            raise Unreadable
        return arguments

    def _read_text(self, scanner: Scanner, slips: Mapping[str, str]) -> Reading[str]:
        """The text up to `after_value`, or if that was forgotten, up to markup that cannot be the value's own."""
        if slips and (yield from scanner.take(self.after_value.lstrip())):
            return ""
        text, ending = yield from scanner.until(self.after_value, *slips)
        if not ending:
            rests = (self.after_call.strip() + gap + self.closing.strip() for gap in ("\n", ""))
            last = (gap + rest for rest in (*rests, *tags(self.after_call)[:1]) for gap in self._breaks if rest)
            if not (ending := next(filter(text.rstrip().endswith, last), "")):
                raise Unreadable
            text, slips = text.rstrip().removesuffix(ending), {ending: ending}
        scanner.give_back(slips.get(ending, ""))
        return text

    def _slips(self, tool: Parameters, given: set[str], tools: OfferedTools) -> dict[str, str]:
        """Markup that ends a value whose closing tag is missing or ill spaced, each with the part to leave unread."""
        ends, tag = [tags(markup)[0] for markup in (self.after_key, *self.after_typed_key)], self.after_value.strip()
        keys = [self.before_key.strip() + key + end for key in tool.keys if key not in given for end in ends]
        calls = [
            self.after_call.strip() + gap + self.before_call.strip() + name for name in tools for gap in ("", "\n")
        ]
        closings = product({"", self.after_value[: self.after_value.index(tag)]}, ("", "\n"))
        closed = {a + tag + b + rest: rest for a, b in closings for rest in (*keys, *tags(self.after_call)[:1])}
        return closed | {gap + rest: rest for rest in (*keys, *calls) for gap in self._breaks}

    @cached_property
    def _breaks(self) -> tuple[str, ...]:
        """What may lie between a value and the markup that follows its forgotten closing tag."""
        return ("\n",) if self.after_value[0] in WHITESPACE else ("\n", "")


@dataclass(frozen=True)
class Markup:
    """What divides a format's replies into reasoning, answer and calls."""

    #: The first is the one that the model writes. The others are read too.
    layouts: tuple[Layout, ...] = ()
    #: What opens and closes reasoning, where a prompt may leave it open.
    thinking: tuple[str, str] | None = ("<think>", "</think>")
    #: Tags around the answer.
    answer_tags: tuple[str, str] | None = None
    #: Whether they are markup only after reasoning, and anywhere else the answer's own.
    wraps_only_after_reasoning: bool = False
    #: Whether a turn opens with a line break, with or without reasoning.
    opens_with_newline: bool = False
    calls_close_reasoning: bool = False
    #: How many line breaks before a call are markup; None for all.
    newlines_before_call: int | None = None
    #: Markup that closes every reply, before the token that ends generation.
    ending: str = ""
    #: Texts that end a reply, besides the usual ones. None if its parser reads the end itself.
    end_markers: tuple[str, ...] | None = ()
