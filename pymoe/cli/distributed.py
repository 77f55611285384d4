"""`--distributed`: under mpiexec, rank 0 runs the command while the others work for it."""

import argparse
from collections.abc import Callable
from typing import Any

from pymoe.cli.console import note
from pymoe.placement.choice import Placement
from pymoe.placement.mpi.job import join
from pymoe.sources.paths import resolve


def run_distributed(
    command: Callable[[argparse.Namespace], int | None], args: argparse.Namespace, fail: Callable[[str], object]
) -> int | None:
    """The other ranks part ways here, and not in `load`, so that they never read the input or open a port."""
    try:
        group = (leader := join(args.model, args.threads is None, fail)).group
    except SystemExit:
        return 0
    if group.size == 1:
        note("note: there is one rank; start more with `mpiexec -n N pymoe ...`, from the MPI that mpi4py uses")
    if args.threads is None and args.command == "bench":
        args.threads = [group.default_threads]

    def open_shared(threads: int | None, overrides: dict[str, object], cache_types: tuple[str, str]) -> object:
        placement, path = Placement(args.memory_budget, args.prefer_resident, args.repack), resolve(args.model, True)

        def settle(engine: Any, shares: Any, processes: int) -> None:
            placement.apply(engine, shares=shares, processes=processes)

        return leader.open(str(args.model), path, threads, overrides, cache_types, placement, settle)[0]

    args.open_shared = open_shared
    return command(args)
