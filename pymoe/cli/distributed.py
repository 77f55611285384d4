"""`--distributed`: under mpiexec, rank 0 runs the command while the others work for it."""

import argparse
from collections.abc import Callable

from pymoe.cli.console import note
from pymoe.placement.mpi.job import join


def run_distributed(
    command: Callable[[argparse.Namespace], int | None], args: argparse.Namespace, fail: Callable[[str], object]
) -> int | None:
    """The other ranks part ways here, and not in `load`, so that they never read the input or open a port."""
    try:
        group = join(args.model, args.threads is None, fail).group
    except SystemExit:
        return 0
    if group.size == 1:
        note("note: there is one rank; start more with `mpiexec -n N pymoe ...`, from the MPI that mpi4py uses")
    if args.threads is None and args.command == "bench":
        args.threads = [group.default_threads]
    return command(args)
