"""The server's log: a line for each request, and the progress of long prompts. It holds none of their text."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from pymoe import Stream
from pymoe.serve.answer import Answer
from pymoe.serve.failures import log

PROGRESS_SECONDS = 20
#: A prompt reused little if it evaluated half of its tokens, or this many.
MANY_TOKENS = 1024
_MOST_NAMES = 8
#: The fields whose text goes into a prompt.
_PROMPT_FIELDS = ("system", "instructions", "tools", "messages", "input")


@dataclass
class Record:
    method: str
    path: str
    status: int = 499  # as nginx logs a client that left first
    answer: Answer | None = None
    #: The names of unknown fields, and the types of tools that were left out.
    ignored: list[str] = field(default_factory=list)
    start: float = field(default_factory=time.perf_counter)

    def log(self) -> None:
        line = f"{self._route} {self.status} in {time.perf_counter() - self.start:.2f} s"
        if self.answer:
            streams = self.answer.streams
            line += f", {_prompts(streams)}, reply {sum(stream.usage.completion_tokens for stream in streams)}"
            line += _parting(self.answer)
        if names := list(dict.fromkeys(self.ignored))[:_MOST_NAMES]:
            line += "; ignored " + ", ".join(quote(name[:40], errors="replace") for name in names)
        log.log(logging.DEBUG if self.path == "/page/markdown" else logging.INFO, "%s", line)  # many for each reply

    async def log_progress(self) -> None:
        """Until it is cancelled, say now and then how much of a prompt that is being read is in the context."""
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            streams = self.answer.streams if self.answer else []
            read = sum(stream.tokens_read for stream in streams)
            if 0 < read < sum(stream.usage.prompt_tokens for stream in streams):
                log.info("%s", f"{self._route} is at token {read} of its {_prompts(streams)}")

    @property
    def _route(self) -> str:
        return f"{self.method} {quote(self.path[:200], errors='replace')}"


def _prompts(streams: list[Stream]) -> str:
    total, cached = sum(each.usage.prompt_tokens for each in streams), sum(each.reuse.cached for each in streams)
    restored = sum(each.reuse.restored for each in streams)
    return f"prompt {total} ({cached} cached" + (f", {restored} from disk)" if restored else ")")


def _parting(answer: Answer) -> str:
    """If the first prompt reused little, where it parted from the closest earlier one."""
    stream = answer.streams[0]
    reuse, total = stream.reuse, stream.usage.prompt_tokens
    if not reuse.instead or total - reuse.cached < min(total / 2, MANY_TOKENS):
        return ""
    ids, decode = stream.prompt_tokens, answer.service.model.tokenizer.decode
    item = _item_at(answer.body.given, decode(ids, special=True), len(decode(ids[: reuse.shared], special=True)))
    return f"; parted from earlier prompts at token {reuse.shared}" + (f", in {item}" if item else "")


def _item_at(body: dict[str, Any], prompt: str, place: int) -> str | None:
    """The item of a request, such as `messages[3]`, whose text lies across a place in the prompt.

    None where the template writes text of its own, or where several items fit as well as each other.
    """
    items: defaultdict[int, set[str]] = defaultdict(set)  # by the length of the text that fits
    for name in _PROMPT_FIELDS:
        is_list = isinstance(value := body.get(name), list)
        for index, item in enumerate(body[name] if is_list else [value]):
            for text in _texts(item):
                if prompt.find(text, max(place - len(text), 0), place + len(text)) >= 0:
                    items[len(text)].add(f"{name}[{index}]" if is_list else name)
    best = items[max(items, default=0)]
    return best.pop() if len(best) == 1 else None


def _texts(value: Any) -> Iterator[str]:
    """The strings within a value, as they are and as a template that writes JSON shows them."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)
    elif isinstance(value, str) and (text := value.strip()):
        yield from {text, json.dumps(text, ensure_ascii=False)[1:-1]}
