"""`pymoe run`: answer one prompt. The answer goes to stdout as it forms; reasoning and speeds go to stderr."""

import argparse
import os
import select
import stat
import sys

from pymoe.cli.companions import add_companion_arguments, add_image_argument, question
from pymoe.cli.console import UsageError, note, print_json, standard_input
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model, routing_of
from pymoe.cli.replies import (
    add_reply_arguments,
    chat_template,
    fills_context,
    opening_messages,
    read_prompt,
    reply_options,
    show,
    speeds,
)
from pymoe.errors import InputError
from pymoe.files.text import argument_text, read_json, read_text

_OF_CHATS = (
    "system_prompt",
    "system_prompt_file",
    "tools",
    "image",
    "reasoning_effort",
    "chat_template_file",
    "chat_template_kwargs",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True, flags=True)
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="the prompt; a file or piped text goes after it")
    parser.add_argument("-f", "--file", metavar="FILE", help="a file that holds the prompt, or - for standard input")
    parser.add_argument(
        "--raw",
        "-no-cnv",
        "--no-conversation",
        action="store_true",
        help="continue the text as it is, with no chat template",
    )
    parser.add_argument(
        "--tools", metavar="FILE", help="a JSON list of tools to offer; calls are printed as JSON lines"
    )
    parser.add_argument("--json", action="store_true", help="print the text, its tokens and the speeds as JSON")
    add_image_argument(parser)
    add_reply_arguments(parser)
    add_companion_arguments(parser)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    text = _prompt(args)
    if args.raw and (args.reasoning != "auto" or any(getattr(args, name) is not None for name in _OF_CHATS)):
        raise InputError(
            "a system message, images, tools, and the flags for reasoning and templates need the chat template, "
            "which --raw leaves out"
        )
    messages = [*opening_messages(args), question(text, args.image)]
    options = reply_options(args) | ({} if args.tools is None else {"tools": read_json(args.tools)})
    with open_model(args, cache_ram=0, chat_template=chat_template(args)) as model:
        _refuse_unread_input(args)
        (stream,) = model.submit([text], **options) if args.raw else model.submit(conversations=[messages], **options)
        (read_prompt if args.json else show)(stream)
        result, routing = stream.result(), routing_of(model)
    _refuse_unread_input(args)
    usage, timings = result.usage, result.timings
    if args.json:
        print_json(
            {
                "text": result.text if args.raw else result.content,
                "reasoning": "" if args.raw else result.reasoning,
                "tool_calls": [] if args.raw else [call.to_openai() for call in result.tool_calls],
                "tokens": result.tokens,
                "prompt_tokens": result.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "finish_reason": result.finish_reason,
                "schedule": model.schedule,
                "expert_rescale": model.schedule.rescale,
                "prompt_seconds": timings.prompt_seconds,
                "decode_seconds": timings.decode_seconds,
                "drafted_tokens": timings.drafted_tokens,
                "accepted_tokens": timings.accepted_tokens,
            }
        )
    for call in () if args.json or args.raw else result.tool_calls:
        print_json({"name": call.name, "arguments": call.arguments})
    if usage.completion_tokens:
        decode = f"; decode: {usage.completion_tokens - 1} at {speeds(timings)}"
        note(
            f"prompt: {usage.prompt_tokens - usage.cached_tokens} at {timings.prompt_per_second:.1f} tokens/s"
            + f", {usage.cached_tokens} cached" * bool(usage.cached_tokens)
            + decode * (usage.completion_tokens > 1)
            + f"; experts: {routing}" * (model.schedule != model.file_schedule)
        )
    if fills_context(result, options):
        note(f"stopped because the context of {model.ctx_size} tokens is full")


def _prompt(args: argparse.Namespace) -> str:
    """The texts of `-p`, `-f` and standard input, in that order."""
    parts = [] if args.prompt is None else [argument_text(args.prompt, "the text given with -p")]
    if args.file not in (None, "-"):
        parts.append(read_text(args.file))
    # mpiexec hands on its terminal as a pipe, which would never end.
    if args.file == "-" or (_is_piped(args) and not (parts and args.distributed)):
        parts.append(standard_input())
    if not parts:
        raise UsageError("one of the arguments -p/--prompt -f/--file is required (see `pymoe run --help`)")
    return "\n\n".join(filter(None, parts))


def _is_piped(args: argparse.Namespace) -> bool:
    """Whether standard input is a pipe or a file, and no flag names it as /dev/stdin."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (OSError, ValueError, AttributeError):
        return False
    named = (
        args.file,
        args.tools,
        args.system_prompt_file,
        args.chat_template_file,
        args.grammar_file,
        *(args.image or ()),
    )
    if any(name and os.path.exists(name) and os.path.samestat(os.stat(name), status) for name in named):
        return False
    return stat.S_IFMT(status.st_mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFREG)


def _refuse_unread_input(args: argparse.Namespace) -> None:
    if args.distributed and _is_piped(args) and select.select([sys.stdin], [], [], 0)[0] and sys.stdin.buffer.read(1):
        raise InputError("text came through standard input, which beside -p and --distributed needs `-f -`")
