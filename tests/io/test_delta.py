"""Delta tables against deltalake's own reading of them, and the managed tables that are refused."""

import datetime as dt
import json
import os
import shutil
import sys
import time
from decimal import Decimal
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyarrow import fs
from support import assert_same, fitted, numbers, run, write

import streamblr
from streamblr import DataError
from streamblr.io.sources import discover, file_at

FEATURES = ["x0", "x1", "x2"]


def years(rows=60, seed=0):
    return numbers(rows, seed).append_column("year", pa.array(np.resize([2023, 2024], rows)))


def rows_of(table):
    return DeltaTable(table.as_uri()).to_pyarrow_table(engine="datafusion")


def with_dead_files(table):
    write_deltalake(table.as_uri(), years(), partition_by=["year"])
    write_deltalake(table.as_uri(), years(40, 1), mode="append")
    DeltaTable(table.as_uri()).delete("x0 > 0.5")
    return table


def actions(table, kind):
    lines = [line for commit in sorted(table.glob("_delta_log/*.json")) for line in commit.read_text().splitlines()]
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit(table, *changes):
    """For what other writers put in a log and deltalake does not."""
    version = len(list(table.glob("_delta_log/*.json")))
    (table / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, changes)))


def needing(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}


@pytest.fixture(params=["disk", "s3"])
def publish(request, tmp_path):
    """Gives the name of tmp_path as it is now, on disk or as a copy in a bucket."""
    if request.param == "disk":
        return lambda: str(tmp_path)
    uri, _, filesystem = request.getfixturevalue("bucket")

    def upload():
        for path in filter(os.path.isfile, tmp_path.rglob("*")):
            with filesystem.open_output_stream(f"{uri[5:]}/{path.relative_to(tmp_path)}") as stream:
                stream.write(path.read_bytes())
        return uri

    return upload


def test_only_live_rows_count_however_the_table_is_reached(tmp_path, publish):
    live = rows_of(with_dead_files(tmp_path / "lake/delta"))
    latest = live.filter(pc.field("year") == 2024)
    write(tmp_path / "lake/plain/a.parquet", numbers(10, 5))
    root = publish()
    for source, expected in [
        ("lake/delta", live),
        ("lake/delta/**/*.parquet", live),
        ("lake/d*", live),
        ("lake/delta/year=2024", latest),
        ("lake/*/year=2024/*", latest),
        ("lake", pa.concat_tables([live.drop("year"), numbers(10, 5)])),
        ("**/*.parquet", pa.concat_tables([live.drop("year"), numbers(10, 5)])),
        ("lake/p*", numbers(10, 5)),
    ]:
        assert_same(streamblr.fit(f"{root}/{source}", target="y", features=FEATURES), fitted(expected, "y", FEATURES))
    found = discover(f"{root}/lake/*/year=2024")
    assert all(file.in_table and file_at(file.path) == file for file in found.sources)
    assert found.mirrors(f"{root}/lake/delta/year=2024/gone.parquet")
    assert not found.mirrors(f"{root}/lake/delta/year=2023/gone.parquet")
    assert not found.mirrors(f"{root}/lake/plain/year=2024/gone.parquet")


def test_a_named_dead_file_is_never_counted(tmp_path, publish, caplog):
    table = with_dead_files(tmp_path / "sales #1")
    root = publish()
    dead = f"{root}/sales #1/{actions(table, 'remove')[0]['path']}"
    with pytest.raises(DataError, match="may hold deleted rows"):
        streamblr.fit(dead, target="y")
    named = [f"{root}/{path.relative_to(tmp_path)}" for path in table.glob("*/*.parquet")]
    assert_same(streamblr.fit(named, target="y"), fitted(rows_of(table)))
    assert dead in caplog.text
    assert discover([path for path in named if path != dead]).mirrors(dead)


def test_links_into_a_table_give_live_rows_too(tmp_path):
    table = with_dead_files(tmp_path / "a table #1")
    latest = fitted(rows_of(table).filter(pc.field("year") == 2024), "y", FEATURES)
    for folder in "folders", "files":
        (tmp_path / folder).mkdir()
    (tmp_path / "folders/latest").symlink_to(table / "year=2024")
    for path in table.glob("year=2024/*"):
        (tmp_path / "files" / path.name).symlink_to(path)
    for source in "folders", "folders/latest", "folders/latest/*", "folders/*/*.parquet", "files", "files/*":
        assert_same(streamblr.fit(f"{tmp_path}/{source}", target="y", features=FEATURES), latest)


