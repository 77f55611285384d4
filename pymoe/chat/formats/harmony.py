"""Harmony, the format of gpt-oss: a run of messages, each with a header that names its channel and recipient."""

import re
from collections.abc import Collection, Mapping
from typing import ClassVar

from pymoe.chat.format import REPLY_START, Format
from pymoe.chat.lark import Lark, quoted
from pymoe.chat.messages import Message
from pymoe.chat.notations import Json
from pymoe.chat.parameters import Parameters
from pymoe.chat.parser import ReplyParser
from pymoe.chat.scanner import Reading, Unreadable
from pymoe.chat.values import json_object
from pymoe.results import ToolCall

START, END, MESSAGE = "<|start|>assistant", "<|end|>", "<|message|>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
COMMENTARY = "<|channel|>commentary"
FINAL_JSON = "<|channel|>final <|constrain|>json<|message|>"
_CHANNEL = re.compile(r"<\|channel\|>(\w*)")
_RECIPIENT = re.compile(r" to=(?!assistant\b)([^\s<]+)")
_HEADER_OPENINGS = (" to=", "<|channel|>")


class HarmonyParser(ReplyParser):
    def _read(self) -> Reading[None]:
        scanner = self._scanner
        while True:
            if (yield from scanner.take(START)):
                continue
            if (yield from scanner.peek(*_HEADER_OPENINGS)):
                header, marker = yield from scanner.until(MESSAGE, END, START)
                if marker == MESSAGE:
                    marker = yield from self._read_body(header)
            elif scanner.ends_inside(START, *_HEADER_OPENINGS):
                return
            else:
                marker = yield from scanner.stream(self._content.write, END, START)
            if not marker:
                return

    def _read_body(self, header: str) -> Reading[str]:
        """Returns the marker that closed it."""
        if not (recipient := _RECIPIENT.search(header)):
            # Of two channels, the first is a stray.
            channel = self._reasoning if _CHANNEL.findall(header)[-1:] == ["analysis"] else self._content
            return (yield from self._scanner.stream(channel.write, END, START))
        body, marker = yield from self._scanner.until(END, START, "<|call|>" + START)
        name = recipient[1]
        # Any other recipient is a built-in tool, and there are none here.
        if self._tools and (name in self._tools or name.startswith("functions.")):
            try:
                self._add_calls(ToolCall(name, json_object(body)))
            except Unreadable:
                self._content.write(body)
        return marker


class Harmony(Format):
    parser_type: ClassVar[type[ReplyParser]] = HarmonyParser
    thought_message, answer_header, has_developer_role = (ANALYSIS, END), FINAL, True
    efforts: ClassVar[tuple[str, ...]] = ("low", "medium", "high")

    @property
    def has_calls(self) -> bool:
        return True

    def adapt(self, messages: list[Message]) -> None:
        for message in messages:
            if "reasoning_content" in message:
                message.setdefault("thinking", message["reasoning_content"])
            if "tool_calls" in message and message.get("thinking"):
                both = filter(None, (message["thinking"], message["content"]))  # the template has room for only one
                message["thinking"], message["content"] = "\n\n".join(both), ""

    def openings(self, names: Collection[str]) -> dict[str, str]:
        places = REPLY_START, START, COMMENTARY, "<|channel|>analysis"
        return {f"{place} to=functions.": " to=functions." for place in places}

    def reasoning(self, g: Lark, prompt: str) -> str:
        return f"({g.around(ANALYSIS, g.text_through(END), START)})?"

    def answer(self, g: Lark, answer: str) -> str:
        return f"{g.either(map(g.literal, (FINAL, FINAL_JSON)))} {super().answer(g, answer)}"

    def calls(self, g: Lark, tools: Mapping[str, Parameters], parallel: bool) -> str:
        """Each call is a message."""
        call = g.either(self.call(g, name, tool) for name, tool in tools.items())
        return call + f" ({g.literal(END + START)} {call})*" * parallel

    def call(self, g: Lark, name: str, tool: Parameters) -> str:
        """The channel may come before or after the recipient, and the type is optional."""
        channel = g.rule(f"({g.literal(COMMENTARY)})?")
        kind = g.rule(f'(" " ({g.literal("<|constrain|>")} " "?)? "json")?')
        header = f"{channel} {g.literal(' to=functions.')} {quoted(name)} {channel} {kind} {g.literal(MESSAGE)}"
        return f"{header} {Json(g, tool).whole()}"


HARMONY = Harmony(name="harmony", signs=(("<|channel|>",),), thinking=None, learns=False)
