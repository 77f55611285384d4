"""What every format's parser shares: being fed text, and handing out deltas that are never taken back."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import NamedTuple

from pymoe.chat.layouts import Markup
from pymoe.chat.parameters import OfferedTools
from pymoe.chat.scanner import WHITESPACE, Reading, Scanner, Unreadable
from pymoe.results import Reply, ToolCall
from pymoe.text.stops import unfinished_start
from pymoe.text.tokenizer import STOP_TEXTS


class Delta(NamedTuple):
    """More content, more reasoning, or one whole tool call. Exactly one of the three is set."""

    content: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


class ReplyParser:
    """Parses one reply as it is generated. Feed it control tokens as text, the one that ended the reply included.

    `in_reasoning` says that the prompt opened the reasoning. Without `parallel`, only the first call counts.
    `end_markers` adds to the texts that are dropped from the very end of the reply.
    """

    def __init__(
        self,
        markup: Markup,
        tools: OfferedTools,
        *,
        in_reasoning: bool = False,
        parallel: bool = True,
        end_markers: Iterable[str] = (),
    ) -> None:
        self._markup, self._tools = markup, tools
        self._in_reasoning = in_reasoning
        self._parallel = parallel
        ends = () if markup.end_markers is None else filter(None, {*STOP_TEXTS, *markup.end_markers, *end_markers})
        endings = {before + end + newline for end in ends for before in ("", markup.ending) for newline in ("", "\n")}
        self._ends = tuple(filter(None, {*endings, markup.ending}))
        self._tail = ""
        self._scanner = Scanner()
        self._fresh: list[Delta] = []
        self._content = _Channel(lambda text: self._fresh.append(Delta(content=text)))
        self._reasoning = _Channel(lambda text: self._fresh.append(Delta(reasoning=text)))
        self._calls: list[ToolCall] = []
        self._reading = self._read()

    def push(self, text: str) -> list[Delta]:
        """What `text` settles."""
        # An end marker that more text follows did not end anything: the model spelt it out.
        text = self._tail + text
        settled = min(unfinished_start(text, self._ends), self._end_start(text))
        self._tail = text[settled:]
        self._feed(text[:settled])
        return self._deltas()

    def finish(self) -> list[Delta]:
        """What was held back, now that the reply is over."""
        self._scanner.closed = True
        tail, self._tail = self._tail, ""
        self._feed(tail[: self._end_start(tail)])
        self._reasoning.close(keep_blank=False)
        self._content.close(keep_blank=not self._calls)
        return self._deltas()

    @property
    def reply(self) -> Reply:
        """The sum of the deltas so far."""
        return Reply("".join(self._content.sent), "".join(self._reasoning.sent), list(self._calls))

    def _read(self) -> Reading[None]:
        """Reads the whole reply from the scanner. What it leaves unread is ignored."""
        raise NotImplementedError

    def _add_calls(self, *calls: ToolCall) -> None:
        """Sends all of `calls`, or none if one names a tool that was not offered."""
        if any(call.name not in self._tools.spellings for call in calls):
            raise Unreadable
        for call in (ToolCall(self._tools.spellings[call.name], call.arguments) for call in calls):
            if self._parallel or not self._calls:
                self._calls.append(call)
                self._fresh.append(Delta(tool_call=call))
        self._scanner.record()

    def _feed(self, text: str) -> None:
        self._scanner.feed(text)
        if next(self._reading, True):  # it has read all that it wants
            self._scanner = Scanner()

    def _end_start(self, text: str) -> int:
        if not text.endswith(self._ends):
            return len(text)
        return len(text) - max(len(end) for end in self._ends if text.endswith(end))

    def _deltas(self) -> list[Delta]:
        """The fresh deltas, with neighbours of one kind joined."""
        fresh, self._fresh = self._fresh, []
        deltas = []
        for is_text, group in groupby(fresh, lambda delta: (bool(delta.content), bool(delta.reasoning))):
            run = list(group)
            content, reasoning = "".join(d.content for d in run), "".join(d.reasoning for d in run)
            deltas += [Delta(content, reasoning)] if any(is_text) else run
        return deltas


class _Channel:
    """Content or reasoning. Whitespace waits for the text after it, since it may turn out to be markup."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self.sent: list[str] = []
        self._send = send
        self._space: list[str] = []
        self._kept: list[str] = []  # whitespace before that, which is known not to be markup

    def write(self, text: str) -> None:
        if words := text.rstrip(WHITESPACE):
            self._release(words)
        self._space.append(text[len(words) :])

    def drop_newlines(self, most: int | None = None) -> None:
        """Forgets the newlines at the end."""
        space = "".join(self._space)
        keep = len(space.rstrip("\n"))
        self._kept.append(space[: keep if most is None else max(keep, len(space) - most)])
        self._space = []

    def close(self, keep_blank: bool) -> None:
        if any(self._kept + self._space) and (self.sent or keep_blank):
            self._release("")

    def _release(self, words: str) -> None:
        self.sent.append("".join(self._kept + self._space) + words)
        self._kept, self._space = [], []
        self._send(self.sent[-1])
