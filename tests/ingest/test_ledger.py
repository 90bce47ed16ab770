"""Every row counts exactly once, whatever happens to the files between runs."""

import gzip
import os
import shutil
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import STATED, assert_identical, assert_same, fitted, houses, numbers, write

import streamblr
from streamblr import DataError, UsageError
from streamblr.checks.verify import verify
from streamblr.io.files import File


def fit(folder, **options):
    return streamblr.fit(folder, checkpoint=folder.parent / "m.blr", **{"target": "y"} | options)


def age(path):
    os.utime(path, (time.time() - 3600,) * 2)


def test_a_rerun_reads_only_new_files_and_equals_one_run(folder, monkeypatch):
    for i in range(3):
        write(folder / f"{i}.parquet", numbers(100, i))
    fit(folder)
    write(folder / "3.parquet", numbers(100, 3))
    opened, plain_open = set(), File.open
    monkeypatch.setattr(File, "open", lambda file, **how: opened.add(file.path) or plain_open(file, **how))
    model = fit(folder)
    assert opened == {str(folder / "3.parquet")}
    opened.clear()
    saved = (folder.parent / "m.blr").stat().st_mtime_ns
    fit(folder)
    assert (opened, (folder.parent / "m.blr").stat().st_mtime_ns) == (set(), saved)
    assert_identical(model, streamblr.fit(folder, target="y"))


@pytest.mark.parametrize("rows", [100, 300_000])
def test_moved_touched_and_copied_files_are_known_by_content(folder, caplog, rows):
    a, b, c = (write(folder / f"{name}.parquet", numbers(rows, i)) for i, name in enumerate("abc"))
    before = fit(folder)
    a.rename(folder / "moved.parquet")
    age(b)
    shutil.copy(c, folder / "0-copy.parquet")
    assert_identical(fit(folder), before)
    assert f"{folder / 'moved.parquet'} was counted as {a}" in caplog.text
    assert f"Skipped {folder / '0-copy.parquet'}: it has the same content as {c}" in caplog.text
    assert fit(folder, count_duplicates=True).n_rows == 4 * rows
    assert fit(folder, count_duplicates=True).n_rows == fit(folder).n_rows == 4 * rows


def test_equal_footers_do_not_mean_equal_files(folder):
    x = np.arange(50.0)
    for name, y in ("a", x), ("b", x[::-1].copy()):
        write(folder / f"{name}.parquet", {"x": x, "y": y}, compression="none", use_dictionary=False)
    a, b = ((folder / f"{name}.parquet").read_bytes() for name in "ab")
    assert (len(a), a[-int.from_bytes(a[-8:-4], "little") :]) == (len(b), b[-int.from_bytes(b[-8:-4], "little") :])
    assert fit(folder).n_rows == 100


def test_equal_content_in_two_partitions_counts_twice(folder):
    for day in 1, 2:
        write(folder / f"day={day}/part.parquet", numbers(10))
    assert fit(folder, features=["x0"]).n_rows == 20


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_changed_file_is_refused_until_it_is_restored(folder, suffix):
    def save(table):
        path = folder / f"a.{suffix}"
        write(path, table) if suffix == "parquet" else table.to_pandas().to_csv(path)

    save(numbers(50))
    before = fit(folder)
    save(numbers(60, seed=1))
    with pytest.raises(DataError, match=rf"a\.{suffix} has changed.*`deleted="):
        fit(folder)
    save(numbers(50))
    assert_identical(fit(folder), before)


def test_a_file_that_fails_halfway_counts_once_it_is_repaired(folder):
    write(folder / "a.parquet", numbers(100))
    good = numbers(1_300_000, 1)
    bad = good.set_column(0, "x0", pa.array(np.where(np.arange(1_300_000) == 1_200_000, np.inf, good["x0"])))
    write(folder / "b.parquet", bad, row_group_size=100_000)
    with pytest.raises(DataError, match=r"b\.parquet, row 1,200,001: 'x0' is inf"):
        fit(folder, checkpoint_every=0)
    assert streamblr.load(folder.parent / "m.blr").n_rows == 100
    write(folder / "b.parquet", good, row_group_size=100_000)
    assert_identical(fit(folder), streamblr.fit(folder, target="y"))


def test_a_file_that_changes_while_it_is_read_is_noticed(folder):
    path = write(folder / "a.parquet", numbers(900_000), row_group_size=100_000, use_dictionary=False)

    def overwrite_a_value(*_):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\0")

    with pytest.raises(DataError, match=r"a\.parquet changed while it was read"):
        fit(folder, on_progress=overwrite_a_value, checkpoint_every=0)
    assert streamblr.load(folder.parent / "m.blr").n_rows == 0


