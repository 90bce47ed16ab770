"""Rows leave a model exactly."""

import numpy as np
import pandas as pd
import pytest
from lake import assert_holds, day, save
from support import assert_same, fitted, run, shown

import streamblr
from streamblr import DataError
from streamblr.ledger import parts
from streamblr.ledger.rereading import Reader

FORMULA = "y ~ x + g"


def rich(number, rows=60):
    frame = day(number, rows)
    return frame.assign(
        w=1 + frame.x.abs(), t=1e9 + 3600.0 * number + np.arange(rows), z=frame.y**2, k=np.arange(rows) % 5
    )


def assert_same_groups(model, other, rtol):
    assert (model.n_skipped, model.settings.by and sorted(model.groups)) == (
        other.n_skipped,
        other.settings.by and sorted(other.groups),
    )
    for key in other.groups if other.settings.by else [None]:
        assert_same(*((one if key is None else one.groups[key]) for one in (model, other)), rtol)


@pytest.mark.parametrize("most", [2, 512])
@pytest.mark.parametrize(
    "options",
    [{}, {"weight": "w"}, {"formula": "y + z ~ x + g"}, {"by": "k", "ridge": 1}, {"by": "k"}, {"half_life": 100},
     {"half_life": "3h", "time": "t"}, {"formula": "y ~ x + (x | g)"}, {"where": "x > -1"}],
)  # fmt: skip
def test_the_result_is_the_refit_even_after_a_huge_value(tmp_path, monkeypatch, options, most):
    monkeypatch.setattr(parts, "_MOST_OF_FILES", most)
    frames = [rich(number) for number in range(6)]
    frames[2].loc[:3, ["x", "g", "k"]] = 1e15, "bad", 99
    frames[2].loc[4, "y"] = frames[3].loc[4, "y"] = None
    paths = [save(tmp_path / f"{i}.{'csv' if i % 2 else 'parquet'}", frame) for i, frame in enumerate(frames)]
    options = {"formula": FORMULA} | options
    streamblr.fit(paths, checkpoint=tmp_path / "m.blr", **options)
    paths.pop(2).unlink()
    model = streamblr.load(tmp_path / "m.blr")
    assert model.remove(tmp_path / "2.parquet") == [str(tmp_path / "2.parquet")]
    assert_same_groups(
        model,
        streamblr.fit(paths, **options),
        rtol=1e-6 if "|" in options["formula"] or options == {"formula": FORMULA, "by": "k"} else 1e-11,
    )


def test_events_and_tables_stay_when_a_file_leaves(tmp_path):
    paths = [save(tmp_path / f"{i}.parquet", day(i)) for i in range(2)]
    model = streamblr.fit(paths, formula=FORMULA)
    for row in day(2, 5_000).to_dict("records"):
        model.update(row)
    model.update_table(day(3))
    model.save(tmp_path / "m.blr")
    model = streamblr.load(tmp_path / "m.blr")
    model.update_many(day(4).to_dict("records"))
    with pytest.raises(DataError):
        model.update({"x": float("inf"), "g": "a", "y": 1.0})
    model.update({"x": 1.0, "g": "a", "y": 1.0}, weight=0)
    model.remove(paths[0])
    assert_holds(model, day(1), day(2, 5_000), day(3), day(4))


def test_keys_that_files_spell_differently_stay_one_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_OF_FILES", 2)
    paths = [
        save(tmp_path / f"{i}.parquet", day(i, 40 + 400 * (i == 3)).assign(k=k))
        for i, k in enumerate(["01", "1", "2", "3"])
    ]
    model = streamblr.fit(paths, formula="y ~ x", by="k", ridge=1)
    model.remove(paths[3])
    assert_same_groups(model, streamblr.fit(paths[:3], formula="y ~ x", by="k", ridge=1), 1e-11)


