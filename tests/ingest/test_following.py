"""The model follows a folder through compactions, corrections, rotations and restarts."""

import gzip
import os
import shutil
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lake import append, assert_holds, day, fit, save, saved
from support import assert_identical, run

import streamblr
from streamblr import DataError
from streamblr.checks.verify import verify
from streamblr.ledger import parts

COARSE = pd.DataFrame({"x": [0, 1, 1], "g": "a", "y": [1, 0, 1]})


@pytest.fixture
def days(folder):
    """Four days, counted."""
    for number in range(4):
        save(folder / f"{number}.parquet", day(number))
    fit(folder)
    return [day(number) for number in range(4)]


def empty(folder):
    for path in folder.iterdir():
        path.unlink()


def test_rows_stay_while_nothing_new_comes_and_then_the_run_asks(folder, days, caplog):
    caplog.set_level("INFO")
    (folder / "1.parquet").unlink()
    assert_holds(fit(folder), *days)
    assert "1.parquet'), and their 40 rows stay in the model" in caplog.text
    save(folder / "4.parquet", day(4))
    before = saved(folder)
    message = run("fit", folder, "--checkpoint", folder.parent / "m.blr", code=1).stderr
    assert "--deleted keep" in message
    assert "--deleted drop" in message
    assert saved(folder) == before


@pytest.mark.parametrize("answer", ["keep", "drop"])
def test_the_answer_is_remembered(folder, days, answer):
    fit(folder, deleted=answer)
    for number in 1, 2:
        (folder / f"{number}.parquet").unlink()
        save(folder / f"new{number}.csv", day(10 + number))
        model = fit(folder)
    assert_holds(model, *(days if answer == "keep" else days[::3]), day(11), day(12))


@pytest.mark.parametrize("answer", [None, "keep", "drop"])
@pytest.mark.parametrize("names", [["all.parquet"], ["a.csv", "b.csv.gz", "c.parquet"], ["0.parquet"]])
def test_a_compaction_beside_a_new_day_counts_only_that_day(folder, days, answer, names):
    empty(folder)
    shuffled = pd.concat(days).sample(frac=1, random_state=0)
    for i, name in enumerate(names):
        save(folder / name, shuffled[i :: len(names)])
    save(folder / "new.parquet", day(9))
    assert_holds(model := fit(folder, deleted=answer), *days, day(9))
    assert verify(model, folder).ok
    model.remove(folder / names[0])
    assert_holds(model, shuffled.iloc[np.arange(160) % len(names) > 0], day(9))


def test_a_compaction_is_seen_among_files_that_a_shell_has_named(folder, days):
    empty(folder)
    named = [save(folder / "all.parquet", *days), save(folder / "new.parquet", day(9))]
    assert_holds(streamblr.fit(named, checkpoint=folder.parent / "m.blr"), *days, day(9))
    empty(folder)
    model = streamblr.fit(save(folder / "next.parquet", day(8)), checkpoint=folder.parent / "m.blr")
    assert_holds(model, *days, day(9), day(8))


def test_a_compaction_that_was_counted_beside_its_sources_heals_once_they_go(folder, days):
    save(folder / "all.parquet", *days)
    fit(folder)
    for number in range(4):
        (folder / f"{number}.parquet").unlink()
    assert_holds(fit(folder), *days)


def test_an_inbox_heals_even_if_the_sources_of_a_compaction_go_one_by_one(folder):
    for number in 1, 2:
        save(folder / f"{number}.parquet", day(number))
    save(folder / "0-all.parquet", day(1), day(2))
    fit(folder, deleted="keep")
    for number in 1, 2:
        (folder / f"{number}.parquet").unlink()
        save(folder / f"new{number}.parquet", day(10 + number))
        model = fit(folder)
    assert_holds(model, *map(day, (1, 2, 11, 12)))


