"""The keyed form as rows arrive: by events, tables and merges, in any order, and from the dense form."""

import copy
import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed import assert_alike, assert_close, batch, columns, crowd, fit, visits

import streamblr
from streamblr.design import key_labels, labels
from streamblr.errors import DataError, UsageError
from streamblr.inference.mixed.posterior import MixedPosterior

CROSSED = "y ~ x + z + (x | user) + (1 | shop) + (0 + z | day)"
FORGETTING = [{}, {"half_life": 400}, {"half_life": "6h", "time": "t"}]


def is_keyed(model):
    return isinstance(model.posterior(), MixedPosterior)


def faded(frame, options):
    ages = (frame.t.max() - frame.t) / 21_600 if "time" in options else np.arange(len(frame))[::-1] / 400
    return frame.w * 2.0 ** -(ages if options else 0)


@pytest.mark.parametrize("options", FORGETTING)
def test_events_keep_the_batch_formula_between_tunings(options):
    frame = visits(900, 300).assign(
        shop=lambda rows: rows.shop.where(rows.index % 97 < 96, rows.index.astype(str) + "n")
    )
    model, records = streamblr.Model(formula=CROSSED, weight="w", **options), frame.to_dict("records")
    for count, row in enumerate(records, 1):
        if count > 250:
            model.predict(row)
        model.update(row)
        if count in (100, 256, 275, 586, 900):
            mean, cov = batch(model, frame[:count], weights=faded(frame[:count], options))
            assert_close(model.mean, mean, 1e-7)
            X, found = columns(frame[count - 30 : count], model.names), model.predict(records[count - 30 : count])
            assert_close(found.mean, X @ mean, 1e-7)
            assert_close(found.se**2, np.einsum("ij,jk,ik->i", X, cov, X) + model.noise_sd**2, 1e-7)
            assert found.dof == pytest.approx(model.dof)
    model.tune()
    assert_alike(model, fit(frame, CROSSED, weight="w", **options), 1e-6)


@pytest.mark.parametrize("options", FORGETTING)
@pytest.mark.parametrize(
    "prior",
    [
        {"ridge": 2.0},
        {"ridge": 0.0},
        {"prior_precision": 0.5, "noise_precision": 2.0, "prior_mean": {"*": 0.3, "user": -1}},
        {"prior_cov": {"*": 4.0, "user": 0.5}},
    ],
)
def test_a_stated_prior_gives_the_dense_forms_numbers(prior, options):
    frame, formula = visits(500, 60), "y ~ x + C(user) + shop + shop:z"
    keyed = fit(frame[:60], formula, weight="w", max_coefficients=45, **prior, **options)
    dense = fit(frame, formula, weight="w", **prior, **options)
    keyed.update_table(frame[60:470])
    keyed.update_many(frame[470:].to_dict("records"))
    if "prior_cov" in prior:
        keyed.tune(**prior)
    assert is_keyed(keyed)
    assert not is_keyed(dense)
    tolerance = 1e-3 if "prior_cov" in prior else 1e-8
    assert_alike(keyed, dense, tolerance)
    assert_close(keyed.cov, dense.cov, tolerance)
    assert_close(keyed.strengths + 1, dense.strengths + 1, tolerance)
    assert keyed.log_evidence == pytest.approx(dense.log_evidence, rel=tolerance)
    rows = frame[-20:].assign(user=np.where(np.arange(20) % 5, frame.user[-20:], 77 if prior != {"ridge": 0.0} else 19))
    for found in keyed.predict(rows), keyed.predict(rows.to_dict("records")):
        np.testing.assert_allclose(found.mean, dense.predict(rows).mean, tolerance * 10)
        np.testing.assert_allclose(found.se, dense.predict(rows).se, tolerance * 10)


def test_a_plain_category_is_pooled_alike_in_either_form():
    frame = visits(3_000, 200)
    for formula in "y ~ x + C(user) + shop", "y ~ C(user) * x":
        keyed, dense = fit(frame, formula, max_coefficients=12), fit(frame, formula)
        assert np.abs((keyed.mean - dense.mean) / dense.se).max() < 0.02
        assert_close(keyed.se, dense.se, 0.03)
        assert_close(keyed.components["user"].sd, dense.components["user"].sd, 0.01)
        assert_close(keyed.se, np.sqrt(keyed.cov.diagonal()))
        assert abs(keyed.effects("user").to_pandas().groupby("term")["mean"].sum()).max() < 1e-9