def test_one_day_of_365_rereads_little_and_parts_stay_small(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_SMALL_BYTES", 0)  # as for a wide model
    for number in range(365):
        save(tmp_path / f"data/{number:03}.parquet", day(number, 10 + number % 7))
    streamblr.fit(tmp_path / "data", formula=FORMULA, checkpoint=tmp_path / "m.blr")
    model = streamblr.load(tmp_path / "m.blr")
    assert len(model.ledger.parts) <= 80
    assert max(part.size for part in model.ledger.parts) < 0.05 * sum(entry.size for entry in model.ledger.entries)
    opened, plain = [], Reader.open
    monkeypatch.setattr(Reader, "open", lambda reader, file: opened.append(file.path) or plain(reader, file))
    save(tmp_path / "data/100.parquet", day(1000))
    model = streamblr.fit(tmp_path / "data", checkpoint=tmp_path / "m.blr", deleted="drop")
    assert len(opened) <= 18
    assert_same(model, streamblr.fit(tmp_path / "data", formula=FORMULA), 1e-11)


@pytest.mark.parametrize("formula", [FORMULA, "y ~ x + (1 | g)"])
def test_parts_keep_to_their_bytes_and_a_model_without_them_reads_everything(tmp_path, monkeypatch, formula):
    monkeypatch.setattr(parts, "MOST_BYTES", 300)
    paths = [save(tmp_path / f"{i}.parquet", day(i)) for i in range(4)]
    model = streamblr.fit(paths, formula=formula)
    assert sum(part.nbytes for part in model.ledger.parts) <= 300
    model.remove(paths[0])
    assert_same(model, streamblr.fit(paths[1:], formula=formula), 1e-11)


@pytest.mark.parametrize("options", [{"formula": "y ~ x + (1 | k)"}, {"formula": "y ~ x", "by": "k", "ridge": 1}])
def test_the_bound_on_parts_holds_for_the_checkpoint_of_a_model_with_many_keys(tmp_path, monkeypatch, options):
    for number in range(8):
        save(tmp_path / f"data/{number}.parquet", day(number, 3000).assign(k=np.arange(3000)))
    sizes = []
    for most in 0, 500_000:
        monkeypatch.setattr(parts, "MOST_BYTES", most)
        streamblr.fit(tmp_path / "data", checkpoint=tmp_path / f"{most}.blr", **options)
        sizes.append((tmp_path / f"{most}.blr").stat().st_size)
    assert 100_000 < sizes[1] - sizes[0] <= 510_000


def test_a_needed_file_that_is_gone_is_named_and_nothing_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_OF_FILES", 1)
    paths = [save(tmp_path / f"{i}.parquet", day(i)) for i in range(3)]
    streamblr.fit(paths, formula=FORMULA, checkpoint=tmp_path / "m.blr")
    paths[1].unlink()
    before = (tmp_path / "m.blr").read_bytes()
    assert "1.parquet' to be read again" in run("remove", tmp_path / "m.blr", paths[0], code=1).stderr
    assert (tmp_path / "m.blr").read_bytes() == before
    assert "move or correct" in run("remove", tmp_path / "m.blr", *paths[:2]).stderr
    assert shown(tmp_path / "m.blr")["rows"] == 40


def test_folders_and_globs_are_named_whether_or_not_they_exist(tmp_path):
    for i in range(4):
        save(tmp_path / f"data/day={i}/part.parquet", day(i))
    save(tmp_path / "data/z/copy.parquet", day(3))
    model = streamblr.fit(tmp_path / "data", formula=FORMULA)
    (tmp_path / "data").rename(tmp_path / "gone")
    for name, cause in ("data/day=", "no file at"), ("data/z", "was not counted"):
        with pytest.raises(DataError, match=cause):
            model.remove([tmp_path / "data/day=0", tmp_path / name])
    assert len(model.remove([tmp_path / "data/day=0/", f"{tmp_path}/data/day=[12]"])) == 3
    assert_holds(model, day(3))
    model.remove(tmp_path / "data")
    assert (model.n_rows, model.ledger.entries) == (0, [])
    model.update_table(day(5))
    assert_holds(model, day(5))


@pytest.mark.parametrize("options", [{}, {"half_life": 30}, {"formula": "y ~ x + (1 | g)"}])
def test_a_last_line_that_becomes_longer_is_taken_back_exactly(tmp_path, options):
    options, frame = {"formula": FORMULA} | options, pd.concat([day(0), day(1, 1).assign(y=1e15)])
    text = frame.to_csv(index=False)
    for ending in "", "e-15", "e-15\n":
        (tmp_path / "log.csv").write_text(text.rstrip() + ending)
        model = streamblr.fit(tmp_path / "log.csv", checkpoint=tmp_path / "m.blr", **options)
    assert_same(model, fitted(frame.replace(1e15, 1.0), None, **options), 1e-6 if "|" in options["formula"] else 1e-11)
