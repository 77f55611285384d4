from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pymoe._kernels import Kernels

SPAN: int
HEAD_LIMIT: int
ROOM_HEAD: int
BLOCK_BYTES: int

#: Space, offset, bytes between tokens, bytes between heads.
_Place: TypeAlias = tuple[str, int, int, int]
#: Ids, first position, how many last tokens are wanted; addresses of policies, pages, and the state before and after.
_Piece: TypeAlias = tuple[Sequence[int], int, int, int, int, int, int]

def span_bytes(shape: tuple[int, int, str, str]) -> int:
    """One head's span in the cache, for the widths and types of its keys and values."""

def state_stride(value_width: int) -> int: ...

class Op:
    def __init__(
        self,
        kind: str,
        options: dict[str, Any],
        matrices: list[tuple[int, ...]],
        layer: int,
        heads: int,
        width: int,
        slots: int,
        tail: bool,
    ) -> None: ...
    def workspace_bytes(self, capacity: int) -> int: ...
    def scratch_bytes(self) -> int: ...
    def place(self, operands: list[_Place], out: _Place, workspace: int) -> None: ...

class Step:
    def __init__(self, pieces: list[_Piece], page_groups: int, output: int, forced: int) -> None: ...
    def address(self) -> int: ...

class Pool:
    threads: int
    def __init__(self, threads: int, cores: int) -> None: ...
    def handles(self) -> list[int]:
        """The pthreads that work beside the caller."""

class Program:
    def __init__(
        self,
        kernels: Kernels,
        stages: list[list[Op]],
        arena: int,
        rooms: int,
        room_bytes: int,
        local_bytes: int,
        threads: int,
    ) -> None: ...
    def address(self) -> int:
        """Of the C structure, for running it in another build of the runtime."""

    def run(self, pool: Pool, step: Step, start: int, stop: int, keep_sums: bool) -> tuple[int, int | None]:
        """Returns the next stage, which may be short of `stop`, and the layer of a router that met NaN or infinity."""

    def take_timings(self) -> list[tuple[int, int, int]]:
        """For each stage since the last call: nanoseconds, those of them on one thread, and barriers."""

def fill_memory(pool: Pool, memory: np.ndarray) -> None: ...
def read_memory(pool: Pool, memory: np.ndarray, streams: int, ahead: int) -> int: ...
