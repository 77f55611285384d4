"""Choose a command, run it, and turn whatever goes wrong into one line."""

import argparse
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from pymoe._version import __version__
from pymoe.cli.console import UsageError, note, printable
from pymoe.cli.foreign import add_foreign_flags, passed_note
from pymoe.errors import PymoeError
from pymoe.files.atomic import refuse_replacing

#: Each is a module `pymoe.cli.<name>` with `add_arguments(parser)` and `run(args)`, imported only when it is chosen.
COMMANDS = {
    "run": "generate text from a prompt",
    "chat": "hold a conversation in the terminal",
    "serve": "serve OpenAI's and Anthropic's APIs, and a chat page",
    "bench": "measure speed, alone or against llama-bench",
    "perplexity": "measure how well a model predicts a text",
    "tune": "find the best schedule for a budget or a quality limit",
    "trace": "record which experts each token runs, as a report or as data",
    "graph": "draw a layer with its shapes, formats and expert count",
    "inspect": "describe a model",
    "models": "list or remove the models in the cache",
    "convert": "write a GGUF file from a checkpoint or another GGUF file",
    "schedule": "copy a model with a schedule in its metadata",
    "prune": "copy a model without the experts that a text needs least",
    "tokenize": "print the token ids of a text",
    "doctor": "describe this machine, and how well-known models would run on it",
}

#: The arguments that may name files which a command reads.
_INPUTS: tuple[str, ...] = ("model", "file", "expert_layers", "prompt_expert_layers", "schedules", "against", "imatrix")
_INPUTS += ("lora", "mmproj", "image")
_DISTRIBUTED = ("run", "bench", "serve")

# A shell reports death by a signal as 128 plus its number.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Terminated(BaseException):
    """Has the number of the signal."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    _use_utf8()
    try:
        with _ending_on_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {_one_line(str(message))}")
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except _Terminated as stop:
        return 128 + stop.args[0]
    except KeyboardInterrupt:
        note("")
        return _INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return _BROKEN_PIPE
    except UsageError as error:
        return _fail(str(error), 2)
    except PymoeError as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(prog="pymoe", description="Run Mixture-of-Experts models on a CPU.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"pymoe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if argv[:1] == [name]:
            import_module(f"pymoe.cli.{name}").add_arguments(command)
            if command.get_default("named_models") is not None:
                add_foreign_flags(command)
        if name in _DISTRIBUTED:
            command.add_argument(
                "--distributed", action="store_true", help="share the experts among the ranks of mpiexec"
            )
    try:
        args, unknown = parser.parse_known_args(argv or ["--help"])
    except SystemExit:  # --help and --version have printed
        return 0
    if unknown:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    if hasattr(args, "named_models") and (wrong := import_module("pymoe.cli.options").settle_model(args)):
        commands.choices[args.command].error(wrong)
    if passed := passed_note(args):
        note(f"note: no effect here: {passed}")
    if getattr(args, "output", None) and args.command != "bench":
        # `schedule` only changes metadata, and is meant to be used in place.
        names = [name for name in _INPUTS if (name, args.command) != ("model", "schedule")]
        refuse_replacing(args.output, *_named_by(args, names))
    if getattr(args, "chart", None):
        refuse_replacing(args.chart, *_named_by(args, _INPUTS))
    run = import_module(f"pymoe.cli.{args.command}").run
    args.afterwards = []  # what `open_model` has to say once the command is done
    if getattr(args, "distributed", False):
        status = import_module("pymoe.cli.distributed").run_distributed(run, args, _fail)
    else:
        status = run(args)
    for report in args.afterwards:
        report()
    return status or 0


def _named_by(args: argparse.Namespace, names: Sequence[str]) -> Iterator[str | None]:
    for value in (getattr(args, name, None) for name in names):
        yield from value if isinstance(value, list) else [value or None]


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """As an exception, so that partial files are removed on the way out."""

    def end(number: int, _: object) -> NoReturn:
        raise _Terminated(number)

    is_main = threading.current_thread() is threading.main_thread()
    known = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
    numbers = [n for n in known if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, end)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _use_utf8() -> None:
    """Print in UTF-8, as text is read, whatever the locale. Nothing printed may raise."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _abandon_stdout() -> None:
    """Otherwise the interpreter would flush it on exit, fail again and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int = 1) -> int:
    try:
        sys.stdout.flush()
    except OSError:
        _abandon_stdout()
    note(f"pymoe: error: {_one_line(message)}")
    return status


def _one_line(message: str) -> str:
    return printable(" ".join(message.splitlines()))
