"""Counts and timings in Prometheus' text format."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate

from streamblr.server.store import Store

CONTENT_TYPE = "text/plain; version=0.0.4"
_ROUTES = {"/update", "/predict", "/sample", "/summary", "/health", "/metrics"}
_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


def _family(name: str, kind: str, text: str, samples: Iterable[tuple[str, float]]) -> str:
    lines = [f"# HELP streamblr_{name} {text}", f"# TYPE streamblr_{name} {kind}"]
    return "\n".join([*lines, *(f"streamblr_{name}{labels} {value}" for labels, value in samples)]) + "\n"


class Metrics:
    def __init__(self) -> None:
        self._requests: Counter[tuple[str, int]] = Counter()
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        self._seconds: dict[str, float] = defaultdict(float)

    def observe(self, path: str, status: int, seconds: float) -> None:
        route = path if path in _ROUTES else "other"  # or callers could add series without end
        self._requests[route, status] += 1
        self._buckets[route][bisect_left(_BOUNDS, seconds)] += 1
        self._seconds[route] += seconds

    def _histogram(self) -> Iterable[tuple[str, float]]:
        for route, counts in self._buckets.items():
            for bound, count in zip([*_BOUNDS, "+Inf"], accumulate(counts), strict=True):
                yield f'_bucket{{route="{route}",le="{bound}"}}', count
            yield f'_sum{{route="{route}"}}', self._seconds[route]
            yield f'_count{{route="{route}"}}', sum(counts)

    def text(self, store: Store) -> str:
        requests = [(f'{{route="{route}",status="{status}"}}', n) for (route, status), n in self._requests.items()]
        plain = [
            ("rows", "gauge", "Rows in the model.", store.model.n_rows),
            ("journal_rows", "gauge", "Acknowledged rows not folded yet.", store.rows_committed - store.rows_folded),
            ("acknowledged_rows_total", "counter", "Rows made durable.", store.rows_committed),
            ("repeats_total", "counter", "Updates recognised by their Idempotency-Key.", store.repeats),
            ("commits_total", "counter", "Commits to the journal.", store.commits),
            ("checkpoints_total", "counter", "Folds into the checkpoint.", store.folds),
            ("write_failures_total", "counter", "Commits and folds that failed.", store.failures),
        ]
        return "".join(
            [
                _family("requests_total", "counter", "Requests answered.", requests),
                _family("request_seconds", "histogram", "Time until the answer began.", self._histogram()),
                *(_family(name, kind, text, [("", value)]) for name, kind, text, value in plain),
            ]
        )
