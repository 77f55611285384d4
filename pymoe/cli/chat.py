"""`pymoe chat`: a conversation in the terminal. Replies go to stdout; reasoning and speeds go to stderr."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pymoe.cli.companions import add_companion_arguments
from pymoe.cli.console import note
from pymoe.cli.options import add_model_argument, add_running_arguments, chosen_schedule, open_model, routing_of
from pymoe.cli.replies import (
    add_reply_arguments,
    chat_template,
    fills_context,
    opening_messages,
    reply_options,
    show,
    speeds,
)
from pymoe.cli.sampling import sampling_options
from pymoe.errors import ContextError, InputError, PymoeError
from pymoe.files.atomic import refuse_replacing, write_whole
from pymoe.files.text import read_text, text_lines

_HELP = """\
/experts [SPEC]  show or change the schedule: 4, or 8,8,4,... or 0-7:8,9-20:4, or a file
/system [TEXT]   show or change the system message
/read FILE       put a file's text in front of the next message
/image FILE      put an image in front of the next message
/regen           answer the last message again
/save FILE       write the conversation as JSON
/clear           start a new conversation
/exit            leave, as Ctrl-D does
Ctrl-C stops a reply. A line that ends in \\ goes on in the next."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True, flags=True)
    add_reply_arguments(parser)
    add_companion_arguments(parser)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    chat = _Chat(args)
    commands: dict[str, Callable[[str], None]] = {
        "/experts": chat.change_schedule,
        "/system": chat.change_system,
        "/read": chat.read,
        "/image": chat.show_image,
        "/regen": lambda _: chat.regenerate(),
        "/save": chat.save,
        "/clear": lambda _: chat.clear(),
        **dict.fromkeys(("/help", "/?"), lambda _: note(_HELP)),
    }
    for text in _messages(_typed_lines() if sys.stdin.isatty() else text_lines(sys.stdin.buffer, "standard input")):
        word, _, rest = text.strip().partition(" ")
        try:
            if word in ("/exit", "/quit"):
                return
            if word in ("/regen", "/clear") and rest:
                raise InputError(f"{word} takes nothing after it")
            if word in commands:
                commands[word](rest.strip())
            elif word.startswith("/") and word[1:].isalpha():
                note(f"there is no command {word}; see /help")
            elif word:
                chat.answer(text)
        except PymoeError as error:
            note(f"pymoe: error: {error}{'; /clear starts afresh' if isinstance(error, ContextError) else ''}")


def _typed_lines() -> Iterator[str]:
    """A paste is one line, whatever line breaks it holds."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    note(_HELP + "\n")
    editor: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    line = ""
    while True:
        try:
            yield (line := editor.prompt("... " if line.endswith("\\") else "> "))
        except EOFError:
            return
        except KeyboardInterrupt:  # one that came just too late for a reply must not lose the conversation
            note("Ctrl-D or /exit leaves the chat.")


def _messages(lines: Iterator[str]) -> Iterator[str]:
    begun: list[str] = []
    for line in lines:
        begun.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(begun)
            begun = []
    yield "\n".join(begun)


class _Chat:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._options, self._system = args, reply_options(args), opening_messages(args)
        self._model = open_model(args, chat_template=chat_template(args))
        self._model.submit([[0]], add=self._options["add"], **sampling_options(args))  # refuses bad settings
        self._inputs = [
            *self._model.engine.file.paths,
            args.system_prompt_file,
            args.chat_template_file,
            args.expert_layers,
            args.prompt_expert_layers,
            *(path for path, _ in args.control_vectors),
        ]
        self.clear()

    def clear(self) -> None:
        self._history: list[dict[str, Any]] = []
        self._attached: list[str] = []
        self._images: list[dict[str, Any]] = []

    def change_schedule(self, spec: str) -> None:
        if spec:
            self._model.schedule = chosen_schedule(self._args, self._model.engine, spec)
        note(f"experts: {routing_of(self._model)}")

    def change_system(self, text: str) -> None:
        self._system = [{"role": "system", "content": text}] if text else self._system
        note(f"system: {self._system[0]['content'] if self._system else '(none)'}")

    def read(self, name: str) -> None:
        self._attached.append(read_text(path := _path(name)))
        self._inputs.append(path)
        note(f"{path} goes with the next message")

    def show_image(self, name: str) -> None:
        """The message holds the image itself, so that the file may change, and the conversation be saved."""
        if not (sight := self._model.generator.sight):
            raise InputError("the model has no vision encoder; give one with --mmproj")
        self._images.append({"type": "image_url", "image_url": {"url": sight.read(path := _path(name), name).url}})
        self._inputs.append(path)
        note(f"{path} goes with the next message")

    def save(self, name: str) -> None:
        refuse_replacing(path := _path(name), *self._inputs)
        with write_whole(path) as file:
            file.write(json.dumps(self._system + self._history, ensure_ascii=False, indent=1).encode(errors="replace"))
        note(f"wrote {path}")

    def regenerate(self) -> None:
        if not self._history:
            raise InputError("there is no reply to write again")
        if self._options["seed"] not in (None, -1):  # the same seed would give the same reply
            self._options["seed"] += 1
        self._reply(self._history[:-1])

    def answer(self, text: str) -> None:
        text = "\n\n".join([*self._attached, text])
        content = [*self._images, {"type": "text", "text": text}] if self._images else text
        self._reply([*self._history, {"role": "user", "content": content}])
        self._attached, self._images = [], []

    def _reply(self, messages: list[dict[str, Any]]) -> None:
        stream = self._model.stream_chat(self._system + messages, **self._options)
        usual = signal.signal(signal.SIGINT, lambda *_: stream.close())
        try:
            show(stream)
            reply = stream.result()
            if reply.usage.completion_tokens:
                self._history = [*messages, reply.message]
        finally:
            signal.signal(signal.SIGINT, usual)
        read, cached = reply.usage.prompt_tokens - reply.usage.cached_tokens, reply.usage.cached_tokens
        facts = [
            f"prompt: {read} at {reply.timings.prompt_per_second:.1f} tokens/s, {cached} cached",
            f"reply: {reply.usage.completion_tokens} at {speeds(reply.timings)}",
            *["stopped"] * (reply.finish_reason == "cancelled"),
            *["the context is full"] * fills_context(reply, self._options),
        ]
        note("; ".join(facts))


def _path(name: str) -> Path:
    """Terminals put quotes around a file that is dropped on them."""
    if not name:
        raise InputError("this command needs the name of a file")
    return Path(name.strip("'\"")).expanduser()