@pytest.mark.parametrize(
    "values",
    [
        ["a b/c%=é", "NA", None],
        ["1", "2", "3"],
        [1, 12, None],
        [0.1, 2.0, -7.25],
        [True, False, None],
        [Decimal("1.35"), Decimal("2.00"), None],
        [dt.date(2024, 1, day) for day in (1, 5, 30)],
        [dt.datetime(2024, 1, 1, hour, 4, 5, 6) for hour in (1, 5, 20)],
        [dt.datetime(2024, 1, 1, hour, tzinfo=dt.UTC) for hour in (1, 5, 20)],
    ],
    ids=str,
)
def test_partition_values_and_their_types_come_from_the_log(tmp_path, values):
    write_deltalake(tmp_path, numbers(60).add_column(0, "k", pa.array(values * 20)), partition_by=["k"])
    expected = fitted(rows_of(tmp_path))
    assert_same(streamblr.fit(tmp_path, target="y"), expected, rtol=1e-7)
    for number, add in enumerate(actions(tmp_path, "add")):  # as under delta.randomizeFilePrefixes
        (tmp_path / f"z{number}").mkdir()
        shutil.move(tmp_path / unquote(add["path"]), tmp_path / f"z{number}/a.parquet")
        removal = {"path": add["path"], "dataChange": False}
        commit(tmp_path, {"remove": removal}, {"add": add | {"path": f"z{number}/a.parquet"}})
    assert_same(streamblr.fit(tmp_path, target="y"), expected, rtol=1e-7)


def test_a_column_that_was_added_later_is_null_in_older_files(tmp_path):
    table, model, output = tmp_path / "delta", tmp_path / "m.blr", tmp_path / "out.parquet"
    write_deltalake(table, years(20), partition_by=["year"])
    added = {"z": np.arange(90.0) % 7, "city": ["a", "b", "c"] * 30, "on": np.datetime64("2024-01-01") + np.arange(90)}
    write_deltalake(table, pa.table(years(90, 1).to_pydict() | added), mode="append", schema_mode="merge")
    fit, expected = streamblr.fit(table, target="y", checkpoint=model), fitted(rows_of(table))
    assert_same(fit, expected, rtol=1e-7)
    assert fit.missing == expected.missing == dict.fromkeys(added, 20)
    run("predict", model, table, "--keep", "z,city,year", "--output", output)
    kept, stored = (one.select(["z", "city", "year"]).to_pylist() for one in (pq.read_table(output), rows_of(table)))
    assert sorted(kept, key=repr) == sorted(stored, key=repr)
    run("verify", model, table)
    with pytest.raises(DataError, match="no column 'zz'"):
        streamblr.fit(table, target="zz")


def test_rows_age_in_the_order_in_which_they_were_written(tmp_path):
    batches = [numbers(10, seed) for seed in range(6)]
    for batch in batches:
        write_deltalake(tmp_path, batch, mode="append")
        time.sleep(0.002)  # the log tells milliseconds
    assert_same(streamblr.fit(tmp_path, target="y", half_life=20), fitted(pa.concat_tables(batches), half_life=20))


def test_a_table_without_a_live_file_is_an_empty_source(tmp_path, publish, caplog):
    DeltaTable(with_dead_files(tmp_path / "lake/delta")).delete()
    root = publish()
    for source in "lake", "lake/delta", "lake/delta/year=2024", "**/*.parquet":
        assert streamblr.fit(f"{root}/{source}", target="y").n_rows == 0
    assert "lists no file" in caplog.text


def test_a_missing_file_and_a_damaged_log_are_named(tmp_path):
    write_deltalake(tmp_path, numbers(10))
    (path := next(tmp_path.glob("*.parquet"))).unlink()
    with pytest.raises(DataError, match=f"{path.name} is missing"):
        streamblr.fit(tmp_path, target="y")
    (tmp_path / "_delta_log/00000000000000000001.json").write_text('{"add": {"pa')
    with pytest.raises(DataError, match="The log of the Delta table"):
        streamblr.fit(tmp_path, target="y")


def test_a_table_made_anew_at_the_same_version_is_read_anew(tmp_path):
    for rows in 10, 20:
        shutil.rmtree(tmp_path)
        write_deltalake(tmp_path, numbers(rows))
        assert streamblr.fit(tmp_path, target="y").n_rows == rows


