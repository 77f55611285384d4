"""`--chart`, for the commands that trade quality against cost."""

import argparse
import os
from importlib.util import find_spec

from pymoe.errors import InputError, PymoeError
from pymoe.files.atomic import check_writable


def add_chart_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chart", metavar="OUT.svg", help="also draw quality against cost; needs matplotlib")


def check_chart(args: argparse.Namespace) -> None:
    """Refuse a chart that could not be drawn, before minutes of work and not after."""
    if args.chart is None:
        return
    is_output = hasattr(args, "output") and os.path.realpath(args.chart) == os.path.realpath(args.output)
    if is_output or not args.chart.lower().endswith(".svg"):
        raise InputError(f"--chart is {args.chart}; expected a name that ends in .svg, other than that of -o")
    if not find_spec("matplotlib"):
        raise PymoeError("--chart needs matplotlib, which the extra `plot` installs")
    check_writable(args.chart)
