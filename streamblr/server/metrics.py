"""Counts and timings for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamblr.server.store import Store

CONTENT_TYPE = "text/plain; version=0.0.4"
_ROUTES = {"/update", "/predict", "/sample", "/summary", "/health", "/metrics"}
_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


class _StoreCounts(Collector):
    """Read at each scrape, so that an update pays nothing for them."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        store = self._store
        unfolded = store.rows_committed - store.rows_folded
        yield GaugeMetricFamily("streamblr_rows", "Rows in the model.", store.model.n_rows)
        yield GaugeMetricFamily("streamblr_journal_rows", "Acknowledged rows not folded yet.", unfolded)
        yield CounterMetricFamily("streamblr_acknowledged_rows", "Rows made durable.", store.rows_committed)
        yield CounterMetricFamily("streamblr_repeats", "Updates recognised by their Idempotency-Key.", store.repeats)
        yield CounterMetricFamily("streamblr_commits", "Commits to the journal.", store.commits)
        yield CounterMetricFamily("streamblr_checkpoints", "Folds into the checkpoint.", store.folds)
        yield CounterMetricFamily("streamblr_write_failures", "Commits and folds that failed.", store.failures)


class Metrics:
    def __init__(self, store: Store) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        requests = Counter("streamblr_requests", "Requests answered.", ["route", "status"], registry=registry)
        seconds = Histogram(
            "streamblr_request_seconds", "Time until the answer began.", ["route"], registry=registry, buckets=_BOUNDS
        )
        # Finding a series by its labels costs more than adding to it.
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        registry.register(_StoreCounts(store))

    def observe(self, path: str, status: int, seconds: float) -> None:
        route = path if path in _ROUTES else "other"  # or callers could add series without end
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
