"""Files to a fit: streamblr and each peer at its fastest fair setting. Each returns the slopes."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from pyarrow import csv

BATCH = 65_536
WEAK = 1e-9


def ours(data: Dataset, paths: list[Path], threads: int | None = None) -> Any:
    """Default settings: the automatic prior, fingerprints and a checkpoint."""
    import streamblr

    options = {"weights": {"weight": "w"}, "groups": {"by": "g"}}.get(data.kind, {})
    features = data.names + ["a", "b"] * (data.kind == "levels")
    with tempfile.TemporaryDirectory(dir=paths[0].parents[1]) as folder:
        model = streamblr.fit(
            paths[0].parent, target="y", features=features, checkpoint=f"{folder}/m.blr", threads=threads, **options
        )
    return (model.groups[0] if data.kind == "groups" else model).mean[1 : 1 + len(data.names)]


def ungrouped(data: Dataset, paths: list[Path]) -> None:
    ours(Dataset(data.rows, data.features), paths)


def decode_only(data: Dataset, paths: list[Path]) -> None:
    """The floor: two threads that decode every value, and do nothing with it."""
    if data.suffix == "csv":
        csv.read_csv(paths[0])
        return
    tasks = []
    for path in paths:
        footer = pq.read_metadata(path) if len(paths) == 1 else None
        count, step = footer.num_row_groups if footer else 1, max(1, 500_000 // data.group_rows)
        tasks += [(path, footer, range(first, min(first + step, count))) for first in range(0, count, step)]

    def decode(path: Path, footer: Any, groups: range) -> None:
        levels = ["a", "b"] if data.kind == "levels" else None
        file = pq.ParquetFile(path, metadata=footer, pre_buffer=False, buffer_size=1 << 16, read_dictionary=levels)
        for _ in file.iter_batches(min(BATCH, 4_000_000 // data.features), list(groups), use_threads=len(tasks) == 1):
            pass

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda task: decode(*task), tasks))


def _batches(data: Dataset, paths: list[Path]) -> Iterator[pa.RecordBatch]:
    for path in paths:
        if data.suffix == "csv":
            yield from csv.open_csv(path, csv.ReadOptions(block_size=4 << 20))
        else:
            levels = ["a", "b"] if data.kind == "levels" else None
            file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20, read_dictionary=levels)
            for batch in file.iter_batches(BATCH, use_threads=len(paths) == 1):
                yield batch.drop_null() if data.kind == "flights" else batch


def _matrices(data: Dataset, paths: list[Path]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """[1, X] and y, scaled by the root of any weight."""
    for batch in _batches(data, paths):
        X = np.empty((batch.num_rows, 1 + len(data.names)), order="F")
        X[:, 0] = 1.0
        for j, name in enumerate(data.names, 1):
            X[:, j] = batch[name].to_numpy()
        y = batch["y"].to_numpy()
        if data.kind == "weights":
            roots = np.sqrt(batch["w"].to_numpy())
            X *= roots[:, None]
            y = y * roots
        yield X, y


def numpy_loop(data: Dataset, paths: list[Path]) -> Any:
    gram = moment = 0.0
    for X, y in _matrices(data, paths):
        gram, moment = gram + X.T @ X, moment + X.T @ y
    return np.linalg.solve(gram, moment)[1:]


def bayesianbandits(data: Dataset, paths: list[Path]) -> Any:
    from bayesianbandits import NormalRegressor

    model = NormalRegressor(alpha=WEAK, beta=1.0)
    for X, y in _matrices(data, paths):
        model.partial_fit(X, y)
    return model.coef_[1:]


def river(data: Dataset, paths: list[Path]) -> Any:
    """`learn_many` on Polars frames. It has neither an intercept nor weights, so both go into the frame."""
    import polars as pl
    from river.linear_model import BayesianLinearRegression

    model = BayesianLinearRegression(alpha=WEAK, beta=1.0)
    for batch in _batches(data, paths):
        frame = pl.from_arrow(batch.append_column("one", pa.array(np.ones(batch.num_rows))))
        if data.kind == "weights":
            frame = frame.select(pl.exclude("w") * pl.col("w").sqrt())
        model.learn_many(frame.drop("y"), frame["y"])
    return np.array([model.predict_one({name: 1.0}) for name in data.names])


def polars_online(data: Dataset, paths: list[Path]) -> Any:
    import polars as pl
    import polars_online as po

    options = {"weights": {"weight": "w"}, "groups": {"group": "g"}}.get(data.kind, {})
    options |= {"gram_block_rows": 256} if data.features > 16 else {}
    spec = po.spec.ewridge(
        "m", targets=["y"], features=data.names, half_life=np.inf, solve_every=1e18, ridge=0.0, **options
    )
    bank, frame = po.ModelBank([spec]), pl.scan_parquet(paths)
    bank.fit(
        frame.drop_nulls() if data.kind == "flights" else frame, chunk_size=1_000_000 if data.kind == "groups" else None
    )
    solved = po.gram.solve(bank.gram("m", group="0" if data.kind == "groups" else None)[0], ridge=0.0)
    return np.ravel(solved)[1:]


def glum(data: Dataset, paths: list[Path]) -> Any:
    from glum import GeneralizedLinearRegressor

    frame = pq.read_table(paths, read_dictionary=["a", "b"]).to_pandas()
    model = GeneralizedLinearRegressor(family="normal", alpha=1e-8, l1_ratio=0).fit(frame.drop(columns="y"), frame["y"])
    return model.coef_[: data.features]


def tabmat(data: Dataset, paths: list[Path]) -> Any:
    """A `sandwich` loop over row groups, told every level beforehand."""
    import tabmat as tm

    known = {name: pa.array([f"{name}{i:03}" for i in range(count)]) for name, count in (("a", 500), ("b", 20))}
    file, gram = pq.ParquetFile(paths[0], read_dictionary=list(known)), 0.0
    for group in range(file.num_row_groups):
        table = file.read_row_group(group)
        dense = np.asarray(table.select([*data.names, "y"]).to_batches()[0].to_tensor(row_major=False))
        parts = [tm.DenseMatrix(dense)]
        for name, levels in known.items():
            column = table[name].chunk(0)
            codes = pa.compute.index_in(column.dictionary, levels).to_numpy()[column.indices.to_numpy()]
            parts.append(tm.CategoricalMatrix(codes, categories=np.arange(len(levels))))
        gram = gram + tm.SplitMatrix(parts).sandwich(np.ones(len(table)))
    others = np.delete(np.arange(len(gram)), data.features)
    return np.linalg.solve(gram[np.ix_(others, others)] + 1e-3 * np.eye(len(others)), gram[others, data.features])[
        : data.features
    ]
