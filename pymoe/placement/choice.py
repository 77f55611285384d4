"""Choosing where a model's experts live, from what the user asked for and the memory that there is."""

import math
from collections.abc import Callable
from numbers import Real

from pymoe import system
from pymoe.engine.step import ExpertPlacement
from pymoe.errors import InputError
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph
from pymoe.placement.disk.division import Footprint, parse_size
from pymoe.placement.mapped import FITTING_SHARE, MappedExperts
from pymoe.placement.repacked import RepackedWeights, weavable

#: The rest of the available memory is for contexts, the tokenizer and other programs.
_AUTOMATIC_SHARE = 0.8
_MOST_MARGIN = 100


def budget_for(footprint: Footprint, memory_budget: int | str | None) -> int | None:
    """Bytes, or None if the file is to be mapped. With no word from the user, a model that fits is mapped."""
    if isinstance(memory_budget, str) and memory_budget.strip().lower() == "off":
        return None
    if memory_budget is not None:
        return parse_size(memory_budget)
    available = system.available_memory()
    fits = footprint.shared_bytes + footprint.expert_bytes < FITTING_SHARE * available
    budget = int(_AUTOMATIC_SHARE * available)
    return None if fits or not footprint.mixtures or budget < footprint.least_budget else budget


def placement_for(
    memory_budget: int | str | None, margin: float, repack: bool = False
) -> Callable[[ModelFile, Graph], ExpertPlacement]:
    if not isinstance(margin, Real) or math.isnan(margin) or not 0 <= margin <= _MOST_MARGIN:
        raise InputError(f"the preference for resident experts is {margin!r:.40}; expected 0 to {_MOST_MARGIN}")
    if repack and str(memory_budget).strip().lower() not in ("none", "off"):
        raise InputError("repacking keeps every weight in memory, so it cannot be combined with a memory budget")

    def place(file: ModelFile, graph: Graph) -> ExpertPlacement:
        if repack and (orders := weavable(graph)):
            return RepackedWeights(orders)
        footprint = Footprint(file, graph)
        if (budget := budget_for(footprint, memory_budget)) is None:
            return MappedExperts(file, graph)
        from pymoe.placement.disk.streaming import StreamedExperts

        return StreamedExperts(file, graph, footprint, footprint.divide(budget), margin)

    return place
