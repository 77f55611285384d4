"""`pymoe run`: answer one prompt. The answer goes to stdout as it forms; reasoning and speeds go to stderr."""

import argparse
import json
import os
import select
import stat
import sys
from typing import Any

from pymoe.cli.console import UsageError, note, print_json, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, hint_at_rescaling, open_model
from pymoe.cli.replies import (
    add_reply_arguments,
    chat_template,
    fills_context,
    opening_messages,
    reply_options,
    show,
    speeds,
)
from pymoe.errors import InputError
from pymoe.files.text import read_text

_PIPE_SECONDS = 2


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
    add_reply_arguments(parser)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    text = _prompt(args)
    if args.raw and (opening_messages(args) or args.reasoning != "auto"):
        raise InputError("--system-prompt and --reasoning need the chat template, which --raw leaves out")
    options = reply_options(args) | ({} if args.tools is None else {"tools": _tools(args.tools)})
    model = open_model(args, hint=False, cache_ram=0, chat_template=chat_template(args))
    messages = [*opening_messages(args), {"role": "user", "content": text}]
    (stream,) = model.submit([text], **options) if args.raw else model.submit(conversations=[messages], **options)
    hint_at_rescaling(model)
    if not args.json:
        show(stream)
    result = stream.result()
    usage, timings = result.usage, result.timings
    if args.json:
        print_json(
            {
                "text": result.text if args.raw else result.content,
                "reasoning": "" if args.raw else result.reasoning,
                "tool_calls": [] if args.raw else [call.to_openai() for call in result.tool_calls],
                "tokens": result.tokens,
                "prompt_tokens": result.prompt_tokens,
                "finish_reason": result.finish_reason,
                "schedule": model.schedule,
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
            f"prompt: {usage.prompt_tokens} at {timings.prompt_per_second:.1f} tokens/s"
            + decode * (usage.completion_tokens > 1)
        )
    if fills_context(result, options):
        note(f"stopped because the context of {model.ctx_size} tokens is full")


def _prompt(args: argparse.Namespace) -> str:
    file = args.file
    if file is None and _is_piped(waits=args.prompt is None):
        file = "-"
    if file is None and args.prompt is None:
        raise UsageError("one of the arguments -p/--prompt -f/--file is required (see `pymoe run --help`)")
    parts = (
        text_argument(argparse.Namespace(prompt=prompt, file=name))
        for prompt, name in ((args.prompt, None), (None, file))
    )
    return "\n\n".join(filter(None, parts))


def _is_piped(waits: bool) -> bool:
    """Programs hand on pipes that nobody writes to, so beside `-p` one has to speak up soon."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, ValueError, AttributeError):
        return False
    if not stat.S_ISFIFO(mode):
        return stat.S_ISREG(mode)
    if not (is_ready := bool(select.select([sys.stdin], [], [], None if waits else _PIPE_SECONDS)[0])):
        note("note: nothing has come through standard input, so it is left out; `-f -` waits for it")
    return is_ready


def _tools(path: str) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
