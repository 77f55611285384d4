"""The scheduler's counts, for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pymoe.batching.scheduler import Scheduler


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: By HTTP status.
        self.responses: Counter[int] = Counter()

    def collect(self) -> Iterator[Metric]:
        scheduler, totals = self._scheduler, self._scheduler.totals
        for name, meaning, total in (
            ("prompt_tokens", "Tokens of prompts that were evaluated.", totals.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were found in the cache.", totals.reused_tokens),
            ("generated_tokens", "Tokens generated.", totals.generated_tokens),
            ("steps", "Passes through the model.", totals.steps),
            ("step_seconds", "Time spent in them, sampling included.", totals.seconds),
        ):
            yield CounterMetricFamily(f"pymoe_{name}", meaning, total)
        for name, meaning, level in (
            ("slots", "Replies that can be under way at once.", scheduler.slots),
            ("requests_running", "Replies under way.", scheduler.running),
            ("requests_waiting", "Replies that wait for a slot.", scheduler.waiting),
            ("prefix_cache_bytes", "Memory that holds earlier prompts and replies.", scheduler.prefixes.bytes),
        ):
            yield GaugeMetricFamily(f"pymoe_{name}", meaning, level)
        responses = CounterMetricFamily("pymoe_responses", "HTTP responses.", labels=["status"])
        for status, count in sorted(self.responses.items()):
            responses.add_metric([str(status)], count)
        yield responses
