"""The speed of schedules on real text. Under floors it depends on the text, so random ids would mislead."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import NamedTuple

from pymoe.engine.runner import Runner
from pymoe.quality.perplexity import prompted_context
from pymoe.schedules.schedule import Schedule

#: This many chunks are enough to time.
TIMED_CHUNKS = 2
_DECODED, _BURST = 32, 8


class Speed(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


def measure_speeds(runner: Runner, chunks: Sequence[Sequence[int]], schedules: Sequence[Schedule]) -> list[Speed]:
    """Each chunk's last tokens go in one at a time, after the rest as a prompt. The figures are medians.

    The schedules take turns, so that other work on the machine slows all alike. A turn is several tokens: a schedule
    that followed another through the same token would find its experts in the cache.
    """
    runner.store.wait_until_loaded()  # or packing would slow the first and speed the last
    prefill: list[list[float]] = [[] for _ in schedules]
    decode: list[list[float]] = [[] for _ in schedules]
    for chunk in chunks:
        prompt = len(chunk) - min(_DECODED, len(chunk) // 2)
        contexts = [prompted_context(runner, schedule, prompt) for schedule in schedules]
        for context, rates in zip(contexts, prefill, strict=True):
            start = perf_counter()
            runner.evaluate(context, chunk[:prompt])
            rates.append(prompt / (perf_counter() - start))
        for first in range(prompt, len(chunk), _BURST):
            burst = chunk[first : first + _BURST]
            for context, rates in zip(contexts, decode, strict=True):
                start = perf_counter()
                for token in burst:
                    runner.evaluate(context, [token])
                rates.append(len(burst) / (perf_counter() - start))
    return [Speed(median(ours), median(theirs)) for ours, theirs in zip(prefill, decode, strict=True)]
