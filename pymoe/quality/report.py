"""Tuning from start to end: the search, and its check on text that the search never saw."""

import math
from dataclasses import dataclass

from pymoe.engine.engine import Engine
from pymoe.errors import InputError
from pymoe.progress import progress_bar
from pymoe.quality.calibration import built_in_text, split_text, spread
from pymoe.quality.perplexity import measure
from pymoe.quality.speed import TIMED_CHUNKS, measure_speeds
from pymoe.quality.tuning import Tuner
from pymoe.schedules.schedule import Schedule

Rows = dict[str, dict[str, float]]
_TRIES = 3


@dataclass(frozen=True)
class Tuning:
    schedule: Schedule
    #: The figures of the `trained`, `uniform`, `uniform_rescaled` and `tuned` schedules,
    #: and their speeds over the first's.
    held_out: Rows
    speedups: Rows
    #: The KL divergence that the search expects at each cost.
    frontier: list[tuple[float, float]]


def tune(
    engine: Engine,
    text: str | None,
    budget: float | None,
    max_kl: float | None,
    static: bool,
    size: int,
    most: int,
    progress: bool,
    prompt: Schedule | None = None,
) -> Tuning:
    if (budget is None) == (max_kl is None):
        raise InputError("expected either a budget or a limit on the KL divergence")
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise InputError(f"the KL limit is {max_kl:g}; expected a divergence above 0, such as 0.1")
    text = built_in_text() if text is None else text
    chunks = split_text(engine.tokenizer, text, min(size, engine.context_length), most)
    tuner = Tuner(engine, chunks.search, 1 if budget is None else budget, progress, prompt)
    tuned = _within(tuner, max_kl or 0, static, chunks.check) if budget is None else tuner.for_budget(budget, static)
    schedules, rows = _compare(tuner, tuned, budget, chunks.check, progress)
    speeds = measure_speeds(engine.runner, spread(chunks.check, TIMED_CHUNKS), list(schedules.values()))
    speedups = {
        name: {"prefill_speedup": speed.prefill / speeds[0].prefill, "decode_speedup": speed.decode / speeds[0].decode}
        for name, speed in zip(rows, speeds, strict=True)
    }
    frontier = tuner.frontier(static)
    points = [frontier.at_cost(share / 40) for share in range(8, 39)]
    return Tuning(tuned, rows, speedups, [(frontier.costs[point], frontier.errors[point]) for point in points])


def _within(tuner: Tuner, limit: float, static: bool, held_out: list[list[int]]) -> Schedule:
    """A cheap schedule whose divergence on the held-out text is within the limit too. The trained one always is."""
    aim = limit
    for _ in range(_TRIES):
        schedule = tuner.for_limit(aim, static)
        found = measure(tuner.engine.runner, held_out, [tuner.trained, schedule])[1].kl_divergence.value
        if found <= limit:
            return schedule
        aim *= 0.8 * limit / found
    return tuner.engine.rules.make(tuner.trained)


def _compare(
    tuner: Tuner, tuned: Schedule, budget: float | None, chunks: list[list[int]], progress: bool
) -> tuple[dict[str, Schedule], Rows]:
    runner = tuner.engine.runner
    with progress_bar(
        "checking on held-out text", len(chunks) * (2 if budget is None else 1), show=progress
    ) as advance:
        cost = tuner.cost(measure(runner, chunks, [tuned], advance)[0]) if budget is None else budget
        schedules = {
            "trained": tuner.trained,
            "uniform": tuner.uniform(cost),
            "uniform_rescaled": tuner.uniform(cost, rescale=True),
            "tuned": tuned,
        }
        qualities = measure(runner, chunks, list(schedules.values()), advance)
    rows = {}
    for name, quality in zip(schedules, qualities, strict=True):
        figures = {
            "cost": tuner.cost(quality),
            "mean_experts": quality.mean_experts,
            "kl_divergence": quality.kl_divergence.value,
            "kl_divergence_stderr": quality.kl_divergence.stderr,
            "top1_agreement": quality.top1_agreement.value,
        }
        rows[name] = {figure: float(f"{value:.4g}") for figure, value in figures.items()}
    return schedules, rows
