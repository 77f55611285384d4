"""`pymoe schedule`: copy a model, with a schedule as its own."""

import argparse

from pymoe.cli.console import note, progress_bar
from pymoe.cli.options import add_model_argument, add_prompt_schedule_argument, add_rule_arguments, chosen_schedule
from pymoe.engine.engine import Engine
from pymoe.engine.schedule_metadata import schedule_metadata
from pymoe.files.writer import rewrite
from pymoe.schedules.syntax import describe_schedule
from pymoe.sources.paths import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "expert_layers", metavar="SPEC", help="4, or 8,8,4,... or 0-7:8,9-20:4, or a file from `pymoe tune`"
    )
    parser.add_argument("-o", "--output", metavar="OUT.gguf", required=True, help="the file to write; may be the model")
    add_rule_arguments(parser)
    add_prompt_schedule_argument(parser)


def run(args: argparse.Namespace) -> None:
    engine = Engine(resolve(args.model, progress=True))
    schedule = chosen_schedule(args, engine)
    metadata = schedule_metadata(engine, schedule)
    with progress_bar("writing", sum(tensor.nbytes for tensor in engine.file.tensors.values()), "B") as advance:
        rewrite(engine.file, args.output, metadata, advance=advance)
    note(f"wrote {args.output} with the schedule {describe_schedule(schedule, engine.graph.mixtures)}")
