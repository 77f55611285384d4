"""`pymoe convert`."""

import argparse
import os

from pymoe.cli.console import note
from pymoe.convert.recipes import RECIPES
from pymoe.sources.paths import DEFAULT_TYPE, Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder, a Hub id or a GGUF file")
    parser.add_argument("-o", "--output", metavar="OUT.gguf", required=True, help="the file to write")
    parser.add_argument(
        "--type", type=str.upper, choices=RECIPES, help=f"how to store weights (default {DEFAULT_TYPE})"
    )
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="threads (default: one for each core)")


def run(args: argparse.Namespace) -> None:
    from pymoe.convert.conversion import convert

    source = Source.parse(args.source, args.type or DEFAULT_TYPE)
    type = args.type or source.type
    name = None if source.is_local else source.place
    convert(source.fetch(progress=True), args.output, type, args.threads, progress=True, name=name)
    note(f"wrote {args.output}: {type}, {os.path.getsize(args.output) / 1e6:,.1f} MB")
