"""Alternating our engine with its peers, and summing up the times as rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from pymoe._version import __version__
from pymoe.benchmark.bandwidth import read_bandwidth
from pymoe.benchmark.peers import Peer, Report
from pymoe.benchmark.plan import Case, Plan
from pymoe.benchmark.replies import Sample, time_replies
from pymoe.benchmark.timing import Stopwatch
from pymoe.engine.costs import memory_bytes, weight_bytes
from pymoe.model import Model
from pymoe.schedules.schedule import Schedule
from pymoe.system import cpu_name

OURS = "pymoe"


class Comparison:
    """A plan on one open model. The times stay here, so that a round which fails loses none of them."""

    def __init__(self, model: Model, peers: Sequence[Peer], plan: Plan) -> None:
        self.watch = Stopwatch(model.engine, model.schedule)
        self._model, self._peers, self._plan = model, peers, plan
        self._ours: defaultdict[Case, list[Sample]] = defaultdict(list)
        self._theirs: defaultdict[tuple[Case, Peer], list[Report]] = defaultdict(list)
        self._bandwidth = 0.0
        self._time = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")

    def run_round(self, advance: Callable[[int], object]) -> None:
        """`advance` hears of each case that an engine has timed."""
        plan, engine = self._plan, self.watch.engine
        for case in plan:
            self._ours[case] += self._samples(case)
            advance(1)
        # Under a budget the disk sets the pace, and the probe's memory would come on top.
        if any(case.n_gen and case.is_plain for case in plan) and not self._model.expert_reads:
            self._bandwidth = max(self._bandwidth, read_bandwidth(plan.threads))
        for peer in self._peers:
            for case, report in peer.run(engine.file.path, plan, self.watch.runner.storage.layout.types).items():
                self._theirs[case, peer].append(report)
            advance(len(list(plan)))

    def rows(self) -> Iterator[dict[str, Any]]:
        """One for each case and engine that has been timed."""
        engine = self.watch.engine
        common = {
            "model_filename": str(engine.file.path),
            "model_size": sum(tensor.nbytes for tensor in engine.file.tensors.values()),
            "model_n_params": sum(math.prod(tensor.shape) for tensor in engine.file.tensors.values()),
            "cpu_info": cpu_name(),
            "test_time": self._time,
        }
        for case in (case for case in self._plan if self._ours[case]):
            ours = self._our_row(case)
            theirs = [self._their_row(case, peer) for peer in self._peers if self._theirs[case, peer]]
            # A peer whose speed is missing, or could not be told, may have been the fastest.
            if theirs and sum(math.isfinite(row["median_ts"]) for row in theirs) == len(self._peers):
                ours["ratio"] = ours["median_ts"] / max(row["median_ts"] for row in theirs)
            yield from (row | common for row in (ours, *theirs))

    def _samples(self, case: Case) -> list[Sample]:
        done, repetitions = len(self._ours[case]), self._plan.repetitions
        if case.task:
            text = self._plan.tasks[case.task]
            time_replies(self._model, text, case._replace(n_gen=min(case.n_gen, 4)), 0)  # the warm-up
            return [time_replies(self._model, text, case, seed) for seed in range(done, done + repetitions)]
        self.watch.warm_up(case)
        return [Sample(self.watch.seconds(case)) for _ in range(repetitions)]

    def _our_row(self, case: Case) -> dict[str, Any]:
        seconds, drafted, accepted = zip(*self._ours[case], strict=True)
        row = self._row(OURS, case, seconds, self.watch.schedule)
        row |= {"drafted_tokens": sum(drafted), "accepted_tokens": sum(accepted)}
        return row | {
            "version": __version__,
            "isa": self.watch.runner.kernels.name,
            "schedule": list(self.watch.schedule),
        }

    def _their_row(self, case: Case, peer: Peer) -> dict[str, Any]:
        reports = self._theirs[case, peer]
        seconds = [each for report in reports for each in report.seconds]
        usual = statistics.mode(report._replace(seconds=()) for report in reports)
        row = self._row(peer.name, case, seconds, self.watch.engine.file_schedule) | usual._asdict()
        del row["seconds"]
        return row | {"derived": peer.derives(case)}

    def _row(self, engine: str, case: Case, seconds: Sequence[float], schedule: Schedule) -> dict[str, Any]:
        """A difference of two noisy times may be zero or less, and a reply may end at once. Neither gives a speed."""
        speeds = [case.tokens / time for time in seconds if 0 < time < math.inf]
        middle = statistics.median(seconds)
        row = {
            "engine": engine,
            "test": case.label,
            **case._asdict(),
            "avg_ts": statistics.mean(speeds) if speeds else math.nan,
            "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else 0.0,
            "median_ts": (speed := case.tokens / middle if 0 < middle < math.inf else math.nan),
            "samples_ts": speeds,
            "derived": False,
        } | dict.fromkeys(
            ("ratio", "best_setting", "bytes_per_token", "cache_bytes", "read_bandwidth", "bandwidth_share")
        )
        # Only plain decode reads each weight once for each token, and under floors their number is not known.
        if case.n_gen and case.is_plain and not schedule.floors and self._bandwidth:
            runner = self.watch.runner
            weights = weight_bytes(runner.logits, schedule)
            cache = memory_bytes(runner.logits, runner.storage.layout, case.positions)
            row |= {"bytes_per_token": weights, "cache_bytes": cache, "read_bandwidth": self._bandwidth}
            row["bandwidth_share"] = speed * (weights + cache) / self._bandwidth
        return row
