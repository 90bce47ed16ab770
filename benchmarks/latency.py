"""The tail latency of events and predictions under the default prior, while levels arrive and another thread saves.

Run: python benchmarks/latency.py [--only PATTERN]

Each case starts from no rows, and then predicts and learns events back to back, which leaves background work no idle
time. The first 256 events are the start-up, in which the prior is tuned inside the call, and are given apart.
"""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamblr

START_UP = 256
SECONDS_BETWEEN_SAVES = 1.0


@dataclass(frozen=True)
class Case:
    """The levels grow from `levels[0]` to `levels[1]` during the `events`. Any `loaded` rows come from a checkpoint."""

    numeric: int
    events: int
    levels: tuple[int, int] = (0, 0)
    loaded: int = 0
    half_life: int | None = None


CASES = {
    "30 numeric": Case(29, 300_000),
    "30, of them 20 levels": Case(9, 300_000, (4, 20)),
    "30 with a half-life": Case(9, 300_000, (4, 20), half_life=1_000),
    "30, loaded": Case(9, 300_000, (4, 20), 10_000),
    "500 numeric": Case(499, 30_000),
    "500, of them 480 levels": Case(19, 30_000, (100, 480)),
    "500, loaded": Case(19, 30_000, (100, 480), 10_000),
    "3,000 numeric": Case(2_999, 5_000),
    "3,000, of them 200 levels, loaded": Case(2_799, 5_000, (100, 200), 6_000),
    "3,000 levels": Case(5, 60_000, (100, 3_000)),
    "3,000 levels, loaded": Case(5, 60_000, (2_500, 3_000), 30_000),
    "1,500 levels, loaded": Case(5, 30_000, (1_200, 1_800), 20_000),
    "1M levels, loaded": Case(5, 200_000, (1_000_000, 1_010_000), 3_000_000),
}


def columns(case: Case, rows: int, levels: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    x = random.normal(size=(case.numeric, rows))
    y = np.cos(np.arange(case.numeric)) @ x / case.numeric**0.5 + np.sin(levels * 1.0) + random.normal(size=rows)
    return {f"x{i}": own for i, own in enumerate(x)} | ({"user": levels} if case.levels[1] else {}) | {"y": y}


def events(case: Case, random: np.random.Generator) -> Iterator[tuple[dict[str, float], bool]]:
    """Each event, and whether its level is new."""
    known = np.linspace(*case.levels, case.events).astype(int)
    is_new = np.diff(known, prepend=known[0]) > 0
    levels = np.where(is_new, known - 1, random.integers(np.maximum(known, 1)))
    for start in range(0, case.events, 100):
        some = columns(case, len(levels[start : start + 100]), levels[start : start + 100], random)
        for i, values in enumerate(zip(*(own.tolist() for own in some.values()), strict=True)):
            yield dict(zip(some, values, strict=True)), bool(is_new[start + i])


def starting_model(case: Case, path: Path, random: np.random.Generator) -> streamblr.Model:
    model = streamblr.Model("y", categorical=["user"] if case.levels[1] else None, half_life=case.half_life)
    if not case.loaded:
        return model
    model.update_table(pa.table(columns(case, case.loaded, np.arange(case.loaded) % case.levels[0], random)))
    model.save(path)
    loaded = streamblr.load(path)
    assert isinstance(loaded, streamblr.Model)
    return loaded


def measure(case: Case, path: Path) -> tuple[np.ndarray, np.ndarray, int]:
    """Milliseconds for each prediction and update, whether each brought a level, and the number of saves."""
    random, done, saves = np.random.default_rng(0), threading.Event(), []
    model, times, is_new = starting_model(case, path, random), np.empty((case.events, 2)), np.empty(case.events, bool)

    def keep_saving() -> None:
        while not done.wait(SECONDS_BETWEEN_SAVES):
            saves.append(model.save(path, force=True))

    saver = threading.Thread(target=keep_saving)
    for i, (row, is_new[i]) in enumerate(events(case, random)):
        if i == START_UP:
            saver.start()
        before = time.perf_counter()
        model.predict(row)
        between = time.perf_counter()
        model.update(row)
        times[i] = between - before, time.perf_counter() - between
    done.set()
    saver.join()
    return 1e3 * times, is_new, len(saves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    streamblr.warm_up()
    print("| Case | Call | Median, ms | p99.9 | Limit | Slowest | New level | Slowest at start-up | Saves |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, case in CASES.items():
        if re.search(arguments.only, name):
            with tempfile.TemporaryDirectory() as folder:
                times, is_new, saves = measure(case, Path(folder, "m.blr"))
            for call, own in zip(("predict", "update"), times.T, strict=True):
                later, new = own[START_UP:], own[START_UP:][is_new[START_UP:]]
                figures = [median := np.median(later), np.quantile(later, 0.999), max(1, 20 * median), later.max()]
                figures += [np.median(new) if len(new) else np.nan, own[:START_UP].max()]
                cells = " | ".join("" if np.isnan(value) else f"{float(f'{value:.2g}'):g}" for value in figures)
                print(f"| {name} | {call} | {cells} | {saves} |", flush=True)


if __name__ == "__main__":
    main()
