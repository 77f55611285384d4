"""One of a response's choices: a job's tokens in OpenAI's shapes, piece by piece or whole."""

import json
import secrets
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, ClassVar

from pymoe.batching.job import Job, Odds, Token
from pymoe.text.replies import Delta, ReplyParser
from pymoe.text.stops import StopStrings
from pymoe.text.tokenizer import Tokenizer

Json = dict[str, Any]
#: OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


class Choice:
    #: What its ids begin with, and the `object` of a whole response and of a chunk.
    names: ClassVar[tuple[str, str, str]]

    def __init__(self, job: Job, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self.job, self._tokenizer, self._has_logprobs = job, tokenizer, has_logprobs
        #: The tokens read so far. The job may have made more by the time that a stop string is found.
        self.count = 0
        self.finish_reason: str | None = None
        self._opened = False

    def read(self) -> Iterator[Json]:
        """The pieces that are new. The last of all has the finish reason. Raises the job's error."""
        done, end = self.job.done, len(self.job.tokens)
        if self.finish_reason or not (done or end):
            return
        if self.job.error:
            raise self.job.error
        if not self._opened:
            self._opened = True
            yield from self._opening()
        while self.count < end and not self._is_stopped():
            self.count += 1
            yield from self._pieces(self.job.tokens[self.count - 1])
        if done or self._is_stopped():
            yield from self._closing()

    def whole(self, pieces: list[Json]) -> Json:
        raise NotImplementedError

    def _opening(self) -> Iterator[Json]:
        raise NotImplementedError

    def _pieces(self, token: Token) -> Iterator[Json]:
        raise NotImplementedError

    def _closing(self) -> Iterator[Json]:
        """Sets `finish_reason`."""
        raise NotImplementedError

    def _is_stopped(self) -> bool:
        return False

    def _bytes(self, token: int) -> bytes:
        """A model's head may be padded past its vocabulary."""
        return self._tokenizer.token_bytes(token) if token < len(self._tokenizer) else b""

    def _label(self, token: int) -> str:
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextChoice(Choice):
    """`echo` is the prompt as it was given, if it is to be sent back."""

    names = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, tokenizer: Tokenizer, has_logprobs: bool, echo: str | list[int] | None) -> None:
        super().__init__(job, tokenizer, has_logprobs)
        self._echo = tokenizer.decode(echo, special=True) if isinstance(echo, list) else echo
        self._offset, self._decoder = len(self._echo or ""), tokenizer.decoder()

    def whole(self, pieces: list[Json]) -> Json:
        logprobs = self._logprobs([], [], [])
        for name, column in (logprobs or {}).items():
            column += (entry for piece in pieces for entry in piece["logprobs"][name])
        return self._piece("".join(piece["text"] for piece in pieces), logprobs)

    def _opening(self) -> Iterator[Json]:
        if self._echo is None:
            return
        ids, decoder = self.job.prompt if self._has_logprobs else [], self._tokenizer.decoder(special=True)
        starts = list(accumulate((len(decoder.push(token)) for token in ids), initial=0))
        # The tokenizer may have put a BOS or a space in front of the text.
        offsets = [max(start - (starts[-1] - len(self._echo)), 0) for start in starts[:-1]]
        yield self._piece(self._echo, self._logprobs(ids, [None, *self.job.prompt_odds], offsets))

    def _pieces(self, token: Token) -> Iterator[Json]:
        if token.text or self._has_logprobs:
            yield self._piece(token.text, self._logprobs([token.id], [token.odds], [self._offset]))
        if self._has_logprobs:
            self._offset += len(self._decoder.push(token.id))

    def _closing(self) -> Iterator[Json]:
        self.finish_reason = self.job.generation.finish_reason
        yield self._piece("", self._logprobs([], [], []))

    def _piece(self, text: str, logprobs: Json | None) -> Json:
        return {"text": text, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _logprobs(self, ids: list[int], odds: list[Odds | None], offsets: list[int]) -> Json | None:
        if not self._has_logprobs:
            return None
        return {
            "tokens": list(map(self._label, ids)),
            "token_logprobs": [each and max(each.chosen, _IMPOSSIBLE) for each in odds],
            "top_logprobs": [each and self._by_label(each) for each in odds],
            "text_offset": offsets,
        }

    def _by_label(self, odds: Odds) -> dict[str, float]:
        table: dict[str, float] = {}
        for token, logprob in odds.likeliest:  # of two tokens with one text, the likelier counts
            table.setdefault(self._label(token), max(logprob, _IMPOSSIBLE))
        return table


class ChatChoice(Choice):
    """Stop strings apply to the content alone: in reasoning or markup they would end a reply before it began."""

    names = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, job: Job, tokenizer: Tokenizer, has_logprobs: bool, parser: ReplyParser, stop: str | list[str]
    ) -> None:
        super().__init__(job, tokenizer, has_logprobs)
        self._parser, self._stops = parser, StopStrings(stop)
        self._calls: list[Json] = []

    def whole(self, pieces: list[Json]) -> Json:
        content, reasoning = (
            "".join(piece["delta"].get(name, "") for piece in pieces) for name in ("content", "reasoning_content")
        )
        message: Json = {"role": "assistant", "content": content or (None if self._calls else "")}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": self._calls} if self._calls else {}
        entries = [entry for piece in pieces if piece["logprobs"] for entry in piece["logprobs"]["content"]]
        logprobs = {"content": entries} if self._has_logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _opening(self) -> Iterator[Json]:
        yield self._piece({"role": "assistant", "content": ""})

    def _pieces(self, token: Token) -> Iterator[Json]:
        delta, logprobs = self._delta(self._parser.push(token.text)), None
        if token.odds and token.id not in self._tokenizer.stop_ids:
            likeliest = [self._entry(*other) for other in token.odds.likeliest]
            logprobs = {"content": [self._entry(token.id, token.odds.chosen) | {"top_logprobs": likeliest}]}
        if delta or logprobs:
            yield self._piece(delta, logprobs)

    def _closing(self) -> Iterator[Json]:
        delta = self._delta(self._parser.finish())
        if held := self._stops.flush():
            delta["content"] = delta.get("content", "") + held
        if delta:
            yield self._piece(delta)
        ended = self._is_stopped() or self.job.generation.finish_reason == "stop"
        self.finish_reason = "length" if not ended else "tool_calls" if self._calls else "stop"
        yield self._piece({})

    def _is_stopped(self) -> bool:
        return self._stops.stopped

    def _delta(self, parts: list[Delta]) -> Json:
        delta: Json = {}
        for part in parts:
            if self._is_stopped():
                break
            if call := part.tool_call:
                function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
                self._calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                delta.setdefault("tool_calls", []).append({"index": len(self._calls) - 1} | self._calls[-1])
            elif text := part.reasoning or self._stops.push(part.content):
                name = "reasoning_content" if part.reasoning else "content"
                delta[name] = delta.get(name, "") + text
        return delta

    def _piece(self, delta: Json, logprobs: Json | None = None) -> Json:
        return {"delta": delta, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(self._bytes(token))}
