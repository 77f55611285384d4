"""Finding the experts that a text needs least, and writing a model without them."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.engine.runner import Runner
from pymoe.engine.step import Taps
from pymoe.errors import InputError, ModelError
from pymoe.files.atomic import refuse_replacing
from pymoe.files.model_file import Tensor
from pymoe.files.writer import PendingTensor, write_gguf
from pymoe.graph.values import Mixture
from pymoe.models import ARCHITECTURES
from pymoe.progress import progress_bar
from pymoe.quality.calibration import spread
from pymoe.quality.perplexity import text_chunks
from pymoe.quality.replay import pick_outputs
from pymoe.schedules.schedule import Schedule

_BLOCK = re.compile(r"blk\.(?P<layer>[0-9]+)\.(?P<name>.*)", re.DOTALL)
_ONE_EXPERT = re.compile(r"(?P<matrix>ffn_(?:gate|up|down))\.(?P<expert>[0-9]+)(?P<suffix>\..*|)", re.DOTALL)
# Experts come first in these. The router's own `.scale` is on its input or is one number, so it is not among them.
_ALL_EXPERTS = re.compile(
    r"ffn_\w+_exps(\.\w+)?|ffn_gate_inp(\.weight|\.bias|\.per_expert_scale)?|exp_probs_b(\.bias)?"
)


class Pruning(NamedTuple):
    """By layer: the ids of the experts, and what each was worth over that many `tokens`."""

    kept: dict[int, list[int]]
    dropped: dict[int, list[int]]
    importance: dict[int, np.ndarray]
    tokens: int


def prune(
    engine: Engine,
    schedule: Schedule,
    text: str,
    keep: int,
    out: str | os.PathLike[str],
    size: int,
    most: int | None,
    progress: bool,
) -> Pruning:
    if most is not None and most < 1:
        raise InputError(f"the number of chunks is {most}; expected at least 1")
    check_prunable(engine, keep)
    refuse_replacing(out, *engine.file.paths)
    chunks = text_chunks(engine.tokenizer, text, size)
    chunks = spread(chunks, most or len(chunks))
    with progress_bar("ranking experts", len(chunks), "chunk", progress) as advance:
        worth = importance(engine.runner, chunks, schedule, advance)
    kept = {layer: most_important(mixture, worth[layer], keep) for layer, mixture in engine.graph.mixtures.items()}
    write_pruned(engine, kept, out)
    dropped = {layer: sorted(set(range(len(worth[layer]))) - set(ids)) for layer, ids in kept.items()}
    return Pruning(kept, dropped, worth, sum(map(len, chunks)))


def check_prunable(engine: Engine, keep: int) -> None:
    mixtures, most = engine.graph.mixtures, engine.identity["expert_count"]
    if not mixtures:
        raise ModelError(f"{engine.file.path} has no experts to prune")
    if not 0 < keep < most:
        raise InputError(f"cannot keep {keep} experts; expected at least 1 and fewer than the model's {most}")
    if (telling := ARCHITECTURES[engine.config.architecture].telling_expert_count) in (most, keep):
        raise ModelError(
            f"cannot prune {engine.config.architecture} from or to {telling} experts: only that number tells readers "
            "which variant the file holds; ban experts instead"
        )
    if engine.file_schedule.options.keys() & {"banned", "forced", "sizes", "biases", "expert_gains"}:
        raise ModelError("the file's schedule has rules by expert id, which pruning changes; prune the original")
    for layer, mixture in mixtures.items():
        if mixture.fixed is not None:
            raise ModelError(f"layer {layer} takes its experts from a table of token ids, so none can be dropped")
        groups, used = mixture.route.options["groups"], mixture.route.options["groups_used"]
        count = max(mixture.count, engine.file_schedule[layer])
        # A group is worth its best two experts.
        least = groups * max(math.ceil(count / used), 2 if groups > 1 else 1)
        if keep < least or keep % groups:
            why = f" from {used} of {groups} equal groups; expected a multiple of {groups}," * (groups > 1)
            raise InputError(
                f"cannot keep {keep} experts: layer {layer} runs {count}{why or '; expected'} at least {least}"
            )


def importance(
    runner: Runner,
    chunks: Sequence[Sequence[int]],
    schedule: Schedule,
    advance: Callable[[int], object] | None = None,
) -> dict[int, np.ndarray]:
    """By layer, for each expert: its routed weight times the norm of its output, summed over the tokens."""
    mixtures = runner.graph.mixtures
    totals = {layer: np.zeros(mixture.experts) for layer, mixture in mixtures.items()}
    for chunk in chunks:
        taps = Taps([f"blk.{layer}.routed_input" for layer in mixtures], routing=True)
        runner.evaluate(runner.context(schedule), chunk, 0, taps)
        for (layer, mixture), name in zip(mixtures.items(), taps.names, strict=True):
            for inputs, experts, weights in zip(
                taps.values[name], taps.experts[layer], taps.weights[layer], strict=True
            ):
                ran = experts >= 0
                if ran.any():
                    outputs = pick_outputs(runner, mixture, inputs[:, 0], np.maximum(experts, 0), weights)
                    np.add.at(totals[layer], experts[ran], np.linalg.norm(outputs, axis=2)[ran])
        if advance:
            advance(1)
    return totals


def most_important(mixture: Mixture, worth: np.ndarray, keep: int) -> list[int]:
    """Ascending ids, as many from each of the router's groups. Ties go to the lower id."""
    groups = mixture.route.options["groups"]
    by_group = worth.reshape(groups, -1)
    best = np.argsort(-by_group, axis=1, kind="stable")[:, : keep // groups]
    return sorted((best + by_group.shape[1] * np.arange(groups)[:, None]).ravel().tolist())


def write_pruned(engine: Engine, kept: Mapping[int, Sequence[int]], out: str | os.PathLike[str]) -> None:
    """`kept` has each layer's ascending ids. That order keeps every sum's order, and so its bits."""
    mixtures, file = engine.graph.mixtures, engine.file
    keep, last = max(map(len, kept.values())), mixtures[max(mixtures)]
    tensors: dict[str, Tensor | PendingTensor] = {}
    for name, tensor in file.tensors.items():
        if not (block := _BLOCK.fullmatch(name)):
            tensors[name] = tensor
            continue
        layer = int(block["layer"])
        mixture = mixtures.get(layer, last)
        # Nothing ranks a draft block's experts, but their number must be the file's.
        ids = kept[layer] if layer in kept else most_important(last, np.zeros(last.experts), keep)
        if one := _ONE_EXPERT.fullmatch(block["name"]):
            if int(one["expert"]) in ids:
                tensors[f"blk.{layer}.{one['matrix']}.{ids.index(int(one['expert']))}{one['suffix']}"] = tensor
        elif _ALL_EXPERTS.fullmatch(block["name"]) and math.prod(tensor.shape) > 1:
            tensors[name] = _sliced(tensor, mixture.experts, ids)
        else:
            tensors[name] = tensor
    keys, options = {"expert_count": keep}, last.route.options
    if options["groups"] > 1:  # some files imply their groups by their number of experts, which is changing
        keys |= {"expert_group_count": options["groups"], "expert_group_used_count": options["groups_used"]}
    write_gguf(out, file.metadata.typed | {engine.config.full_key(key): keys[key] for key in keys}, tensors)


def _sliced(tensor: Tensor, experts: int, ids: Sequence[int]) -> PendingTensor:
    axis = next(axis for axis, size in enumerate(tensor.shape) if size > 1)
    if tensor.shape[axis] % experts or math.prod(tensor.shape) // experts % tensor.format.block:
        raise ModelError(f"{tensor.name} has shape {tensor.shape}, which does not divide among {experts} experts")
    shape = (*tensor.shape[:axis], tensor.shape[axis] // experts * len(ids), *tensor.shape[axis + 1 :])
    parts = tensor.data.reshape(experts, -1)
    return PendingTensor(tensor.format, shape, lambda: (parts[id] for id in ids))
