"""The server's log: one line for each request, with none of its text."""

import logging
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from pymoe import Stream
from pymoe.serve.failures import log

_MOST_NAMES = 8


@dataclass
class Record:
    method: str
    path: str
    status: int = 499  # as nginx logs a client that left first
    streams: list[Stream] = field(default_factory=list)
    #: The names of unknown fields, and the types of tools that were left out.
    ignored: list[str] = field(default_factory=list)
    start: float = field(default_factory=time.perf_counter)

    def log(self) -> None:
        path = quote(self.path[:200], errors="replace")
        line = f"{self.method} {path} {self.status} in {time.perf_counter() - self.start:.2f} s"
        if usages := [stream.usage for stream in self.streams]:
            line += f", prompt {sum(usage.prompt_tokens for usage in usages)}"
            line += f" ({sum(usage.cached_tokens for usage in usages)} cached)"
            line += f", reply {sum(usage.completion_tokens for usage in usages)}"
        if names := list(dict.fromkeys(self.ignored))[:_MOST_NAMES]:
            line += "; ignored " + ", ".join(quote(name[:40], errors="replace") for name in names)
        log.log(logging.DEBUG if path == "/page/markdown" else logging.INFO, "%s", line)  # many for each reply
