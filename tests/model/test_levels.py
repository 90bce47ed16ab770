"""A level's identity, however it is spelled and in whatever order the sources come."""

import itertools
import json
import logging
import unicodedata

import numpy as np
import pandas as pd
import pytest
from oracles import batch_posterior
from support import STATED, assert_same, fitted, houses, run, write

import streamblr
from streamblr import DataError, Model
from streamblr.checks.verify import verify

close = np.testing.assert_allclose


def table(*levels, seed=0):
    random = np.random.default_rng(seed)
    return {"c": list(levels) * 4, "x": random.normal(size=4 * len(levels)), "y": random.normal(size=4 * len(levels))}


def new(**options):
    return Model("y", ["x", "c"], categorical="c", **STATED | options)


@pytest.mark.parametrize(
    ("sources", "levels"),
    [
        ([["01", "02"], [1, 2], ["1.0", "3.0"]], {"1": ["01", 1, "1.0"], "2": ["02", 2], "3": ["3.0"]}),
        ([["250"], ["250.0"], ["250", "250.0", "V10"]], {"250": ["250"], "250.0": ["250.0"], "V10": ["V10"]}),
        ([["007"], ["1.50"], [1.5, 8.0]], {"1.5": ["1.50", 1.5], "007": ["007"], "8": [8.0]}),
    ],
)
def test_any_order_of_tables_merges_and_checkpoints_gives_the_batch_fit(sources, levels, tmp_path):
    tables = [table(*own, seed=seed) for seed, own in enumerate(sources)]
    c, x, y = ([value for one in tables for value in one[name]] for name in "cxy")
    A = np.array([[1, slope, *(value in own for own in levels.values())] for slope, value in zip(x, c, strict=True)])
    mean, cov = batch_posterior(A, np.array(y), 2 * np.eye(A.shape[1]), 4)
    for order, merging in itertools.product(itertools.permutations(tables), [False, True]):
        model = new()
        for one in order:
            (shard := new() if merging else model).update_table(one)
            if merging:
                model.merge(shard)
            model.save(tmp_path / "m.blr")
            model = streamblr.load(tmp_path / "m.blr")
        assert model.names[2:] == [f"c={name}" for name in levels]
        close(model.mean, mean, atol=1e-12)
        close(model.cov, cov, atol=1e-12)
        close(model.predict([{"x": slope, "c": value} for slope, value in zip(x, c, strict=True)]).mean, A @ mean)


def test_events_go_on_over_tied_spellings_and_verify_agrees(tmp_path):
    paths = [write(tmp_path / f"{i}.parquet", table(*own, seed=i)) for i, own in enumerate([["01", "02"], [1, 2]])]
    model = streamblr.fit(paths, target="y", categorical="c", **STATED)
    assert verify(model, paths).ok
    rows = [{"x": float(i), "c": c, "y": 1.0} for i, c in enumerate([1, "1.0", "001", True, 2.0, "new", "02"])]
    for row in rows:
        model.update(row)
    plain = new()
    for one in table(1, 2), table(1, 2, seed=1):
        plain.update_table(one)
    plain.update_many(row | {"c": c} for row, c in zip(rows, [1, 1, 1, 1, 2, "new", 2], strict=True))
    close(sorted(model.mean), sorted(plain.mean))
    close(model.predict({"x": 1, "c": "2.00"}), plain.predict({"x": 1, "c": 2}))


@pytest.mark.parametrize("value", [1, 1.0, True, np.int8(1), "1", "01", "1.0", " 1", "true"])
def test_a_number_finds_its_level_by_every_route(value):
    model = new()
    model.update_table(table(0, 1))
    expected = model.mean[0] + model.mean[3]
    for data in {"x": 0.0, "c": value}, [{"x": 0.0, "c": value}], pd.DataFrame({"x": [0.0], "c": [value]}):
        close(model.predict(data).mean, expected)


def test_padded_folders_and_pandas_reading_of_them_agree(tmp_path):
    frame = houses(600).assign(month=lambda f: f.index % 12 + 1, price=lambda f: f.price + 9 * np.cos(f.month))
    for month, own in frame.groupby("month"):
        write(tmp_path / f"month={month:02}/a.parquet", own.drop(columns="month"))
    model, again = streamblr.fit(tmp_path, target="price"), pd.read_parquet(tmp_path)
    assert "month=01" in model.names
    assert np.std(model.predict(again).mean - again.price) < 1.1


def test_keys_follow_the_same_rule_and_a_contradiction_is_refused(tmp_path):
    model = Model("y", ["x"], by="c", **STATED)
    model.update_table(table("01", "250", "250.0"))
    model.update({"c": 1, "x": 0.0}, 1.0)
    assert {key: group.n_rows for key, group in model.groups.items()} == {"01": 5, "250": 4, "250.0": 4}
    model.update_table(table(1.0))
    model.save(tmp_path / "m.blr")
    model = streamblr.load(tmp_path / "m.blr")
    assert (list(model.groups), model.groups["1.0"].n_rows) == (["1", "250", "250.0"], 9)
    with pytest.raises(DataError, match="'01' and '1' were counted as one"):
        model.update_table(table("01", "1"))
    assert model.n_rows == 17


