import numpy as np
import pytest
from oracles import by_chunks, by_rows, regression, with_ones
from scipy import stats
from sklearn.linear_model import BayesianRidge

from streamblr import SequentialPosterior, UndeterminedError

close = np.testing.assert_allclose
feeds = pytest.mark.parametrize("feed", [by_rows, by_chunks])


@feeds
def test_the_posterior_is_the_formula_for_the_reported_prior(feed):
    X, y = regression(300, 4)
    p = feed(SequentialPosterior(4), X, y)
    stated = by_chunks(SequentialPosterior(4, ridge=p.strengths[1:]), X, y)
    close(p.mean, stated.mean, rtol=1e-12)
    close(p.cov, stated.cov, rtol=1e-10)
    close(p.predict(X[0]), stated.predict(X[0]))


@feeds
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_units_do_not_matter(feed, scale):
    X, y = regression(200, 3, noise=2)
    X = np.round(X * 1024) / 1024
    X[:150, 2] = 0  # this column has no scale until late
    plain = feed(SequentialPosterior(3), X, y).predict(X)
    moved = X * [scale, 1, scale] + [0, 1e9, 0]
    other = feed(SequentialPosterior(3), moved, y * scale).predict(moved)
    close(other.mean / scale, plain.mean, rtol=1e-8)
    close(other.se / scale, plain.se, rtol=1e-8)


@pytest.mark.parametrize("r2", [0, 0.1, 0.5, 0.9, 0.999999])
@pytest.mark.parametrize("features", [2, 10])
def test_intervals_cover(r2, features):
    random = np.random.default_rng(7)
    n, coefficients, observations = 10 * features, [], []
    for _ in range(1200 if features == 2 else 500):
        w = random.normal(size=features)
        w *= np.sqrt(r2 / (1 - r2)) / np.linalg.norm(w)
        X = random.normal(size=(n + 50, features))
        y = 3 + X @ w + random.normal(size=n + 50)
        p = by_chunks(SequentialPosterior(features), X[:n], y[:n])
        coefficients.append(np.abs(p.mean - [3, *w]) <= stats.t.ppf(0.975, p.dof) * p.se)
        lower, upper = p.predict(X[n:]).interval()
        observations.append((lower <= y[n:]) & (y[n:] <= upper))
    assert 0.93 <= np.mean(coefficients) <= 0.97
    assert 0.93 <= np.mean(observations) <= 0.97


def test_intervals_cover_a_signal_in_the_weakest_direction():
    random, covered = np.random.default_rng(0), []
    for _ in range(1500):
        X = np.sqrt(0.05) * random.normal(size=(20, 2)) + np.sqrt(0.95) * random.normal(size=(20, 1))
        p = by_chunks(SequentialPosterior(2), X, X @ [2, -2] + random.normal(size=20))
        covered.append(np.abs(p.mean[1:] - [2, -2]) <= stats.t.ppf(0.975, p.dof) * p.se[1:])
    assert np.mean(covered) > 0.92


def test_learned_noise_does_not_collapse_on_one_row():
    assert by_rows(SequentialPosterior(1, prior_precision=1), [[1.0]], [0.5]).predict([1.0]).se > 0.3


def test_the_optimum_is_bayesian_ridge_where_the_models_coincide():
    X, y = regression(60, 6, noise=1.0)
    X /= np.sqrt((X**2).mean(axis=0))
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-14, max_iter=10_000, **flat).fit(X, y - 1.5)
    p = by_chunks(SequentialPosterior(6, intercept=False), X, y - 1.5)
    close(p.strengths, peer.lambda_ / peer.alpha_, rtol=1e-6)
    close(p.mean, peer.coef_, rtol=1e-7)
    close(p.cov, peer.sigma_, rtol=1e-6)


