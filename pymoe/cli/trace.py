"""`pymoe trace`: record which experts each token runs."""

import argparse

from pymoe.cli.companions import add_companion_arguments, add_image_argument, question
from pymoe.cli.console import add_text_arguments, note, text_argument
from pymoe.cli.options import (
    add_model_argument,
    add_prompt_schedule_argument,
    add_running_arguments,
    open_model,
    routing_of,
)
from pymoe.files.atomic import write_whole
from pymoe.tracing.files import writer_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_text_arguments(parser, "the text")
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="an .html report, or .json, .npz or .csv data"
    )
    parser.add_argument(
        "-n", "--n-predict", type=int, default=0, metavar="N", help="also generate up to N tokens, greedily"
    )
    parser.add_argument("--chat", action="store_true", help="put the text in the chat template, as a user's message")
    add_image_argument(parser)
    add_prompt_schedule_argument(parser)
    add_companion_arguments(parser)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    write, text = writer_for(args.output), text_argument(args)
    with open_model(args) as model, write_whole(args.output) as file:
        prompt = [question(text, args.image)] if args.chat or args.image else text
        trace = model.trace(prompt, max_tokens=args.n_predict, temperature=0)
        write(trace, file)
        routing = routing_of(model)
    note(f"wrote {args.output}: {len(trace.tokens)} tokens, {len(trace.experts)} layers; experts: {routing}")
