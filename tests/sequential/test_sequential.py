"""Stated priors: the formulas of Bayesian linear regression, each against another route to it."""

import copy
import pickle
import threading

import numpy as np
import pytest
import statsmodels.api as sm
from oracles import batch_posterior, by_chunks, by_rows, regression, with_ones
from scipy import optimize, stats
from sklearn.linear_model import Ridge

from streamblr import DataError, SequentialPosterior, UndeterminedError, UsageError

close = np.testing.assert_allclose
feeds = pytest.mark.parametrize("feed", [by_rows, by_chunks])


def random_prior(size, seed=3):
    random = np.random.default_rng(seed)
    root = random.normal(size=(size, size))
    return random.normal(size=size), root @ root.T + np.eye(size)


@feeds
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("form", ["prior_cov", "prior_precision"])
def test_conditioning_the_joint_gaussian_gives_the_same_posterior(feed, intercept, form):
    X, y = regression(30, 3)
    A = with_ones(X) if intercept else X
    mu, sigma = random_prior(A.shape[1])
    prior = {form: sigma if form == "prior_cov" else np.linalg.inv(sigma)}
    p = feed(SequentialPosterior(3, intercept=intercept, prior_mean=mu, noise_precision=1 / 7, **prior), X, y)
    cov_y = 7 * np.eye(30) + A @ sigma @ A.T
    gain = sigma @ A.T @ np.linalg.inv(cov_y)
    close(p.cov, sigma - gain @ A @ sigma, atol=1e-12)
    close(p.mean, mu + gain @ (y - A @ mu), atol=1e-12)
    close(p.log_evidence, stats.multivariate_normal(A @ mu, cov_y).logpdf(y), rtol=1e-12)
    variance = np.einsum("ni,ij,nj->n", A, p.cov, A)
    for f in p.predict(X), type(p.predict(X))(*np.array([p.predict(x) for x in X]).T):
        close(f.mean, A @ p.mean, atol=1e-12)
        close(f.se_mean**2, variance)
        close(f.interval(0.9), stats.norm(f.mean, np.sqrt(7 + variance)).interval(0.9))
    assert p.dof is None


@feeds
def test_diagonal_prior_with_a_flat_coefficient_and_weights(feed):
    X, y = regression(50, 3)
    weights = np.random.default_rng(0).uniform(0.1, 5, 50) * (np.arange(50) % 7 > 0)
    precision, mean = np.array([0.0, 3.0, 0.0, 40.0]), np.array([9.0, 1.0, 2.0, 3.0])
    p = SequentialPosterior(3, prior_precision=precision, prior_mean=mean, noise_precision=25)
    feed(p, X, y, weights=weights)
    expected = batch_posterior(with_ones(X), y, np.diag(precision), 25, mean, weights)
    close(p.mean, expected[0])
    close(p.cov, expected[1])
    assert p.n_rows == np.count_nonzero(weights)


def test_the_map_estimate_is_ridge_regression():
    X, y = regression(40, 4)
    p = by_rows(SequentialPosterior(4, prior_precision=6, noise_precision=3), X, y)
    close(p.map_estimate, Ridge(alpha=2, fit_intercept=False).fit(with_ones(X), y).coef_)
    ridge = Ridge(alpha=2).fit(X, y)
    close(by_chunks(SequentialPosterior(4, ridge=2), X, y).mean, [ridge.intercept_, *ridge.coef_])


def test_a_posterior_continues_as_a_prior():
    X, y = regression(60, 3)
    first = by_chunks(SequentialPosterior(3, prior_precision=2, noise_precision=25), X[:20], y[:20])
    second = by_rows(
        SequentialPosterior(3, prior_mean=first.mean, prior_cov=first.cov, noise_precision=25), X[20:], y[20:]
    )
    whole = by_chunks(SequentialPosterior(3, prior_precision=2, noise_precision=25), X, y)
    close(second.mean, whole.mean, rtol=1e-12)
    close(second.cov, whole.cov, rtol=1e-10)
    close(first.log_evidence + second.log_evidence, whole.log_evidence)


@feeds
@pytest.mark.parametrize("weighted", [False, True])
def test_ridge_zero_is_least_squares(feed, weighted):
    X, y = regression(25, 3)
    weights = np.random.default_rng(1).uniform(0.2, 9, 25) if weighted else np.ones(25)
    p = feed(SequentialPosterior(3, ridge=0), X, y, weights=weights)
    fit = sm.WLS(y, with_ones(X), weights).fit()
    close(p.mean, fit.params)
    close(p.cov, fit.cov_params())
    assert p.dof == fit.df_resid
    frame = fit.get_prediction(with_ones(X), weights=1.0).summary_frame(0.1)
    close(p.predict(X).interval(0.9), frame[["obs_ci_lower", "obs_ci_upper"]].T)
    close(p.predict(X[0]).interval_mean(0.9), frame[["mean_ci_lower", "mean_ci_upper"]].iloc[0])