@given(st.sampled_from(["csv", "jsonl"]), st.lists(st.floats(0.1, 1), max_size=4), st.booleans(), st.booleans())
def test_a_log_cut_anywhere_ends_as_the_whole_file(tmp_path_factory, kind, cuts, aged, grouped):
    frame = houses(40)[["area", "price", "city"]].round(3)
    text = (frame.to_csv(index=False) if kind == "csv" else frame.to_json(orient="records", lines=True)).encode()
    (folder := tmp_path_factory.mktemp("log") / "data").mkdir()
    options = STATED | {"target": "price", "by": "city" if grouped else None}
    for end in [*sorted(int(cut * len(text)) for cut in cuts), len(text)]:
        (folder / f"log.{kind}").write_bytes(text[:end])
        if aged:
            age(folder / f"log.{kind}")
        model = fit(folder, **options)
        assert text[:end].count(b"\n") - (kind == "csv") <= model.n_rows <= text[: end + 40].count(b"\n")
    whole = fitted(frame, **options)
    assert (list(model.groups), model.n_skipped, model.ledger.entries[0].rows) == (list(whole.groups), 0, 40)
    for key in whole.groups:
        assert_same(model.groups[key], whole.groups[key], rtol=1e-7)


def test_a_half_written_line_waits(folder, caplog):
    log = folder / "log.csv"
    log.write_text("x,y\n1,2\n2,3\n3")
    assert fit(folder).n_rows == 2
    assert "line 4 is incomplete" in caplog.text
    for last, count in ("3,4", 3), ("3,4e", 2), ("3,4e1\n4,7", 4):
        log.write_text(f"x,y\n1,2\n2,3\n{last}")
        assert fit(folder).n_rows == count
    assert_same(fit(folder), fitted(pa.table({"x": [1, 2, 3, 4], "y": [2, 3, 40, 7]})), rtol=1e-7)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_log_that_grew_and_was_renamed_counts_only_its_new_rows(folder, compress):
    frame, suffix = numbers(300).to_pandas(), "csv" if compress is bytes else "csv.gz"
    first, rest = compress(frame[:200].to_csv().encode()), compress(frame[200:].to_csv(header=False).encode())
    (folder / f"log.{suffix}").write_bytes(first)
    fit(folder)
    (folder / f"log.{suffix}").unlink()
    (folder / f"log.1.{suffix}").write_bytes(first + rest)
    (folder / f"old-backup.{suffix}").write_bytes(first)
    assert_same(fit(folder), fitted(frame))


def rows(first, last, header=True):
    return "x,y\n" * header + "".join(f"{i},{2 * i + np.sin(i):.6f}\n" for i in range(first, last))


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_an_unended_last_line_counts_at_any_age(folder):
    (folder / "log.csv").write_text(rows(0, 100) + "100,19")
    assert fit(folder).n_rows == 101
    age(folder / "log.csv")
    assert fit(folder, restart=True).n_rows == 101
    (folder / "typed.csv").write_text("x,y\n1,2\n3,abc")
    with pytest.raises(DataError, match="line 3, column 'y'"):
        fit(folder)


@pytest.mark.parametrize("rotated", ["2024.csv", "log1.csv"])
@pytest.mark.parametrize("size", [5, 100])
def test_logs_may_be_rotated_and_compressed(folder, rotated, size):
    log, old = folder / "log.csv", folder / rotated
    log.write_text(rows(0, size))
    fit(folder)
    append(log, rows(size, 200, header=False))
    log.rename(old)
    log.write_text(rows(200, 300))
    assert fit(folder).n_rows == 300
    (packed := old.with_suffix(".csv.gz")).write_bytes(gzip.compress(old.read_bytes()))
    old.unlink()
    model = fit(folder)
    assert (model.n_rows, verify(model, folder).ok) == (300, True)
    fit(folder, restart=True)
    old.write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert fit(folder).n_rows == 300


def test_a_copy_does_not_excuse_a_change_to_the_original(folder):
    (folder / "a.csv").write_text(rows(0, 100))
    fit(folder)
    shutil.copy2(folder / "a.csv", folder / "0-backup.csv")
    (folder / ".edited").write_text(rows(1, 100))
    (folder / ".edited").replace(folder / "a.csv")
    with pytest.raises(DataError, match="has changed"):
        fit(folder)


