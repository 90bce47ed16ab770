from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from oracles import batch_posterior, digits, exact_posterior, qr_mean
from support import STATED, assert_same, fitted, houses

import streamblr
from streamblr import DataError, Model, UndeterminedError

close = np.testing.assert_allclose
FEATURES = ["area", "city", "floor"]


def dense(frame, features, categorical):
    parts = [pd.get_dummies(frame[f], dtype=float) if f in categorical else frame[[f]] for f in features]
    return np.column_stack([np.ones(len(frame)), *parts])


def test_names_follow_the_features_and_levels_sort_by_value():
    model = fitted(houses(), "price", ["city", "area", "floor"], categorical=["floor"])
    cities = ["city=Alta", "city=Bergen", "city=Oslo", "city=Tromsø"]
    assert model.names == ["intercept", *cities, "area", *(f"floor={i}" for i in range(1, 12))]


@given(st.integers(0, 1000), st.lists(st.sampled_from([1, 3, 40, 900]), min_size=1, max_size=5), st.booleans())
def test_levels_that_arrive_in_any_order_give_the_batch_fit(seed, sizes, weighted):
    frame = houses(sum(sizes), seed).sort_values(["city", "floor"], ascending=seed % 2 == 0)
    model = Model("price", FEATURES, categorical="floor", weight="w" if weighted else None, **STATED)
    for part in np.split(np.arange(len(frame)), np.cumsum(sizes)[:-1]):
        if len(part) < 4:
            model.update_many(frame.iloc[part].to_dict("records"))
        else:
            model.update_table(frame.iloc[part])
    A = dense(frame, FEATURES, {"city", "floor"})
    mean, cov = batch_posterior(A, frame.price, 2 * np.eye(A.shape[1]), 4, weights=frame.w.values if weighted else None)
    close(model.mean, mean, atol=1e-8)
    close(model.cov, cov, atol=1e-10)


@pytest.mark.parametrize("case", ["benign", "epoch", "explained by levels", "nested levels"])
def test_indicators_cost_no_digits(case):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.integers(0, 12, 20_000), "b": random.integers(0, 4, 20_000)})
    frame["x"] = random.normal(size=len(frame))
    if case == "epoch":
        frame["x"] = 1.7e9 + 1e3 * frame.x
    elif case == "explained by levels":
        frame["x"] = np.sin(frame.a) + 1e-6 * frame.x
    elif case == "nested levels":
        frame["b"] = frame.a // 3
    frame["y"] = 5 + frame.x + frame.a**2 + np.exp(frame.b) + 1e-3 * random.normal(size=len(frame))
    A, y = dense(frame, ["a", "x", "b"], {"a", "b"}), frame.y.values
    exact = exact_posterior(A, y, 1e-6, 1.0)[0]
    orders = [random.permutation(len(y)) for _ in range(5)]
    model = fitted(frame, "y", ["a", "x", "b"], categorical=["a", "b"], prior_precision=1e-6, noise_precision=1)
    assert digits(model.mean, exact) >= min(digits(qr_mean(A[o], y[o], 1e-6, 1.0), exact) for o in orders) - 1


@pytest.mark.parametrize("rows", [60, 5000])
@pytest.mark.parametrize("intercept", [True, False])
def test_under_ridge_zero_effects_sum_to_zero_and_fits_are_least_squares(rows, intercept):
    frame = houses(rows)
    model = fitted(frame, "price", FEATURES, categorical="floor", ridge=0, weight="w", intercept=intercept)
    city = "C(city, Sum)" if intercept else "city"
    peer = smf.wls(f"price ~ {intercept:d} + {city} + area + C(floor, Sum)", frame, weights=frame.w).fit()
    expected = peer.get_prediction(frame, weights=1.0).summary_frame()
    close(model.predict(frame).interval(), expected[["obs_ci_lower", "obs_ci_upper"]].T)
    close(model.predict(frame.iloc[0].to_dict()).se_mean, expected.mean_se[0])
    assert model.dof == peer.df_resid
    table = model.summary().to_pandas().set_index("name")
    close(table.filter(like="floor=", axis=0)["mean"].sum(), 0, atol=1e-10)
    label = "C(city, Sum)[S.Alta]" if intercept else "city[Alta]"
    close(table.loc["city=Alta", ["mean", "se"]], [peer.params[label], peer.bse[label]])


def test_nested_categories_are_collinear_under_ridge_zero():
    frame = houses(5000).assign(north=lambda f: np.where(f.city.isin(["Alta", "Tromsø"]), "yes", "no"))
    model = fitted(frame, "price", ["area", "city", "north"], ridge=0)
    with pytest.raises(UndeterminedError, match="'city' and 'north' are collinear"):
        _ = model.mean
    model.tune()
    assert model.n_rows == 5000
    assert np.isfinite(model.cov).all()


