"""`--distributed`: under mpiexec, rank 0 runs the command while the others work for it."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from pymoe.cli.console import note
from pymoe.engine.engine import Engine
from pymoe.errors import InputError
from pymoe.placement.mpi.follower import Follower
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.leader import Leader


def run_distributed(
    command: Callable[[argparse.Namespace], int | None], args: argparse.Namespace, fail: Callable[[str], object]
) -> int | None:
    group = Group(fail)
    if group.rank:
        Follower(group, args.model, own_threads=args.threads is None).follow()
        return 0
    leader = Leader(group)
    try:
        if group.size == 1:
            note("note: there is one rank; start more with `mpiexec -n N pymoe ...`, from the MPI that mpi4py uses")
        if args.threads is None and args.command == "bench":
            args.threads = [group.default_threads]
        args.open_shared = partial(_open, leader, args)
        return command(args)
    finally:
        leader.end()


def _open(
    leader: Leader, args: argparse.Namespace, threads: int | None, overrides: Any, cache_types: tuple[str, str]
) -> Engine:
    if args.memory_budget not in (None, "off") or args.prefer_resident or args.repack:
        raise InputError(
            "--distributed places the experts itself, so --memory-budget, --prefer-resident and --repack do not apply"
        )
    return leader.open(args.model, threads, overrides, cache_types, progress=True)
