"""What the commands that generate share: their flags, and showing a reply as it forms."""

import argparse
import json
import sys
from typing import Any

from pymoe.cli.console import note, progress_bar
from pymoe.errors import InputError
from pymoe.files.text import read_text
from pymoe.generation.drafts.sources import MODES
from pymoe.generation.stream import Stream
from pymoe.results import Completion, Reply, Timings

_LONG_PROMPT = 512
#: By the name of the setting: its flags, as llama.cpp spells them, its type and what it does.
SAMPLING_FLAGS: dict[str, tuple[tuple[str, ...], type, str]] = {
    "temperature": (("--temp", "--temperature"), float, "0 always takes the likeliest token"),
    "top_k": (("--top-k",), int, "keep this many tokens, or all with 0"),
    "top_p": (("--top-p",), float, "keep the tokens that make up this much probability"),
    "min_p": (("--min-p",), float, "drop tokens below this share of the likeliest"),
    "repeat_penalty": (("--repeat-penalty",), float, "divide the logits of recent tokens by this"),
    "repeat_last_n": (("--repeat-last-n",), int, "how many tokens count as recent, or all with -1"),
    "presence_penalty": (("--presence-penalty",), float, "lower the logits of recent tokens by this"),
    "frequency_penalty": (("--frequency-penalty",), float, "and by this for each time they occur"),
    "seed": (("-s", "--seed"), int, "the same seed gives the same text"),
}


def add_reply_arguments(parser: argparse.ArgumentParser, has_prompt: bool = True) -> None:
    add = parser.add_argument_group("replies", None if has_prompt else "For requests that do not say.").add_argument
    add("-n", "--n-predict", "--predict", type=int, default=-1, metavar="N", help="the most tokens (default: no limit)")
    if has_prompt:
        add("-sys", "--system-prompt", metavar="TEXT", help="a system message")
        add("-sysf", "--system-prompt-file", metavar="FILE", help="a file that holds it")
    add("-r", "--reverse-prompt", "--stop", dest="stop", action="append", metavar="TEXT", help="stop here; repeatable")
    add("--ignore-eos", action="store_true", default=None, help="never sample a token that ends the reply")
    add("-j", "--json-schema", type=_json_object, metavar="JSON", help="hold the answer to this schema")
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
    add = parser.add_argument_group("speed", "Drafts never change a reply.").add_argument
    add("--draft", choices=MODES, default="auto", help="where guesses of the next tokens come from (default: auto)")
    add("-md", "--model-draft", metavar="MODEL", help="a draft head in a file of its own, or a small model")
    add("--exact-head", action="store_true", help="multiply by the whole output matrix in every step")
    sampling = parser.add_argument_group("sampling", "The defaults are the file's, or else llama.cpp's.")
    for name, (flags, kind, what) in SAMPLING_FLAGS.items():
        sampling.add_argument(*flags, dest=name, type=kind, metavar="N" if kind is int else "X", help=what)


def reply_options(args: argparse.Namespace) -> dict[str, Any]:
    """For `Model.submit`."""
    if args.n_predict < -2:  # llama.cpp's -1 and -2 both run until the context is full
        raise InputError(f"-n is {args.n_predict}; expected a count, or -1 for no limit")
    options = {"max_tokens": None if args.n_predict < 0 else args.n_predict, "stop": args.stop}
    schema = None if args.json_schema is None else {"type": "json_schema", "schema": args.json_schema}
    options |= {name: getattr(args, name) for name in (*SAMPLING_FLAGS, "ignore_eos")} | {"response_format": schema}
    of_chats = {
        "enable_thinking": False if args.reasoning_budget == 0 else {"on": True, "off": False}.get(args.reasoning),
        "reasoning_effort": args.reasoning_effort,
        "reasoning_budget": None if args.reasoning_budget < 0 else args.reasoning_budget,
        "chat_template_kwargs": args.chat_template_kwargs,
    }
    return options | {name: value for name, value in of_chats.items() if value is not None}


def chat_template(args: argparse.Namespace) -> str | None:
    return None if args.chat_template_file is None else read_text(args.chat_template_file)


def opening_messages(args: argparse.Namespace) -> list[dict[str, Any]]:
    system = args.system_prompt if args.system_prompt_file is None else read_text(args.system_prompt_file)
    return [] if system is None else [{"role": "system", "content": system}]


def fills_context(result: Completion | Reply, options: dict[str, Any]) -> bool:
    return result.finish_reason == "length" and result.usage.completion_tokens != options["max_tokens"]


def speeds(timings: Timings) -> str:
    drafts = f", with {timings.accepted_tokens} of {timings.drafted_tokens} drafted tokens kept"
    return f"{timings.decode_per_second:.1f} tokens/s" + drafts * bool(timings.drafted_tokens)


def read_prompt(stream: Stream) -> None:
    """With a progress bar, if it is long."""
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


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f"found {text!r:.60}; expected a JSON object")
