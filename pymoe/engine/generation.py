"""One reply as it is generated: from each step's logits to a token and its text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pymoe.engine.cache import Context
from pymoe.engine.runner import Runner, Taps
from pymoe.engine.sampler import Sampler, Sampling
from pymoe.errors import ContextError, InputError
from pymoe.text.stops import StopStrings
from pymoe.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Completion:
    text: str
    #: The tokens generated, without a token that ends generation.
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: Literal["stop", "length"]


class Generation:
    """With `special`, control tokens are part of the text, as reply parsers need."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        sampling: Sampling,
        ctx_size: int,
        max_tokens: int | None = None,
        stop: str | Iterable[str] | None = None,
        special: bool = False,
    ) -> None:
        if not prompt:
            raise InputError("the prompt has no tokens")
        if len(prompt) > ctx_size:
            raise ContextError(f"the prompt has {len(prompt)} tokens, but the context holds {ctx_size}")
        if max_tokens is not None and (not hasattr(max_tokens, "__index__") or max_tokens < 0):
            raise InputError(f"max_tokens is {max_tokens!r:.40}; expected a count, or None for no limit")
        self.prompt = list(prompt)
        self.tokens: list[int] = []
        self._most = min(ctx_size - len(prompt), ctx_size if max_tokens is None else max_tokens)
        self.finish_reason: Literal["stop", "length"] | None = None if self._most else "length"
        self._sampler, self._stops = Sampler(sampling, prompt), StopStrings(stop)
        self._tokenizer, self._decoder, self._special = tokenizer, tokenizer.decoder(special), special
        self._pieces: list[str] = []

    def advance(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> tuple[int, str]:
        """Sample a token, and return it with the text that is now certain. Unless finished, evaluate it next."""
        # Embedding tables may be padded past the vocabulary.
        known = len(self._tokenizer)
        token = self._sampler.sample(logits[:known], None if allowed is None else allowed[: min(known, len(logits))])
        ends = token in self._tokenizer.stop_ids
        if not ends:
            self.tokens.append(token)
        text = "" if ends else self._stops.push(self._decoder.push(token))
        if not self._stops.stopped and (ends or len(self.tokens) == self._most):
            text += self._stops.push(self._decoder.flush())
            text += "" if self._stops.stopped else self._stops.flush()
            if ends and self._special and not self._stops.stopped:  # no stop string may cut the marker in two
                text += self._decoder.push(token)
            self.finish_reason = "stop" if ends else "length"
        if self._stops.stopped:
            self.finish_reason = "stop"
        self._pieces.append(text)
        return token, text

    def run(self, runner: Runner, context: Context, taps: Taps | None = None) -> Iterator[str]:
        """Generate to the end, yielding each token's text, which may be empty.

        The context must hold a part of the prompt that is short of its end.
        """
        pending = self.prompt[len(context) :]
        while not self.finish_reason:
            token, text = self.advance(runner.evaluate(context, pending, taps=taps)[0])
            pending = [token]
            yield text

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion("".join(self._pieces), self.tokens, self.prompt, self.finish_reason)