@pytest.mark.parametrize("formula", ["y ~ x + user + shop", "y ~ z + user * x + shop:x", "y ~ x + user:day"])
def test_a_category_that_grows_large_gives_one_result_in_any_order(formula):
    frame = crowd().assign(x=lambda rows: rows.x + 1e4)
    whole, pieces, parts = fit(frame, formula, weight="w"), fit(frame[:150], formula, weight="w"), []
    assert is_keyed(whole)
    assert not is_keyed(pieces)
    pieces.update_table(frame[150:4_000])
    pieces.update_many(frame[4_000:4_100].to_dict("records"))
    pieces.update_table(frame[4_100:])
    assert_alike(pieces, whole, 1e-7)
    assert_close(pieces.effects("user").to_pandas().rows.fillna(-1), whole.effects("user").to_pandas().rows.fillna(-1))
    parts = [fit(frame[a:b], formula, weight="w") for a, b in [(8_900, 9_000), (0, 5_000), (5_000, 8_900)]]
    for part in parts[1:]:
        parts[0].merge(part)
    assert_alike(parts[0], whole, 1e-7)


def test_events_and_merges_of_dense_models_cross_into_the_keyed_form():
    frame, options = crowd(400, 300), {"ridge": 1.0, "max_coefficients": 200}
    events, merged = (
        streamblr.Model(formula="y ~ x + z + user", **options),
        fit(frame[:200], "y ~ x + z + user", **options),
    )
    for row in frame.to_dict("records"):
        events.update(row)
    assert not is_keyed(merged)
    merged.merge(fit(frame[200:], "y ~ user + z + x", **options))
    for model in events, merged:
        assert is_keyed(model)
        assert_alike(model, fit(frame, "y ~ x + z + user", ridge=1.0))


@pytest.mark.parametrize("options", FORGETTING)
def test_saving_copying_and_reading_change_no_bit(tmp_path, options):
    frame = visits(800, 200).assign(user=lambda rows: "ü" + rows.user.astype(str))
    records, steady = frame.to_dict("records"), fit(frame[:300], CROSSED, **options)
    restless = copy.deepcopy(steady)
    for count, row in enumerate(records[300:420]):
        steady.update(row)
        restless.update(row)
        if count % 17 == 0:
            restless.predict(row)
            restless.save(tmp_path / "m.blr")
            restless = streamblr.load(tmp_path / "m.blr") if count % 2 else pickle.loads(pickle.dumps(restless))
    assert restless.predict(records[-1]) == steady.predict(records[-1])
    assert restless.summary().to_dict() == steady.summary().to_dict()


def test_plain_pyarrow_reads_the_means_and_the_blocks(tmp_path):
    model = fit(visits(), "y ~ (x | user) + x + shop")
    model.save(tmp_path / "m.blr")
    table = pq.read_table(tmp_path / "m.blr").to_pandas()
    assert (list(table.name), list(table["mean"]), list(table.se)) == (model.names, list(model.mean), list(model.se))
    for block in ["intercept", "x"], ["shop=s2"], ["user=19", "user=19:x"]:
        places = [model.names.index(name) for name in block]
        assert_close(np.stack(table.cov_block[places]), model.cov[np.ix_(places, places)])


