"""A conversion that looks at text first: rounding by importance, and one budget over formats and experts."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any

from pymoe.convert.conversion import Conversion
from pymoe.convert.imatrix import ImportanceFile
from pymoe.engine.costs import weight_bytes
from pymoe.engine.engine import Engine
from pymoe.engine.schedule_metadata import schedule_metadata
from pymoe.errors import InputError
from pymoe.files.atomic import working_folder
from pymoe.files.model_file import ModelFile
from pymoe.kernels._runtime import Kind
from pymoe.progress import progress_bar
from pymoe.quality.calibration import Calibration, built_in_text, split_text, spread
from pymoe.quality.compression.allocation import ERRORS, Allocation, Demand, allocations
from pymoe.quality.compression.inputs import RecordedInputs
from pymoe.quality.compression.sensitivity import sensitivities
from pymoe.quality.perplexity import measure_runs
from pymoe.quality.tuning import Tuner

_CHUNKS, _SENSING_CHUNKS, _TUNING_CHUNKS, _CHECKING_CHUNKS = 40, 3, 6, 6
_SHARES = [share / 40 for share in range(16, 40)]
#: A schedule's cost varies with the text, so a budget leaves this much of it unspent.
_SLACK = 0.005


@dataclass(frozen=True)
class Goal:
    """At most one is set. With none, the conversion's own formats stand."""

    bytes_per_token: int | None = None
    size: int | None = None
    max_kl: float | None = None


@dataclass(frozen=True)
class Compression:
    """Measured on held-out text, against the model in Q8_0."""

    bytes_per_token: int
    size: int
    kl_divergence: float
    top1_agreement: float
    mean_experts: float
    #: The divergence that the search expects, by bytes for a token or, under a goal of size, by size.
    frontier: list[tuple[float, float]] = field(default_factory=list)


def compress(
    conversion: Conversion, out: str | os.PathLike[str], goal: Goal, text: str | None, imatrix: str | None = None
) -> Compression:
    """Its working files lie beside `out`: the model in Q8_0 and in Q3_K, and each matrix's inputs."""
    if goal.max_kl is not None and not 0 < goal.max_kl < math.inf:
        raise InputError(f"the KL limit is {goal.max_kl:g}; expected a divergence above 0, such as 0.1")
    given = None if imatrix is None else ImportanceFile(imatrix, conversion.weights)
    with working_folder(out) as scratch:
        conversion.as_type("Q8_0").write(path := scratch / "fine.gguf")
        fine, frontier = Engine(path, conversion.threads), []
        chunks = split_text(
            fine.tokenizer, _built_in_text() if text is None else text, min(256, fine.context_length), _CHUNKS
        )
        with progress_bar("calibrating", len(chunks.search), "chunk", conversion.progress) as advance:
            inputs = RecordedInputs(fine, chunks.search, scratch, advance)
        if goal != Goal():
            frontier = _spend(conversion, goal, fine, chunks, inputs, scratch / "coarse.gguf")
        # The file's figures come from more text than ours, but hold no correlations.
        conversion.write(out, given if given and text is None else inputs)
        made = Engine(Path(out), conversion.threads)
        runs = [(engine.runner, engine.file_schedule) for engine in (fine, made)]
        quality = measure_runs(runs, spread(chunks.check, _CHECKING_CHUNKS))[1]
    others = weight_bytes(made.runner.logits, [0] * len(made.file_schedule))
    figures = quality.kl_divergence.value, quality.top1_agreement.value, quality.mean_experts
    return Compression(round(others + quality.expert_bytes), os.path.getsize(out), *figures, frontier)


def _built_in_text() -> str:
    """Second moments need more text than tuning does. The rest is model-written too."""
    return f"{built_in_text()}\n{files(__package__).joinpath('further.txt').read_text('utf-8')}"


