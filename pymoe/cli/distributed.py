"""`--distributed`: under mpiexec, rank 0 runs the command while the others work for it."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from pymoe.cli.console import note
from pymoe.errors import InputError
from pymoe.model import Model
from pymoe.parallel.follower import Follower
from pymoe.parallel.group import Group
from pymoe.parallel.leader import Leader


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
        args.load = partial(_load, leader)
        return command(args)
    finally:
        leader.end()


def _load(leader: Leader, source: str, **arguments: Any) -> Model:
    """Takes the arguments of `pymoe.load`."""
    if arguments["memory_budget"] not in (None, "off") or arguments["prefer_resident"]:
        raise InputError(
            "--distributed keeps every expert in memory, so --memory-budget and --prefer-resident do not apply"
        )
    cache_types = arguments["cache_type_k"], arguments["cache_type_v"]
    engine = leader.open(source, arguments["threads"], arguments["override_kv"], cache_types, arguments["progress"])
    return Model(engine, arguments["expert_layers"], arguments["ctx_size"])
