"""From a reply's tokens to its text: decoding, parsing and stop strings."""

from typing import Any

from pymoe.chat.parser import Delta, ReplyParser
from pymoe.generation.request import Stops
from pymoe.results import Completion, Reply, ToolCall
from pymoe.text.stops import StopStrings
from pymoe.text.tokenizer import Tokenizer


class Writer:
    """Without a parser, all is content. With one, stop strings apply to the content alone: in reasoning or markup
    they would end a reply before it began."""

    def __init__(self, tokenizer: Tokenizer, stop: Stops, parser: ReplyParser | None = None) -> None:
        self.is_chat, self._parser = parser is not None, parser
        self._decoder, self.stops = tokenizer.decoder(special=self.is_chat), StopStrings(stop)
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self.calls: list[ToolCall] = []

    def write(
        self, token: int | None, end: int | None = None, is_last: bool = False
    ) -> tuple[str, str, list[ToolCall]]:
        """The content, reasoning and calls that become certain with a token, or with the `end` token."""
        text = ("" if token is None else self._decoder.push(token)) + (self._decoder.flush() if is_last else "")
        deltas = [Delta(text)]
        if self._parser:
            deltas = self._parser.push(text + ("" if end is None else self._decoder.push(end)))
            deltas += self._parser.finish() if is_last else []
        content, reasoning, calls = "", "", []
        for delta in deltas:
            if self.stops.stopped:
                break
            content, reasoning = content + self.stops.push(delta.content), reasoning + delta.reasoning
            calls += [delta.tool_call] if delta.tool_call else []
        content += self.stops.flush() if is_last else ""
        self._content.append(content)
        self._reasoning.append(reasoning)
        self.calls += calls
        return content, reasoning, calls

    def result(self, **facts: Any) -> Completion | Reply:
        content, facts = "".join(self._content), facts | {"stop": self.stops.stopped}
        if self.is_chat:
            return Reply(content, "".join(self._reasoning), list(self.calls), **facts)
        return Completion(content, **facts)
