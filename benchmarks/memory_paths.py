"""Paths whose inputs are arrays, dicts or a fitted model. Each factory returns the contenders by name."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, arrays

import streamblr

Contenders = dict[str, Callable[[], Any]]
STATED = {"prior_precision": 1.0, "noise_precision": 1.0}


def batches(rows: int, features: int, order: str) -> Contenders:
    """Calls that add up to at least 200,000 rows, and then the coefficients."""
    import polars as pl
    from bayesianbandits import NormalRegressor
    from river.linear_model import BayesianLinearRegression

    X, y = arrays(rows, features)
    X, calls, names = np.asarray(X, order=order), max(1, 200_000 // rows), [f"x{i}" for i in range(features)]
    frame, series = pl.DataFrame(X, schema=names), pl.Series(y)

    def ours() -> Any:
        posterior = streamblr.SequentialPosterior(features, intercept=False)
        for _ in range(calls):
            posterior.update_batch(X, y)
        return posterior.mean

    def bandits() -> Any:
        model = NormalRegressor(alpha=1.0, beta=1.0)
        for _ in range(calls):
            model.partial_fit(X, y)
        return model.coef_

    def river() -> Any:
        model = BayesianLinearRegression()
        for _ in range(calls):
            model.learn_many(frame, series)
        return [model.predict_one({name: 1.0}) for name in names]

    return {"streamblr": ours, "bayesianbandits": bandits, "River": river}


def event_loops(features: int, count: int, dicts: bool, options: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """Predict with uncertainty, then learn. Each loop calls `lap` after every event, if given one."""
    from river.linear_model import BayesianLinearRegression

    X, y = arrays(min(count, 10_000), features)
    names = [f"x{i}" for i in range(features)]
    vectors, rows = list(np.ascontiguousarray(X)), [dict(zip(names, row, strict=True)) for row in X.tolist()]
    picks = [i % len(X) for i in range(count)]

    def loop(predict: Callable[..., Any], learn: Callable[..., Any], inputs: list[Any], lap: Any) -> None:
        for x, target in zip(map(inputs.__getitem__, picks), map(y.tolist().__getitem__, picks), strict=True):
            predict(x)
            learn(x, target)
            if lap:
                lap()

    def ours(lap: Any = None) -> Any:
        settings = options | {"intercept": False}
        model = (
            streamblr.Model("y", names, **settings) if dicts else streamblr.SequentialPosterior(features, **settings)
        )
        loop(model.predict, model.update, rows if dicts else vectors, lap)
        return model.mean[:3]

    def river(lap: Any = None) -> Any:
        model = BayesianLinearRegression()
        loop(model.predict_dist_one, model.learn_one, rows, lap)
        return [model.predict_one({name: 1.0}) for name in names[:3]]

    return {"streamblr": ours, "River": river}


def p99(loop: Callable[..., Any]) -> float:
    """In microseconds."""
    laps: list[float] = []
    loop(lambda: laps.append(time.perf_counter()))
    return float(np.quantile(np.diff(laps), 0.99) * 1e6)


def _models(features: int) -> tuple[Any, Any]:
    from sklearn.linear_model import BayesianRidge

    X, y = arrays(50_000, features)
    model = streamblr.Model("y")
    model.update_table(pa.table({f"x{i}": x for i, x in enumerate(X.T)} | {"y": y}))
    return model, BayesianRidge().fit(X, y)


def _intervals(peer: Any, X: np.ndarray) -> list[np.ndarray]:
    mean, sd = peer.predict(X, return_std=True)
    return [mean, sd, mean - 1.959964 * sd, mean + 1.959964 * sd]


def predictions(rows: int, features: int) -> Contenders:
    posterior, X = streamblr.SequentialPosterior(features), np.ascontiguousarray(arrays(rows, features, 1)[0])
    posterior.update_batch(*arrays(50_000, features))
    peer, calls = _models(features)[1], range(max(1, 200_000 // rows))
    return {
        "streamblr": lambda: [posterior.predict(X).interval()[1][:5] for _ in calls][-1],
        "scikit-learn": lambda: [_intervals(peer, X)[3][:5] for _ in calls][-1],
    }


def file_predictions(data: Dataset, cache: Path) -> Contenders:
    """Both sides write with the same writer and settings."""
    from streamblr.io.scan import Scan
    from streamblr.io.writers import write_tables
    from streamblr.results.predictions import prediction_tables

    (model, peer), path = _models(data.features), data.paths(cache)[0]

    def written(tables: Any) -> Any:
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            write_tables(tables, f"{folder}/out.parquet")
            return pq.ParquetFile(f"{folder}/out.parquet").read_row_group(0)["upper"][:5].to_pylist()

    def theirs() -> Any:
        for batch in pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20).iter_batches(columns=data.names):
            yield pa.table(
                _intervals(peer, np.asarray(batch.to_tensor(row_major=False))), ["prediction", "se", "lower", "upper"]
            )

    return {
        "streamblr": lambda: written(
            prediction_tables(model.snapshot(), Scan.of(path, model.design, {}, {}, None), 0.95, [])
        ),
        "scikit-learn": lambda: written(theirs()),
    }
