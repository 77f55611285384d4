"""`pymoe schedule`: copy a model, with a schedule as its own."""

import argparse

from pymoe.cli.console import note, progress_bar
from pymoe.cli.options import add_model_argument
from pymoe.engine.engine import Engine
from pymoe.engine.schedule_metadata import schedule_metadata
from pymoe.files.writer import rewrite
from pymoe.schedules.syntax import format_counts
from pymoe.sources.paths import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("spec", metavar="SPEC", help="4, or 8,8,4,... or 0-7:8,9-20:4, or a file from `pymoe tune`")
    parser.add_argument("-o", "--output", metavar="OUT.gguf", required=True, help="the file to write; may be the model")
    parser.add_argument("--expert-floor", type=float, metavar="W", help="drop a token's picks whose weight is below W")
    parser.add_argument(
        "--expert-rescale", action="store_true", default=None, help="keep the routed output at its trained size"
    )


def run(args: argparse.Namespace) -> None:
    engine = Engine(resolve(args.model, progress=True))
    schedule = engine.rules.make(args.spec, args.expert_rescale, args.expert_floor)
    metadata = schedule_metadata(engine, schedule)
    with progress_bar("writing", sum(tensor.nbytes for tensor in engine.file.tensors.values()), "B") as advance:
        rewrite(engine.file, args.output, metadata, advance=advance)
    note(f"wrote {args.output} with the schedule {format_counts(schedule, engine.graph.mixtures)}")
