"""What a chat format states: how it is recognised, parsed and constrained, and what its templates need."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pymoe.chat.lark import NEWLINES, Lark
from pymoe.chat.layouts import JsonObjects, Markup, is_tag
from pymoe.chat.messages import Message
from pymoe.chat.parameters import OfferedTools, Parameters
from pymoe.chat.parser import ReplyParser
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Tools

#: In `Format.openings`, the very start of a reply.
REPLY_START = "\0"
#: The layout that most models can imitate.
HERMES = JsonObjects("<tool_call>\n", after_call="\n</tool_call>", separator="\n")


@dataclass(frozen=True)
class Format(Markup):
    """As it stands, plain text that may open with reasoning. Most formats differ only in their fields."""

    name: str = "plain"
    #: A template is of this format if it holds all the strings of any row.
    signs: tuple[tuple[str, ...], ...] = ((),)
    #: Other texts with which its models open calls, each with what it stands for.
    other_openings: tuple[tuple[str, str], ...] = ()
    #: Whether the markup that a template writes takes the place of the format's own (`learning.py`).
    learns: bool = True
    #: The source of the template that it was fitted to, and whether that has reasoning.
    template: str = ""
    may_think: bool = False

    parser_type: ClassVar[type[ReplyParser]] = TaggedParser
    #: What opens and closes reasoning, for a format in which that is a message of its own.
    thought_message: ClassVar[tuple[str, str] | None] = None
    #: What stands between the prompt and the answer's first word.
    answer_header: ClassVar[str] = ""
    has_developer_role: ClassVar[bool] = False
    #: The efforts that its models know, where their templates pass on any word.
    efforts: ClassVar[tuple[str, ...]] = ()

    @property
    def has_calls(self) -> bool:
        return bool(self.layouts)

    def fitted(self, template: str) -> "Format":
        """The format as a template's source shows it."""
        layouts = tuple(sorted(self.layouts, key=lambda layout: layout.sign not in template))
        may_think = bool(self.thinking and self.thinking[0] in template)
        return replace(self, template=template, layouts=layouts, may_think=may_think)

    def parser(self, tools: Tools | None = None, **options: Any) -> ReplyParser:
        return self.parser_type(self, OfferedTools(tools), **options)

    def adapt(self, messages: list[Message]) -> None:
        """Change checked messages to suit the templates of this format."""

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls, each a name and arguments, as text for templates that would leave them out."""
        return (*self.layouts, HERMES)[0].written(calls)

    def opened(self, text: str) -> str:
        """What the template rendered, made to end where the reply begins."""
        return text

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the reply to `prompt` starts inside its reasoning."""
        return bool(self.thinking and prompt.rstrip().endswith(self.thinking[0]))

    def openings(self, names: Collection[str]) -> dict[str, str]:
        """The texts with which a model opens calls of those tools, each with the start of `calls` that it means."""
        layout = self.layouts[0]
        starts = {layout.marker: layout.marker, **dict(self.other_openings)}
        if is_tag(layout.call_marker):
            starts.setdefault(layout.call_marker, layout.opening + layout.call_marker)
        # What is no whole tag may be any text, until a tool's name follows.
        return {
            text + name: start + name for text, start in starts.items() for name in ([""] if is_tag(text) else names)
        }

    def reasoning(self, g: Lark, prompt: str) -> str:
        """The reasoning that may, or must, come first."""
        if not self.thinking:
            return ""
        opening, closing = self.thinking
        if self.opens_reasoning(prompt):
            return f"{g.text_through(closing)} {NEWLINES}"
        start = NEWLINES if self.opens_with_newline else ""
        if not self.may_think or prompt.rstrip().endswith(closing):
            return start
        return f"{start} (({g.literal(opening)} {g.text_through(closing)} | {g.literal(closing)}) {NEWLINES})?"

    def answer(self, g: Lark, answer: str) -> str:
        """An expression for the answer's text, with whatever this format puts around that."""
        if not self.answer_tags or self.wraps_only_after_reasoning:
            return answer
        opening, closing = map(g.literal, self.answer_tags)
        return f"({opening} {NEWLINES})? {answer} ({NEWLINES} {closing} {NEWLINES})? {self._ending(g)}"

    def calls(self, g: Lark, tools: Mapping[str, Parameters], parallel: bool) -> str:
        """One call of any of `tools`, or with `parallel` any number."""
        wrapping = () if self.wraps_only_after_reasoning else self.answer_tags or ()
        no_answer = f"(({g.literal(wrapping[0])})? {NEWLINES} {g.literal(wrapping[1])})?" if wrapping else ""
        layout = self.layouts[0]
        return f"{no_answer} {layout.gap(g)} {layout.grammar(g, tools, parallel)} {self._ending(g)}"

    def _ending(self, g: Lark) -> str:
        return f"({g.literal(self.ending)})?" if self.ending else ""
