import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from river import checks, datasets, evaluate, linear_model, metrics, preprocessing

from streamblr import DataError, SequentialPosterior, UsageError
from streamblr.integrations.river import BayesianRegressor

NAMES = ["a", "b", 3, "late"]
MODELS = [BayesianRegressor(), BayesianRegressor(prior_precision=0.5, noise_precision=4.0, intercept=False)]


@pytest.mark.parametrize(
    ("model", "check"),
    [
        pytest.param(model, check, id=f"{check.__name__}-{i}")
        for i, model in enumerate(MODELS)
        for check in checks.yield_checks(model)
    ],
)
def test_river_checks(model, check):
    check(model.clone())


@pytest.fixture
def data():
    """Features go missing, and one first comes in row 300 at a very different scale."""
    random = np.random.default_rng(0)
    X = random.normal(size=(600, 4)) * (random.random((600, 4)) < 0.8) * [1, 5, 1, 1e-4]
    X[:300, 3] = 0
    y = 4 + X @ [2, -1, 0.5, 3e4] + 3 * random.normal(size=600)
    rows = [{NAMES[j]: row[j] for j in random.permutation(4) if row[j]} for row in X.tolist()]
    return X, y, rows


def learned(model, rows, y):
    for row, target in zip(rows, y, strict=True):
        model.predict_one(row)
        model.learn_one(row, target)
    return model


def coefficients(model):
    return model.posterior.mean[[0, *(1 + model.features.index(name) for name in NAMES)]]


def test_agrees_with_rivers_own_regression_at_every_step(data):
    _, y, rows = data
    ours = BayesianRegressor(intercept=False, prior_precision=0.3, noise_precision=0.1)
    theirs = linear_model.BayesianLinearRegression(alpha=0.3, beta=0.1)
    X, seen = np.array([[row.get(name, 0.0) for name in NAMES] for row in rows]), 0.3 * np.eye(4)
    for i, (row, target) in enumerate(zip(rows, y, strict=True)):
        found = ours.predict_dist_one(row)
        assert found.sigma == pytest.approx(math.sqrt(10 + X[i] @ np.linalg.solve(seen, X[i])))
        assert found.mu == pytest.approx(np.linalg.solve(seen, 0.1 * X[:i].T @ y[:i]) @ X[i])
        if hasattr(theirs, "predict_dist_one"):  # earlier versions mishandle features that go missing
            assert found.mu == pytest.approx(theirs.predict_one(row))
            theirs.learn_one(row, target)
        ours.learn_one(row, target)
        seen += 0.1 * np.outer(X[i], X[i])
    assert ours.predict_one(rows[0], with_dist=True).mu == ours.predict_one(rows[0])


def test_a_late_feature_is_exact_under_the_automatic_prior(data):
    X, y, rows = data
    model = learned(BayesianRegressor(), rows, y)
    design, order = np.column_stack([np.ones(600), X]), [0, *(1 + model.features.index(name) for name in NAMES)]
    precision = design.T @ design + np.diag(model.posterior.strengths[order])
    assert_allclose(coefficients(model), np.linalg.solve(precision, design.T @ y), rtol=1e-8)
    batch = SequentialPosterior(4)
    batch.update_batch(X, y)
    assert (np.abs(coefficients(model) - batch.mean) < 0.05 * batch.se).all()
    assert model.prediction_one(rows[-1]).dof == pytest.approx(595)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("options", [{"ridge": 2.0}, {"ridge": 2.0, "half_life": 100}])
def test_frames_equal_rows(data, frame, options):
    X, y, _ = data
    weights, columns = np.random.default_rng(1).uniform(0, 2, 600), dict(zip("abcd", X.T, strict=True))
    one, many = BayesianRegressor(**options), BayesianRegressor(**options)
    for row, target, weight in zip(X, y, weights, strict=True):
        one.learn_one(dict(zip("abcd", row, strict=True)), target, weight)
    for rows, names in (slice(10), "cba"), (slice(10, 300), "dbca"), (slice(300, 600), "cdab"):
        many.learn_many(frame({name: columns[name][rows] for name in names}), y[rows], weights[rows])
    expected = [one.predict_one({"d": d, "a": a}) for a, _, _, d in X]
    assert_allclose(many.predict_many(frame({"d": X[:, 3], "new": y, "a": X[:, 0]})).to_numpy(), expected, atol=1e-9)


def test_a_prior_by_name_waits_for_its_feature():
    model = BayesianRegressor(
        intercept=False, prior_mean={"b": 5.0}, prior_cov={"b": 4.0, "*": 1.0}, noise_precision=1 / 13
    )
    model.learn_one({"a": 1.0}, 2.0)
    assert model.prediction_one({"b": 3.0})[:2] == pytest.approx((15, 7))
    model.learn_one({"b": 1.0}, 22.0)
    assert model.predict_one({"b": 1.0}) == pytest.approx(9)


def test_a_flat_prior_answers_before_it_is_determined(data):
    X, y, rows = data
    model = learned(BayesianRegressor(ridge=0), rows, y)
    assert_allclose(coefficients(model), np.linalg.lstsq(np.column_stack([np.ones(600), X]), y)[0], rtol=1e-8)
    with pytest.warns(UserWarning, match="'a' and 'b' are collinear"):
        twins = learned(BayesianRegressor(ridge=0), [{"a": i, "b": 2 * i} for i in range(9)], range(9))
        assert twins.prediction_one({"a": 1})[:2] == (4, math.inf)


@pytest.mark.parametrize(
    ("x", "y", "w", "message"),
    [
        ({"a": math.nan, "b": 1.0}, 1.0, 1.0, "'a' is nan"),
        ({"a": None, "b": 1.0}, 1.0, 1.0, "'a' is None"),
        ({"new": 1.0, "b": "7"}, 1.0, 1.0, "'b' is '7'"),
        ({"new": 1.0}, math.inf, 1.0, "target is inf"),
        ({"new": 1.0}, 1.0, -1.0, "weight must be 0 or more"),
    ],
)
def test_a_bad_row_changes_nothing(x, y, w, message):
    model = learned(BayesianRegressor(), [{"a": 1.0, "b": 2.0}, {"a": 3.0, "b": 1.0}], [1.0, 2.0])
    before = model.prediction_one({"a": 2.0})
    with pytest.raises(DataError, match=message):
        model.learn_one(x, y, w)
    with pytest.raises(DataError, match="Row 1"):
        model.learn_many(pd.DataFrame({"new": [1.0, math.nan]}), [1.0, 2.0])
    assert (model.features, model.prediction_one({"a": 2.0})) == (["a", "b"], before)


@pytest.mark.parametrize("options", [{"ridge": [1.0, 2.0]}, {"half_life": "7d"}, {"ridge": 1, "prior_cov": 1}])
def test_bad_arguments(options):
    with pytest.raises(UsageError):
        BayesianRegressor(**options)


def test_pickling_midway_changes_no_bit(data):
    _, y, rows = data
    resumed = learned(pickle.loads(pickle.dumps(learned(BayesianRegressor(), rows[:99], y[:99]))), rows[99:], y[99:])
    assert resumed.prediction_one(rows[0]) == learned(BayesianRegressor(), rows, y).prediction_one(rows[0])


def test_progressive_validation_in_a_pipeline():
    ours, theirs = (
        evaluate.progressive_val_score(datasets.TrumpApproval(), model, metrics.MAE()).get()
        for model in (preprocessing.MaxAbsScaler() | BayesianRegressor(), linear_model.BayesianLinearRegression())
    )
    assert ours < 1.2 * theirs
