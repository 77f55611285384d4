"""What rounding each matrix costs in KL divergence, measured by rounding some of them coarsely."""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.engine.layout import CacheLayout
from pymoe.engine.runner import Runner
from pymoe.files.model_file import ModelFile
from pymoe.models import assemble
from pymoe.quality.perplexity import measure_runs

_BANDS = 4


def sensitivities(
    fine: Engine,
    coarse: ModelFile,
    names: Collection[str],
    chunks: Sequence[Sequence[int]],
    advance: Callable[[int], object],
) -> dict[str, float]:
    """For each matrix, the divergence that its coarse form alone would cause.

    A run for each would take hours. Each kind of matrix gets one, and so does each band of layers; the two multiply.
    """

    def kind(name: str) -> str:
        return re.sub(r"^blk\.\d+\.", "", name).replace("ffn_gate", "ffn_up")

    def band(name: str) -> int | None:
        layer = re.match(r"blk\.(\d+)\.", name)
        return min(int(layer[1]) * _BANDS // fine.config.layer_count, _BANDS - 1) if layer else None

    def runner(some: Collection[str]) -> Runner:
        logits = assemble(fine.metadata, {**fine.file.tensors, **{name: coarse.tensors[name] for name in some}})
        return Runner(logits, CacheLayout(logits.graph), fine.store)

    groups: dict[str | int, list[str]] = {}
    for name in names:
        for key in (key for key in (kind(name), band(name)) if key is not None):
            groups.setdefault(key, []).append(name)
    runs = [(each, fine.file_schedule) for each in (fine.runner, *map(runner, groups.values()))]
    qualities = measure_runs(runs, chunks, advance)[1:]
    found = {key: max(quality.kl_divergence.value, 1e-6) for key, quality in zip(groups, qualities, strict=True)}
    depth = {name: 1 if (at := band(name)) is None else found[at] / len(groups[at]) for name in names}
    return {
        name: found[kind(name)] * depth[name] / np.sum([depth[other] for other in groups[kind(name)]]) for name in names
    }
