"""What the commands that generate share: their flags, and showing a reply as it forms."""

import argparse
import json
import sys
from typing import Any

from pymoe.cli.console import note, progress_bar
from pymoe.cli.control_vectors import add_control_vector_arguments, control_vectors
from pymoe.cli.options import add_prompt_schedule_argument
from pymoe.cli.sampling import add_sampling_arguments, sampling_options
from pymoe.errors import InputError
from pymoe.files.text import argument_text, read_text
from pymoe.generation.drafts.sources import MODES
from pymoe.generation.stream import Stream
from pymoe.results import Completion, Reply, Timings

_LONG_PROMPT = 512


def add_reply_arguments(parser: argparse.ArgumentParser, has_prompt: bool = True) -> None:
    group = parser.add_argument_group("replies", None if has_prompt else "For requests that do not say.")
    add = group.add_argument
    add("-n", "--n-predict", "--predict", type=int, default=-1, metavar="N", help="the most tokens (default: no limit)")
    if has_prompt:
        system = group.add_mutually_exclusive_group()
        system.add_argument("-sys", "--system-prompt", metavar="TEXT", help="a system message")
        system.add_argument("-sysf", "--system-prompt-file", metavar="FILE", help="a file that holds it")
    add("-r", "--reverse-prompt", "--stop", dest="stop", action="append", metavar="TEXT", help="stop here; repeatable")
    add("--ignore-eos", action="store_true", default=None, help="never sample a token that ends the reply")
    add("-j", "--json-schema", type=_json_object, metavar="JSON", help="hold the answer to this schema")
    add("--grammar", metavar="TEXT", help="hold the answer to this grammar, in GBNF or Lark")
    add("--grammar-file", metavar="FILE", help="a file that holds one")
    add(
        "-rea",
        "--reasoning",
        choices=("on", "off", "auto"),
        default="auto",
        help="whether to think first, where a model can",
    )
    add("--reasoning-effort", metavar="LEVEL", help="such as low or high, for templates that read it")
    add(
        "--reasoning-budget", type=int, default=-1, metavar="N", help="the most tokens of reasoning (default: no limit)"
    )
    add("--chat-template-file", metavar="FILE", help="a Jinja template to use in place of the model's")
    add("--chat-template-kwargs", type=_json_object, metavar="JSON", help="variables for the template")
    add_prompt_schedule_argument(group)
    add_control_vector_arguments(parser)
    add = parser.add_argument_group("speed", "These never change a reply.").add_argument
    add("--draft", choices=MODES, default="auto", help="where guesses of the next tokens come from (default: auto)")
    add(
        "-md",
        "--model-draft",
        dest="draft_model",
        metavar="MODEL",
        help="a draft head in a file of its own, or a small model",
    )
    add("--exact-head", action="store_true", help="draft heads guess from the whole output matrix, not a rough copy")
    add("--cache-dir", metavar="FOLDER", help="keep the prefix cache, and so the prompts, on the disk for later runs")
    add("--cache-dir-size", metavar="SIZE", help="the most that the folder may hold (default: 20G)")
    add_sampling_arguments(parser)


def reply_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `Model.submit` that the flags stand for."""
    if args.n_predict < -2:  # llama.cpp's -1 and -2 both run until the context is full
        raise InputError(f"-n is {args.n_predict}; expected a count, or -1 for no limit")
    if args.reasoning_budget < -1:
        raise InputError(f"--reasoning-budget is {args.reasoning_budget}; expected a count, or -1 for no limit")
    stops = args.stop and [argument_text(stop, "the text given with --stop") for stop in args.stop]
    options = {"max_tokens": None if args.n_predict < 0 else args.n_predict, "stop": stops}
    schema = None if args.json_schema is None else {"type": "json_schema", "schema": args.json_schema}
    options |= sampling_options(args) | {"ignore_eos": args.ignore_eos, "response_format": schema}
    options |= {"add": control_vectors(args), "grammar": _grammar(args)}
    of_chats = {
        "enable_thinking": False if args.reasoning_budget == 0 else {"on": True, "off": False}.get(args.reasoning),
        "reasoning_effort": args.reasoning_effort,
        "reasoning_budget": None if args.reasoning_budget < 0 else args.reasoning_budget,
        "chat_template_kwargs": args.chat_template_kwargs,
    }
    return options | {name: value for name, value in of_chats.items() if value is not None}


def chat_template(args: argparse.Namespace) -> str | None:
    if args.chat_template_file is None:
        return None
    if not (source := read_text(args.chat_template_file)).strip():
        raise InputError(f"{args.chat_template_file} is empty; expected a Jinja chat template")
    return source


def opening_messages(args: argparse.Namespace) -> list[dict[str, Any]]:
    if args.system_prompt_file is not None:
        return [{"role": "system", "content": read_text(args.system_prompt_file)}]
    if args.system_prompt is not None:
        return [{"role": "system", "content": argument_text(args.system_prompt, "the text given with -sys")}]
    return []


def fills_context(result: Completion | Reply, options: dict[str, Any]) -> bool:
    return result.finish_reason == "length" and result.usage.completion_tokens != options["max_tokens"]


def speeds(timings: Timings) -> str:
    drafts = f", with {timings.accepted_tokens} of {timings.drafted_tokens} drafted tokens kept"
    return f"{timings.decode_per_second:.1f} tokens/s" + drafts * bool(timings.drafted_tokens)


def read_prompt(stream: Stream) -> None:
    """Wait for the prompt to be read, with a progress bar if it is long."""
    total = stream.usage.prompt_tokens
    with progress_bar("prompt", total, "token", show=total > _LONG_PROMPT) as advance:
        stream.wait_for_prompt(advance)


def show(stream: Stream) -> None:
    read_prompt(stream)
    is_reasoning, ends_line = False, False
    for event in stream:
        if event.reasoning:
            is_reasoning = True
            shown = f"\x1b[2m{event.reasoning}\x1b[0m" if sys.stderr.isatty() else event.reasoning
            print(shown, end="", file=sys.stderr, flush=True)
        if event.content:
            if is_reasoning:
                note("\n")
            is_reasoning, ends_line = False, event.content.endswith("\n")
            print(event.content, end="", flush=True)
    if is_reasoning:
        note("")
    if not ends_line:
        print(flush=True)


def _grammar(args: argparse.Namespace) -> str | None:
    if args.grammar is None:
        return None if args.grammar_file is None else read_text(args.grammar_file)
    if args.grammar_file is not None:
        raise InputError("both --grammar and --grammar-file are given; expected one")
    return argument_text(args.grammar, "the text given with --grammar")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(argument_text(text, "it"))
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"found {text!r:.60}; expected a JSON object")
    return value
