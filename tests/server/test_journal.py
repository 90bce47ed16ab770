"""What other commands make of the files that a killed server leaves."""

import shutil
import signal
import sqlite3
import time
from contextlib import closing

import pyarrow as pa
import pytest
from click.testing import CliRunner
from streamblr.cli.main import streamblr as commands

import streamblr
from streamblr import CheckpointError
from streamblr.checkpoint import Writer, journal

TABLE = pa.table({"x": [1.0, 2.0, 4.0], "y": [1.0, 3.0, 4.0]})


@pytest.fixture(scope="module")
def wreck(serve, tmp_path_factory):
    """m.blr holds 3 rows and its journal 5 more. old.blr is from before the server."""
    folder = tmp_path_factory.mktemp("wreck")
    streamblr.fit(TABLE, target="y", checkpoint=folder / "m.blr").save(folder / "old.blr")
    server = serve(folder / "m.blr", "--checkpoint-every", "1000")
    for i in range(5):
        assert server.update([{"x": i, "y": i * i}], str(i))[0] == 200
    server.stop(signal.SIGKILL)
    return folder


@pytest.fixture(autouse=True)
def folder(wreck, tmp_path, monkeypatch):
    shutil.copytree(wreck, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(commands, arguments).exit_code


def count(path="m.blr"):
    return streamblr.load(path).n_rows


def test_fit_and_tune_fold_the_journal_and_serving_goes_on(serve, folder):
    assert streamblr.fit(TABLE, checkpoint="m.blr").n_rows == count() == 11
    assert run("tune", "m.blr", "--ridge", "1") == 0
    assert count(shutil.copy("m.blr", "alone.blr")) == 11
    server = serve(folder / "m.blr")
    assert server.update([{"x": 0, "y": 0}], "0")[1]["repeated"]
    assert server.summary()["rows"] == 11


def test_a_kill_between_save_and_trim_doubles_nothing():
    with Writer("m.blr") as writer:
        writer.write(streamblr.load("m.blr").to_checkpoint())
    assert count() == 8


def test_merge_counts_the_journal_and_never_drops_it():
    assert run("merge", "m.blr", "--output", "backup.blr") == 0
    assert run("merge", "old.blr", "--output", "m.blr") == 1
    assert count() == count("backup.blr") == 8
    assert run("merge", "old.blr", "m.blr", "--output", "m.blr") == 0
    assert count() == 8


def test_only_a_model_with_the_journals_rows_may_replace_the_checkpoint(folder):
    with pytest.raises(CheckpointError, match="acknowledged"):
        streamblr.load("old.blr").save("m.blr")
    streamblr.load("m.blr").save("m.blr")
    assert count() == 8
    with pytest.raises(CheckpointError, match="lacks"):
        streamblr.load("old.blr").save("m.blr")
    streamblr.load("old.blr").save("m.blr", force=True)
    assert count() == 3
    assert not list(folder.glob("*journal*"))


def test_restart_discards_the_journal(folder):
    streamblr.fit(TABLE, target="y", checkpoint="m.blr", restart=True)
    assert count() == 3
    assert not list(folder.glob("*journal*"))


@pytest.mark.parametrize("lost", ["m.blr.journal", "m.blr.journal-wal"])
def test_a_lost_journal_is_refused_with_a_way_out(folder, lost):
    (folder / lost).unlink()
    with pytest.raises(CheckpointError, match=r"missing.*an empty file"):
        count()
    (folder / "m.blr.journal").write_bytes(b"")
    assert count() == 3


def test_a_journal_without_its_checkpoint_is_not_overwritten(folder):
    (folder / "m.blr").unlink()
    with pytest.raises(CheckpointError, match="acknowledged"):
        streamblr.fit(TABLE, target="y", checkpoint="m.blr")


@pytest.mark.parametrize("older", ["old.blr", "serving.blr"])
def test_an_older_checkpoint_is_refused(older):
    shutil.copy("m.blr", "serving.blr")
    streamblr.load("m.blr").save("m.blr")
    shutil.copy(older, "m.blr")
    with pytest.raises(CheckpointError, match="does not match"):
        count()


def test_a_damaged_journal_is_refused(folder):
    (folder / "m.blr.journal-wal").unlink()
    (folder / "m.blr.journal").write_bytes(b"x" * 5000)
    with pytest.raises(CheckpointError, match="journal"):
        count()


def test_an_inspected_journal_still_counts_and_reading_creates_no_file(folder):
    with closing(sqlite3.connect("m.blr.journal")) as db:
        assert db.execute("SELECT count(*) FROM records").fetchone() == (5,)
    before = sorted(folder.iterdir())
    assert count() == 8
    assert sorted(folder.iterdir()) == before


def test_keys_outlive_their_rows_for_the_window_only(folder):
    now = int(time.time())
    with closing(journal.Journal(str(folder / "new.journal"), new_for="m.blr")) as opened:
        old = journal.AcceptedRequest(1, "[]", b"old", b"a", now - journal.KEY_SECONDS - 1)
        opened.append([old, journal.AcceptedRequest(2, "[]", b"new", b"b", now)])
        opened.trim(1)
        opened.trim(2)
        assert (opened.digest_of(b"old"), opened.digest_of(b"new")) == (None, b"b")


@pytest.mark.parametrize("has_index", [False, True])
def test_a_log_loads_from_a_read_only_folder(folder, has_index):
    if not has_index:
        (folder / "m.blr.journal-shm").unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    folder.chmod(0o555)
    try:
        assert count() == 8
    finally:
        folder.chmod(0o755)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before  # root could have written there


def test_a_large_commit_fits_an_old_sqlite_and_is_whole_or_absent(folder):
    requests = [journal.AcceptedRequest(number, "[]", None, None, 0) for number in range(1, 1001)]
    with closing(journal.Journal(path := str(folder / "new.journal"), new_for="m.blr")) as opened:
        opened._db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        with pytest.raises(CheckpointError, match="UNIQUE"):
            opened.append([*requests, requests[0]])
        assert not journal.read(path).records
        opened.append(requests)
        assert list(journal.read(path).records) == list(range(1, 1001))