def test_a_backup_of_a_log_never_counts_twice(folder):
    (folder / "log.csv").write_text(rows(0, 200))
    (folder / "log_backup.csv").write_text(rows(0, 100))
    model = fit(folder)
    assert (model.n_rows, verify(model, folder).ok) == (200, True)
    with pytest.raises(DataError, match="count them twice"):
        streamblr.fit(folder / "log.csv", target="y").merge(streamblr.fit(folder / "log_backup.csv", target="y"))


def test_moves_are_known_out_of_a_partition_and_under_count_duplicates(folder):
    for name in "day=1/a.parquet", "day=1/twin.parquet":
        write(folder / name, numbers(10))
    assert fit(folder, features=["x0"], count_duplicates=True).n_rows == 20
    (folder / "day=1").rename(folder / "archive")
    assert fit(folder, count_duplicates=True).n_rows == 20


def test_a_long_addition_to_a_log_resumes_midway(folder):
    (folder / "log.csv").write_text(rows(0, 100))
    fit(folder)
    append(folder / "log.csv", rows(100, 400_000, header=False))
    stop = threading.Event()
    assert fit(folder, stop=stop, on_progress=lambda rows, *_: rows and stop.set()).ledger.unfinished.summary.rows
    assert_same(fit(folder), streamblr.fit(folder, target="y"), rtol=1e-6)


def test_a_giant_row_group_resumes_midway(folder):
    write(folder / "a.parquet", numbers(4_100_000, features=1), row_group_size=5_000_000, use_dictionary=False)
    stop = threading.Event()
    assert fit(
        folder, stop=stop, on_progress=lambda rows, *_: rows > 10**6 and stop.set()
    ).ledger.unfinished.summary.rows
    assert_identical(fit(folder, threads=1), streamblr.fit(folder, target="y"))


def test_mostly_missing_rows_stop_the_run_and_leave_no_checkpoint(folder):
    write(folder / "a.parquet", numbers(100).append_column("rare", pa.array([1.0, 2.0, *[None] * 98])))
    with pytest.raises(DataError, match=r"98 of 100 rows lack a value: 'rare' in 98.*`allow_missing="):
        fit(folder, checkpoint_every=0)
    assert not (folder.parent / "m.blr").exists()
    assert fit(folder, allow_missing=True).n_rows == fit(folder).n_rows == 2


@pytest.mark.parametrize(
    "option",
    [{"target": "x0"}, {"features": ["x0"]}, {"ridge": 2}, {"noise_precision": 1}, {"intercept": False},
     {"by": "x1"}, {"categorical": ["x1"]}, {"half_life": 9}, {"formula": "y ~ x0"}],
)  # fmt: skip
def test_an_option_that_contradicts_the_checkpoint_is_refused(folder, option):
    write(folder / "a.parquet", numbers(100))
    fit(folder, ridge=1)
    before = (folder.parent / "m.blr").read_bytes()
    with pytest.raises(UsageError, match=r"contradicts .*m\.blr"):
        fit(folder, **option)
    assert fit(folder, ridge=1.0, features=["x0", "x1", "x2"]).n_rows == 100
    assert (folder.parent / "m.blr").read_bytes() == before
    assert fit(folder, features=["x0"], restart=True).names == ["intercept", "x0"]


def test_merged_shards_resume_and_refuse_shared_files(folder):
    paths = [write(folder / f"{i}.parquet", houses(200, i)) for i in range(4)]
    model = streamblr.fit(paths[:2], target="price")
    model.merge(streamblr.fit(paths[2], target="price"))
    shutil.copy(paths[1], folder.parent / "copy.parquet")
    with pytest.raises(DataError, match=r"1\.parquet \(the other read it as .*copy\.parquet"):
        model.merge(streamblr.fit(folder.parent / "copy.parquet", target="price"))
    model.save(folder.parent / "m.blr")
    assert_same(fit(folder, target="price"), streamblr.fit(folder, target="price"), rtol=1e-7)


@pytest.mark.parametrize("options", [{}, {"half_life": 50_000}, {"by": "floor"}, {"by": "floor", "half_life": 900}])
def test_threads_change_no_bit(folder, options):
    frame = houses(1_300_000)
    write(folder / "a.parquet", frame[:1_200_000], row_group_size=70_000)
    frame[1_200_000:].to_csv(folder / "b.csv", index=False)
    one, three = (streamblr.fit(folder, target="price", threads=threads, **options) for threads in (1, 3))
    assert_identical(one, three)
    whole = fitted(pa.table(frame), "price", **options)
    for key in whole.groups:
        assert_same(one.groups[key], whole.groups[key], rtol=1e-6)