def _spend(
    conversion: Conversion, goal: Goal, fine: Engine, chunks: Calibration, inputs: RecordedInputs, scratch: Path
) -> list[tuple[float, float]]:
    """Sets the conversion's formats and schedule. Returns the frontier."""
    demands, fixed = _demands(conversion, fine, chunks, inputs, scratch)
    by_size, routing, tuner = goal.size is not None, [(1.0, 0.0)], None
    if fine.graph.mixtures and not by_size:
        tuner = Tuner(fine, spread(chunks.search, _TUNING_CHUNKS), 1, conversion.progress)
        curve = tuner.frontier(static=False)
        routing += [(share * (1 + _SLACK), curve.errors[curve.at_cost(share)]) for share in _SHARES]
    spent, best = attrgetter("size" if by_size else "bytes_per_token"), list[Allocation]()
    for each in sorted(allocations(demands, routing, fixed, by_size), key=spent):
        best += [each] if not best or each.divergence < best[-1].divergence else []
    if goal.max_kl is not None:
        chosen = next((each for each in best if each.divergence <= goal.max_kl), best[-1])
    elif fitting := [each for each in best if spent(each) <= (goal.size or goal.bytes_per_token or 0)]:
        chosen = fitting[-1]
    else:
        raise InputError(f"the budget is too small; this model needs at least {math.ceil(spent(best[0]) / 1e6):,}M")
    conversion.formats |= chosen.formats
    main = Counter[str]()
    for name, format in chosen.formats.items():
        main[format.name] += demands[name].stored
    conversion.label_as(main.most_common(1)[0][0])
    schedule = tuner.for_budget(chosen.share / (1 + _SLACK), static=False) if tuner and chosen.share < 1 else None
    keys: dict[str, Any] = schedule_metadata(fine, schedule, is_private=True) if schedule else {}
    conversion.metadata = {key: value for key, value in (conversion.metadata | keys).items() if value is not None}
    return [(spent(each), each.divergence) for each in best[:: max(len(best) // 60, 1)]]


def _demands(
    conversion: Conversion, fine: Engine, chunks: Calibration, inputs: RecordedInputs, scratch: Path
) -> tuple[dict[str, Demand], tuple[float, float]]:
    """The tensors whose format is free, and what the others add to a token's bytes and to the size."""
    tensors, read, routed = fine.file.tensors, Counter[str](), set()
    for op in fine.graph.ops:
        for matrix in op.matrices:
            rows = matrix.rows * (fine.file_schedule[op.layer or 0] if op.routing else matrix.count)
            read[matrix.name] += matrix.columns * (1 if op.kind == Kind.EMBED else rows)
            routed |= {matrix.name} if op.routing else set()
    free = [name for name in tensors if name in read and tensors[name].format.name == "Q8_0"]
    if not free:
        raise InputError("the model has no matrix whose format could be chosen")
    conversion.as_type("Q3_K_S", uniform=True).write(scratch)
    coarse, sample = ModelFile(scratch), spread(chunks.search, _SENSING_CHUNKS)
    with progress_bar("measuring sensitivities", len(sample), "chunk", conversion.progress) as advance:
        found = sensitivities(fine, coarse, free, sample, advance)
    demands = {
        name: Demand(
            tensors[name].shape[-1],
            math.prod(tensors[name].shape),
            read[name],
            name in routed,
            # Part of the relief holds for the calibration text alone.
            found[name] / ERRORS[coarse.tensors[name].format.name] * inputs.relief(name) ** 0.7,
        )
        for name in free
    }
    density = 34 / 32
    per_token = weight_bytes(fine.runner.logits, fine.file_schedule) - density * sum(read[name] for name in free)
    size = os.path.getsize(fine.file.path) + 32 * len(free) - sum(tensors[name].nbytes for name in free)
    rest = {name: format for name, format in conversion.as_type("Q8_0").formats.items() if name not in demands}
    conversion.formats |= rest
    return demands, (per_token, size)
