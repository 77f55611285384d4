"""`pymoe graph`: draw one layer of a model."""

import argparse
import shutil
import subprocess
from pathlib import Path

from pymoe.cli.console import note
from pymoe.cli.options import add_model_argument, add_running_arguments, chosen_schedule, open_engine
from pymoe.errors import InputError, PymoeError
from pymoe.files.atomic import write_whole
from pymoe.graph.draw import draw_layer

_NOT_DRAWN = ("threads", "ctx_size", "memory_budget", "prefer_resident", "repack", "cache_type_k", "cache_type_v")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--layer", type=int, metavar="N", help="the block to draw (default: the first with experts)")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a .dot file, or .svg (needs Graphviz)")
    add_running_arguments(parser)
    parser.set_defaults(usual={name: parser.get_default(name) for name in _NOT_DRAWN})


def run(args: argparse.Namespace) -> None:
    for name in _NOT_DRAWN:
        if getattr(args, name) != args.usual[name]:
            raise InputError(f"--{name.replace('_', '-')} changes nothing in a drawing; leave it out")
    suffix = Path(args.output).suffix.lower()
    if suffix not in (".dot", ".svg"):
        raise InputError(f"cannot tell how to write a graph to {args.output}; expected a name ending in .dot or .svg")
    if suffix == ".svg" and not shutil.which("dot"):
        raise PymoeError(
            "writing SVG needs Graphviz's `dot`: install it (`apt install graphviz`, `brew install graphviz`), "
            "or write a .dot file"
        )
    engine = open_engine(args)
    schedule, layer = (
        chosen_schedule(args, engine),
        min(engine.graph.mixtures, default=0) if args.layer is None else args.layer,
    )
    if not 0 <= layer < len(schedule):
        raise InputError(f"the model has no layer {layer}; expected 0 to {len(schedule) - 1}")
    title = f"{engine.identity['name']:.100} ({engine.config.architecture}), layer {layer}"
    if schedule != engine.file_schedule and layer in engine.graph.mixtures:
        floor = f", floor {schedule.floors[layer]:g}" if layer in schedule.floors else ""
        title += f"; {'rescaled' if schedule.rescale else 'plain top-k'}{floor}"
    drawing = draw_layer(engine.graph, layer, schedule[layer], title).encode()
    with write_whole(args.output) as file:
        file.write(_svg(drawing) if suffix == ".svg" else drawing)
    note(f"wrote {args.output}: layer {layer}")


def _svg(drawing: bytes) -> bytes:
    done = subprocess.run(["dot", "-Tsvg"], input=drawing, capture_output=True, check=False)
    if done.returncode:
        raise PymoeError(f"Graphviz failed with status {done.returncode}: {done.stderr.decode(errors='replace'):.200}")
    return done.stdout