def test_ridge_evidence_is_the_product_of_predictions():
    X, y = regression(12, 2)
    p = by_rows(SequentialPosterior(2, ridge=[0.5, 3], prior_mean=[1, -1]), X[:4], y[:4])
    total = p.log_evidence
    for x, target in zip(X[4:], y[4:], strict=True):
        f = p.predict(x)
        close(f.log_density(target), stats.t(f.dof, f.mean, f.se).logpdf(target))
        total += f.log_density(target)
        p.update(x, target)
    close(p.log_evidence, total)


@pytest.mark.parametrize("precision", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_prior_alone_takes_the_noise_that_maximises_the_evidence(precision, intercept):
    X, y = regression(40, 3, noise=3)
    A = with_ones(X) if intercept else X
    p = by_chunks(SequentialPosterior(3, prior_precision=precision, intercept=intercept), X, y)

    def loss(log_sd):
        return -stats.multivariate_normal(cov=np.exp(2 * log_sd) * np.eye(40) + A @ A.T / precision).logpdf(y)

    best = optimize.minimize_scalar(loss, bounds=(-2, 4), options={"xatol": 1e-8})
    close(p.noise_sd, np.exp(best.x), rtol=1e-5)
    close(p.mean, batch_posterior(A, y, precision * np.eye(A.shape[1]), p.noise_sd**-2)[0])


@feeds
@pytest.mark.parametrize("prior", [{}, {"ridge": 0}, {"prior_precision": 2, "noise_precision": 9}, {"prior_cov": 3}])
def test_several_targets_equal_separate_fits(feed, prior):
    X, y = regression(40, 3)
    Y = np.column_stack([y, regression(40, 3, seed=5)[1], 100 * y + X[:, 0] ** 2])
    p = feed(SequentialPosterior(3, n_targets=3, **prior), X, Y)
    assert p.sample(5, seed=0).shape == (5, 4, 3)
    for t in range(3):
        one = feed(SequentialPosterior(3, **prior), X, Y[:, t])
        close(p.mean[:, t], one.mean, rtol=1e-7)
        close(p.cov[t], one.cov, rtol=1e-7)
        close(p.predict(X).se[:, t], one.predict(X).se, rtol=1e-7)
        close(p.predict(X[0]).mean[t], one.predict(X[0]).mean, rtol=1e-7)


@pytest.mark.parametrize("prior", [{"prior_precision": 2, "noise_precision": 9}, {"ridge": 1}])
def test_draws_follow_the_posterior(prior):
    X, y = regression(12, 2)
    p = by_rows(SequentialPosterior(2, **prior), X + 3, y)
    draws = p.sample(200_000, seed=0)
    close(draws.mean(axis=0), p.mean, atol=0.01)
    close(np.cov(draws.T), p.cov * (p.dof / (p.dof - 2) if p.dof else 1), rtol=0.05, atol=2e-3)
    assert (p.sample(3, seed=1) == p.sample(3, seed=1)).all()
    close(p.sample(3, seed=1, at=X), p.sample(3, seed=1) @ with_ones(X).T)
    assert p.sample(3, at=X[0]).shape == (3,)


@pytest.mark.parametrize(
    "arguments",
    [
        {"prior_precision": 1, "prior_cov": 1},
        {"prior_precision": 1, "ridge": 1},
        {"ridge": 1, "ard": True},
        {"prior_mean": 1},
        {"prior_precision": -1},
        {"prior_precision": [1, 2]},
        {"prior_cov": 0},
        {"prior_cov": [[1, 2, 0], [2, 1, 0], [0, 0, 1]]},
        {"prior_cov": np.diag([1, 0, 1])},
        {"prior_precision": [[1, 0.5, 0], [0, 1, 0], [0, 0, 1]]},
        {"prior_precision": "strong"},
        {"noise_precision": 0},
        {"ridge": np.nan},
        {"half_life": -3},
        {"half_life": "3 fortnights"},
    ],
)
def test_contradictory_or_invalid_arguments_are_refused(arguments):
    with pytest.raises(UsageError):
        SequentialPosterior(2, **arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.update(np.array([1.0, np.nan]), 1.0),
        lambda p: p.update(np.ones(2), np.inf),
        lambda p: p.update(np.ones(2), 1e200),
        lambda p: p.update(np.ones(2), None),
        lambda p: p.update(np.ones(2), 1.0, -1.0),
        lambda p: p.update(np.ones(3), 1.0),
        lambda p: p.update(np.ones((2, 2)), 1.0),
        lambda p: p.update(["a", 1], 1.0),
        lambda p: p.update(np.array([1j, 1]), 1.0),
        lambda p: p.update_batch([[1, 2], [3, np.inf]], [1, 2]),
        lambda p: p.update_batch(np.ones((3, 2)), [1, 2]),
        lambda p: p.update_batch(np.ones((2, 2)), [1, 2], [1, -1]),
        lambda p: p.update_batch(np.ones((2, 2), "M8[ns]"), [1, 2]),
        lambda p: p.update_batch(np.ma.masked_equal([[1, 2], [3, 4]], 3), [1, 2]),
        lambda p: p.predict([1, np.nan]),
        lambda p: p.predict(np.ones(3)),
        lambda p: p.predict([[1, np.nan]]),
    ],
)
def test_bad_rows_raise_and_change_nothing(call):
    X, y = regression(20, 2)
    p, untouched = (by_rows(SequentialPosterior(2), X[:10], y[:10]) for _ in range(2))
    with pytest.raises(DataError):
        call(p)
    assert (by_rows(p, X[10:], y[10:]).cov == by_rows(untouched, X[10:], y[10:]).cov).all()


