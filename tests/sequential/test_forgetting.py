from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import batch_posterior, by_chunks, by_rows, regression, with_ones

from streamblr import SequentialPosterior, UsageError

close = np.testing.assert_allclose


@given(st.sampled_from([0.5, 3.0, 40.0, 1e4]), st.sampled_from(["rows", 1, 17, 200]), st.booleans())
def test_the_data_fade_and_the_prior_does_not(half_life, chunk, intercept):
    X, y = regression(200, 3)
    A, weights = with_ones(X) if intercept else X, np.random.default_rng(0).uniform(0.5, 2, 200)
    precision, mu = 2 * np.eye(A.shape[1]) + 0.5, np.arange(A.shape[1])
    p = SequentialPosterior(
        3,
        prior_precision=precision,
        prior_mean=mu,
        noise_precision=9,
        half_life=half_life,
        intercept=intercept,
    )
    by_rows(p, X, y, weights) if chunk == "rows" else by_chunks(p, X, y, chunk, weights)
    mean, cov = batch_posterior(A, y, precision, 9, mu, weights * 0.5 ** (np.arange(200)[::-1] / half_life))
    close(p.mean, mean, rtol=1e-11)
    close(p.cov, cov, rtol=1e-9)
    close(
        p.predict(X[0])[:3],
        [A[0] @ mean, np.sqrt(A[0] @ cov @ A[0] + 1 / 9), np.sqrt(A[0] @ cov @ A[0])],
        1e-11,
    )


@pytest.mark.parametrize("prior", [{}, {"ridge": 0}, {"ridge": 5, "prior_mean": 1}, {"prior_precision": 3}])
def test_every_single_row_prediction_is_the_exact_one(prior):
    X, y = regression(150, 3)
    p = by_rows(SequentialPosterior(3, half_life=25, **prior), X[:10], y[:10])
    for x, target in zip(X[10:], y[10:], strict=True):
        close(p.predict(x), [np.ravel(value)[0] for value in p.predict(x[None])], rtol=1e-10)
        p.update(x, target)


def test_the_degrees_of_freedom_shrink():
    X, y = regression(1000, 2)
    for feed in by_rows, by_chunks:
        close(feed(SequentialPosterior(2, ridge=0, half_life=20), X, y).dof, 1 / (1 - 0.5**0.05) - 3)


def test_late_rows_and_merges_weigh_by_time_alone():
    X, y = regression(100, 2)
    times = 1.7e9 + np.random.default_rng(0).uniform(0, 9000, 100)
    a, b, c = (
        SequentialPosterior(2, prior_precision=2, noise_precision=9, half_life=timedelta(hours=1)) for _ in "abc"
    )
    for i in range(60):
        a.update(X[i], y[i], time=times[i])
    b.update_batch(X[60:], y[60:], times=times[60:])
    c.merge(b)
    c.merge(a)
    weights = 0.5 ** ((times.max() - times) / 3600)
    close(c.mean, batch_posterior(with_ones(X), y, 2 * np.eye(3), 9, weights=weights)[0], rtol=1e-11)
    with pytest.raises(UsageError, match="times"):
        a.update(X[0], y[0])
    with pytest.raises(UsageError, match="no common order"):
        SequentialPosterior(2, half_life=9).merge(SequentialPosterior(2, half_life=9))


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize(("feed", "rows"), [(by_chunks, 1_000_000), (by_rows, 60_000)])
def test_an_idle_feature_returns_to_its_prior(stated, feed, rows):
    X, y = regression(rows + 200, 2)
    X[200:, 1] = 0
    prior = {"prior_precision": 4, "noise_precision": 9} if stated else {}
    p = feed(SequentialPosterior(2, half_life=20, **prior), X, y)
    assert abs(p.mean[2]) < 1e-100
    close(p.se[2], 0.5 if stated else p.noise_sd / np.sqrt(p.strengths[2]))
    assert p.predict([1, 1]).se < 1e3
