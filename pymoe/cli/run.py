"""`pymoe run`: answer one prompt. The answer goes to stdout as it forms; reasoning and speeds go to stderr."""

import argparse
import sys
import time
from collections.abc import Iterator

from pymoe.cli.console import add_text_arguments, note, print_json, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, hint_at_rescaling, open_model
from pymoe.engine.generation import Generation
from pymoe.engine.sampler import Sampling
from pymoe.errors import InputError
from pymoe.text.replies import ReplyParser
from pymoe.text.replies.reply import Delta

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True)
    add_text_arguments(parser)
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    parser.add_argument("--json", action="store_true", help="print the text, its tokens and the speeds as JSON")
    add_reply_arguments(parser)
    add_running_arguments(parser)


def add_reply_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `chat` has too."""
    parser.add_argument(
        "-n", "--n-predict", "--predict", type=int, default=-1, metavar="N", help="the most tokens (default: no limit)"
    )
    parser.add_argument("-sys", "--system-prompt", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--reasoning", choices=("on", "off", "auto"), default="auto", help="whether to think first, where a model can"
    )
    parser.add_argument(
        "-r", "--reverse-prompt", "--stop", dest="stop", action="append", metavar="TEXT", help="stop here; repeatable"
    )
    sampling = parser.add_argument_group("sampling", "The defaults are the file's, or else llama.cpp's.")
    for name, (flags, kind, what) in SAMPLING_FLAGS.items():
        sampling.add_argument(*flags, dest=name, type=kind, metavar="N" if kind is int else "X", help=what)


def run(args: argparse.Namespace) -> None:
    text = text_argument(args)
    if args.raw and (args.system_prompt is not None or args.reasoning != "auto"):
        raise InputError("--system-prompt and --reasoning need the chat template, which --raw leaves out")
    most = token_limit(args)
    model = open_model(args, hint=False)
    engine = model._engine()
    sampling = Sampling.from_file(engine.metadata, **{name: getattr(args, name) for name in SAMPLING_FLAGS})
    if args.raw:
        ids, parser = model.tokenize(text), None
    else:
        system = [] if args.system_prompt is None else [{"role": "system", "content": args.system_prompt}]
        thinking = {"on": True, "off": False}.get(args.reasoning)
        prompt = engine.template.render([*system, {"role": "user", "content": text}], enable_thinking=thinking)
        ids, parser = prompt.ids, engine.template.reply_parser(prompt)
    generation = Generation(engine.tokenizer, ids, sampling, model.ctx_size, most, args.stop, special=not args.raw)
    hint_at_rescaling(model)

    clock = _Clock()
    deltas = parsed(clock.watch(generation.run(engine.runner, engine.runner.context(model.schedule))), parser)
    if args.json:
        whole = list(deltas)
        print_json(
            {
                "text": "".join(delta.content for delta in whole),
                "reasoning": "".join(delta.reasoning for delta in whole),
                "tokens": generation.tokens,
                "prompt_tokens": generation.prompt,
                "finish_reason": generation.finish_reason,
                "schedule": model.schedule,
                "prompt_seconds": clock.prompt_seconds,
                "decode_seconds": clock.decode_seconds,
            }
        )
    else:
        show(deltas)
    if clock.steps:
        note(clock.summary(len(ids)))
    if generation.finish_reason == "length" and len(generation.tokens) != most:
        note(f"stopped because the context of {model.ctx_size} tokens is full")


def token_limit(args: argparse.Namespace) -> int | None:
    if args.n_predict < -2:  # llama.cpp's -1 and -2 both run until the context is full
        raise InputError(f"-n is {args.n_predict}; expected a count, or -1 for no limit")
    return None if args.n_predict < 0 else args.n_predict


def parsed(pieces: Iterator[str], parser: ReplyParser | None) -> Iterator[Delta]:
    for piece in pieces:
        yield from parser.push(piece) if parser else [Delta(content=piece)]
    if parser:
        yield from parser.finish()


def show(deltas: Iterator[Delta]) -> None:
    is_reasoning, ends_line = False, False
    for delta in deltas:
        if delta.reasoning:
            is_reasoning = True
            shown = f"\x1b[2m{delta.reasoning}\x1b[0m" if sys.stderr.isatty() else delta.reasoning
            print(shown, end="", file=sys.stderr, flush=True)
        elif delta.content:
            if is_reasoning:
                note("\n")
            is_reasoning, ends_line = False, delta.content.endswith("\n")
            print(delta.content, end="", flush=True)
    if is_reasoning:
        note("")
    if not ends_line:
        print(flush=True)


class _Clock:
    """Times the steps of a generation, and not what is done with their text. The first step is the prompt's."""

    def __init__(self) -> None:
        self.steps, self.prompt_seconds, self.decode_seconds = 0, 0.0, 0.0

    def watch(self, pieces: Iterator[str]) -> Iterator[str]:
        start = time.perf_counter()
        for piece in pieces:
            if self.steps:
                self.decode_seconds += time.perf_counter() - start
            else:
                self.prompt_seconds = time.perf_counter() - start
            self.steps += 1
            yield piece
            start = time.perf_counter()

    def summary(self, prompt_tokens: int) -> str:
        parts = ("prompt", prompt_tokens, self.prompt_seconds), ("decode", self.steps - 1, self.decode_seconds)
        return "; ".join(
            f"{name}: {count} at {count / seconds:.1f} tokens/s" for name, count, seconds in parts if count
        )
