import numpy as np
import pytest
import statsmodels.api as sm
from oracles import batch_posterior, by_chunks, by_rows, regression, with_ones
from scipy import stats

from streamblr import SequentialPosterior, UndeterminedError

close = np.testing.assert_allclose
feeds = pytest.mark.parametrize("feed", [by_rows, by_chunks])


@feeds
@pytest.mark.parametrize("half_life", [None, 40])
@pytest.mark.parametrize("rows", [3, 11, 31, 300])
def test_the_posterior_is_the_formula_for_the_reported_prior(feed, rows, half_life):
    X, y = regression(rows, 4)
    p = feed(SequentialPosterior(4, half_life=half_life), X, y)
    weights, beta = 0.5 ** (np.arange(rows)[::-1] / (half_life or np.inf)), p.noise_sd**-2
    mean, cov = batch_posterior(with_ones(X), y, np.diag(p.strengths) * beta, beta, weights=weights)
    close(p.mean, mean, rtol=1e-10)
    close(p.cov, cov, rtol=1e-9)
    x = with_ones(X)[0]
    close(p.predict(X[0]), [x @ mean, np.sqrt(x @ cov @ x + 1 / beta), np.sqrt(x @ cov @ x), p.dof])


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


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("gap", [1, 1e-3, 1e-6])
def test_from_ten_rows_a_column_every_row_gives_least_squares(gap, intercept):
    X, y = regression(150, 4)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    X[:70, 3] = 0
    p = by_rows(SequentialPosterior(4, intercept=intercept), X[:39], y[:39])
    for n in range(40, 150):
        p.update(X[n - 1], y[n - 1])
        used = (with_ones(X) if intercept else X)[:n, : None if n > 70 else -1]
        peer = sm.OLS(y[:n], used).fit()
        assert (np.abs(p.mean[: used.shape[1]] - peer.params) < 1e-5 * peer.bse).all()
        close(p.se[: used.shape[1]], peer.bse, rtol=1e-5)
        close(p.dof, peer.df_resid, rtol=1e-6)


@feeds
@pytest.mark.parametrize("rows", [6, 25, 90])
def test_each_target_equals_its_own_fit(feed, rows):
    X, y = regression(rows, 4)
    Y = np.column_stack([y, np.sin(1e3 * y), np.full(rows, 2.0)])
    together = feed(SequentialPosterior(4, n_targets=3), X, Y)
    for target in range(3):
        alone = feed(SequentialPosterior(4), X, Y[:, target])
        close(together.mean[:, target], alone.mean, rtol=1e-7)
        close(together.dof[target], alone.dof)
        for at in X[0], X[:3]:
            close(np.array(together.predict(at).interval())[..., target], alone.predict(at).interval(), rtol=1e-7)


@feeds
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"half_life": 30}])
@pytest.mark.parametrize(("rows", "value"), [(2, 0.0), (7, 0.1), (200, 0.0), (200, 1.0)])
def test_the_noise_is_unknown_until_the_target_varies(feed, options, rows, value):
    X, _ = regression(rows + 1, 2)
    p = feed(SequentialPosterior(2, **options), X[:rows], np.full(rows, value))
    assert (p.noise_sd, p.dof) == (np.inf, 0) and np.isnan(p.log_evidence)
    for f in p.predict(X[0]), p.predict(X[:1]):
        assert np.ravel(f.interval()).tolist() == [-np.inf, np.inf]
    draws = p.sample(500, seed=0, at=X[-1])
    assert np.isfinite(draws).all() and stats.iqr(draws) > 0.5 / np.sqrt(rows)
    p.update(X[-1], value + 1)
    assert 0.01 < p.noise_sd < 2 and np.isfinite(p.predict(X[0]).interval()).all()


def test_a_bandit_whose_best_arm_starts_with_failures_finds_it():
    random = np.random.default_rng(0)
    arms = [by_rows(SequentialPosterior(0), np.empty((3, 0)), first) for first in ([1, 0, 0], [0, 0, 0])]
    for _ in range(400):
        arm = np.argmax([p.sample(seed=random)[0, 0] for p in arms])
        arms[arm].update([], float(random.random() < (0.3, 0.7)[arm]))
    assert arms[1].n_rows > 300


@pytest.mark.parametrize("half_life", [50, "50s"])
def test_a_column_that_falls_silent_in_a_stream_gets_a_proper_prior(half_life):
    X, y = regression(21_000, 2)
    X[20_000:, 1], y[20_000:] = 0, regression(1000, 1)[1]
    times = [None] * len(y) if half_life == 50 else np.arange(len(y), dtype=float)
    p = SequentialPosterior(2, half_life=half_life)
    p.update_batch(X[:20_000], y[:20_000], times=None if half_life == 50 else times[:20_000])
    for i in range(20_000, len(y)):
        p.update(X[i], y[i], time=times[i])
    assert p.se[2] < 2 * y.std()


@pytest.mark.parametrize("noise", [{}, {"noise_precision": 2.0}])
def test_ard_shrinks_idle_columns(noise):
    X, y = regression(150, 3)
    X = np.column_stack([X, np.random.default_rng(4).normal(size=(150, 5))])
    shared, p = (by_chunks(SequentialPosterior(8, ard=ard, **noise), X, y) for ard in (False, True))
    assert p.log_evidence > shared.log_evidence
    assert np.linalg.norm(p.mean[4:]) < 0.9 * np.linalg.norm(shared.mean[4:])
    close(p.mean[:4], shared.mean[:4], rtol=0.02)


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
    close(constant.predict(X[0])[:2], [3.3, np.inf], atol=1e-12)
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


@pytest.mark.parametrize(("ard", "least", "most"), [(False, 3, 5), (True, 11, 24)])
def test_the_prior_is_tuned_on_a_schedule(ard, least, most):
    X, y = regression(20_000, 2)
    p, seen = SequentialPosterior(2, ard=ard), set()
    for i in range(len(X)):
        p.update(X[i], y[i])
        if i >= 2000 and i % 50 == 0:
            seen.add(p.strengths[1])
    assert least <= len(seen) <= most
