"""Counts and timings for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamblr.server.monitor import RECENT_ROWS, Monitor
from streamblr.server.replica import Replica
from streamblr.server.store import Store

CONTENT_TYPE = "text/plain; version=0.0.4"
REASON = "streamblr.reason"  # in a request's scope, for a refusal whose status has several causes
_REASONS = {
    400: "malformed",
    401: "token",
    403: "origin",
    404: "no_route",
    405: "no_route",
    409: "key_reused",
    413: "too_large",
    415: "malformed",
    422: "invalid",
    503: "unavailable",
}
_ROUTES = {"/update", "/model", "/predict", "/sample", "/summary", "/health", "/metrics"}
_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


def _of_writing(store: Store) -> Iterator[Metric]:
    unfolded = store.rows_committed - store.rows_folded
    yield GaugeMetricFamily("streamblr_journal_rows", "Acknowledged rows not folded yet.", unfolded)
    yield CounterMetricFamily("streamblr_acknowledged_rows", "Rows made durable.", store.rows_committed)
    yield CounterMetricFamily("streamblr_repeats", "Updates recognised by their Idempotency-Key.", store.repeats)
    yield CounterMetricFamily("streamblr_commits", "Commits to the journal.", store.commits)
    yield CounterMetricFamily("streamblr_checkpoints", "Folds into the checkpoint.", store.folds)
    yield CounterMetricFamily("streamblr_write_failures", "Commits, folds and swaps that failed.", store.failures)


def _of_predictions(monitor: Monitor) -> Iterator[Metric]:
    def by_target(name: str, text: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"streamblr_{name}", text, labels=["target"])

    coverage = by_target("recent_coverage", f"Share of the last {RECENT_ROWS} checked rows within their 95% interval.")
    errors = by_target("recent_error_sds", "Root mean square of those rows' errors, in predicted SDs.")
    noise = by_target("noise_sd", "The noise SD at the last checked row. With groups, its median over those rows.")
    for target, scores in monitor.scores():
        coverage.add_metric([target], scores.coverage)
        errors.add_metric([target], scores.error_sds)
        noise.add_metric([target], scores.noise_sd)
    unseen = CounterMetricFamily("streamblr_unseen_levels", "Checked rows with a new level or key.", labels=["column"])
    for column, count in monitor.unseen.items():
        unseen.add_metric([column], count)
    yield from (coverage, errors, noise, unseen)
    yield CounterMetricFamily("streamblr_checked_rows", "Rows predicted before being learned.", monitor.checked_rows)
    yield CounterMetricFamily("streamblr_surprises", "Checked values that were wildly far off.", monitor.surprises)


class _Counts(Collector):
    """Read at each scrape, so that an update pays nothing for them."""

    def __init__(self, source: Store | Replica) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        source = self._source
        is_read_only = isinstance(source, Replica) or source.replaced
        yield GaugeMetricFamily("streamblr_rows", "Rows in the model.", source.model.n_rows)
        yield GaugeMetricFamily("streamblr_read_only", "1 while updates are not taken.", is_read_only)
        yield CounterMetricFamily("streamblr_model_loads", "Models that have taken another's place.", source.loads)
        if isinstance(source, Replica):
            yield CounterMetricFamily("streamblr_load_failures", "Checkpoints that did not load.", source.failures)
        else:
            yield from _of_writing(source)
            yield from _of_predictions(source.monitor)


class Metrics:
    def __init__(self, source: Store | Replica) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        requests = Counter("streamblr_requests", "Requests answered.", ["route", "status"], registry=registry)
        seconds = Histogram(
            "streamblr_request_seconds", "Time until the answer began.", ["route"], registry=registry, buckets=_BOUNDS
        )
        # Finding a series by its labels costs more than adding to it.
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self._refusals = Counter("streamblr_refusals", "Requests refused or dropped.", ["reason"], registry=registry)
        for reason in _REASONS.values():
            self._refusals.labels(reason)
        registry.register(_Counts(source))

    def count_refusal(self, reason: str) -> None:
        self._refusals.labels(reason).inc()

    def observe(self, path: str, status: int, reason: str | None, seconds: float) -> None:
        if status in _REASONS:
            self.count_refusal(reason or _REASONS[status])
        route = path if path in _ROUTES else "other"  # or callers could add series without end
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