def deletion_vectors(table):
    add = actions(table, "add")[0]
    vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 4, "sizeInBytes": 40}
    removal = {"path": add["path"], "dataChange": True}
    changed = add | {"deletionVector": vector | {"cardinality": 6}}
    commit(table, needing("deletionVectors"), {"remove": removal}, {"add": changed})


def column_mapping(table):
    metadata = actions(table, "metaData")[0]
    schema = json.loads(metadata["schemaString"])
    for number, field in enumerate(schema["fields"], 1):
        field["metadata"] = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": field["name"]}
    metadata |= {"schemaString": json.dumps(schema), "configuration": {"delta.columnMapping.mode": "name"}}
    commit(table, {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}}, {"metaData": metadata})


def shallow_clone(table):
    commit(table, {"add": actions(table, "add")[0] | {"path": "file:///elsewhere/a.parquet"}})


def managed_by(marker):
    def convert(table):
        shutil.rmtree(table / "_delta_log")
        (table / marker).parent.mkdir()
        (table / marker).write_text("{}")

    return convert


REFUSED = {
    "deletion vectors": deletion_vectors,
    "column mapping": column_mapping,
    "futureFeature": lambda table: commit(table, needing("futureFeature")),
    "shallow clone": shallow_clone,
    "Hudi": managed_by(".hoodie/hoodie.properties"),
    "Iceberg": managed_by("metadata/00001-ab.metadata.json"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_rightly_is_refused_from_anywhere(tmp_path, publish, name):
    write_deltalake(table := tmp_path / "lake/t", numbers(10))
    write(table / "2024/01/a.parquet", numbers(10))
    write(tmp_path / "lake/plain/metadata/a.parquet", numbers(10))
    REFUSED[name](table)
    root = publish()
    sources = ["/lake/t/2024", "", "/lake/t", "/lake/t/2024/01/a.parquet", "/lake/t/20*", "/*/*/2024/*/*.parquet"]
    for source in sources if name in ("deletion vectors", "Hudi", "Iceberg") else sources[:1]:
        with pytest.raises(DataError, match=f"{name}.*pipe it in as an Arrow stream"):
            streamblr.fit(root + source, target="y")
    assert streamblr.fit(f"{root}/lake/p*", target="y").n_rows == 10


def test_deletion_vectors_that_are_only_enabled_are_no_obstacle(tmp_path):
    write_deltalake(tmp_path, numbers(10))
    commit(tmp_path, needing("deletionVectors", "columnMapping"))
    assert_same(streamblr.fit(tmp_path, target="y"), fitted(numbers(10)))


def test_parents_that_may_not_be_listed_are_no_error(storage, bucket, monkeypatch):
    uri, put, _ = bucket
    put("teams/ours/a.parquet", numbers(10))
    monkeypatch.setattr(storage, "refused", lambda method, path, _: "teams/ours" not in unquote(path))
    assert streamblr.fit(f"{uri}/teams/ours", target="y").n_rows == 10


def test_looking_again_at_an_unchanged_table_touches_none_of_its_files(storage, bucket, tmp_path):
    uri, _, filesystem = bucket
    fs.copy_files(str(with_dead_files(tmp_path)), f"{uri[5:]}/t", destination_filesystem=filesystem)
    first = discover(f"{uri}/t").sources
    storage.requests.clear()
    assert discover(f"{uri}/t").sources == first
    assert not [
        path for method, path in storage.requests if ".parquet" in path or (method, path[-5:]) == ("GET", ".json")
    ]


def test_the_extra_is_named_when_it_is_absent(tmp_path, monkeypatch):
    with_dead_files(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(streamblr.UsageError, match=r"pip install '.\[delta\]'"):
        streamblr.fit(tmp_path, target="y")


@pytest.mark.parametrize("where", ["year == 2024", "city == 'NA'", "not z > 3", "day >= '2024-01-02' or z == 1"])
def test_a_filter_on_partitions_and_on_added_columns(tmp_path, where):
    keys = {"city": ["NA", "EU", None] * 20, "day": [dt.date(2024, 1, day) for day in (1, 2, 2, 3)] * 15}
    write_deltalake(tmp_path, pa.table(years().to_pydict() | keys), partition_by=["year", *keys])
    later = pa.table(years(60, 1).to_pydict() | keys | {"z": np.arange(60) % 7})
    write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    options = {"target": "y", "features": FEATURES, "where": where}
    assert_same(streamblr.fit(tmp_path, allow_missing=True, **options), fitted(rows_of(tmp_path), **options))
