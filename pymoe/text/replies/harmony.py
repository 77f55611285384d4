"""Harmony, the format of gpt-oss: a run of messages, each with a header that names its channel and recipient."""

import re

from pymoe.text.replies.parser import ReplyParser
from pymoe.text.replies.reply import ToolCall
from pymoe.text.replies.scanner import Reading, Unreadable
from pymoe.text.replies.values import strict_json

START, END, MESSAGE = "<|start|>assistant", "<|end|>", "<|message|>"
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
        namespace, _, name = recipient[1].partition(".")
        if self._tools and namespace == "functions":  # any other is a built-in tool, and there are none here
            try:
                arguments = strict_json(body.strip())
                if not isinstance(arguments, dict):
                    raise Unreadable
                self._add_calls(ToolCall(name, arguments))
            except Unreadable:
                self._content.write(body)
        return marker
