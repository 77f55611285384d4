"""From a reply's tokens to its text: decoding, parsing and stop strings."""

import re
from typing import Any

from pymoe.chat.parser import ReplyParser
from pymoe.generation.request import Request
from pymoe.results import Completion, Reply, ToolCall
from pymoe.text.stops import StopStrings
from pymoe.text.tokenizer import Tokenizer

#: The control tokens that divide a reply into reasoning, answer and calls. A client that writes its own prompts needs
#: them to parse a raw completion. Files do not tell them from those that frame turns, so they are known by their text.
REPLY_MARKERS = re.compile(
    r"think|channel|tool.?(call|sep)|arg_(key|value)|DSML|\[(ARGS|CALL_ID)\]"
    r'|<\|(start|end|message|constrain|"|python_\w+)\|>',
    re.IGNORECASE,
)

#: Content, reasoning and calls.
Parts = tuple[str, str, list[ToolCall]]


class Writer:
    """Writes a raw completion, which is all content. Stop strings see the control tokens that it leaves out."""

    is_chat = False

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer, self._skips, self._parsed = tokenizer, request.skip_special_tokens, request.parsed
        self._decoder = tokenizer.decoder(special=True)
        self.stops = StopStrings(request.stop, request.include_stop_str_in_output)
        self._content: list[str] = []
        self.calls: list[ToolCall] = []

    def write(self, token: int | None, end: int | None = None, is_last: bool = False) -> Parts:
        """What becomes certain with a token, or with the `end` token, which ended generation."""
        text = ""
        if token is not None and self._is_shown(token):
            text = self.stops.push(self._decoder.push(token))
        elif (hidden := end if token is None else token) is not None:
            spelling = self._tokenizer.decode([hidden], special=True)
            if self.stops.name(spelling):
                text = self.stops.push(self._decoder.flush()) + self.stops.push(spelling, is_hidden=True)
        if is_last:
            text += self.stops.push(self._decoder.flush()) + self.stops.flush()
        self._content.append(text)
        return text, "", []

    def result(self, **facts: Any) -> Completion | Reply:
        text = "".join(self._content)
        return Completion(text, stop=self.stops.stopped, parsed=self._parsed(text), **facts)

    def _is_shown(self, token: int) -> bool:
        if self._tokenizer.token_bytes(token, special=False):
            return True
        if self._skips is None:
            return bool(REPLY_MARKERS.search(self._tokenizer.decode([token], special=True)))
        return not self._skips


class ChatWriter(Writer):
    """Writes a chat's reply. Stop strings apply to the content alone: in reasoning or markup they would end a reply
    before it began."""

    is_chat = True

    def __init__(self, tokenizer: Tokenizer, request: Request, parser: ReplyParser) -> None:
        super().__init__(tokenizer, request)
        self._parser = parser
        self._reasoning: list[str] = []

    def write(self, token: int | None, end: int | None = None, is_last: bool = False) -> Parts:
        text = "" if token is None else self._decoder.push(token)
        if is_last:
            text += self._decoder.flush() + ("" if end is None else self._decoder.push(end))
        deltas = self._parser.push(text) + (self._parser.finish() if is_last else [])
        content, reasoning, calls = "", "", []
        for delta in deltas:
            if self.stops.stopped:
                break
            if self._skips:  # only now, since the parser reads control tokens
                content += "".join(self.stops.push(*piece) for piece in self._by_control_tokens(delta.content))
                reasoning += "".join(text for text, hidden in self._by_control_tokens(delta.reasoning) if not hidden)
            else:
                content, reasoning = content + self.stops.push(delta.content), reasoning + delta.reasoning
            calls += [delta.tool_call] if delta.tool_call else []
        content += self.stops.flush() if is_last else ""
        self._content.append(content)
        self._reasoning.append(reasoning)
        self.calls += calls
        return content, reasoning, calls

    def result(self, **facts: Any) -> Reply:
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        return Reply(
            content, reasoning, list(self.calls), stop=self.stops.stopped, parsed=self._parsed(content), **facts
        )

    def _by_control_tokens(self, text: str) -> list[tuple[str, bool]]:
        """The pieces of a text, each with whether it is a control token."""
        return [
            (piece, False) if isinstance(piece, str) else (self._tokenizer.decode([piece], special=True), True)
            for piece in self._tokenizer.controls.split(text)
        ]
