"""`pymoe chat`: a conversation in the terminal. Replies go to stdout; reasoning and speeds go to stderr."""

import argparse
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from pymoe.cli.console import note
from pymoe.cli.options import add_model_argument, add_running_arguments, hint_at_rescaling, open_model
from pymoe.cli.replies import (
    SAMPLING_FLAGS,
    add_reply_arguments,
    chat_template,
    fills_context,
    opening_messages,
    reply_options,
    show,
)
from pymoe.errors import ContextError, InputError
from pymoe.schedules.syntax import format_counts

_HELP = """\
/experts [SPEC]  show or change the schedule: 4, or 8,8,4,... or 0-7:8,9-20:4, or a file
/clear           start a new conversation
/exit            leave, as Ctrl-D does
Ctrl-C stops a reply. A line that ends in \\ goes on in the next."""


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
        self._args, self._options, self._model = (
            args,
            reply_options(args),
            open_model(args, hint=False, chat_template=chat_template(args)),
        )
        self._model.submit([[0]], **{name: self._options[name] for name in SAMPLING_FLAGS})  # refuses bad settings
        self.clear()
        hint_at_rescaling(self._model)

    def clear(self) -> None:
        self._history = opening_messages(self._args)

    def change_schedule(self, spec: str) -> None:
        if spec:
            rules = {"rescale": self._args.expert_rescale, "floor": self._args.expert_floor}
            self._model.schedule = self._model.make_schedule(spec, **rules)
        note(f"experts: {format_counts(self._model.schedule, self._model.expert_limits)}")

    def answer(self, text: str) -> None:
        messages = [*self._history, {"role": "user", "content": text}]
        stream = self._model.stream_chat(messages, **self._options)
        usual = signal.signal(signal.SIGINT, lambda *_: stream.close())
        try:
            show(stream)
            reply = stream.result()
            usage, timings = reply.usage, reply.timings
            if usage.completion_tokens:
                self._history = [*messages, reply.message]
        finally:
            signal.signal(signal.SIGINT, usual)
        read = usage.prompt_tokens - usage.cached_tokens
        facts = [
            f"prompt: {read} at {timings.prompt_per_second:.1f} tokens/s, {usage.cached_tokens} cached",
            f"reply: {usage.completion_tokens} at {timings.decode_per_second:.1f} tokens/s",
            *["stopped"] * (reply.finish_reason == "cancelled"),
            *["the context is full"] * fills_context(reply, self._options),
        ]
        note("; ".join(facts))