def test_compactions_that_straddle_parts_leave_the_parts_small(folder, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_OF_FILES", 6)
    paths = [save(folder / f"{number:02}.parquet", day(number)) for number in range(24)]
    fit(folder)
    for start in range(0, 24, 3):
        save(folder / f"from{start:02}.parquet", *map(day, range(start, start + 3)))
    for path in paths:
        path.unlink()
    model = fit(folder)
    assert max(len(part.members) for part in model.ledger.parts) == 2
    model.remove(folder / "from00.parquet")
    assert_holds(model, *map(day, range(3, 24)))


def test_a_mirror_drops_one_file_of_a_part_whose_others_were_rewritten(folder, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_OF_FILES", 1)
    paths = [save(folder / f"{number}.csv", day(number, 400)) for number in range(3)]
    fit(folder)
    paths[0].unlink()
    paths[1].unlink()
    save(folder / "1.parquet", day(1, 400))
    assert_holds(fit(folder, deleted="drop"), day(1, 400), day(2, 400))


def test_a_rotated_log_may_be_caught_in_the_middle_of_a_line(folder):
    log = save(folder / "a.csv", day(0))
    fit(folder)
    log.rename(folder / "a.csv.1")
    log.write_bytes(save(log, day(1)).read_bytes() + b"0.5,a")
    assert not verify(streamblr.load(folder.parent / "m.blr"), folder).ok
    assert_holds(fit(folder), day(0), day(1))


@pytest.mark.parametrize("name", ["a.parquet", "b.csv"])
def test_entries_of_format_1_are_known_in_other_forms(folder, name):
    save(folder / "a.csv", day(0))
    packed = save(folder / "b.csv.gz", day(1))
    model = fit(folder)
    for number, entry in model.ledger.numbered.items():
        model.ledger.put(replace(entry, row_digest=None, opening="", text=entry.text and ("", entry.length)), number)
    model.save(folder.parent / "m.blr")
    if name == "a.parquet":
        save(folder / name, day(0))
        append(packed, day(2))
    else:
        packed.unlink()
        save(folder / name, day(1), day(2))
    assert_holds(fit(folder), day(0), day(1), day(2))


def test_a_drop_that_is_refused_is_not_remembered(folder, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_OF_FILES", 1)
    for name in "a/0.csv", "a/1.csv", "b/2.csv":
        save(folder / name, day(int(name[2])))
    fit(folder)
    before = saved(folder)
    for name in "a/0.csv", "b/2.csv":
        (folder / name).unlink()
    with pytest.raises(DataError, match=r"2\.csv.* gone"):
        streamblr.fit(folder / "a", checkpoint=folder.parent / "m.blr", deleted="drop")
    assert saved(folder) == before


def test_an_inbox_takes_a_name_again_once_a_run_has_seen_it_free(folder, days):
    (folder / "1.parquet").unlink()
    fit(folder, deleted="keep")
    save(folder / "1.parquet", day(5))
    assert_holds(fit(folder), *days, day(5))


@pytest.mark.parametrize(("second", "count_duplicates"), [([COARSE, COARSE[::-1]], False), ([COARSE], True)])
def test_an_inbox_counts_a_coarse_batch_that_starts_as_a_deleted_one_did(folder, second, count_duplicates):
    first = save(folder / "monday.csv", COARSE)
    fit(folder, deleted="keep")
    first.unlink()
    save(folder / "tuesday.csv", *second)
    assert_holds(fit(folder, count_duplicates=count_duplicates), COARSE, *second)


def test_a_log_that_swallows_another_counts_neither_again(folder):
    first, second = save(folder / "a.csv", day(0)), save(folder / "b.csv", day(1))
    fit(folder)
    append(first, day(1))
    second.unlink()
    assert_holds(fit(folder), day(0), day(1))


@pytest.mark.parametrize("name", ["1.parquet", "1-corrected.parquet"])
@pytest.mark.parametrize("column", ["y", "g"])
def test_a_corrected_day_is_refused_until_the_model_may_mirror(folder, days, name, column):
    days[1].loc[7, column] = {"y": 0.0, "g": "z"}[column]
    (folder / "1.parquet").unlink()
    save(folder / name, days[1])
    before = saved(folder)
    with pytest.raises(DataError, match=r"1\.parquet.*`deleted='drop'`"):
        fit(folder)
    assert saved(folder) == before
    assert_holds(fit(folder, deleted="drop"), *days)


def test_a_damaged_replacement_leaves_the_old_day_in(folder, days):
    (folder / "1.parquet").write_bytes((folder / "1.parquet").read_bytes()[:-9])
    before = saved(folder)
    with pytest.raises(DataError, match=r"1\.parquet"):
        fit(folder, deleted="drop", checkpoint_every=0)
    assert saved(folder) == before


def test_an_inbox_refuses_a_change_in_place_and_takes_a_name_again_once_it_was_free(folder, days):
    save(folder / "1.parquet", day(5))
    with pytest.raises(DataError, match=r"1\.parquet has changed.*`remove\(\)`"):
        fit(folder, deleted="keep")
    (folder / "1.parquet").rename(folder / "5.parquet")
    fit(folder, deleted="keep")
    save(folder / "1.parquet", day(6))
    assert_holds(fit(folder), *days, day(5), day(6))


def test_a_rewrite_with_the_old_size_and_time_is_noticed(folder):
    path = save(folder / "a.csv", COARSE)
    fit(folder)
    before = path.stat()
    save(path, COARSE.assign(y=[7, 0, 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match="has changed"):
        fit(folder)


def test_few_coarse_rows_may_agree_by_chance(folder):
    save(folder / "a.csv", COARSE)
    save(folder / "b.csv", COARSE[::-1])
    save(folder / "c.csv", COARSE, COARSE)
    assert fit(folder).n_rows == 12
    (folder / "b.csv").unlink()
    save(folder / "d.parquet", COARSE)
    with pytest.raises(DataError, match="`deleted='keep'`"):
        fit(folder)
    assert fit(folder, deleted="keep").n_rows == 15


def test_an_inbox_counts_two_quiet_days_on_one_grid(folder):
    for number in 1, 2:
        empty(folder)
        save(folder / f"{number}.csv", pd.DataFrame({"x": range(48), "g": "a", "y": 0, "date": number}))
        assert fit(folder, deleted="keep").n_rows == 48 * number


def test_files_that_differ_only_in_an_unused_column_both_count(folder):
    for name in "ab":
        save(folder / f"{name}.parquet", day(0).assign(shop=name))
    assert fit(folder).n_rows == 80


@pytest.mark.parametrize("frame", [day(0), COARSE])
@pytest.mark.parametrize("names", [("a.csv", "a.parquet"), ("a.csv.gz", "a.csv.xz"), ("a.csv", "b.csv.gz")])
def test_two_forms_of_one_table_count_once_whichever_remains(folder, frame, names):
    first, _ = (save(folder / name, frame) for name in names)
    assert fit(folder).n_rows == len(frame)
    first.unlink()
    save(folder / "new.csv", day(1))
    assert_holds(model := fit(folder), frame, day(1))
    assert verify(model, folder).ok


def test_a_packed_log_may_be_unpacked_and_grow_and_dumps_may_be_cumulative(folder):
    save(folder / "dump1.csv.gz", day(0))
    fit(folder)
    save(folder / "dump2.csv.gz", day(0), day(1))
    save(folder / "dump0.csv.gz", day(0)[:20])
    assert_holds(fit(folder), day(0), day(1))
    (folder / "dump2.csv.gz").unlink()
    save(folder / "dump2.csv", day(0), day(1), day(2))
    assert_holds(fit(folder), day(0), day(1), day(2))


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize("name", ["a.{}.csv", "a.csv.{}", "a.csv.{}.gz"])
@pytest.mark.parametrize("by_copy", [False, True])
def test_a_log_may_be_rotated_again_and_again(folder, size, name, by_copy):
    log = folder / "a.csv"
    save(log, day(0, size))
    for turn in range(1, 4):
        fit(folder)
        append(log, day(10 + turn, size))
        for age in range(turn - 1, 0, -1):
            (folder / name.format(age)).rename(folder / name.format(age + 1))
        (folder / name.format(1)).write_bytes((gzip.compress if name.endswith("gz") else bytes)(log.read_bytes()))
        log.write_bytes(b"") if by_copy else log.unlink()
        if by_copy and turn == 2:
            fit(folder)
        save(log, day(turn, size))
    assert_holds(fit(folder), *(day(number, size) for number in (0, 1, 2, 3, 11, 12, 13)), rtol=1e-5)


@pytest.mark.parametrize("prefix", ["2024-", "day"])
def test_a_link_may_be_pointed_at_each_new_file(folder, prefix):
    for number in range(3):
        (folder / "current.parquet").unlink(missing_ok=True)
        (folder / "current.parquet").symlink_to(save(folder / f"{prefix}{number}.parquet", day(number)))
        assert_holds(fit(folder), *map(day, range(number + 1)))


def test_a_link_alone_is_an_inbox_or_a_mirror(folder):
    link = folder / "current.parquet"
    for number in range(3):
        link.unlink(missing_ok=True)
        link.symlink_to(save(folder.parent / f"elsewhere/{number}.parquet", day(number)))
        assert_holds(fit(folder, deleted="keep"), *map(day, range(number + 1)))


def test_a_file_that_moves_to_a_partition_that_the_model_uses_has_other_rows(folder):
    save(folder / "g=a/0.parquet", day(0).drop(columns="g"))
    save(folder / "g=b/1.parquet", day(1).drop(columns="g"))
    fit(folder)
    (folder / "g=b").rename(folder / "g=c")
    assert_holds(fit(folder, deleted="drop"), day(0).assign(g="a"), day(1).assign(g="c"))


def test_files_outside_the_named_sources_are_left_alone(folder, days):
    other = save(folder.parent / "other/a.csv", day(5))
    empty(folder)
    assert_holds(streamblr.fit(other.parent, checkpoint=folder.parent / "m.blr", deleted="drop"), *days, day(5))


def test_a_moved_folder_is_followed_and_then_mirrored(folder, days):
    moved = folder.rename(folder.parent / "moved")
    assert_holds(fit(moved, deleted="drop"), *days)
    (moved / "0.parquet").unlink()
    assert_holds(fit(moved), *days[1:])


@pytest.mark.parametrize("form", [lambda name: f"{name}.csv.gz", lambda name: f"{name}.parquet"])
def test_a_progressive_score_knows_a_training_file_in_another_form(folder, form):
    model = fit(save(folder / "a.csv", day(0, 300)).parent)
    again, new = (save(folder.parent / form(f"b{seed}"), day(seed, 300)) for seed in (0, 1))
    assert model.evaluate(again, progressive=True).unscored > 0 == model.evaluate(new, progressive=True).unscored


def test_a_restart_keeps_the_old_model_until_it_succeeds_and_resumes(folder, days, caplog):
    before = saved(folder)
    (folder / "9.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(DataError, match=r"9\.parquet"):
        fit(folder, formula="y ~ x", restart=True, checkpoint_every=0)
    assert saved(folder) == before
    save(folder / "9.parquet", day(9))
    caplog.set_level("INFO")
    assert_identical(fit(folder, formula="y ~ x", restart=True), streamblr.fit(folder, formula="y ~ x"))
    assert "Read 40 new rows from 1 file;" in caplog.text
    assert streamblr.load(folder.parent / "m.blr").names == ["intercept", "x"]
    assert sorted(path.name for path in folder.parent.glob("*m.blr*") if path.suffix != ".lock") == ["m.blr"]


@pytest.mark.parametrize("change", ["options", "files"])
def test_an_unfinished_restart_is_not_resumed_for_another_fit(folder, days, change):
    stop = threading.Event()
    fit(folder, restart=True, stop=stop, on_progress=lambda rows, *_: rows > 50 and stop.set())
    assert streamblr.load(folder.parent / "m.blr").n_rows == 160
    formula = "y ~ x" if change == "options" else "y ~ x + g"
    if change == "files":
        shutil.move(save(folder.parent / "other.parquet", day(7)), folder / "0.parquet")
    assert_identical(fit(folder, formula=formula, restart=True), streamblr.fit(folder, formula=formula))