def test_a_category_is_a_random_intercept_as_reml_fits_it():
    random = np.random.default_rng(3)
    frame = pd.DataFrame({"g": random.integers(0, 60, 4000), "x": random.normal(size=4000)})
    frame["y"] = 2 + 3 * frame.x + 0.6 * random.normal(size=60)[frame.g] + random.normal(size=4000)
    peer = smf.mixedlm("y ~ x", frame, groups=frame.g).fit(reml=True, method="powell")
    model = fitted(frame, "y", ["x", "g"], categorical="g")
    close(model.noise_sd**2, peer.scale, rtol=1e-4)
    close(model.noise_sd**2 / model.strengths[2], peer.cov_re.iloc[0, 0], rtol=0.01)
    close(model.mean, [*peer.fe_params, *(peer.random_effects[g].iloc[0] for g in range(60))], atol=1e-3)


@pytest.mark.parametrize("prior", [{}, STATED, {"ridge": 3}, {"prior_mean": {"city": 2}, "prior_cov": {"*": 9}}])
def test_an_unseen_level_gets_the_prior(prior):
    model = fitted(houses(), "price", ["area", "city"], **prior)
    rows = [{"area": 70.0, "city": city} for city in ("Oslo", "Molde")]
    f = model.predict(rows)
    x = np.array([1, 70, 0, 0, 0, 0])
    close(f.mean[1], x @ model.mean + (2 if "prior_mean" in prior else 0))
    level = model.noise_sd**2 / model.strengths[2]
    if prior:
        close(f.se_mean[1] ** 2, x @ model.cov @ x + level)
    else:  # the intercept is that of the average level so far, and a new one is drawn about the mean of all levels
        assert f.se_mean[1] ** 2 > x @ model.cov @ x + level
    assert f.se[1] > f.se[0]
    close(model.predict(pd.DataFrame(rows))[:3], f[:3])
    close(model.sample(40_000, seed=0, at=rows).std(axis=0), f.se_mean, rtol=0.03)
    assert len(model.names) == 6


def test_a_late_level_is_not_held_to_the_pooling_of_the_others():
    random = np.random.default_rng(0)
    model = fitted(pd.DataFrame({"c": "A", "y": random.normal(size=20_000)}))
    for _ in range(20):
        model.update({"c": "B"}, 10 + random.normal())
    assert model.predict({"c": "B"}).mean == pytest.approx(10, abs=0.7)