def test_merging_needs_equal_settings():
    with pytest.raises(UsageError, match="prior"):
        SequentialPosterior(2, ridge=1).merge(SequentialPosterior(2, ridge=2))
    with pytest.raises(UsageError, match="features"):
        SequentialPosterior(2).merge(SequentialPosterior(3))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_copies_continue_identically_and_independently(duplicate):
    X, y = regression(90, 2)
    p = by_rows(SequentialPosterior(2), X[:50], y[:50])
    twin = by_rows(duplicate(p), X[50:], y[50:])
    assert p.n_rows == 50
    assert (by_rows(p, X[50:], y[50:]).mean == twin.mean).all()


def test_threads_lose_no_update_and_see_no_half_of_one():
    p = SequentialPosterior(1, prior_precision=1, noise_precision=1, intercept=False)
    torn = []

    def write(batched):
        for _ in range(500):
            p.update_batch(np.ones((2, 1)), [1, 1]) if batched else p.update(np.ones(1), 1.0)

    def read():
        for _ in range(1000):
            f = p.predict(np.ones(1))  # after n rows the mean is n / (n + 1) and its variance 1 / (n + 1)
            torn.append(abs(f.mean + f.se_mean**2 - 1))

    threads = [threading.Thread(target=write, args=(i % 2,)) for i in range(4)] + [threading.Thread(target=read)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert p.n_rows == 3000
    close(p.mean, 3000 / 3001, rtol=1e-12)
    assert max(torn) < 1e-12


def test_variance_is_not_mistaken_for_sd():
    p = SequentialPosterior(1, intercept=False, prior_precision=1, noise_precision=1 / 7)
    close(p.predict([3]).se, 4)


def test_uncertainty_is_least_at_the_centre_wherever_that_is():
    x = np.array([[99.0], [100], [101]])
    near, far = (by_rows(SequentialPosterior(1, ridge=0), x + d, [1, 3, 2]).predict(x + d).se for d in (0, 1000))
    assert near.argmin() == 1
    close(near, far, rtol=1e-13)


@feeds
def test_small_cases_worked_by_hand(feed):
    unit = {"intercept": False, "prior_precision": 1, "noise_precision": 1}
    close(feed(SequentialPosterior(3, **unit), [[1, 2, 2]], [1]).cov.diagonal(), [0.9, 0.6, 0.6])
    close(feed(SequentialPosterior(1, **unit), [[2]], [3]).log_evidence, -2.623657489421723, rtol=1e-15)
    rows = np.array([[1, 1000 + i] for i in range(5)])
    weak = feed(SequentialPosterior(2, **unit | {"prior_precision": 1e-12}), rows, np.arange(5))
    close(weak.cov.diagonal(), [1.004e5, 0.1], rtol=1e-3)


def test_a_singular_start_recovers():
    p = by_rows(SequentialPosterior(1, ridge=0), [[0], [0], [0]], [1, 2, 3])
    with pytest.raises(UndeterminedError, match="'x0' does not vary"):
        p.predict([1])
    p.update([1], 5)
    close(p.mean, [2, 3])


@feeds
@pytest.mark.parametrize("repeats", [1, 50_000])
def test_exact_collinearity_names_the_columns_and_keeps_the_state(feed, repeats):
    x = np.tile([0.1, 0.2, 0.7, 0.9], repeats)
    X, y = np.column_stack([x, np.cos(np.arange(len(x))), 3 * x]), np.tile([1.0, 2, 2, 4], repeats)
    p = feed(SequentialPosterior(3, ridge=0), X, y)
    with pytest.raises(UndeterminedError, match="'x0' and 'x2' are collinear"):
        _ = p.mean
    p.tune()
    assert np.isfinite(p.cov).all()
    close(p.mean[1], 3 * p.mean[3], rtol=1e-5)
