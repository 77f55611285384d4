"""The model's activity, for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pymoe import Model


class Metrics(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model
        #: By HTTP status.
        self.responses: Counter[int] = Counter()

    def collect(self) -> Iterator[Metric]:
        activity = self._model.activity
        for name, meaning, total in (
            ("prompt_tokens", "Tokens of prompts that were evaluated.", activity.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were found in the cache.", activity.cached_tokens),
            ("generated_tokens", "Tokens generated.", activity.generated_tokens),
            ("drafted_tokens", "Tokens that were guessed ahead.", activity.drafted_tokens),
            ("accepted_tokens", "Those of them that replies kept.", activity.accepted_tokens),
            ("steps", "Passes through the model.", activity.steps),
            ("step_seconds", "Time spent in them, sampling included.", activity.seconds),
        ):
            yield CounterMetricFamily(f"pymoe_{name}", meaning, total)
        for name, meaning, level in (
            ("slots", "Replies that can be under way at once.", activity.slots),
            ("requests_running", "Replies under way.", activity.running),
            ("requests_waiting", "Replies that wait for a slot.", activity.waiting),
            ("prefix_cache_bytes", "Memory that holds earlier prompts and replies.", activity.cache_bytes),
        ):
            yield GaugeMetricFamily(f"pymoe_{name}", meaning, level)
        responses = CounterMetricFamily("pymoe_responses", "HTTP responses.", labels=["status"])
        for status, count in sorted(self.responses.items()):
            responses.add_metric([str(status)], count)
        yield responses