def test_a_level_that_has_faded_away_frees_its_place():
    frame = visits(6_000).assign(user=np.arange(6_000) // 3)
    model = streamblr.Model(formula="y ~ x + (1 | user) + (1 | shop)", half_life=20, max_levels=400)
    for start in range(0, 5_700, 300):
        model.update_table(frame[start : start + 300])
    model.update_many(frame[5_700:].to_dict("records"))
    assert 190 < len(model.effects("user").to_arrow()) < 220
    weights = 2.0 ** -(np.arange(6_000)[::-1] / 20)
    assert_close(model.mean, batch(model, frame, weights=weights)[0], 1e-7)


def test_limits_are_refused_by_name_and_change_nothing():
    frame = crowd().assign(item=lambda rows: rows.index % 3_000, id=lambda rows: "r" + rows.index.astype(str))
    with pytest.raises(DataError, match=r"largest key, 'item': 'user' has 2,4\d\d levels.*only one key"):
        fit(frame, "y ~ (1 | user) + (1 | item)", max_coefficients=2_000)
    with pytest.raises(DataError, match="'id' has 9,000 different values in 9,000 rows"):
        streamblr.fit(frame[["y", "x", "id"]], target="y")
    assert len(streamblr.fit(frame[["y", "x", "id"]], target="y", categorical="id").names) == 9_002
    assert len(streamblr.fit(frame[["y", "x", "user"]], target="y").names) > 2_000
    model = fit(frame[:500], "y ~ x + (1 | user)", max_levels=460)
    before = model.summary().to_dict()
    for learn, rows in (model.update_table, frame[500:]), (model.update_many, frame[500:600].to_dict("records")):
        with pytest.raises(DataError, match=r"limit of 460 levels: 'user'.*max_levels"):
            learn(rows)
    with pytest.raises(UsageError, match="ard=True"):
        model.tune(ard=True)
    assert model.summary().to_dict() == before


def test_a_number_finds_its_level_however_it_is_written():
    frame, formula = visits(), "y ~ x + (1 | user)"
    model, whole = (
        fit(frame[:200].assign(user=lambda rows: rows.user.map("{:03}".format)), formula),
        fit(frame, formula),
    )
    assert "user=019" in model.names
    assert model.predict({"x": 1, "user": 19}) == model.predict({"x": 1, "user": "19.0"})
    model.update_table(frame[200:400].astype({"user": float}))
    model.update_table(frame[400:].assign(user=lambda rows: " " + rows.user.astype(str) + ".0"))
    assert_close(model.mean, whole.mean)
    model.update_table(pd.DataFrame({"user": ["250", "250.0"], "x": 0.0, "y": [9.0, -9.0]}))
    model.update_many([{"user": "260", "x": 0, "y": 1}])
    model = pickle.loads(pickle.dumps(model))
    model.update_many([{"user": "260.0", "x": 0, "y": 1}])
    assert model.names[-4:] == ["user=250", "user=250.0", "user=260", "user=260.0"]


def test_rows_without_a_key_are_skipped_and_counted():
    frame = visits().astype({"user": "Int64"})
    frame.loc[::10, "user"], frame.loc[5::10, "shop"] = None, "n/a"
    model = fit(frame, "y ~ (1 | user) + (1 | shop)", missing_values="n/a")
    assert model.missing == {"user": 60, "shop": 60}
    assert_alike(model, fit(frame[frame.index % 5 > 0], "y ~ (1 | user) + (1 | shop)"))


TEXTS = st.one_of(
    st.text("0123456789.-+eE", min_size=1, max_size=5),
    st.text("aTé 01\u0301", max_size=4),
    st.sampled_from(
        ["True", "false", "FALSE", "2020-01-02 00:00:00", "2020-01-02T03:04", "2020-01-02", "1", "01", "1.0"]
    ),
)


@settings(max_examples=200)
@given(st.lists(TEXTS, min_size=1, max_size=12))
def test_arrays_of_labels_follow_the_rule_for_single_ones(texts):
    found = key_labels.KeyColumn.of(pa.chunked_array([texts]), None)
    spelled = list(map(str, found.labels.to_pylist()))
    assert [spelled[code] for code in found.codes] == list(map(labels.label, texts))
    apart = labels.kept_apart("k", spelled)
    assert key_labels.kept_apart("k", found.labels) == apart
    for own in apart, frozenset():
        shared, names = (list(map(str, column.to_pylist())) for column in key_labels.resolved("k", found.labels, own))
        assert shared == [labels.level_of("k", text, own) for text in spelled]
        assert names == [labels.name_of(a, [t for t, b in zip(spelled, shared, strict=True) if a == b]) for a in shared]
    assert [spelled[i] for i in key_labels.in_order((found.labels,))] == sorted(spelled, key=labels.by_value)


@pytest.mark.parametrize("level", ["19", "9999"])
@pytest.mark.parametrize("formula", [CROSSED, "y ~ x + C(user) + shop"])
def test_a_last_line_that_grows_is_corrected(tmp_path, formula, level):
    path, options = tmp_path / "log.csv", {"formula": formula, "weight": "w", "max_coefficients": 30}
    text = visits()[["y", "x", "z", "w", "shop", "day", "user"]].to_csv(index=False) + f"7,2.5,1,2,s1,2,{level}"
    for contents in text, text + "1\n3,1,1,1,s2,1,19\n":
        path.write_text(contents)
        os.utime(path, (1e9 + len(contents),) * 2)
        model = streamblr.fit(path, checkpoint=tmp_path / "m.blr", **options)
    assert is_keyed(model)
    assert_alike(model, streamblr.fit(path, **options), 1e-7)
