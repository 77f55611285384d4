"""What a chat format states: how it is recognised, parsed and constrained, and what its templates need."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from pymoe.chat.lark import Lark
from pymoe.chat.messages import Message
from pymoe.chat.parser import ReplyParser
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, is_required, listed_values, parameter_kinds, properties

#: In `Format.openings`, the very start of a reply.
REPLY_START = "\0"
NEWLINES = r"/\n{1,2}/?"


class Format:
    """As it stands, plain text that may open with reasoning. A subclass is made for one template's source.

    Its grammar is the plainest way to write what its parser reads.
    """

    name: ClassVar[str] = "plain"
    #: A template is of this format if it holds all the strings of any row.
    signs: ClassVar[tuple[tuple[str, ...], ...]] = ((),)
    parser: ClassVar[type[ReplyParser]] = TaggedParser
    #: What opens and closes reasoning, where a prompt may leave it open.
    thinking: ClassVar[tuple[str, str] | None] = ("<think>", "</think>")
    #: The same, for a format whose reasoning is a message of its own.
    thought_message: ClassVar[tuple[str, str] | None] = None
    #: What stands between the prompt and the answer's first word.
    answer_header: ClassVar[str] = ""
    has_developer_role: ClassVar[bool] = False
    #: The efforts that its models know, where their templates pass on any word.
    efforts: ClassVar[tuple[str, ...]] = ()

    #: Calls are `opening`, `first`, a `call`, any number of `separator` and a `call`, and `closing`.
    #: With no opening the format has no calls, and with no separator a reply has at most one.
    opening: str | None = None
    first, closing = "", ""
    separator: str | None = None

    def __init__(self, template: str = "") -> None:
        self.template = template

    def adapt(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """Change checked messages, and the template's variables, to suit the templates of this format."""

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls, each a name and arguments, as text for templates that would leave them out."""
        return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)

    def opened(self, text: str) -> str:
        """What the template rendered, made to end where the reply begins."""
        return text

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the reply to `prompt` starts inside its reasoning."""
        return bool(self.thinking and prompt.rstrip().endswith(self.thinking[0]))

    def openings(self, names: Collection[str]) -> dict[str, str]:
        """The texts with which a model opens calls of those tools, and how far into `calls` each has come."""
        return {self.opening: ""} if self.opening else {}

    def reasoning(self, g: Lark, prompt: str) -> str:
        """The reasoning that may, or must, come first."""
        if not self.thinking:
            return ""
        opening, closing = self.thinking
        rest = f"{g.text_through(closing)} {NEWLINES}"
        if self.opens_reasoning(prompt):
            return rest
        may_think = opening in self.template and not prompt.rstrip().endswith(closing)
        return f"({g.literal(opening)} {rest})?" if may_think else ""

    def json_answer(self, g: Lark, schema: Any) -> str:
        return g.json(schema, indented=True)

    def calls(self, g: Lark, tools: Mapping[str, Schema], parallel: bool) -> str:
        """What follows `opening`: one call of any of `tools`, or with `parallel` several."""
        call = g.either(self.call(g, name, schema) for name, schema in tools.items())
        more = f"({g.literal(self.separator)} {call})*" if parallel and self.separator is not None else ""
        return g.around(self.first, f"{call} {more}", self.closing)

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        raise NotImplementedError


def json_arguments(g: Lark, schema: Schema) -> str:
    """A tool that lists its parameters, or has none, takes no others unless it says so."""
    is_free = "type" in schema and "properties" not in schema
    return g.json({"additionalProperties": is_free, **schema, "type": "object"})


def json_call(g: Lark, name: str, schema: Schema, key: str = "arguments") -> str:
    return g.around(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": ', json_arguments(g, schema), "}")


def tagged_arguments(
    g: Lark, tool: Schema, opening: Callable[[str, bool], str], closing: str, after: str = "", text_unions: bool = True
) -> str:
    """The parameters in their declared order, each followed by the expression `after`.

    With `text_unions`, whatever may be a string is written as bare text.
    """
    parts = []
    for key, schema in properties(tool).items():
        kinds = parameter_kinds(tool, key)
        is_text = "string" in kinds if text_unions else kinds == {"string"}
        if not is_text:
            value = f"{g.json(schema, tool)} {g.literal(closing)}"
        elif choices := listed_values(schema, tool):
            value = g.either(g.literal((c if isinstance(c, str) else json.dumps(c)) + closing) for c in choices)
        else:
            value = g.text_through(closing)
        parts.append(f"({g.literal(opening(key, is_text))} {value} {after}){'' if is_required(tool, key) else '?'}")
    return " ".join(parts)