@pytest.mark.parametrize("rows", [4, 200, 100_000])
@pytest.mark.parametrize("lift", [0, 0.1, 100])
def test_two_levels_differ_as_in_least_squares(rows, lift):
    frame = pd.DataFrame({"arm": np.tile(["a", "b"], rows // 2), "y": np.random.default_rng(0).normal(size=rows)})
    frame["y"] += lift * (frame.arm == "b")
    model, peer = fitted(frame, "y"), smf.ols("y ~ arm", frame).fit()
    close([2 * model.mean[2], 2 * model.se[2]], [peer.params.iloc[1], peer.bse.iloc[1]], rtol=1e-4)
    close(model.dof, peer.df_resid, rtol=1e-4)


@pytest.mark.parametrize(("seed", "sd"), [(0, 0), (1, 0), (2, 0), (3, 0.5), (4, 5)])
def test_hundreds_of_small_levels_give_the_noise_of_reml(seed, sd):
    random = np.random.default_rng(seed)
    y = sd * random.normal(size=(500, 1)) + random.normal(size=(500, 2))
    within, between = y.var(axis=1, ddof=1).mean(), 2 * y.mean(axis=1).var(ddof=1)
    model = fitted(pd.DataFrame({"g": np.repeat(np.arange(500), 2).astype(str), "y": y.ravel()}), "y")
    close(model.noise_sd, np.sqrt(within) if between > within else y.std(ddof=1), rtol=0.01)
    assert 0.02 < model.components["g"].sd[0] == pytest.approx(sd, abs=0.3)


def test_levels_that_each_have_one_value_leave_some_noise():
    model = fitted(pd.DataFrame({"arm": list("aabb"), "y": [0, 0, 1, 1]}), "y")
    assert 0.1 < model.noise_sd < 1
    assert model.sample(100, seed=0, at={"arm": "a"}).std() > 0.1


def lines(rows, levels):
    """Two weeks of seconds, with a line for each level."""
    random = np.random.default_rng(0)
    g, t = random.integers(levels, size=rows), random.integers(14 * 86400, size=rows).astype(float)
    truth = random.normal(size=levels)[g] + (1 + random.normal(size=levels))[g] * (t - t.mean()) / t.std()
    return pd.DataFrame({"g": g.astype(str), "t": t, "truth": truth, "y": truth + random.normal(size=rows)})


def test_slopes_by_level_on_timestamps_find_the_truth():
    frame = lines(20_000, 20)
    frame["t"] += 1.7e9
    model = fitted(frame, None, formula="y ~ g * t")
    assert model.noise_sd == pytest.approx(1, abs=0.01)
    assert np.sqrt(np.mean((model.predict(frame).mean - frame.truth) ** 2)) < 0.055


@pytest.mark.parametrize("formula", ["y ~ g * t", "y ~ t:g + g"])
@pytest.mark.parametrize("half_life", [None, 60])
@pytest.mark.parametrize("as_events", [False, True])
def test_units_and_offsets_do_not_matter_to_slopes_by_level(formula, half_life, as_events):
    found = []
    for scale, offset in (1, 0), (1024, 1.7e12):
        frame = lines(210, 5)[["g", "t", "y"]]
        frame["t"] = frame.t * scale + offset
        model = Model(formula=formula, half_life=half_life)
        model.update_many(frame[:205].to_dict("records")) if as_events else model.update_table(frame[:205])
        asked = frame[205:].assign(g=["0", "1", "new", "new", "other"])
        events = asked.to_dict("records")
        found.append(np.array(model.predict(asked)[:3]))
        close(model.predict(events)[:3], found[-1], rtol=1e-7)
        close(model.sample(20_000, seed=0, at=events).std(axis=0), found[-1][2], rtol=0.05)
    close(*found, rtol=1e-6)


def test_redundant_categories_and_ids_are_tuned_sensibly():
    assert np.isfinite(fitted(pd.DataFrame({"x": [6, 2, 4, 4], "c": list("aabb"), "y": [7, 3, 8, 8]})).cov).all()
    for seed in range(40):
        frame = houses(300, seed)
        assert fitted(frame.assign(twin=frame.city), "price").noise_sd == pytest.approx(1, rel=0.2)
    frame = frame.assign(id=frame.index.astype(str), y=5 * frame.w + 0.01 * np.sin(frame.area))
    assert fitted(frame, "y", ["w", "id"]).mean[1] == pytest.approx(5, abs=0.003)


def test_floats_never_become_levels_unasked():
    model = fitted(pa.table({"c": ["1.5", "oops"], "y": [1, 2]}))
    with pytest.raises(DataError, match=r"is the number 1\.5, and the first data made this column a category"):
        model.update_table(pa.table({"c": [1.5], "y": [1]}))


def test_the_same_value_is_the_same_level_in_any_type():
    y = np.arange(4.0)
    columns = [pa.array([1, 2, 1, 2]), pa.array([1.0, 2.0, 1.0, 2.0]), pa.array(["1", "2", "1", "2"], pa.string_view())]
    columns.append(pa.DictionaryArray.from_arrays(pa.array([2, 0, 2, 0], pa.uint8()), ["2", "unused", "1"]))
    model = Model("y", ["k"], categorical="k")
    for column in columns:
        model.update_table(pa.table({"k": column, "y": y}))
    model.update({"k": np.int8(2)}, 1.0)
    assert model.names == ["intercept", "k=1", "k=2"]
    for stored, sent in (
        (pa.array([0.1], "f4"), np.float32(0.1)),
        ([True], "TRUE"),
        (pa.array([UUID(int=5).bytes], pa.uuid()), UUID(int=5)),
    ):
        model = fitted(pa.table({"k": stored, "y": [1]}), categorical="k")
        model.update({"k": sent}, 2)
        assert len(model.names) == 2
    accents = fitted(pa.table({"k": ["é", "e\u0301", None, "only in a skipped row"], "y": [1, 2, 3, None]}))
    assert accents.names == ["intercept", "k=é"]


def test_an_id_column_is_refused_by_name_and_the_limit_can_be_raised():
    frame = houses(20_000).assign(order=lambda f: "A" + f.index.astype(str))
    with pytest.raises(DataError, match=r"'order' has 20,000 different values .* `features=`"):
        fitted(frame, "price")
    model = fitted(frame[:8], "price", ["order"], max_levels=10)
    before = model.summary().to_dict()
    with pytest.raises(DataError, match="'order'"):
        model.update_table(frame[8:12])
    with pytest.raises(DataError, match="'order'"):
        model.update_many(frame[8:12].to_dict("records"))
    assert model.summary().to_dict() == before


def test_merging_aligns_columns_and_levels_by_name():
    frame = houses(900)
    south = frame.city.isin(["Oslo", "Bergen"])
    a = fitted(frame[south], "price", FEATURES)
    a.merge(fitted(frame[~south], "price", FEATURES[::-1]))
    a.merge(Model("price", FEATURES))
    assert_same(a, fitted(frame, "price", FEATURES), rtol=1e-7)
    with pytest.raises(streamblr.UsageError, match="differ in their features"):
        a.merge(fitted(frame, "price", ["area"]))
    with pytest.raises(streamblr.UsageError, match="'floor'"):
        a.merge(fitted(frame, "price", FEATURES, categorical="floor"))
