"""The benchmark's inputs, made once from fixed seeds and kept in a folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

FLIGHTS = Path(__file__).parents[1] / "data/flights"
FLIGHT_FEATURES = ["month", "day", "hour", "dep_delay", "air_time", "distance"]


def arrays(rows: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """X in Fortran order, and y. The coefficients are the same for every seed."""
    random = np.random.default_rng(seed + 1)
    X = random.standard_normal((features, rows)).T
    return X, X @ np.random.default_rng(0).uniform(1, 2, features) + random.standard_normal(rows)


@dataclass(frozen=True)
class Dataset:
    rows: int
    features: int
    kind: str = "plain"
    group_rows: int = 1_000_000  # in a row group
    files: int = 1
    suffix: str = "parquet"

    def scaled(self, share: float) -> "Dataset":
        files = max(1, int(self.files * share))
        return replace(self, rows=int(self.rows * share), files=files)

    @property
    def names(self) -> list[str]:
        return FLIGHT_FEATURES if self.kind == "flights" else [f"x{i}" for i in range(self.features)]

    def _table(self, rows: int, seed: int) -> pa.Table:
        random = np.random.default_rng([seed, 7])
        if self.kind == "flights":
            flights = pq.read_table(sorted(FLIGHTS.glob("*.parquet")), columns=[*FLIGHT_FEATURES, "arr_delay"])
            return flights.take(random.integers(0, len(flights), rows)).rename_columns([*FLIGHT_FEATURES, "y"])
        X, y = arrays(rows, self.features, seed)
        extra = {}
        if self.kind == "ill":  # epoch seconds, and a pair of columns that differ in the sixth digit
            y += X[:, 1] * -np.random.default_rng(0).uniform(1, 2, 2)[1]
            X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
            X[:, 2] = 1.7e9 + 1e4 * X[:, 2]
        elif self.kind == "weights":
            extra["w"] = random.uniform(0.5, 2, rows)
        elif self.kind == "groups":
            extra["g"] = random.integers(0, 10_000, rows)
        elif self.kind == "levels":
            for name, count in ("a", 500), ("b", 20):
                codes = random.integers(0, count, rows)
                extra[name] = pa.array([f"{name}{i:03}" for i in range(count)]).take(codes)
                y += np.random.default_rng(count).standard_normal(count)[codes]
        elif self.kind == "mixed":  # narrow types, as real tables have them
            X = [x.astype("f4") if i % 2 else (10 * x + 50).astype("i2") for i, x in enumerate(X.T)]
            return pa.table(dict(zip(self.names, X, strict=True)) | {"y": y})
        return pa.table(dict(zip(self.names, X.T, strict=True)) | extra | {"y": y})

    def _tables(self, rows: int, first_seed: int) -> Iterator[pa.Table]:
        step = self.group_rows * max(1, 250_000 // self.group_rows)
        for seed, start in enumerate(range(0, rows, step), first_seed):
            yield self._table(min(step, rows - start), seed)

    def paths(self, cache: Path) -> list[Path]:
        folder = cache / "-".join(map(str, vars(self).values()))
        paths = [folder / f"{i:05}.{self.suffix}" for i in range(self.files)]
        if not (folder / "_SUCCESS").exists():
            folder.mkdir(parents=True, exist_ok=True)
            schema = self._table(1, 0).schema
            for i, path in enumerate(paths):
                if self.suffix == "csv":
                    writer, options = csv.CSVWriter(path, schema), ()
                else:
                    codec = "zstd" if self.kind == "flights" else "snappy"
                    writer, options = pq.ParquetWriter(path, schema, compression=codec), (self.group_rows,)
                with writer:
                    for table in self._tables(self.rows // self.files, 10_000 * i):
                        writer.write_table(table, *options)
            (folder / "_SUCCESS").touch()
        return paths
