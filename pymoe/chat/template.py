"""From a conversation to a prompt, by the model's chat template."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pymoe.chat.builtin import builtin_template, refuse_foreign_markers, warn_of_guess
from pymoe.chat.efforts import reasoning_switches, taken_efforts
from pymoe.chat.format import Format
from pymoe.chat.formats import FORMATS, detect_format
from pymoe.chat.learning import learned_layout, with_learned_tags
from pymoe.chat.messages import IMAGE, Message, checked_messages
from pymoe.chat.parser import ReplyParser
from pymoe.chat.probes import needed_remedies
from pymoe.chat.remedies import REMEDIES, Conversation, Remedy
from pymoe.chat.values import Tools, tool_schemas
from pymoe.errors import ContextError, InputError, ModelError
from pymoe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_KEY = "tokenizer.chat_template"

# A control token in a message is disarmed by this character after its first, and gets through the template so.
# The character is printable, so `repr` keeps it, and where a message really has it, it is doubled.
_MARK = "\U000130e0"
_MARKED = re.compile(f"{_MARK}({_MARK}?)")

_CUT = f"{_MARK}>cut"
#: A mark lies this many tokens early, since a message's header may differ too and tokens may merge across the place.
_MARK_MARGIN = 6


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    format: Format
    #: Indices in `ids`, a little before the places where later prompts are likely to part from this one.
    marks: tuple[int, ...] = ()
    #: The start of the answer, where the prompt ends inside the assistant's message.
    begun: str | None = None
    #: Each `Picture`, after the index in `ids` at which it begins.
    pictures: tuple[tuple[int, Any], ...] = ()

    @property
    def in_reasoning(self) -> bool:
        """Whether the reply starts inside its reasoning."""
        if self.begun is None or not self.format.thinking:
            return self.format.opens_reasoning(self.text)
        opening, closing = self.format.thinking
        return self.begun.lstrip().startswith(opening) and closing not in self.begun


class ChatTemplate:
    """The chat template of a model file, or `source` in its place. A file without one gets a built-in one."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self._is_builtin = not (source or metadata.get(_KEY))
        self._source = source or metadata.get(_KEY) or builtin_template(tokenizer)
        self._tool_source = source or metadata.get(_KEY + ".tool_use") or self._source
        if not isinstance(self._source, str) or not isinstance(self._tool_source, str):
            raise ModelError(f"{_KEY} is not text; expected a Jinja template")
        #: What the template writes for an image. It is set once the model has a vision encoder.
        self.image_marker = ""
        self._compiled: dict[str, Template] = {}
        self._content_forms: dict[tuple[str, str], tuple[bool, bool]] = {}
        self._taken_efforts: dict[str, list[str]] = {}
        self._known_traits: dict[tuple[str, bool], tuple[Format, frozenset[Remedy]]] = {}

    def source(self, tools: Tools | None = None) -> str:
        """The template's text. Some files have a second one for conversations with tools."""
        return (self._tool_source if tools else self._source).removeprefix("\ufeff")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        ctx_size: int | None = None,
        continues: bool = False,
        marked: bool = False,
    ) -> Prompt:
        """The prompt for the assistant's next turn, or if it `continues`, for the rest of its last message.

        One that is far beyond `ctx_size` is refused before it is tokenized. Marks take further renderings.
        """
        if self._is_builtin:
            refuse_foreign_markers(self.tokenizer)
        source = self.source(tools)
        format, remedies = self._traits(source, bool(tools))
        given = {name: value for name, value in (variables or {}).items() if value is not None}
        given = reasoning_switches(given, source, partial(self._efforts, format))
        # A deferred tool can be called, but is described in the conversation, so that the prompt's head stays the same.
        if tool_schemas(tools) and (
            listed := [_full_tool(tool) for tool in tools or () if not tool.get("defer_loading")]
        ):
            given["tools"] = listed
        try:
            conversation, given = self._disarmed([checked_messages(messages), given])
            if continues and (conversation[-1]["role"] != "assistant" or "tool_calls" in conversation[-1]):
                raise InputError("continue_final_message needs a last message from the assistant, with no tool calls")
            if ctx_size is not None and len(conversation) > ctx_size:
                raise ContextError(f"there are {len(conversation)} messages, but the context holds {ctx_size} tokens")
            conversation, given = _adapted(Conversation(conversation, given, format), remedies)
        except (RecursionError, TypeError):
            raise InputError("the conversation nests too deeply or holds a value that is not JSON") from None
        if continues:
            text, begun = self._open_text(source, conversation, given), _rearmed(conversation[-1]["content"])
        else:
            text, begun = self._text(source, conversation, given), None
            text = format.opened(text) if given.get("add_generation_prompt", True) else text
        if ctx_size is not None:
            self.tokenizer.refuse_overlong(text, ctx_size)
        places = [*self._partings(source, conversation, given, text), *_last_parts(messages, text)] if marked else []
        ids, marks = self._tokenized(text, places)
        return Prompt(ids, _rearmed(text), format, marks, begun)

    def reply_parser(self, prompt: Prompt, tools: Tools | None = None, parallel: bool = True) -> ReplyParser:
        """The incremental parser of the reply to `prompt`. Without `parallel`, only the first call counts."""
        if self._is_builtin:  # only now, so that a request that is refused gets its error alone
            warn_of_guess(self.tokenizer)
        ends = map(self._token_text, self.tokenizer.stop_ids)
        parser = prompt.format.parser(tools, in_reasoning=prompt.in_reasoning, parallel=parallel, end_markers=ends)
        if prompt.begun:  # a word stands in for what was begun, so that nothing is taken for a reply's opening
            parser.push(prompt.format.answer_header + "-")
        elif prompt.begun is not None:
            parser.push(prompt.format.answer_header)
        return parser

    def _open_text(self, source: str, messages: list[Message], given: Mapping[str, Any]) -> str:
        last = messages[-1]
        opened = [*messages[:-1], last | {"content": last["content"] + _CUT}]
        text, cut, _ = self._text(source, opened, {**given, "add_generation_prompt": False}).rpartition(_CUT)
        if not cut:
            raise InputError("the chat template leaves out the last message, so that cannot be continued")
        return text

    def _text(self, source: str, messages: list[Message], given: Mapping[str, Any]) -> str:
        """Content goes as text, unless the template has its own way with images, or takes only parts."""
        takes_text, takes_images = self._content_form(source)

        def formed(message: Message) -> Message:
            text = message.get("content")
            if not isinstance(text, str) or (takes_text and IMAGE not in text):
                return message
            if takes_text and not (takes_images and message["role"] == "user"):
                return message | {"content": text.replace(IMAGE, self.image_marker)}
            pieces = filter(None, re.split(f"({IMAGE})", text))
            parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
            return message | {"content": parts}

        return self._rendered(source, list(map(formed, messages)), given)

    def _content_form(self, source: str) -> tuple[bool, bool]:
        """Whether the template shows content that is a string, and images that are parts."""
        from pymoe.chat.sandbox import Rejection

        def shown(content: Any) -> str:
            with suppress(Rejection):
                return self._rendered(source, [{"role": "user", "content": content}], {})
            return ""

        if (key := (source, self.image_marker)) not in self._content_forms:
            parts = [{"type": "image"}, {"type": "text", "text": _CUT}]
            takes_text = "image" not in source or _CUT in shown(_CUT) or _CUT not in shown(parts[1:])
            self._content_forms[key] = takes_text, bool(self.image_marker) and self.image_marker in shown(parts)
        return self._content_forms[key]

    def _rendered(self, source: str, messages: list[Message], given: Mapping[str, Any]) -> str:
        from pymoe.chat.sandbox import compile_template, render_template

        if source not in self._compiled:
            self._compiled[source] = compile_template(source)
        variables = {
            "add_generation_prompt": True,
            "bos_token": self._token_text(self.tokenizer.bos_id),
            "eos_token": self._token_text(self.tokenizer.eos_id),
            "strftime_now": lambda format: datetime.now().strftime(format),
            **given,
        }
        return render_template(self._compiled[source], variables | {"messages": messages})

    def _token_text(self, token: int | None) -> str:
        return "" if token is None else self.tokenizer.decode([token], special=True)

    def _efforts(self, format: Format) -> list[str]:
        if (source := format.template) not in self._taken_efforts:
            taken = taken_efforts(source, partial(self._text, source, [{"role": "user", "content": "?"}]))
            self._taken_efforts[source] = [effort for effort in taken if effort in (format.efforts or taken)]
        return self._taken_efforts[source]

    def _traits(self, source: str, has_tools: bool) -> tuple[Format, frozenset[Remedy]]:
        """A template's format, and the remedies for what it cannot express. Both are found by rendering probes."""
        if (source, has_tools) in self._known_traits:
            return self._known_traits[source, has_tools]
        known = FORMATS[detect_format(source)]
        format = named = (known if known.has_calls or not has_tools else FORMATS["hermes"]).fitted(source)

        def render(messages: list[Message], variables: dict[str, Any], remedies: Collection[Remedy]) -> str:
            return self._text(source, *_adapted(Conversation(deepcopy(messages), variables, named), remedies))

        remedies = needed_remedies(render)
        if format.learns:
            format = with_learned_tags(format, partial(render, remedies=remedies))
        if format.learns and has_tools:
            layout = learned_layout(format, partial(render, remedies=remedies), self.tokenizer)
            format = replace(format, layouts=tuple(dict.fromkeys([layout, *known.layouts]))) if layout else format
        return self._known_traits.setdefault((source, has_tools), (format, remedies))

    def _partings(self, source: str, messages: list[Message], given: Mapping[str, Any], text: str) -> list[int]:
        """Where `text` parts from the next user turn's, and from those with another first or last question.

        Templates drop the reasoning of earlier turns, so the first of these may lie before a whole run of tool calls.
        """
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        others = [[*messages, {"role": "assistant", "content": _CUT}, {"role": "user", "content": _CUT}]]
        others += [[*messages[:at], messages[at] | {"content": _CUT}] for at in {*questions[:1], *questions[-1:]}]
        places = []
        for other in others:
            with suppress(InputError):
                places.append(_common_length(text, self._text(source, other, given)))
        return places

    def _tokenized(self, text: str, places: list[int]) -> tuple[list[int], tuple[int, ...]]:
        """The ids of `text`, and the marks for places in it."""

        def encode(piece: str) -> list[int]:
            return self.tokenizer.encode(_rearmed(piece), add_special=False, parse_special=False)

        ids: list[int] = []
        marks, start = set(), 0
        for piece in self.tokenizer.specials.split(text):
            end = start + len(piece if isinstance(piece, str) else self.tokenizer.token_bytes(piece).decode())
            for place in (place for place in places if start < place <= end):
                marks.add(len(ids) + (len(encode(piece[: place - start])) if isinstance(piece, str) else 0))
            ids += encode(piece) if isinstance(piece, str) else [piece]
            start = end
        whole = self.tokenizer.with_bos(ids)
        shift = len(whole) - len(ids) - _MARK_MARGIN
        return whole, tuple(sorted(mark + shift for mark in marks if mark + shift > 0))

    def _disarmed(self, value: Any) -> Any:
        """A copy of `value` in which no string holds a control token."""
        if isinstance(value, Mapping):
            return {self._disarmed(key): self._disarmed(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._disarmed(item) for item in value]
        if not isinstance(value, str):
            return value
        text, pieces, position = value.replace(_MARK, _MARK * 2), [], 0
        while found := self.tokenizer.controls.find(text, position):
            pieces.append(text[position : found[0] + 1])
            position = found[0] + 1
        return _MARK.join([*pieces, text[position:]])


def _adapted(c: Conversation, remedies: Collection[Remedy]) -> tuple[list[Message], dict[str, Any]]:
    if not c.format.has_developer_role:
        c.messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in c.messages]
    for remedy in filter(remedies.__contains__, REMEDIES):
        remedy(c)
    c.format.adapt(c.messages)
    return c.messages, c.variables


def _last_parts(messages: Sequence[Mapping[str, Any]], text: str) -> list[int]:
    """Where the last part of the first and last question begins. Agents put constant reminders before it."""
    questions = [message.get("content") for message in messages if message["role"] == "user"]
    parts = [content[-1] for content in questions[:1] + questions[-1:] if isinstance(content, list) and content[1:]]
    return [text.rfind("\n" + part.get("text", "").rstrip()) + 1 for part in parts]


def _common_length(text: str, other: str) -> int:
    return bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))


def _rearmed(text: str) -> str:
    return _MARKED.sub(r"\1", text)


def _full_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A tool with the fields that OpenAI lets a client omit and templates rely on."""
    function = {key: value for key, value in tool.get("function", tool).items() if value is not None and key != "type"}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}
