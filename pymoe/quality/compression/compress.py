"""A conversion that looks at text first: rounding by importance, and one budget over formats and experts."""

import math
import os
from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from importlib.resources import files
from operator import attrgetter
from pathlib import Path

from pymoe.convert.conversion import Conversion
from pymoe.convert.imatrix import ImportanceFile
from pymoe.engine.costs import weight_bytes
from pymoe.engine.engine import Engine
from pymoe.engine.schedule_metadata import schedule_metadata
from pymoe.errors import InputError
from pymoe.files.atomic import move_into_place, refuse_replacing, working_folder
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
#: The most files that are written and measured for a limit on the divergence. The last has the finest formats.
_TRIES = 5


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
    """Write the conversion to `out`, once it has been measured on held-out text and keeps the goal's limit.

    Working files lie beside `out`: the model in Q8_0 and in Q3_K, each matrix's inputs, and the result.
    """
    if goal.max_kl is not None and not 0 < goal.max_kl < math.inf:
        raise InputError(f"the KL limit is {goal.max_kl:g}; expected a divergence above 0, such as 0.1")
    refuse_replacing(out, *conversion.inputs)
    if os.path.exists(out) and not os.path.isfile(out):
        raise InputError(f"{out} is not a file; a calibrated conversion is measured, and then renamed to its output")
    given = None if imatrix is None else ImportanceFile(imatrix, conversion.weights)
    with working_folder(out) as scratch:
        conversion.as_type("Q8_0").write(path := scratch / "fine.gguf")
        fine, trial = Engine(path, conversion.threads), scratch / "trial.gguf"
        chunks = split_text(
            fine.tokenizer, _built_in_text() if text is None else text, min(256, fine.context_length), _CHUNKS
        )
        with progress_bar("calibrating", len(chunks.search), "chunk", conversion.progress) as advance:
            inputs = RecordedInputs(fine, chunks.search, scratch, advance)

        def attempt(candidate: Conversion) -> Compression:
            trial.unlink(missing_ok=True)  # or the disk would have to hold two
            candidate.write(trial, given or inputs)
            return _measured(trial, fine, spread(chunks.check, _CHECKING_CHUNKS))

        if goal == Goal():
            made = attempt(conversion)
        else:
            choices = _Choices(conversion, goal, fine, chunks, inputs, scratch / "coarse.gguf")
            made = attempt(choices.within_budget()) if goal.max_kl is None else _within(goal.max_kl, choices, attempt)
            made = replace(made, frontier=choices.frontier())
        move_into_place(trial, out)
    return made


def _measured(path: Path, fine: Engine, held_out: list[list[int]]) -> Compression:
    made = Engine(path, fine.runner.workers.count)
    quality = measure_runs([(engine.runner, engine.file_schedule) for engine in (fine, made)], held_out)[1]
    others = weight_bytes(made.runner.logits, [0] * len(made.file_schedule))
    figures = quality.kl_divergence.value, quality.top1_agreement.value, quality.mean_experts
    return Compression(round(others + quality.expert_bytes), os.path.getsize(path), *figures)


def _within(limit: float, choices: "_Choices", attempt: Callable[[Conversion], Compression]) -> Compression:
    """Try ever finer allocations until one measures within the limit. Each miss corrects the next prediction."""
    aim, finest = limit, choices.best[-1]
    for tries_left in reversed(range(_TRIES)):
        chosen = next((each for each in choices.best if each.divergence <= aim and tries_left), finest)
        made = attempt(choices.conversion_for(chosen))
        if made.kl_divergence <= limit:
            return made
        if chosen is finest:
            break
        aim = 0.85 * chosen.divergence * limit / made.kl_divergence
    raise InputError(
        f"the KL limit is {limit:g}, but the finest formats give {made.kl_divergence:.3g} on held-out text; "
        "raise the limit, or use --type Q8_0"
    )


def _built_in_text() -> str:
    """Second moments need more text than tuning does. The rest is model-written too."""
    return f"{built_in_text()}\n{files(__package__).joinpath('further.txt').read_text('utf-8')}"


class _Choices:
    """The ways to spend bytes on a model's formats and experts that no other way beats, cheapest first."""

    def __init__(
        self,
        conversion: Conversion,
        goal: Goal,
        fine: Engine,
        chunks: Calibration,
        inputs: RecordedInputs,
        scratch: Path,
    ) -> None:
        self._conversion, self._goal, self._fine, self._tuner = conversion, goal, fine, None
        self._demands, fixed = _demands(conversion, fine, chunks, inputs, scratch)
        by_size, routing = goal.size is not None, [(1.0, 0.0)]
        if fine.graph.mixtures and not by_size:
            self._tuner = Tuner(fine, spread(chunks.search, _TUNING_CHUNKS), 1, conversion.progress)
            curve = self._tuner.frontier(static=False)
            routing += [(share * (1 + _SLACK), curve.errors[curve.at_cost(share)]) for share in _SHARES]
        self._spent, self.best = attrgetter("size" if by_size else "bytes_per_token"), list[Allocation]()
        for each in sorted(allocations(self._demands, routing, fixed, by_size), key=self._spent):
            if not self.best or each.divergence < self.best[-1].divergence:
                self.best.append(each)

    def within_budget(self) -> Conversion:
        budget = self._goal.size or self._goal.bytes_per_token or 0
        if not (fitting := [each for each in self.best if self._spent(each) <= budget]):
            least = math.ceil(self._spent(self.best[0]) / 1e6)
            raise InputError(f"the budget is too small; this model needs at least {least}M")
        return self.conversion_for(fitting[-1])

    def conversion_for(self, chosen: Allocation) -> Conversion:
        """A copy of the conversion, with the allocation's formats and a schedule for its share of the experts."""
        conversion, keys = copy(self._conversion), {}
        if self._tuner and chosen.share < 1:
            schedule = self._tuner.for_budget(chosen.share / (1 + _SLACK), static=False)
            keys = schedule_metadata(self._fine, schedule, is_private=True)
        conversion.formats = conversion.formats | chosen.formats
        conversion.metadata = {key: value for key, value in (conversion.metadata | keys).items() if value is not None}
        stored = Counter[str]()
        for name, format in chosen.formats.items():
            stored[format.name] += self._demands[name].stored
        conversion.label_as(stored.most_common(1)[0][0])
        return conversion

    def frontier(self) -> list[tuple[float, float]]:
        return [(self._spent(each), each.divergence) for each in self.best[:: max(len(self.best) // 60, 1)]]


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
