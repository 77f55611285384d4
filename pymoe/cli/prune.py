"""`pymoe prune`: copy a model without the experts that a text needs least."""

import argparse
import os

from pymoe.cli.console import add_text_arguments, note, print_json, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_text_arguments(parser, "text of the kind that the copy will meet")
    parser.add_argument("--keep", type=int, metavar="N", required=True, help="the experts to keep in each layer")
    parser.add_argument("-o", "--output", metavar="OUT.gguf", required=True, help="the file to write")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    parser.add_argument(
        "--chunks", type=int, default=32, metavar="N", help="the most chunks to use, or -1 for all (default: 32)"
    )
    parser.add_argument("--json", action="store_true", help="print the experts kept and dropped as JSON")
    add_running_arguments(parser, skip=("-c",))


def run(args: argparse.Namespace) -> None:
    text, most = text_argument(args), None if args.chunks == -1 else args.chunks
    with open_model(args, ctx_size=None) as model:
        pruning = model.prune(text, args.keep, args.output, ctx_size=args.ctx_size, chunks=most, progress=True)
    size = os.path.getsize(args.output)
    note(f"wrote {args.output}: {args.keep} experts a layer, ranked on {pruning.tokens:,} tokens, {size / 1e6:,.1f} MB")
    if args.json:
        print_json(pruning._asdict() | {"bytes": size})
