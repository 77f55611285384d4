"""`pymoe chat`: a conversation in the terminal. Replies go to stdout; reasoning and speeds go to stderr."""

import argparse
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from pymoe.batching.job import Job
from pymoe.batching.prefixes import PrefixCache, default_cache_bytes
from pymoe.batching.scheduler import Scheduler
from pymoe.cli.console import note
from pymoe.cli.options import add_model_argument, add_running_arguments, hint_at_rescaling, open_model
from pymoe.cli.run import SAMPLING_FLAGS, add_reply_arguments, parsed, show, token_limit
from pymoe.engine.generation import Generation
from pymoe.engine.sampler import Sampling
from pymoe.errors import ContextError, InputError
from pymoe.schedules.syntax import format_counts

_HELP = """\
/experts [SPEC]  show or change the schedule: 4, or 8,8,4,... or 0-7:8,9-20:4, or a file
/clear           start a new conversation
/exit            leave, as Ctrl-D does
Ctrl-C stops a reply. A line that ends in \\ goes on in the next."""
# Enough for the checkpoints of the last two turns.
_KEPT_CONTEXTS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True)
    add_reply_arguments(parser)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    chat = _Chat(args)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # gives `input` line editing and history
        note(_HELP)
    for text in _messages():
        word, _, rest = text.strip().partition(" ")
        try:
            if word in ("/exit", "/quit"):
                return
            if word == "/experts":
                chat.change_schedule(rest.strip())
            elif word == "/clear":
                chat.clear()
            elif word == "/help" or (word.startswith("/") and word[1:].isalpha()):
                note(_HELP if word == "/help" else f"there is no command {word}; see /help")
            elif word:
                chat.answer(text)
        except InputError as error:
            note(f"pymoe: error: {error}{'; /clear starts afresh' if isinstance(error, ContextError) else ''}")


def _messages() -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "\n> ") if sys.stdin.isatty() and sys.stdout.isatty() else "")
        except EOFError:
            yield "\n".join(lines)
            return
        except KeyboardInterrupt:  # one that came just too late for a reply must not lose the conversation
            if not sys.stdin.isatty():
                raise
            note("\nCtrl-D or /exit leaves the chat.")
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


class _Chat:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._max_tokens, self._model = args, token_limit(args), open_model(args, hint=False)
        self._engine = self._model._engine()
        settings = {name: getattr(args, name) for name in SAMPLING_FLAGS}
        self._sampling = Sampling.from_file(self._engine.metadata, **settings)
        self._scheduler = Scheduler(self._engine.runner, PrefixCache(default_cache_bytes(self._engine), _KEPT_CONTEXTS))
        self.clear()
        hint_at_rescaling(self._model)

    def clear(self) -> None:
        system = self._args.system_prompt
        self._history: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]

    def change_schedule(self, spec: str) -> None:
        if spec:
            rules = {"rescale": self._args.expert_rescale, "floor": self._args.expert_floor}
            self._model.schedule = self._model.make_schedule(spec, **rules)
        note(f"experts: {format_counts(self._model.schedule, self._engine.graph.mixtures)}")

    def answer(self, text: str) -> None:
        previous = signal.signal(signal.SIGINT, self._interrupt)
        self._interrupted = False
        try:
            self._answer(text)
        finally:
            signal.signal(signal.SIGINT, previous)

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True

    def _answer(self, text: str) -> None:
        engine, messages = self._engine, [*self._history, {"role": "user", "content": text}]
        prompt = engine.template.render(messages, enable_thinking={"on": True, "off": False}.get(self._args.reasoning))
        limits = self._model.ctx_size, self._max_tokens, self._args.stop
        generation = Generation(engine.tokenizer, prompt.ids, self._sampling, *limits, special=True)
        job = Job(generation, self._model.schedule, checkpoint=prompt.last_message_start)
        parser = engine.template.reply_parser(prompt)
        show(parsed(self._pieces(job), parser))
        if job.tokens:
            reply = {"content": parser.reply.content, "reasoning_content": parser.reply.reasoning or None}
            self._history = [*messages, {"role": "assistant", **reply}]
        reading, writing = job.speeds(len(job.tokens))
        facts = [
            f"prompt: {len(prompt.ids) - job.reused} at {reading:.1f} tokens/s, {job.reused} cached",
            f"reply: {len(job.tokens)} at {writing:.1f} tokens/s",
        ]
        if job.cancelled:
            facts.append("stopped")
        elif generation.finish_reason == "length" and len(job.tokens) != self._max_tokens:
            facts.append("the context is full")
        note("; ".join(facts))

    def _pieces(self, job: Job) -> Iterator[str]:
        self._scheduler.submit([job])
        while not job.done:
            if self._interrupted:
                self._scheduler.cancel(job)
            seen = len(job.tokens)
            self._scheduler.step()
            yield from (token.text for token in job.tokens[seen:])
        if job.error:
            raise job.error
