"""Names, folders and the atomic write, as other tools and other filesystems present them."""

import gzip
import os
import stat

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, fitted, houses, numbers, run, write

import streamblr
from streamblr import CheckpointError, DataError
from streamblr.io import filesystem
from streamblr.io.uris import without_file_scheme


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.binary(min_size=1).map(os.fsdecode))
def test_a_file_uri_gives_back_any_path(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / f"a{name}"
    uri = path.as_uri()
    for spelling in uri, uri.replace("file://", "file://localhost"), uri.replace("file://", "file:"), str(path):
        assert without_file_scheme(spelling) == str(path)


def test_file_uris_name_sources_checkpoints_and_outputs(tmp_path):
    folder = tmp_path / "Tromsø 100% #1?"
    source, checkpoint, output = write(folder / "a b.parquet", numbers(30)), folder / "m 1.blr", folder / "p 1.parquet"
    streamblr.fit(folder.as_uri(), target="y", checkpoint=checkpoint.as_uri())
    assert streamblr.fit(f"{folder.as_uri()}/a%20b.parquet", checkpoint=checkpoint).n_rows == 30
    assert_same(streamblr.load(checkpoint.as_uri()), fitted(numbers(30)))
    run("predict", checkpoint.as_uri(), source.as_uri(), "--output", output.as_uri())
    assert pq.read_metadata(output).num_rows == 30
    assert "also an input" in run("predict", checkpoint, source, "--output", source.as_uri(), code=2).stderr


def test_paths_come_from_the_filesystem_and_not_from_the_uri():
    """Like HDFS, pyarrow's filesystem in memory leaves the host out of its paths."""
    memory, folder = filesystem.locate("mock://host/data", "")
    assert "host" not in folder
    memory.create_dir(f"{folder}/k=1")
    with filesystem.atomic_write("mock://host/data/k=1/a.parquet") as stream:
        pq.write_table(numbers(30), stream)
    for source in "mock://host", "mock://host/data", "mock://host/data/*/*.parquet", "mock://host/data/k=1/a.parquet":
        model = streamblr.fit(source, target="y", features=["x0"], checkpoint="mock://host/data/m.blr")
        assert (model.n_rows, list(model.ledger.paths)) == (30, ["mock://host/data/k=1/a.parquet"])


def test_an_unknown_scheme_is_refused_by_name():
    with pytest.raises(CheckpointError, match=r"nothing://a/m\.blr"):
        streamblr.load("nothing://a/m.blr")
    with pytest.raises(DataError, match="nothing://a/data"):
        streamblr.fit("nothing://a/data", target="y")


def test_sparks_json_is_read_and_other_json_is_not(tmp_path):
    frame = houses()
    lines = [part.to_json(orient="records", lines=True, double_precision=15) for part in (frame[:150], frame[150:])]
    (tmp_path / "part-00000.json").write_text(lines[0])
    (tmp_path / "part-00001-5f0c-c000.json.gz").write_bytes(gzip.compress(lines[1].encode()))
    (tmp_path / "part-00002-5f0c-c000.json").touch()
    (tmp_path / "prior.json").write_text('{"area": {"mean": 0, "sd": 1}}\n')
    (tmp_path / "metadata.json").write_text('{"area": 1, "city": "Oslo", "floor": 1, "w": 1, "price": 1}\n')
    assert_same(streamblr.fit(tmp_path, target="price"), fitted(frame, "price"), rtol=1e-8)


def test_a_null_folder_is_missing_and_keeps_its_identity_in_the_ledger(tmp_path):
    for seed, level in enumerate(["NULL", "a", "b"]):
        write(tmp_path / f"data/g={level}/0.parquet", numbers(20, seed))
    model = streamblr.fit(tmp_path / "data", target="y")
    assert (model.n_rows, model.missing, "g=NULL" in model.names) == (40, {"g": 20}, False)
    assert "g=NULL" in streamblr.fit(tmp_path / "data", target="y", missing_values=["-999"]).names
    model = streamblr.fit(tmp_path / "data", target="y", features=["x0"], checkpoint=tmp_path / "m.blr")
    assert model.ledger.entries[0].partition == (("g", "NULL"),)  # as version 0.1 stored it
    write(tmp_path / "data/g=NULL/copy.parquet", numbers(20, 0))
    assert streamblr.fit(tmp_path / "data", checkpoint=tmp_path / "m.blr").n_rows == 60


def test_a_null_folder_leaves_a_numeric_key_numeric(tmp_path):
    for seed, value in enumerate(["1", "2", "NULL"]):
        write(tmp_path / f"g={value}/0.parquet", numbers(20, seed))
    model = streamblr.fit(tmp_path, target="y", features=["g"])
    assert (model.names, model.n_rows) == (["intercept", "g"], 40)


def test_folders_without_inodes_are_each_read_once(tmp_path, monkeypatch):
    for seed, name in enumerate(["a/0.parquet", "b/0.parquet", "b/c/0.parquet"]):
        write(tmp_path / name, numbers(10, seed))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    real = os.stat

    def without_inode(*arguments, **options):
        fields, more = real(*arguments, **options).__reduce__()[1]
        return os.stat_result((fields[0], 0, *fields[2:]), more)

    monkeypatch.setattr(os, "stat", without_inode)
    assert streamblr.fit(tmp_path, target="y", count_duplicates=True).n_rows == 30


def test_a_write_replaces_all_or_nothing_and_keeps_the_mode_and_the_link(tmp_path):
    (path := tmp_path / "a").write_text("old")
    path.chmod(0o440)
    (link := tmp_path / "link").symlink_to(path)
    with pytest.raises(KeyboardInterrupt), filesystem.atomic_write(str(link)) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert (path.read_text(), sorted(tmp_path.iterdir())) == ("old", [path, link])
    with filesystem.atomic_write(str(link), durable=True) as stream:
        stream.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == ("new", 0o440, True)


def test_a_save_waits_for_a_reader_on_windows_but_not_for_ever(tmp_path, monkeypatch):
    in_use, replace = PermissionError(13, "Access is denied"), os.replace
    in_use.winerror = 5
    refusals = [in_use] * 3

    def as_on_windows(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", as_on_windows)
    fitted(numbers(10)).save(path := tmp_path / "m.blr")
    refusals += [in_use] * 1000
    monkeypatch.setattr(filesystem, "_SECONDS_FOR_READERS", 0.05)
    with pytest.raises(CheckpointError, match="intact"):
        fitted(numbers(20)).save(path)
    assert (streamblr.load(path).n_rows, list(tmp_path.glob(".*.tmp"))) == (10, [])
