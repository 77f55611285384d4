"""OpenAI's Completions."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal

from pymoe import Event
from pymoe.errors import InputError
from pymoe.generation.request import Request
from pymoe.generation.writers import Writer
from pymoe.results import Logprob
from pymoe.serve.answer import IMPOSSIBLE, Json
from pymoe.serve.bodies import Alternatives, Unsupported, listed_prompts
from pymoe.serve.protocols.choices import Choices, ChoicesBody
from pymoe.serve.service import Service

#: Log-probabilities of prompts in one response, alternatives included. Each takes about 130 bytes until it is sent.
MAX_ECHOED = 1 << 22


class CompletionBody(ChoicesBody):
    prompt: Any
    echo: bool = False
    logprobs: Alternatives | None = None
    suffix: Unsupported = None
    add_special_tokens: Literal[True] = True
    skip_special_tokens: bool | None = None

    def options(self) -> Json:
        return super().options() | self.named("logprobs", "skip_special_tokens")


class Completions(Choices):
    body_type, names = CompletionBody, ("cmpl-", "text_completion", "text_completion")

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        self._prompts, self._tokenizer = listed_prompts(body.prompt, "prompt"), service.model.tokenizer
        score_from = 1 if body.echo and body.logprobs is not None else None
        self.streams = service.submit(body, self._prompts, score_from=score_from, **body.options())
        echoed = sum(len(stream.prompt_tokens) for stream in self.streams) * (1 + (body.logprobs or 0))
        if score_from and echoed > MAX_ECHOED:
            for stream in self.streams:
                stream.close()
            raise InputError(f"the request asks for {echoed} log-probabilities; expected at most {MAX_ECHOED}")
        # Writers with no stop strings hold nothing back, so they tell where each token's text begins.
        plain = Request(skip_special_tokens=body.skip_special_tokens)
        self._offsets, self._writers = [0] * len(self.streams), [Writer(self._tokenizer, plain) for _ in self.streams]

    def pieces(self, index: int, event: Event, is_first: bool) -> Iterator[Json]:
        if is_first and self.body.echo:
            yield self._echo(index)
        if event.content or event.logprobs:
            yield self._piece(event.content, event.logprobs, [self._offsets[index]] * len(event.logprobs))
            self._offsets[index] += sum(len(self._writers[index].write(token.id)[0]) for token in event.logprobs)
        if event.finish_reason:
            yield self._piece("", [], []) | {"finish_reason": event.finish_reason}

    def choice(self, index: int) -> Json:
        events = enumerate(self.streams[index])
        *pieces, whole = (piece for number, event in events for piece in self.pieces(index, event, not number))
        for name, column in (whole["logprobs"] or {}).items():
            column += (entry for piece in pieces for entry in piece["logprobs"][name])
        return whole | {"text": "".join(piece["text"] for piece in pieces)}

    def _echo(self, index: int) -> Json:
        stream, prompt = self.streams[index], self._prompts[index // self.body.n]
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, special=True)
        ids, decoder = [] if self.body.logprobs is None else stream.prompt_tokens, self._tokenizer.decoder(special=True)
        starts = list(accumulate((len(decoder.push(token)) for token in ids), initial=0))
        # The tokenizer may have put a BOS or a space in front of the text.
        offsets = [max(start - (starts[-1] - len(text)), 0) for start in starts[:-1]]
        self._offsets[index] = len(text)
        first = [Logprob(id, self._tokenizer.token_bytes(id), 0) for id in ids[:1]]
        piece = self._piece(text, first + stream.prompt_logprobs, offsets)
        if first:  # nothing predicts it
            piece["logprobs"]["token_logprobs"][0] = piece["logprobs"]["top_logprobs"][0] = None
        return piece

    def _piece(self, text: str, tokens: Sequence[Logprob], offsets: list[int]) -> Json:
        logprobs = {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [max(token.logprob, IMPOSSIBLE) for token in tokens],
            "top_logprobs": list(map(_by_text, tokens)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": None if self.body.logprobs is None else logprobs, "finish_reason": None}


def _by_text(token: Logprob) -> dict[str, float]:
    table: dict[str, float] = {}
    for other in token.top_logprobs:  # of two tokens with one text, the likelier counts
        table.setdefault(other.token, max(other.logprob, IMPOSSIBLE))
    return table
