import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from streamblr import DataError
from streamblr.integrations.sklearn import BayesianRegressor


def cannot_apply(estimator):
    if estimator.ridge is not None or estimator.noise_precision is not None:
        return {}
    reason = "Weights are precisions. Repeating a row also adds a degree of freedom, which a learned prior counts."
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks(
    [BayesianRegressor(), BayesianRegressor(ridge=0.5), BayesianRegressor(prior_precision=0.01, noise_precision=3.0)],
    expected_failed_checks=cannot_apply,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_feature_names():
    check_dataframe_column_names_consistency("BayesianRegressor", BayesianRegressor())


@pytest.fixture
def data():
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 4)) * (random.random((200, 4)) < 0.6)
    return X, 5 + X @ [1, -2, 0, 3] + 3 * random.normal(size=200), random.uniform(0.2, 4, 200)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.coo_matrix, pd.DataFrame])
def test_a_flat_prior_is_weighted_least_squares(data, form):
    X, y, w = data
    model = BayesianRegressor(ridge=0).fit(form(X), y, sample_weight=w)
    wls = sm.WLS(y, sm.add_constant(X), weights=w).fit()
    assert_allclose([model.intercept_, *model.coef_], wls.params, rtol=1e-10)
    expected = wls.get_prediction(sm.add_constant(X), weights=np.ones(len(X)))
    assert_allclose(model.predict(form(X), return_std=True), [expected.predicted_mean, expected.se_obs], rtol=1e-10)


@pytest.mark.parametrize("intercept", [True, False])
def test_several_targets_match_ridge(data, intercept):
    X, y, w = data
    Y = np.column_stack([y, X[:, 0] - y])
    model = BayesianRegressor(ridge=7.0, fit_intercept=intercept).fit(X, Y, w)
    ridge = Ridge(alpha=7.0, fit_intercept=intercept).fit(X, Y, w)
    assert_allclose(model.coef_, ridge.coef_)
    assert_allclose(model.intercept_, ridge.intercept_, atol=1e-12)
    mean, std = model.predict(X, return_std=True)
    assert_allclose(mean, ridge.predict(X), atol=1e-10)
    assert std.shape == Y.shape


def test_partial_fits_equal_one_fit_under_the_automatic_prior(data):
    X, y, w = data
    model = BayesianRegressor()
    for rows in np.split(np.arange(200), [1, 2, 50]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], w[rows])))
    assert_allclose(model.predict(X, True), BayesianRegressor().fit(X, y, w).predict(X, True), rtol=1e-7)


def test_weights_are_relative_precisions(data):
    """What stands in for the two checks that cannot apply: zero drops a row, and the unit does not matter."""
    X, y, w = data
    w[:30] = 0
    expected = BayesianRegressor().fit(X[30:], y[30:], 10 * w[30:])
    assert_allclose(BayesianRegressor().fit(X, y, w).coef_, expected.coef_, rtol=1e-7)


def test_sparse_input_is_never_dense_and_counts_wholly_or_not_at_all():
    random, rows = np.random.default_rng(1), 200_000
    X = sparse.csr_array((random.normal(size=rows), random.integers(0, 100, rows), np.arange(rows + 1)))
    y = X @ np.arange(100.0) + random.normal(size=rows)
    tracemalloc.start()
    model = BayesianRegressor(ridge=1.0).fit(X, y)
    model.predict(X, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * 100 * 8 / 2
    before = model.coef_
    assert_allclose(before, np.arange(100), atol=0.2)
    with pytest.raises(DataError, match="negative weight"):
        model.partial_fit(X, -y, np.append(np.ones(rows - 1), -1))
    assert_array_equal(model.coef_, before)


def test_in_a_search_over_a_pipeline():
    levels = np.arange(120)[:, None] % 6
    y = 10.0 * levels[:, 0] + np.random.default_rng(2).normal(size=120)
    grid = {"bayesianregressor__ridge": [1e4, 0.1]}
    search = GridSearchCV(make_pipeline(OneHotEncoder(), BayesianRegressor()), grid, cv=3).fit(levels, y)
    assert search.best_params_ == {"bayesianregressor__ridge": 0.1}
    with pytest.raises(NotFittedError):
        _ = BayesianRegressor().coef_


def test_extras_load_lazily():
    code = "import streamblr, sys; streamblr.Model, streamblr.fit; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sklearn", "river", "matplotlib"} & set(loaded)
