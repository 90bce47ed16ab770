"""A model that follows a Delta table always equals a fit on deltalake's own reading of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from support import assert_same, fitted, numbers, wait_for

import streamblr
from streamblr.checks.verify import verify


def batch(seed):
    return numbers(40, seed).append_column("year", pa.array(np.resize([2023, 2024], 40)))


def changes(table, options=None):
    """Makes one change at each step, and gives the rows after it."""

    def opened():
        return DeltaTable(table, storage_options=options)

    def write(rows, mode="append", **how):
        write_deltalake(table, rows, mode=mode, partition_by=["year"], storage_options=options, **how)

    def vacuum():
        opened().vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)

    steps = [
        lambda: write(batch(0)),
        lambda: write(batch(1)),
        lambda: write(batch(1)),  # equal files, and yet other rows
        lambda: opened().delete("x0 > 1"),
        lambda: opened().update({"y": "y + 10"}, predicate="x1 > 0 and year = 2024"),
        lambda: opened().restore(2),
        lambda: (opened().optimize.compact(), vacuum()),
        lambda: write(batch(2).append_column("z", pa.array(range(40))), schema_mode="merge"),
        lambda: opened().optimize.compact(),
        vacuum,
        lambda: (write(batch(3), "overwrite", schema_mode="overwrite"), vacuum()),
        lambda: opened().delete(),
        lambda: write(batch(4)),
    ]
    for step in steps:
        step()
        yield opened().to_pyarrow_table(engine="datafusion")


FEATURES = ["x0", "x1", "x2", "year"]


def assert_fit_on(rows, model):
    assert model.n_rows == rows.num_rows
    if rows.num_rows:
        assert_same(model, fitted(rows, "y", FEATURES), rtol=1e-7)


@pytest.mark.parametrize("source", ["", "/delta", "/delta/year=2024", "/delta/**/*.parquet"])
def test_every_change_is_followed(tmp_path, source):
    for rows in changes(tmp_path / "delta"):
        model = streamblr.fit(f"{tmp_path}{source}", target="y", features=FEATURES, checkpoint=tmp_path / "m.blr")
        assert_fit_on(rows.to_pandas().query("year == 2024" if "2024" in source else "year > 0").pipe(pa.table), model)
        assert not model.n_rows or not verify(model, f"{tmp_path}{source}").problems


def test_changes_are_followed_in_a_bucket(bucket, tmp_path):
    table = f"{bucket[0]}/delta"
    for rows in islice(changes(table, {"aws_allow_http": "true"}), 7):  # as far as the first vacuum
        assert_fit_on(rows, streamblr.fit(table, target="y", features=FEATURES, checkpoint=tmp_path / "m.blr"))


def test_a_watched_table_is_followed(tmp_path):
    table, checkpoint, stop = tmp_path / "delta", tmp_path / "m.blr", threading.Event()
    write_deltalake(table, batch(0))
    write_deltalake(table, batch(1), mode="append")
    options = {"target": "y", "features": FEATURES, "checkpoint": checkpoint, "checkpoint_every": 0}
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(streamblr.fit, table, watch=True, stop=stop, **options)
        try:
            wait_for(lambda: watching.done() or (checkpoint.exists() and streamblr.load(checkpoint).n_rows == 80))
            DeltaTable(table).optimize.compact()
            DeltaTable(table).delete("x0 > 0")
            rows = DeltaTable(table).to_pyarrow_table(engine="datafusion")
            wait_for(lambda: watching.done() or streamblr.load(checkpoint).n_rows == rows.num_rows)
        finally:
            stop.set()
    assert_fit_on(rows, watching.result())
