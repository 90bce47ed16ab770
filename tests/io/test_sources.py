import bz2
import gzip
import json
import logging
import lzma
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather as feather
import pytest
from support import FLIGHTS, assert_same, fitted, houses, numbers, write

import streamblr
from streamblr import DataError
from streamblr.io.sources import discover, file_at

close = np.testing.assert_allclose


def stream_bytes(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 37)
    return sink.getvalue().to_pybytes()


WRITERS = {
    "a.parquet": lambda f, p: write(p, f, row_group_size=50),
    "a.feather": lambda f, p: feather.write_feather(f, p, chunksize=90),
    "a.arrows": lambda f, p: p.write_bytes(stream_bytes(pa.table(f))),
    "a.csv": lambda f, p: f.to_csv(p),
    "a.TSV": lambda f, p: f.to_csv(p, sep="\t", index=False),
    "german.csv": lambda f, p: f.to_csv(p, sep=";", decimal=",", index=False, encoding="utf-8-sig"),
    "a.csv.gz": lambda f, p: p.write_bytes(gzip.compress(f.to_csv().encode())),
    "a.csv.bz2": lambda f, p: p.write_bytes(bz2.compress(f.to_csv().encode())),
    "a.csv.xz": lambda f, p: p.write_bytes(lzma.compress(f.to_csv().encode())),
    "a.csv.zst": lambda f, p: p.write_bytes(pa.compress(f.to_csv().encode(), "zstd", asbytes=True)),
    "a.jsonl": lambda f, p: f.to_json(p, orient="records", lines=True, date_format="iso", double_precision=15),
    "000000_0": lambda f, p: write(p, f),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_posterior(tmp_path, name):
    frame = houses().assign(sold=pd.date_range("2020-01-01", periods=400), lift=lambda f: f.floor > 4)
    frame.loc[3, "area"] = frame.loc[9, "city"] = None
    WRITERS[name](frame, tmp_path / name)
    model = streamblr.fit(tmp_path, target="price")
    assert_same(model, fitted(frame, "price"), rtol=1e-8)
    assert model.n_skipped == 2


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrows", "a.csv.gz", "a.csv.xz", "a.csv.zst"])
@pytest.mark.parametrize("kept", [0, 3, 0.5, -8])
def test_a_truncated_file_is_refused_by_name(tmp_path, name, kept):
    WRITERS[name](houses(), path := tmp_path / name)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2 if kept == 0.5 else kept])
    with pytest.raises(DataError, match=name):
        streamblr.fit(path, target="price")


def test_folders_and_globs_pass_over_what_is_not_data(tmp_path, caplog):
    caplog.set_level(logging.INFO, "streamblr")
    for name, seed in ("a.parquet", 0), ("deep/er/b.parquet", 1), (".hidden.parquet", 2), ("_tmp/c.parquet", 3):
        write(tmp_path / name, numbers(10, seed))
    write(tmp_path / "d.parquet.part", numbers(10, 4))
    for note in "README.md", "notes.txt", "_SUCCESS", "picture.png":
        (tmp_path / note).write_text("hello")
    (tmp_path / "loop").symlink_to(tmp_path)
    fitted(numbers(10)).save(tmp_path / "other.blr")
    fitted(numbers(10)).save(tmp_path / "0-model.parquet")
    assert streamblr.fit(tmp_path, target="y", checkpoint=tmp_path / "own.parquet").n_rows == 20
    assert "picture.png" in caplog.text
    assert streamblr.fit(tmp_path, checkpoint=tmp_path / "own.parquet").n_rows == 20
    (tmp_path / "loop").unlink()
    for pattern, rows in ("*", 20), ("**/*.parquet", 20), ("a*", 10), ("de*", 10):
        assert streamblr.fit(f"{tmp_path}/{pattern}", target="y").n_rows == rows
    with pytest.raises(DataError, match="No file matches"):
        streamblr.fit(f"{tmp_path}/*.csv", target="y")


def test_rotated_logs_are_data(tmp_path):
    names = ["a.csv", "a.csv.1", "a.csv.2.gz", "a.csv.gz.3", "a.csv.2024-01-01.gz", "a.csv.2024-01-01_13"]
    names += ["a.jsonl-20240101", "a.jsonl-20240102.gz"]
    frames = [numbers(10, seed).to_pandas() for seed in range(len(names))]
    for name, frame in zip(names, frames, strict=True):
        text = frame.to_csv(index=False) if "csv" in name else frame.to_json(orient="records", lines=True)
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    for name in "a.csv.1.bak", "a.csv.old", "a.csv.6F3a9bC1", "a.csv.1.md5", "notes.1":
        (tmp_path / name).write_text("x0,x1,x2,y\n1,2,3,4\n")
    for name, nothing in ("a.csv.4", b""), ("a.csv.5.gz", gzip.compress(b"")), ("a.jsonl", b""):
        (tmp_path / name).write_bytes(nothing)
    for source in tmp_path, f"{tmp_path}/a.*":
        assert_same(streamblr.fit(source, target="y"), fitted(pd.concat(frames)), rtol=1e-7)


def test_hive_partitions_are_columns(tmp_path):
    frame = houses().assign(code=lambda f: np.where(f.floor > 5, "007", "010"), floor=lambda f: f.floor % 3)
    frame.loc[0, "city"] = None
    keys = ["city", "floor", "code"]
    ds.write_dataset(pa.table(frame), tmp_path, format="parquet", partitioning=keys, partitioning_flavor="hive")
    model = streamblr.fit(tmp_path, target="price")
    assert_same(model, fitted(frame, "price", ["area", "w", *keys]), rtol=1e-7)
    assert model.missing == {"city": 1}
    grouped = streamblr.fit(tmp_path, target="price", features=["area"], by="city", ridge=1.0)
    assert_same(grouped.groups["Tromsø"], fitted(frame[frame.city == "Tromsø"], "price", ["area"], ridge=1.0))


