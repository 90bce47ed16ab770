import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pytest
from pyarrow import csv
from support import numbers, write

import streamblr


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A folder of several formats that takes a while to read, and its undisturbed fit."""
    folder = tmp_path_factory.mktemp("large")

    def table(rows, seed):
        return numbers(rows, seed).append_column("k", pa.array(np.arange(rows) % 7 + seed).cast(pa.string()))

    write(folder / "a.parquet", table(3_000_000, 0), row_group_size=250_000, use_dictionary=False)
    for seed in range(1, 20):
        write(folder / f"b{seed}.parquet", table(2_000, seed))
    csv.write_csv(table(700_000, 20), folder / "c.csv")
    feather.write_feather(table(1_200_000, 21), folder / "d.feather")
    return folder, streamblr.fit(folder, target="y", threads=1)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
