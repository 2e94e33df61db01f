"""What Prometheus scrapes. It holds no text that a client sent."""

from collections.abc import Iterator
from dataclasses import asdict
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fourfold.server.catalog import Catalog, Desk
from fourfold.server.visit import Visit

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 5)]

# By the metric's name: the figure that it shows, and its meaning.
_GAUGES = {
    "requests_in_flight": ("in_flight", "HTTP requests that count against the limit."),
    "inputs_running": ("running", "Prompts and texts that the scheduler has started."),
    "inputs_waiting": ("waiting", "Prompts and texts in its queue."),
    "cache_pages": ("pages", "KV cache pages in use, the prefix cache's included."),
    "cache_page_limit": ("page_limit", "The most that memory allows."),
    "cache_window_pages": ("window_pages", "Pages of sliding windows in use."),
    "cache_bytes": ("cache_bytes", "The size of those pages and window pages."),
    "prefix_cache_pages": ("prefix_pages", "Pages that the prefix cache keeps until a request needs the room."),
    "prefix_cache_window_pages": ("prefix_window_pages", "Window pages that it keeps."),
    "prefix_cache_bytes": ("prefix_bytes", "The size of those."),
    "prefix_cache_hit_rate": ("hit_rate", "Hit tokens over queried tokens, since the start."),
}
_COUNTERS = {
    "prefix_cache_queried_tokens": ("prompt_tokens", "Prompt tokens that were given cache pages."),
    "prefix_cache_hit_tokens": ("cached_tokens", "Of those, the ones found in the prefix cache."),
    "preemptions": ("preemptions", "Times that a running input gave up its pages."),
    "replayed_tokens": ("replayed_tokens", "Tokens run again to rebuild sliding windows."),
    "drafted_tokens": ("drafted_tokens", "Tokens guessed by speculation."),
    "accepted_tokens": ("accepted_tokens", "Of those, the ones that were right."),
    "step_seconds": ("seconds", "Time spent running the model."),
}


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fourfold_{name}", meaning, ("model", *labels), registry=self.registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            names = "model", *labels
            return Histogram(f"fourfold_{name}_seconds", meaning, names, registry=self.registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests by status. 499 is a client who left.", "route", "status")
        self._tokens = counter("tokens", "Tokens of answered requests: prompt, cached (of those) or output.", "kind")
        self._whole = seconds("request", "From a request's arrival to its last byte.", "route")
        self._phases = seconds("phase", "A request's time by phase: prepare, queue, prefill or decode.", "phase")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._each_token = seconds("time_per_output_token", "A request's mean time for each token after its first.")

    def record(self, visit: Visit, status: int) -> None:
        model, route, work = visit.model_name, visit.route, visit.work
        self._requests.labels(model, route, status).inc()
        if status != 200 or not work.ended:
            return
        self._whole.labels(model, route).observe(perf_counter() - visit.arrived)
        tokens = {"prompt": work.prompt_tokens, "cached": work.cached_tokens, "output": work.written_tokens}
        for kind, count in tokens.items():
            self._tokens.labels(model, kind).inc(count)
        self._phases.labels(model, "prepare").observe(work.submitted - visit.arrived)
        self._phases.labels(model, "queue").observe(max(0.0, work.started - work.submitted))
        self._phases.labels(model, "prefill").observe((work.first_token or work.ended) - work.started)
        if work.first_token:
            self._first_token.labels(model).observe(work.first_token - visit.arrived)
            self._phases.labels(model, "decode").observe(work.ended - work.first_token)
        if work.longest_output > 1:
            self._each_token.labels(model).observe((work.ended - work.first_token) / (work.longest_output - 1))

    def collect(self) -> Iterator[Metric]:
        figures = {name: _figures(served.desk) for name, served in self._catalog.models.items()}
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                family = kind(f"fourfold_{name}", meaning, labels=["model"])
                for model, values in figures.items():
                    family.add_metric([model], values[field])
                yield family


def _figures(desk: Desk) -> dict[str, float]:
    usage = desk.engine.usage()
    hit_rate = usage.cached_tokens / max(1, usage.prompt_tokens)
    return asdict(usage) | {"in_flight": desk.requests, "seconds": desk.seat.seconds, "hit_rate": hit_rate}
