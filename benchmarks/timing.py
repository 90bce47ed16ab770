"""Alternating runs, and tables in Markdown."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

# A contender this slow is run once: its ratio needs no second look.
_LONG_SECONDS = 4.0


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(contenders: dict[str, Callable[[], Any]], rounds: int, tolerance: float) -> tuple[dict[str, float], set[str]]:
    """Median seconds, and whose answers differ from streamblr's. The first run pays for imports and the disk."""
    answers, laps = {}, {}
    for name, function in contenders.items():
        start = time.perf_counter()
        answers[name] = function()
        laps[name] = [time.perf_counter() - start]
    for _ in range(rounds):
        for name, function in contenders.items():
            if name == "streamblr" or len(laps[name]) < 2 or laps[name][-1] < _LONG_SECONDS:
                time.sleep(0.2)  # until the last contender's BLAS threads have stopped spinning
                laps[name].append(seconds(function))
    ours = np.asarray(answers["streamblr"])
    agree = {
        name: np.abs(a - ours).max() <= tolerance * np.abs(ours).max() for name, a in answers.items() if a is not None
    }
    return {name: statistics.median(each[1:]) for name, each in laps.items()}, {n for n in agree if not agree[n]}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
