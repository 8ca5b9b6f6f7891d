"""What the server counts, for Prometheus and for the console."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from corral.core.types.events import Chunk, Emit, Event, Timings, Usage
from corral.runtime.runtime import Runtime

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000)
_TOKENS = {
    "prompt": "Tokens in prompts.",
    "cached": "Tokens in prompts that did not have to be read.",
    "completion": "Tokens written.",
}
_GAUGES = {
    "slots": "Requests that can run at once.",
    "busy_slots": "Requests that run now.",
    "context": "The most tokens in one request.",
    "tokens": "Tokens in the KV cache, which all slots share.",
    "ram_bytes": "RAM that the plan takes.",
    "vram_bytes": "GPU memory that the plan takes.",
}


class Metrics:
    def __init__(self, runtime: Runtime, label: Callable[[str], str]) -> None:
        self._runtime, self._label = runtime, label
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "corral_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.notices = Counter(
            "corral_notices", "Notices beside answers.", ["route", "kind"], registry=registry
        )

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, ["model"], buckets=buckets, registry=registry)

        self._first_token = histogram(
            "corral_time_to_first_token_seconds", "With the load and the queue.", _SECONDS
        )
        self._queue = histogram("corral_queue_seconds", "The wait for a slot.", _SECONDS)
        self._rate = histogram("corral_tokens_per_second", "One reply's writing speed.", _RATES)
        self._tokens = {kind: collections.Counter[str]() for kind in _TOKENS}
        self._by_caller = collections.Counter[tuple[str, str]]()
        ProcessCollector(registry=registry)
        registry.register(self)

    def totals(self, caller: str) -> dict[str, int]:
        """A caller's tokens of each kind so far. A reply that still runs counts by its chunks."""
        return {kind: self._by_caller[caller, kind] for kind in _TOKENS}

    @contextlib.contextmanager
    def counting(self, model: str, caller: str, emit: Emit) -> Iterator[Emit]:
        model, chunks = self._label(model), collections.Counter[int]()

        def counted(event: Event) -> None:
            if isinstance(event, Chunk) and event.usage and event.timings:
                self._by_caller[caller, "completion"] -= chunks.pop(event.index, 0)
                self._record(model, caller, event.usage, event.timings)
            elif isinstance(event, Chunk) and not event.prompt_tokens:
                chunks[event.index] += 1
                self._by_caller[caller, "completion"] += 1
            emit(event)

        try:
            yield counted
        finally:
            self._tokens["completion"][model] += chunks.total()

    def collect(self) -> Iterator[Metric]:
        runtime, pool = self._runtime, self._runtime.status()
        yield GaugeMetricFamily(
            "corral_queued_requests", "Requests with no slot.", runtime.admissions.queued
        )
        yield CounterMetricFamily("corral_worker_loads", "Workers started.", pool.loads)
        yield CounterMetricFamily("corral_worker_crashes", "Workers that died.", pool.crashes)
        for kind, meaning in _TOKENS.items():
            counter = CounterMetricFamily(f"corral_{kind}_tokens", meaning, labels=["model"])
            for model, count in self._tokens[kind].items():
                counter.add_metric([model], count)
            yield counter
        statuses = [model.worker for model in pool.models]
        for name, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(f"corral_model_{name}", meaning, labels=["model"])
            for status in statuses:
                gauge.add_metric([self._label(status.model)], getattr(status, name))
            yield gauge

    def _record(self, model: str, caller: str, usage: Usage, timings: Timings) -> None:
        for kind, counts in self._tokens.items():
            counts[model] += (count := getattr(usage, f"{kind}_tokens"))
            self._by_caller[caller, kind] += count
        self._first_token.labels(model).observe(timings.first_token_seconds)
        self._queue.labels(model).observe(timings.queue_seconds)
        if usage.completion_tokens > 1 and timings.generation_seconds:
            rate = (usage.completion_tokens - 1) / timings.generation_seconds
            self._rate.labels(model).observe(rate)
