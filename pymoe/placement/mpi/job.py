"""This process's part in an MPI job. There is one job for each process, as there is one MPI world."""

import atexit
import os
import sys
from collections.abc import Callable

from pymoe.placement.mpi.follower import Follower
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.leader import Leader

_leaders: list[Leader] = []


def join(
    source: str | os.PathLike[str], own_threads: bool, last_words: Callable[[str], object] | None = None
) -> Leader:
    """Returns on rank 0 alone. The other ranks work for it until it exits, and then raise `SystemExit`.

    `source` is this rank's copy of the first model. With `own_threads`, rank 0's number of threads does not apply here.
    `last_words` shows the message of a failure that ends the whole job.
    """
    if not _leaders:
        group = Group(last_words or _write)
        if group.rank:
            Follower(group, source, own_threads).follow()
            raise SystemExit
        _leaders.append(Leader(group))
        atexit.register(_leaders[0].end)
    return _leaders[0]


def _write(message: str) -> None:
    print(f"pymoe: error: {message}", file=sys.stderr, flush=True)
