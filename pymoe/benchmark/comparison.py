"""Alternating our engine with its peers, and summing up the times as rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pymoe.benchmark.bandwidth import read_bandwidth
from pymoe.benchmark.peers import Peer
from pymoe.benchmark.plan import Case, Plan
from pymoe.benchmark.timing import Stopwatch
from pymoe.engine.costs import memory_bytes, weight_bytes
from pymoe.schedules.schedule import Schedule
from pymoe.system import cpu_name

OURS = "pymoe"


def compare(
    watches: Mapping[int, Stopwatch],
    peers: Sequence[Peer],
    plan: Plan,
    rounds: int,
    advance: Callable[[int], object],
) -> list[dict[str, Any]]:
    """A row for each case and engine. `watches` are by thread count; `advance` hears of each case that was timed."""
    cases = list(plan)
    engine = watches[plan.threads[0]].engine
    seconds: defaultdict[tuple[Case, Peer | None], list[float]] = defaultdict(list)
    bandwidth = dict.fromkeys(plan.threads, 0.0)
    for _ in range(rounds):
        for case in cases:
            watch = watches[case.n_threads]
            watch.warm_up(case)
            seconds[case, None] += [watch.seconds(case) for _ in range(plan.repetitions)]
            advance(1)
        # Under a budget the disk sets the pace, and the probe's memory would come on top.
        for threads in plan.threads if any(plan.gens) and not engine.placement.reads else ():
            bandwidth[threads] = max(bandwidth[threads], read_bandwidth(threads))
        for peer in peers:
            for case, samples in peer.seconds(engine.file.path, plan).items():
                seconds[case, peer] += samples
            advance(len(cases))

    rows = []
    for case in cases:
        watch, limit = watches[case.n_threads], bandwidth[case.n_threads]
        ours = _row(OURS, case, seconds[case, None]) | _traffic(watch, watch.schedule, case, limit)
        theirs = [
            _row(peer.name, case, seconds[case, peer])
            | _traffic(watch, engine.file_schedule, case, limit)
            | {"derived": peer.derives(case)}
            for peer in peers
        ]
        # A peer whose speed could not be told may have been the fastest.
        if theirs and all(math.isfinite(row["median_ts"]) for row in theirs):
            ours["ratio"] = ours["median_ts"] / max(row["median_ts"] for row in theirs)
        ours |= {"isa": watch.runner.kernels.name, "schedule": list(watch.schedule)}
        for row in ours, *theirs:
            if case.n_gen and row["bytes_per_token"] is not None:
                row["bandwidth_share"] = row["median_ts"] * (row["bytes_per_token"] + row["cache_bytes"]) / limit
            rows.append(row | {"model_filename": str(engine.file.path), "cpu_info": cpu_name()})
    return rows


def _row(engine: str, case: Case, seconds: list[float]) -> dict[str, Any]:
    """A difference of two noisy times may be zero or less, and then gives no speed."""
    speeds = [case.tokens / time for time in seconds if time > 0]
    middle = statistics.median(seconds)
    return {
        "engine": engine,
        "test": case.label,
        **case._asdict(),
        "avg_ts": statistics.mean(speeds) if speeds else math.nan,
        "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else 0.0,
        "median_ts": case.tokens / middle if middle > 0 else math.nan,
        "samples_ts": speeds,
        "derived": False,
        "ratio": None,
        "bandwidth_share": None,
    }


def _traffic(watch: Stopwatch, schedule: Schedule, case: Case, bandwidth: float) -> dict[str, Any]:
    """Only decode reads every weight once for each token, and under floors their number is not known beforehand."""
    if not case.n_gen or schedule.floors or not bandwidth:
        return dict.fromkeys(("bytes_per_token", "cache_bytes", "read_bandwidth"))
    runner = watch.runner
    return {
        "bytes_per_token": weight_bytes(runner.logits, schedule),
        "cache_bytes": memory_bytes(runner.logits, runner.storage.layout, case.positions),
        "read_bandwidth": bandwidth,
    }