@pytest.mark.parametrize("noise", [{}, {"noise_precision": 2.0}])
def test_ard_is_a_maximum_of_the_evidence_and_shrinks_idle_columns(noise):
    X, y = regression(150, 3)
    X = np.column_stack([X, np.random.default_rng(4).normal(size=(150, 5))])
    shared, p = (by_chunks(SequentialPosterior(8, ard=ard, **noise), X, y) for ard in (False, True))
    assert p.log_evidence > shared.log_evidence
    assert np.linalg.norm(p.mean[4:]) < 0.9 * np.linalg.norm(shared.mean[4:])
    for j in range(8):
        for change in (0.9, 1.1) if p.strengths[1 + j] < 100 else (0.9,):
            ridge = p.strengths[1:] * np.where(np.arange(8) == j, change, 1)
            assert by_chunks(SequentialPosterior(8, ridge=ridge, **noise), X, y).log_evidence < p.log_evidence


def test_a_signal_in_the_difference_of_two_columns_is_found():
    random = np.random.default_rng(0)
    start, duration = 1.7e9 + random.uniform(0, 3e7, 500), random.uniform(0, 60, 500)
    y = duration + random.normal(size=500)
    close(
        by_chunks(SequentialPosterior(2), np.column_stack([start, start + duration]), y).mean[1:],
        [-1, 1],
        atol=0.01,
    )


@feeds
def test_degenerate_data_give_sensible_answers(feed):
    X, y = regression(40, 2)
    plain = feed(SequentialPosterior(2), X, y).predict(X)
    for extra in np.full(40, 7.1), X[:, 0]:
        wide = np.column_stack([X, extra])
        f = feed(SequentialPosterior(3), wide, y).predict(wide)
        close(f.mean, plain.mean, atol=0.02)
        close(f.se, plain.se, rtol=0.01)
    constant = feed(SequentialPosterior(2), X, np.full(40, 3.3))
    close(constant.predict(X[0])[:2], [3.3, 0], atol=1e-12)
    perfect = feed(SequentialPosterior(2), X, with_ones(X) @ [1, 2, 3])
    close(perfect.mean, [1, 2, 3], rtol=1e-10)
    assert perfect.noise_sd < 1e-8
    close(feed(SequentialPosterior(1), 1e9 + np.arange(5.0)[:, None], 2 * np.arange(5.0)).mean[1], 2, rtol=1e-6)


@feeds
def test_fewer_rows_than_columns_stays_uncertain(feed):
    X, y = regression(2008, 30)
    lower, upper = feed(SequentialPosterior(30), X[:8], y[:8]).predict(X[8:]).interval()
    assert np.mean((lower < y[8:]) & (y[8:] < upper)) > 0.85
    assert np.median(upper - lower) < 10 * y.std()


def test_before_any_row_the_prediction_is_infinitely_wide():
    p = SequentialPosterior(2)
    for f in p.predict([1, 2]), p.predict([[1, 2]]):
        assert np.ravel(f.interval()).tolist() == [-np.inf, np.inf]
    assert not np.isnan(p.cov).any()
    with pytest.raises(UndeterminedError, match="too few rows"):
        p.sample()


@pytest.mark.parametrize("prior", [{}, {"prior_precision": 1}, {"half_life": 9}])
def test_reading_changes_no_later_result(prior):
    X, y = regression(120, 3)
    quiet, watched = SequentialPosterior(3, **prior), SequentialPosterior(3, **prior)
    for i in range(0, 120, 4):
        for p in quiet, watched:
            by_chunks(p, X[i : i + 4], y[i : i + 4]) if i % 40 == 0 else by_rows(p, X[i : i + 4], y[i : i + 4])
        _ = watched.mean, watched.cov, watched.predict(X[0]), watched.predict(X)
    assert (quiet.cov == watched.cov).all()
    assert quiet.predict(X[0]) == watched.predict(X[0])


def test_the_prior_is_tuned_on_a_schedule():
    X, y = regression(20_000, 2)
    p, seen = SequentialPosterior(2), set()
    for i in range(len(X)):
        p.update(X[i], y[i])
        if i >= 2000 and i % 50 == 0:
            seen.add(p.strengths[1])
    assert 10 < len(seen) < 25
