"""What everything but ingestion costs: by the size of the model, at start-up, and for each unit on a cluster."""

import copy
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import FLIGHTS, Dataset
from timing import seconds

import streamblr

OPERATIONS = ["`tune`", "`merge`", "`show`", "`save`", "`load`"]


def _model(coefficients: int, seed: int) -> streamblr.Model:
    """Four numeric columns, and one category with the other coefficients."""
    random, rows = np.random.default_rng(seed), 200_000
    X, levels = random.normal(size=(4, rows)), random.integers(0, coefficients - 5, rows)
    model = streamblr.Model("y", categorical="k")
    y = X.sum(axis=0) + np.sin(levels) + random.normal(size=rows)
    model.update_table(pa.table({f"x{i}": x for i, x in enumerate(X)} | {"k": levels, "y": y}))
    return model


def _operations(size: int, path: Path) -> list[float]:
    model, other = _model(size, 0), _model(size, 1)
    tune = seconds(lambda: (model.tune(), model.mean))
    merged = copy.copy(model)
    merge, save = seconds(lambda: merged.merge(other)), seconds(lambda: model.save(path))
    return [
        tune,
        merge,
        seconds(lambda: str(streamblr.load(path).summary())),
        save,
        seconds(lambda: streamblr.load(path)),
    ]


def size_rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        for size, repeats in (10, 9), (500, 5), (4000, 1):
            times = np.median([_operations(size, Path(folder, "m.blr")) for _ in range(repeats)], axis=0)
            yield [f"{size:,}", *(f"{1000 * each:,.{int(each < 0.01)}f} ms" for each in times)]


def _process(*arguments: object) -> str:
    command = [sys.executable, "-m", "streamblr", *map(str, arguments)]
    laps = [seconds(lambda: subprocess.run(command, capture_output=True, check=True)) for _ in range(7)]
    return f"{statistics.median(laps):.2f} s"


def _cluster(data: Dataset, cache: Path) -> Iterator[tuple[str, str]]:
    from streamblr.integrations.dask import connected

    source, tasks, results = data.paths(cache)[0], [], []
    with connected("local", 1) as client:
        streamblr.fit(source, target="y", client=client)
        start, driver = time.perf_counter(), time.process_time()
        submit = client.submit
        client.submit = lambda *task, **how: tasks.append(task) or submit(*task, **how)
        streamblr.fit(source, target="y", client=client)
        wall, driver = time.perf_counter() - start, time.process_time() - driver
        results.append(tasks[0][1]())
    yield "One Dask worker on one core", f"{source.stat().st_size / wall / 1e6:,.0f} MB/s"
    yield "Driver and scheduler, for each task", f"{driver / len(tasks) * 1000:.1f} ms of processor time"
    yield (
        "A task and its result",
        f"{len(pickle.dumps(tasks[0])) / 1000:.0f} kB and {len(pickle.dumps(results[0])) / 1000:.0f} kB",
    )


def other_rows(cache: Path, scale: float) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        path = Path(folder, "m.blr")
        yield "`streamblr --help`, whole process", _process("--help")
        features = "--features", "dep_delay,distance,carrier,origin,dest"
        yield (
            "The README's fit, whole process",
            _process("fit", FLIGHTS, "--target", "arr_delay", *features, "--checkpoint", path, "--restart"),
        )
        for data, label in (
            (Dataset(8_000_000, 32), "8M x 32"),
            (Dataset(5_000_000, 8, group_rows=250_000, files=5000), "5,000 files"),
        ):
            source = data.scaled(scale).paths(cache)[0].parent
            whole = min(
                seconds(lambda s=source: streamblr.fit(s, target="y", checkpoint=path, restart=True)) for _ in range(2)
            )
            model = streamblr.load(path)
            save = seconds(lambda model=model: (model.tune(), model.save(path)))
            yield (
                f"The checkpoint of {label}",
                f"{1000 * save:.0f} ms, {save / whole:.1%} of the fit, {path.stat().st_size / 1000:,.0f} kB",
            )
        yield (
            "A rerun over those files, with nothing new",
            f"{seconds(lambda: streamblr.fit(source, checkpoint=path)):.2f} s",
        )
    yield from _cluster(Dataset(8_000_000, 32, "ill", 250_000).scaled(scale), cache)
