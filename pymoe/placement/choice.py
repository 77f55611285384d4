"""Choosing each matrix's layout and home, from what the user asked for and the memory that there is."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Literal

from pymoe import system
from pymoe.engine.engine import Engine
from pymoe.engine.store import ExpertReads, Store, Weights
from pymoe.errors import InputError
from pymoe.files.sizes import format_size, parse_size
from pymoe.graph.matrix import Matrix
from pymoe.placement.background import Background
from pymoe.placement.copies import Copier, packed_bytes
from pymoe.placement.disk.division import Footprint
from pymoe.placement.disk.fetching import keep_on_disk
from pymoe.placement.weights import Files, stored_bytes

#: Weights fit if they take less than this share of the available memory.
FITTING_SHARE = 0.9
#: The rest of the available memory is for contexts, the tokenizer and other programs.
_AUTOMATIC_BUDGET_SHARE = 0.8
#: The system cannot take private memory back as it can a file's pages, so packing unasked leaves more to spare.
_AUTOMATIC_PACKING_SHARE = 0.7
#: A smaller model is not packed unasked: its steps are mostly not products.
LEAST_PACKED_BYTES = 32 << 20
_MOST_MARGIN = 100


def budget_for(footprint: Footprint, memory_budget: int | str | None, available: int | None = None) -> int | None:
    """Bytes, or None if all weights are to be in memory. With no word from the user, they are if they fit."""
    if isinstance(memory_budget, str) and memory_budget.strip().lower() == "off":
        return None
    if memory_budget is not None:
        return parse_size(memory_budget, "the memory budget")
    available = system.available_memory() if available is None else available
    budget = int(_AUTOMATIC_BUDGET_SHARE * available)
    fits = footprint.weight_bytes < FITTING_SHARE * available
    return None if fits or not footprint.layers or budget < footprint.least_budget else budget


@dataclass(frozen=True)
class Placement:
    """What the user asked for, by the names of `load`."""

    memory_budget: int | str | None = None
    prefer_resident: float = 0
    repack: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        margin = self.prefer_resident
        if not isinstance(margin, Real) or math.isnan(margin) or not 0 <= margin <= _MOST_MARGIN:
            raise InputError(f"the preference for resident experts is {margin!r:.40}; expected 0 to {_MOST_MARGIN}")
        if self.repack not in (True, False, "auto"):
            raise InputError(f"repack is {self.repack!r:.40}; expected True, False or 'auto'")

    def has_room(self, engine: Engine, drafters: Sequence[Weights]) -> bool:
        """Whether the budget, if one was given, can hold drafters' weights beside the model's."""
        if self.memory_budget is None:
            return True
        footprint = Footprint(engine.file, engine.graph, drafters)
        return (budget := budget_for(footprint, self.memory_budget)) is None or budget >= footprint.least_budget

    def apply(
        self,
        engine: Engine,
        drafters: Sequence[Weights] = (),
        chores: Iterator[None] | None = None,
        shares: Collection[Matrix] = (),
        processes: int = 1,
    ) -> None:
        """Move a model's weights, and its drafters', to their homes. Nothing may have run yet.

        `chores` are further work for the background, which a budget has no memory for. `shares` are an MPI rank's
        parts of matrices. That many `processes` on this machine are loading at the same time.
        """
        footprint, available = Footprint(engine.file, engine.graph, drafters), system.available_memory() // processes
        if (budget := budget_for(footprint, self.memory_budget, available)) is None:
            self._in_memory(engine.store, footprint, available, chores, shares)
        else:
            self._under_budget(engine, footprint, budget)

    def _under_budget(self, engine: Engine, footprint: Footprint, budget: int) -> None:
        """Dense weights are copied: the system could drop mapped pages, and then every token would read them again."""
        store, files = engine.store, Files(footprint, direct=True)
        # What a larger layout takes, the cache of experts loses.
        growth = self._packing(store, footprint.dense, (budget - footprint.least_budget) // 20)
        division = footprint.divide(budget - max(sum(growth.values()), 0))
        keep_on_disk(engine, footprint, files, division, ExpertReads(budget), self.prefer_resident)
        Copier(store, {matrix: matrix in growth for matrix in footprint.dense}, files).copy_all()
        store.weight_bytes = budget

    def _in_memory(
        self,
        store: Store,
        footprint: Footprint,
        available: int,
        chores: Iterator[None] | None,
        shares: Collection[Matrix],
    ) -> None:
        size, is_asked = footprint.weight_bytes, self.repack != "auto"
        room = int((FITTING_SHARE if is_asked else _AUTOMATIC_PACKING_SHARE) * available) - size
        growth = self._packing(store, footprint.multiplied, room) if is_asked or size >= LEAST_PACKED_BYTES else {}
        if room < 0 and is_asked and growth:
            raise InputError(f"repacking takes {format_size(size)}, but only {format_size(available)} is available")
        growth = growth if room >= 0 else {}
        store.weight_bytes = size + sum(growth.values())

        # A share is read, since a fault in the map would bring in the other ranks' neighbouring bytes too.
        if own := {matrix: matrix in growth for matrix in footprint.multiplied if matrix in shares}:
            if (needed := sum(map(stored_bytes, own))) > available:
                raise InputError(
                    f"a rank's share is {format_size(needed)}, but only {format_size(available)} is available; "
                    "use more machines, or a memory budget"
                )
            Copier(store, own, Files(footprint, direct=False)).copy_all()
        packer = Copier(store, {matrix: True for matrix in growth if matrix not in own})
        if is_now := is_asked or bool(own):
            packer.copy_all()
        elif growth:
            chores = chain(_while_it_fits(packer), chores or ())

        names = {m.name for m in footprint.multiplied if m not in own and not (is_now and m in growth)}
        names.add("token_embd.weight")  # or each new token might wait for the disk
        tensors = [tensor for file in footprint.files for tensor in file.tensors.values() if tensor.name in names]
        mapped = [tensor.data.reshape(-1) for tensor in tensors] if size < FITTING_SHARE * available else []
        for part in mapped:
            system.prefer_huge_pages(part)
        store.loader = Background(store, mapped, chores)

    def _packing(self, store: Store, matrices: Sequence[Matrix], room: int) -> dict[Matrix, int]:
        """The matrices to pack, and the bytes by which each grows. Those that grow get the `room` in turn."""
        found = {}
        for matrix in matrices if self.repack else ():
            size = packed_bytes(matrix, store.kernels)
            if size and (growth := size - stored_bytes(matrix)) <= max(room, 0):
                found[matrix], room = growth, room - growth
        return found


def _while_it_fits(packer: Copier) -> Iterator[None]:
    """Other programs may take the memory meanwhile, such as more processes that pack the same model."""
    checked = math.inf
    for _ in packer.rounds():
        if (left := packer.bytes_left) < 0.95 * checked:
            checked = left
            if left > _AUTOMATIC_PACKING_SHARE * system.available_memory():
                return
        yield
