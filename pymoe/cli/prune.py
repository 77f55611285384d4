"""`pymoe prune`: copy a model without the experts that a text needs least."""

import argparse
import os

from pymoe.cli.console import add_text_arguments, note, print_json, progress_bar, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model
from pymoe.errors import InputError
from pymoe.files.writer import check_output
from pymoe.search.calibration import spread
from pymoe.search.prune import check_prunable, importance, most_important, write_pruned
from pymoe.search.quality import text_chunks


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
    if args.chunks < 1 and args.chunks != -1:
        raise InputError(f"the number of chunks is {args.chunks}; expected at least 1, or -1 for all")
    text = text_argument(args)
    with open_model(args, ctx_size=None) as model:
        engine = model._engine()
        check_prunable(engine, args.keep)
        check_output(engine.file, args.output)
        chunks = text_chunks(engine.tokenizer, text, args.ctx_size)
        chunks = chunks if args.chunks == -1 else spread(chunks, args.chunks)
        with progress_bar("ranking experts", len(chunks), "chunk") as advance:
            worth = importance(engine.runner, chunks, model.schedule, advance)
        kept = {layer: most_important(m, worth[layer], args.keep) for layer, m in engine.graph.mixtures.items()}
        write_pruned(engine, kept, args.output)
    tokens, size = sum(map(len, chunks)), os.path.getsize(args.output)
    note(f"wrote {args.output}: {args.keep} experts a layer, ranked on {tokens:,} tokens, {size / 1e6:,.1f} MB")
    if args.json:
        dropped = {layer: sorted(set(range(len(worth[layer]))) - set(ids)) for layer, ids in kept.items()}
        print_json({"kept": kept, "dropped": dropped, "importance": worth, "tokens": tokens, "bytes": size})