def test_an_event_widens_no_other_group(tmp_path):
    frame = houses(300).assign(floor=lambda f: f.floor % 3)[lambda f: (f.floor != 0) | (f.city != "Alta")]
    rows = [{"area": 50.0 + i, "city": city, "floor": 0, "price": 20.0 + i} for i, city in enumerate(["Alta", "Molde"])]
    for options in STATED, {"ridge": 0}:
        model = fitted(frame, "price", ["area", "city"], by="floor", **options)
        alone = fitted(frame[frame.floor == 0], "price", ["area", "city"], **options)
        for row in rows:
            close(model.predict(row), alone.predict(row))
            close(np.ravel(model.predict(pd.DataFrame([row])).se), alone.predict(row).se)
            model.update(row)
            alone.update(row)
            model.save(tmp_path / "m.blr")
            model = streamblr.load(tmp_path / "m.blr")
            assert_same(model.groups[0], alone)
        assert "city=Molde" not in model.groups[1].names
        assert model.n_rows == len(frame) + 2


def test_text_with_a_fraction_after_whole_numbers_is_refused():
    model = Model("y")
    model.update({"x": "12", "y": 1})
    with pytest.raises(DataError, match=r"'x' is the number 1\.5.*`categorical=`"):
        model.update({"x": "1.5", "y": 1})


def test_predict_and_evaluate_count_unseen_levels(tmp_path, caplog):
    fitted(houses(), None, formula="price ~ city * area + C(floor)").save(tmp_path / "m.blr")
    later = houses(10).assign(city=["Molde"] * 3 + ["Oslo"] * 7, floor=[1] * 9 + [99])
    said = "Rows with an unseen level: 3 in 'city', such as 'Molde'; 1 in 'floor', such as '99'."
    arguments = tmp_path / "m.blr", write(tmp_path / "a.parquet", later)
    assert said in run("predict", *arguments).stderr
    assert said in run("evaluate", *arguments).stdout
    assert json.loads(run("evaluate", *arguments, "--json").stdout)["unseen"] == {"city": 3, "floor": 1}
    streamblr.load(tmp_path / "m.blr").predict(later)
    assert said in caplog.text
    grouped = fitted(houses()[lambda f: (f.floor != 1) | (f.city != "Oslo")], "price", ["city"], by="floor", **STATED)
    assert grouped.evaluate(later).to_dict()["unseen"] == {"floor": 1, "city": 9}


def test_a_prior_finds_its_levels_and_names_those_that_no_row_has(tmp_path, caplog):
    caplog.set_level(logging.INFO, "streamblr")
    frame = houses().replace("Alta", "Ås")
    names = [unicodedata.normalize("NFD", "city=Ås"), "floor=03", "city=Osol"]
    (tmp_path / "p.json").write_text(json.dumps({"*": {"sd": 50}} | {name: {"mean": 7, "sd": 1e-6} for name in names}))
    model = streamblr.fit(frame, target="price", categorical="floor", prior=tmp_path / "p.json")
    close([model.mean[model.names.index(name)] for name in ("city=Ås", "floor=3")], 7, rtol=1e-6)
    assert "no row has had: 'city=Osol'." in caplog.text


def test_a_number_in_a_mixed_list_is_one_level_whatever_its_type():
    rows = [{"c": value, "y": float(i)} for i, value in enumerate([1, 1.0, np.float32(1), "a", 2.5])]
    events = streamblr.Model("y", categorical="c")
    events.update_many(rows)
    assert streamblr.fit(rows, target="y", categorical="c").names == events.names
    assert events.names == ["intercept", "c=1", "c=2.5", "c=a"]


@pytest.mark.parametrize(
    ("levels", "count"),
    [((True, 1, 0, False), 2), ((1.0, np.True_, 2), 2), ((True, "01", 1, "a"), 2), (("1", "01", 1), 2)],
)
def test_a_typed_value_in_a_list_adds_no_spelling(levels, count):
    assert len(streamblr.fit(table(*levels), target="y", features="c", categorical="c").names) == 1 + count


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "price ~ city * area + C(floor)"},
        {"formula": "price ~ (area | city) + (1 | floor)"},
        {"formula": "price ~ city", "by": "floor"},
        {"formula": "price ~ city", "by": "floor", **STATED},
    ],
    ids=["dense", "keyed", "pooled groups", "separate groups"],
)
def test_a_list_counts_unseen_levels_as_a_table_does_and_one_dict_is_quiet(options, caplog):
    model = streamblr.fit(houses()[lambda f: (f.floor != 1) | (f.city != "Oslo")], **options)
    later = houses(10).assign(city=["Molde"] * 3 + ["Oslo"] * 7, floor=[1] * 9 + [99])
    rows = later.to_dict("records")
    caplog.clear()
    model.predict(rows[0])
    model.predict_rows(rows, warn=False)
    assert not caplog.messages
    model.predict(later)
    model.predict(rows)
    of_table, of_list = (set(text.removesuffix(".").partition(": ")[2].split("; ")) for text in caplog.messages)
    assert of_list == of_table


def test_a_prior_may_name_a_level_of_a_column_that_is_empty_so_far():
    model = Model("y", prior={"*": {"sd": 1}, "c=a": {"mean": 5, "sd": 1e-3}})
    with pytest.raises(DataError, match="'c' is missing"):
        model.update({"c": None, "y": 1.0})
    model.update_table(table(None))
    model.update_table(table("a", "b"))
    close(model.mean[model.names.index("c=a")], 5, rtol=1e-3)
    with pytest.raises(streamblr.UsageError, match=r"'c' holds numbers or nothing at all.*`categorical=`"):
        Model("y", prior={"c=a": {"sd": 1}}).update_table({"c": np.full(3, np.nan), "y": np.ones(3)})
