"""The latency of events with `by=` under the default prior, while new keys arrive.

python benchmarks/many_keys.py [perf_counter|thread_time]
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import table

import streamblr

_NEW_KEY_SHARE = 0.02


def _columns(keys: np.ndarray, lines: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    x = random.normal(size=(len(keys), lines.shape[1] - 1))
    y = lines[keys, 0] + (x * lines[keys, 1:]).sum(axis=1) + random.normal(size=len(keys))
    return {"key": keys, "y": y} | {f"x{j}": column for j, column in enumerate(x.T)}


def _dicts(columns: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    for start in range(0, len(columns["y"]), 1_000):
        some = [column[start : start + 1_000].tolist() for column in columns.values()]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*some, strict=True))


def _laps(
    model: streamblr.Model, columns: dict[str, np.ndarray], predicts: bool, clock: Callable[[], float]
) -> np.ndarray:
    laps = np.empty(len(columns["y"]))
    for i, row in enumerate(_dicts(columns)):
        start = clock()
        if predicts:
            model.predict(row)
        model.update(row)
        laps[i] = clock() - start
    return laps


def _save_and_load(model: streamblr.Model, path: Path, clock: Callable[[], float]) -> tuple[float, float]:
    start = clock()
    model.save(path, force=True)
    save, loads = clock() - start, []
    for _ in range(3):
        gc.collect()
        start = clock()
        loaded = streamblr.load(path)
        loads.append(clock() - start)
        del loaded
    return save, float(np.median(loads))


def many_keys(
    keys: int,
    coefficients: int,
    events: int,
    *,
    predicts: bool = False,
    loaded: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Seconds, over so many `events` that follow at least one for each key. They may go to a `loaded` copy."""
    random, features = np.random.default_rng(0), [f"x{j}" for j in range(coefficients - 1)]
    is_new = random.random(events) < min(_NEW_KEY_SHARE, keys / 5 / events)
    known = keys + np.cumsum(is_new)
    lines = 1 + 0.5 * random.normal(size=(known[-1], coefficients))
    first = _columns(np.arange(max(2 * keys, 20_000)) % keys, lines, random)
    later = _columns(np.where(is_new, known - 1, random.integers(0, known)), lines, random)
    model, ungrouped, batch = (streamblr.Model("y", features, by=by) for by in ("key", None, "key"))
    for one in model, ungrouped:
        _laps(one, first, False, clock)
    batch.update_table({name: np.append(first[name], later[name]) for name in first})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.blr")
        if loaded:
            model.save(path)
            model = streamblr.load(path)
        laps = _laps(model, later, predicts, clock)
        save, load = _save_and_load(model, path, clock)
        batch_save, batch_load = _save_and_load(batch, path, clock)
    return {
        "median": float(np.median(laps)),
        "ungrouped median": float(np.median(_laps(ungrouped, later, predicts, clock))),
        "p99.9": float(np.quantile(laps, 0.999)),
        "longest": float(laps.max()),
        "new key median": float(np.median(laps[is_new])),
        "new key p99": float(np.quantile(laps[is_new], 0.99)),
        "save": save,
        "batch save": batch_save,
        "load": load,
        "batch load": batch_load,
    }


def main(clock: str = "perf_counter") -> None:
    cases = {
        f"{keys:,} keys of {size}, {'loaded, predict and update' if both else 'update'}": many_keys(
            keys, size, events, predicts=both, loaded=both, clock=getattr(time, clock)
        )
        for keys, size, events in [(50_000, 5, 200_000), (200, 30, 100_000)]
        for both in (False, True)
    }
    names = list(next(iter(cases.values())))
    table(["ms", *cases], ([name, *(f"{1e3 * one[name]:.4g}" for one in cases.values())] for name in names))


if __name__ == "__main__":
    main(*sys.argv[1:])
