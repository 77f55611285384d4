"""Reading and writing the counts of a schedule: `4`, `8,8,4,4` or `0-7:8,9-20:4,27:2`."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from pymoe.errors import ScheduleError
from pymoe.graph.values import Mixture
from pymoe.schedules.schedule import Schedule

_NUMBER = r"\s*([0-9]{1,9})\s*"
_COUNT = re.compile(r"\s*(-?[0-9]{1,9})\s*")
_RANGE = re.compile(rf"{_NUMBER}(?:-{_NUMBER})?:{_COUNT.pattern}")


def parse_counts(text: str, base: Sequence[int], moe_layers: Collection[int]) -> int | list[int]:
    """One count for all layers, or one for each block. Layers that no range names keep their count in `base`."""
    items = text.strip().removesuffix(",").split(",")
    if all(_COUNT.fullmatch(item) for item in items):
        return int(items[0]) if len(items) == 1 else [int(item) for item in items]
    counts = list(base)
    named_by: dict[int, str] = {}
    for item in (item.strip() for item in items):
        if not (match := _RANGE.fullmatch(item)):
            raise ScheduleError(
                f"cannot read {item!r:.40} in the schedule; expected a count (4), one for each block (8,8,4,...), "
                "ranges (0-7:8,9:4) or a schedule file"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ScheduleError(f"the range {item!r} runs backwards")
        if last >= len(base):
            raise ScheduleError(f"{item!r} names layer {last}, but the model's layers are 0 to {len(base) - 1}")
        if not any(layer in moe_layers for layer in range(first, last + 1)):
            raise ScheduleError(f"{item!r} names only layers without experts")
        for layer in range(first, last + 1):
            if layer in named_by:
                raise ScheduleError(f"the ranges {named_by[layer]!r} and {item!r} overlap at layer {layer}")
            named_by[layer], counts[layer] = item, int(match[3])
    return counts


def format_counts(counts: Sequence[int], moe_layers: Collection[int]) -> str:
    """The shortest of the forms: one count, or ranges."""
    runs = [(count, list(layers)) for count, layers in groupby(sorted(moe_layers), counts.__getitem__)]
    if len(runs) <= 1:
        return str(runs[0][0] if runs else 0)
    return ",".join(f"{run[0]}{f'-{run[-1]}' if run[1:] else ''}:{count}" for count, run in runs)


def describe_schedule(schedule: Schedule, mixtures: Mapping[int, Mixture]) -> str:
    """For reports: the counts and, unless they are the trained ones, whether they are rescaled or plain top-k."""
    counts = format_counts(schedule, mixtures) + " at most" * bool(schedule.floors)
    if schedule.floors or any(schedule[layer] != mixture.count for layer, mixture in mixtures.items()):
        counts += ", rescaled" if schedule.rescale else ", plain top-k"
    return f"{counts} (prompt: {describe_schedule(schedule.prompt, mixtures)})" if schedule.prompt else counts
