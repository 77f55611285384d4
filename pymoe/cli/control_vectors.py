"""llama.cpp's flags for control vectors, which steer a model by adding to its residual stream."""

import argparse
import math

import numpy as np

from pymoe.errors import InputError
from pymoe.files.control_vector import read_control_vector


def add_control_vector_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "control vectors", "Several add up: repeat a flag, or list with commas."
    ).add_argument
    for flag, parse, metavar, what in (
        ("--control-vector", _plain, "FILE", "add this file's directions to the residual stream"),
        ("--control-vector-scaled", _scaled, "FILE:X", "the same, times X"),
    ):
        add(flag, dest="control_vectors", type=parse, action="extend", default=[], metavar=metavar, help=what)
    add("--control-vector-layer-range", type=int, nargs=2, metavar=("FIRST", "LAST"), help="only after these blocks")


def control_vectors(args: argparse.Namespace) -> dict[str, np.ndarray] | None:
    """The sum of the files that the flags name, for `add`."""
    total: dict[str, np.ndarray] = {}
    for path, scale in args.control_vectors:
        for name, direction in read_control_vector(path, scale).items():
            if name in total and total[name].shape != direction.shape:
                raise InputError(f"{path} has a width of {len(direction)}, but an earlier file has {len(total[name])}")
            total[name] = total.get(name, 0) + direction
    if args.control_vector_layer_range is None:
        return total or None
    first, last = args.control_vector_layer_range
    last = last if last > 0 else math.inf  # as in llama.cpp
    if not (kept := {name: total[name] for name in total if first <= int(name.split(".")[1]) <= last}):
        raise InputError("--control-vector-layer-range takes in no direction of any --control-vector")
    return kept


def _plain(text: str) -> list[tuple[str, float]]:
    return [(path, 1.0) for path in text.split(",")]


def _scaled(text: str) -> list[tuple[str, float]]:
    try:
        return [(path, float(scale)) for path, scale in (item.rsplit(":", 1) for item in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"found {text!r:.60}; expected FILE:SCALE, as in calm.gguf:0.5") from None