def test_a_column_that_is_empty_in_the_first_file_takes_its_kind_from_a_later_one(tmp_path):
    (tmp_path / "0.csv").write_text("area,city,price\n")
    streamblr.fit(tmp_path, target="price", checkpoint=tmp_path / "m.blr")
    (tmp_path / "1.csv").write_text("area,city,price\n1,,2\n")
    write(tmp_path / "1.parquet", {"area": pa.nulls(1, pa.string()), "city": pa.nulls(1, pa.float64()), "price": [1]})
    houses().to_csv(tmp_path / "2.blr.csv")
    model = streamblr.fit(tmp_path, checkpoint=tmp_path / "m.blr")
    assert_same(model, fitted(houses(), "price", ["area", "city"]))


def test_flights_least_squares():
    model = streamblr.fit(FLIGHTS, target="arr_delay", features=["dep_delay", "distance", "hour"], ridge=0)
    assert (model.n_rows, model.n_rows + model.n_skipped) == (327_346, 336_776)
    close(model.mean, [-2.142145036, 1.019987861, -0.002555542380, -0.08290286018], rtol=1e-9)


def test_parquet_files_from_other_writers(reference):
    for name, facts in json.loads((reference / "parquet/index.json").read_text())["files"].items():
        path = reference / "parquet" / name
        for column, expected in facts.get("numeric_columns", {}).items():
            if "corrupt" in name:
                with pytest.raises(DataError, match="checksum"):
                    streamblr.fit(path, target=column)
                continue
            model = streamblr.fit(path, target=column, features=[], allow_missing=True)
            assert model.n_skipped == expected["nulls"] + expected["nans"], (name, column)
            assert model.n_rows + model.n_skipped == facts["rows"]
            slack = 1e-12 * model.n_rows * (model.noise_sd if model.n_rows > 1 else 0)
            assert math.isclose(model.mean[0] * model.n_rows, expected["sum_finite"], rel_tol=1e-12, abs_tol=slack)
    for name, column in ("list_columns.parquet", "int64_list"), ("nulls.snappy.parquet", "b_struct"):
        with pytest.raises(DataError, match=f"{column}' has the type"):
            streamblr.fit(reference / "parquet" / name, target=column, features=[])
    assert "string_col=1" in streamblr.fit(reference / "parquet/alltypes_plain.parquet", target="id").names
    with pytest.raises(DataError, match="'a' holds a time over 30,000 years away"):
        streamblr.fit(reference / "parquet/int96_from_spark.parquet", target="a")


def test_tables_as_people_saved_them(reference):
    tables = reference / "tables"
    published = json.loads((tables / "published.json").read_text())["auto-mpg.csv"]
    model = streamblr.fit(tables / "auto-mpg.csv", target="mpg", features=published["features"], ridge=0)
    assert model.n_rows == published["rows_used"]
    close(model.mean, np.array(published["coefficients"], float), atol=1.5e-6, rtol=0)
    close(model.se, np.array(published["standard_errors"], float), atol=1.5e-6, rtol=0)
    with pytest.raises(DataError, match="line 34"):
        streamblr.fit(tables / "auto-mpg-ragged.csv", target="mpg")
    endings = tables / "auto-mpg-cr-endings.csv"
    assert streamblr.fit(endings, target="mpg", features=["weight"]).n_rows == len(pd.read_csv(endings).dropna())
    assert streamblr.fit(tables / "winequality-red.csv", target="quality").n_rows == 1599
    assert streamblr.fit(tables / "penguins.csv", target="body_mass_g").n_rows == 333
    assert streamblr.fit(tables / "penguins.csv", target="body_mass_g", features=["species"]).n_rows == 342
    bikes = streamblr.fit(tables / "bike-day.csv", target="cnt")
    close(bikes.mean[-2:], 1, rtol=1e-9)


@pytest.mark.parametrize(
    ("source", "covered"),
    [
        ("lake", ["lake/a.csv", "lake/gone.csv", "lake/deep/gone.parquet"]),
        ("lake/a.csv", ["lake/a.csv"]),
        ("lake/*.csv", ["lake/a.csv", "lake/gone.csv"]),
        ("**/*.parquet", ["lake/deep/gone.parquet"]),
        ("la?e/", ["lake/a.csv", "lake/gone.csv", "lake/deep/gone.parquet"]),
    ],
)
def test_sources_cover_paths_that_need_not_exist(tmp_path, monkeypatch, source, covered):
    write(tmp_path / "lake/a.csv", numbers(3))
    monkeypatch.chdir(tmp_path)
    found = discover(source, may_be_empty=True)
    paths = ["lake/a.csv", "lake/gone.csv", "lake/deep/gone.parquet", "lake/_tmp/a.csv", "lake2/a.csv", "a.csv"]
    assert [path for path in paths if found.covers(str(tmp_path / path))] == covered
    assert not found.mirrors(str(tmp_path / "lake/a.csv"))


def test_the_file_at_a_path(tmp_path):
    write(tmp_path / "a.parquet", numbers(3))
    (tmp_path / "link.parquet").symlink_to("a.parquet")
    real, link = discover(tmp_path).sources
    assert (real.target, link.target) == ("", real.path)
    assert (file_at(real.path), file_at(link.path)) == (real, link)
    assert [file_at(str(tmp_path / name)) for name in ("", "b.parquet", "a.parquet/b")] == [None] * 3
