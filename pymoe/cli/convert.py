"""`pymoe convert`."""

import argparse
import os
from dataclasses import asdict
from typing import Any

from pymoe.cli.charts import add_chart_argument, check_chart
from pymoe.cli.console import note, print_json, text_argument
from pymoe.convert.recipes import RECIPES
from pymoe.errors import InputError
from pymoe.files.sizes import parse_size
from pymoe.sources.names import DEFAULT_TYPE
from pymoe.sources.paths import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint folder, a Hub id or a GGUF file")
    parser.add_argument("-o", "--output", metavar="OUT.gguf", required=True, help="the file to write")
    parser.add_argument(
        "--type", type=str.upper, choices=RECIPES, help=f"how to store weights (default {DEFAULT_TYPE})"
    )
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="threads (default: one for each core)")
    parser.add_argument("--mmproj", dest="is_encoder", action="store_true", help="write the vision encoder instead")
    add = parser.add_argument_group("rounding by importance", "Slower, and better for the same size.").add_argument
    add("-f", "--file", metavar="TEXT", help="a file of calibration text, or - for standard input")
    add("--calibrate", action="store_true", help="use the built-in calibration text")
    add("--imatrix", metavar="FILE", help="round by this importance matrix from llama.cpp; a text then only measures")
    add = (
        parser.add_argument_group("budgets", "Each chooses the formats, and calibrates.")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--bytes-per-token", metavar="N", help="the weights that a token reads, such as 200M; also chooses a schedule")
    add("--size", metavar="N", help="the file's size, such as 12G")
    add("--max-kl", type=float, metavar="X", help="the fewest bytes a token within this divergence; also a schedule")
    add_chart_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the size, and what calibration measured, as JSON")
    parser.set_defaults(prompt=None)


def run(args: argparse.Namespace) -> None:
    from pymoe.convert.conversion import Conversion
    from pymoe.convert.imatrix import ImportanceFile
    from pymoe.vision.conversion import convert_encoder, encoder_type

    sizes = {
        name: None if (text := getattr(args, name)) is None else parse_size(text, f"--{name.replace('_', '-')}")
        for name in ("bytes_per_token", "size")
    }
    has_goal = args.max_kl is not None or any(sizes.values())
    if has_goal and args.type:
        raise InputError("a budget chooses the formats itself; leave out --type")
    if args.chart is not None and not has_goal:
        raise InputError("--chart draws the choices of a budget; give --bytes-per-token, --size or --max-kl")
    check_chart(args)
    text, source = None if args.file is None else text_argument(args), Source.parse(args.source, args.type)
    calibrates = has_goal or args.calibrate or text is not None
    if args.is_encoder and (calibrates or args.imatrix):
        raise InputError("a vision encoder is rounded plainly; leave out the flags for importance and budgets")
    path, name = source.fetch(progress=True), None if source.is_local else source.place
    type = args.type or source.type_for(path)
    if args.is_encoder:
        convert_encoder(path, args.output, type := encoder_type(type))
    else:
        conversion = Conversion(path, type, args.threads, progress=True, name=name)
        if not calibrates:
            importance = None if args.imatrix is None else ImportanceFile(args.imatrix, conversion.weights)
            conversion.write(args.output, importance)
    if not calibrates:
        note(f"wrote {args.output}: {type}, {os.path.getsize(args.output) / 1e6:,.1f} MB")
        if args.json:
            print_json({"size": os.path.getsize(args.output)})
        return
    from pymoe.quality.compression.compress import Goal, compress

    made = compress(conversion, args.output, Goal(**sizes, max_kl=args.max_kl), text, args.imatrix)
    note(
        f"wrote {args.output}: {made.size / 1e6:,.1f} MB, of which a token reads {made.bytes_per_token / 1e6:,.1f} MB\n"
        f"on held-out text, against Q8_0: KL divergence {made.kl_divergence:.4f}, top-1 {made.top1_agreement:.1%}"
    )
    if args.chart:
        _draw(args.chart, made, by_size=args.size is not None)
    if args.json:
        print_json(asdict(made))


def _draw(path: str, made: Any, by_size: bool) -> None:
    from pymoe.quality.chart import write_chart

    point = (made.size if by_size else made.bytes_per_token) / 1e6, made.kl_divergence
    cost, expected = "MB in the file" if by_size else "MB read for a token", [(x / 1e6, y) for x, y in made.frontier]
    write_chart(path, {"": {"this file, on held-out text": [point]}}, expected, cost, "Q8_0")
    note(f"drew the chart in {path}")
