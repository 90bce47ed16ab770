import numpy as np
import pandas as pd
import pytest
from oracles import batch_posterior, with_ones
from support import STATED, assert_identical, assert_same, fitted, houses

import streamblr
from streamblr import DataError, Model, UndeterminedError, UsageError

close = np.testing.assert_allclose


def stores(rows, count):
    frame = houses(rows)
    frame["store"] = np.random.default_rng(1).integers(0, count, rows)
    frame["price"] += frame.store % 7 * frame.floor
    frame["at"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.area, "h")
    return frame


@pytest.mark.parametrize(("rows", "count"), [(12_000, 3), (12_000, 300)])
@pytest.mark.parametrize("features", [["area", "floor"], ["area", "city"]])
@pytest.mark.parametrize(
    "options",
    [
        {"ard": True},
        STATED | {"weight": "w"},
        {"ridge": 0},
        {"prior_cov": 9},
        {"half_life": 25, "ard": True},
        {"half_life": "2d", "time": "at", "ridge": 2},
    ],
)
def test_each_group_equals_the_fit_on_its_rows(rows, count, features, options):
    frame = stores(rows, count)
    model = Model("price", features, by="store", **options)
    for part in frame[:500], frame[500:7000], frame[7000:]:
        model.update_table(part)
    assert list(model.groups) == [str(i) for i in range(count)]
    predicted, records = model.predict(frame), model.summary().to_dict()["groups"]
    lacking = frame.groupby("store").city.nunique().idxmin()
    for key in {0, count - 1, lacking}:
        own = frame.store == key
        alone = fitted(frame[own], "price", features, **options)
        assert_same(model.groups[key], alone, rtol=1e-6)
        assert records[str(key)]["names"] == alone.names
        close(records[str(key)]["cov"], alone.cov, rtol=1e-5, atol=1e-9)
        close(np.array(predicted.interval())[:, own], alone.predict(frame[own]).interval(), rtol=1e-6)


def test_events_tables_merges_and_checkpoints_mix(tmp_path):
    frame = stores(3000, 20)
    a, b = (Model("price", ["area", "city"], by="store", **STATED) for _ in "ab")
    a.update_table(frame[:1000].query("store < 10"))
    a.update_many(frame[1000:1030].to_dict("records"))
    a.save(tmp_path / "a.blr")
    assert_identical(streamblr.load(tmp_path / "a.blr"), a)
    a = streamblr.load(tmp_path / "a.blr")
    a.update_table(frame[1030:2000])
    b.update_table(frame[:1000].query("store >= 10"))
    for row in frame[2000:].to_dict("records"):
        b.update(row)
    a.merge(b)
    whole = fitted(frame, "price", ["area", "city"], by="store", **STATED)
    assert (a.n_rows, len(a.groups)) == (3000, 20)
    for key in whole.groups:
        assert_same(a.groups[key], whole.groups[key])
    close(a.predict(frame).se, whole.predict(frame).se)


def test_an_unseen_key_predicts_from_the_prior_or_says_why_not():
    frame, row = stores(300, 3), {"area": 2.0, "store": "new"}
    stated = fitted(frame, "price", ["area"], by="store", **STATED)
    for f in stated.predict(row), stated.predict(pd.DataFrame([row])):
        close([f.mean, f.se], np.reshape([0, np.sqrt(1 / 4 + 5 / 2)], np.shape([f.mean, f.se])))
    assert "new" not in stated.groups
    learned = fitted(frame, "price", ["area"], by="store", ridge=1)
    with pytest.raises(UndeterminedError, match=r"store = 'new'.*`prior_precision="):
        learned.predict(row)
    assert np.isnan(learned.predict(pd.DataFrame([row, row | {"store": "1"}])).mean).tolist() == [True, False]
    with pytest.raises(UsageError, match="groups"):
        _ = learned.mean


def test_one_undetermined_group_spoils_no_other():
    frame = stores(6000, 300).query("store != 5 or index < 0")
    frame = pd.concat([frame, frame[:1].assign(store=5)], ignore_index=True)
    model = fitted(frame, "price", ["area"], by="store", ridge=0)
    assert np.isnan(model.predict(frame).mean).tolist() == (frame.store == 5).tolist()
    assert model.summary().to_dict()["groups"]["5"]["mean"] is None
    assert "1 undetermined" in str(model.summary())


def test_the_number_of_groups_is_limited():
    model = fitted(stores(100, 5), "price", ["area"], by="store", max_groups=5)
    with pytest.raises(DataError, match="'store' has more than the limit of 5"):
        model.update({"area": 1.0, "store": 99}, 1.0)
    with pytest.raises(DataError, match="`max_groups="):
        model.update_table(stores(100, 6))
    assert model.n_rows == 100


def test_a_half_life_in_time_weighs_late_rows_by_their_own_time():
    frame = stores(500, 1)
    model = fitted(frame[:300], "price", ["floor"], half_life="36h", time="at", **STATED)
    model.update_many(frame[300:].to_dict("records"))
    weights = 0.5 ** ((frame["at"].max() - frame["at"]) / pd.Timedelta("36h"))
    expected = batch_posterior(with_ones(frame.floor), frame.price, 2 * np.eye(2), 4, weights=weights.values)
    close(model.mean, expected[0], rtol=1e-7)
