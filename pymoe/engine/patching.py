"""Running a step that stops between stages, to patch intermediate values or to read one expert's output."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from pymoe.engine.program import Program, Step
from pymoe.engine.step import Piece
from pymoe.engine.stretches import Patch
from pymoe.errors import InputError
from pymoe.graph.values import Graph, Mixture, Value

_EXPERT_NAME = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.expert\.(0|[1-9][0-9]{0,8})")
#: Each with the rows of the step that it is for.
_Patches = Sequence[tuple[slice, Patch]]


class Site(NamedTuple):
    """What a tap's name stands for. One expert's output has no place of its own: its `value` is the layer's sum."""

    value: Value
    mixture: Mixture | None = None
    expert: int = -1


def site_of(graph: Graph, name: str) -> Site:
    if name in graph.names:
        return Site(graph.names[name])
    if not (match := _EXPERT_NAME.fullmatch(name)):
        last = max(op.layer or 0 for op in graph.ops)
        raise InputError(
            f"no value is named {name!r:.60}; the model's blocks are 0 to {last}, and it has {kinds_of_names(graph)}"
        )
    layer, expert = map(int, match.groups())
    if not (mixture := graph.mixtures.get(layer)):
        raise InputError(f"{name} names layer {layer}, which has no experts")
    if expert >= mixture.experts:
        raise InputError(f"{name} names expert {expert}; expected 0 to {mixture.experts - 1}")
    return Site(graph.whole(mixture.down), mixture, expert)


def kinds_of_names(graph: Graph) -> str:
    kinds = dict.fromkeys(f"blk.*.{name.split('.', 2)[2]}" if name[:4] == "blk." else name for name in graph.names)
    return ", ".join([*kinds, *["blk.*.expert.N"] * bool(graph.mixtures)])


def run_patched(program: Program, step: Step, pieces: Sequence[Piece], tapped: Iterable[str]) -> dict[str, np.ndarray]:
    """Run all the stages with the pieces' patches. Returns the outputs of the experts among the `tapped` names."""
    graph, outputs, done = program.output.graph, {}, 0
    patches: dict[str, list[tuple[slice, Patch]]] = {name: [] for name in tapped if name not in graph.names}
    for piece, end in zip(pieces, accumulate(len(piece.ids) for piece in pieces), strict=True):
        for patch in piece.patches:
            patches.setdefault(patch.name, []).append((slice(end - len(piece.ids), end), patch))
    sites = {name: site for name in patches if (site := site_of(graph, name)).value.op in program.stage_of}

    def stage_of(name: str) -> int:
        return program.stage_of[sites[name].value.op]

    # A layer's experts go before their sum. The order must not depend on which pieces share the step.
    ordered = sorted(sites, key=lambda name: (stage_of(name), not sites[name].mixture, name))
    for stage, names in groupby(ordered, stage_of):
        program.run(step, done, done := stage + 1)
        with np.errstate(all="ignore"):  # rows whose logits nobody wants may hold anything
            for name in names:
                if sites[name].mixture:
                    outputs[name] = _patch_expert(program, step, sites[name], patches[name])
                else:
                    _apply(patches[name], program.floats(sites[name].value, step.tokens))
    program.run(step, done)
    return outputs


def _apply(patches: _Patches, values: np.ndarray) -> None:
    for rows, patch in patches:
        values[rows] = values[rows] + patch.array if patch.adds else patch.array


def _patch_expert(program: Program, step: Step, site: Site, patches: _Patches) -> np.ndarray:
    """Run the layer's experts again with this one alone, and move the sum by what the patches make of its output.

    Returns that output, before its weight. It is zero for the tokens that do not run the expert.
    """
    assert site.mixture
    counts, ids, weights = routing = program.routing(site.mixture.route, step.tokens)
    total = program.floats(site.value, step.tokens)
    is_its = (ids == site.expert) & (np.arange(ids.shape[1]) < counts[:, None])
    if not (runs := is_its.any(axis=1)).any():
        return np.zeros_like(total)
    weight, one = np.where(is_its, weights, np.float32(0)).sum(axis=1), np.ones(step.tokens, np.float32)
    inside, outside = (weight, one) if site.mixture.glu.options["weights_input"] else (one, weight)
    saved = [array.copy() for array in (*routing, total)]
    counts[:], ids[:, 0], weights[:, 0] = runs, site.expert, inside
    program.run(step, program.stage_of[site.mixture.glu], program.stage_of[site.mixture.down] + 1)
    output = total.copy()
    counts[:], ids[:], weights[:], total[:] = saved
    _apply(patches, patched := output.copy())
    patched[~runs] = 0
    total[runs] += (outside[:, None, None] * (patched - output))[runs]
    return patched
