"""Correct digits against exact arithmetic and certified results."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import by_chunks, by_rows, digits, exact_posterior, hard_case, qr_mean, regression, with_ones

from streamblr import SequentialPosterior

ALPHA, BETA, ROWS = 1e-12, 4.0, 20_000


@cache
def case(name):
    """The data, the exact posterior, and the fewest digits that batch QR gets over several row orders."""
    X, y = hard_case(name, ROWS)
    random = np.random.default_rng(3)
    mean, cov = exact_posterior(with_ones(X), y, ALPHA, BETA)
    orders = [np.arange(ROWS), *(random.permutation(ROWS) for _ in range(7))]
    return X, y, mean, cov, min(digits(qr_mean(with_ones(X[o]), y[o], ALPHA, BETA), mean) for o in orders)


@pytest.mark.parametrize("name", ["benign", "correlated", "near-perfect", "epoch", "collinear", "polynomial"])
@pytest.mark.parametrize("chunk", ["rows", 7, 300, 4096, ROWS])
@pytest.mark.parametrize("shuffled", [False, True])
def test_as_many_digits_as_batch_qr(name, chunk, shuffled):
    X, y, mean, cov, qr_digits = case(name)
    order = np.random.default_rng(2).permutation(ROWS) if shuffled else np.arange(ROWS)
    p = SequentialPosterior(7, prior_precision=ALPHA, noise_precision=BETA)
    by_rows(p, X[order], y[order]) if chunk == "rows" else by_chunks(p, X[order], y[order], chunk)
    hard = name in ("epoch", "collinear", "polynomial")
    assert digits(p.mean, mean) >= (qr_digits - 1.1 if hard else 12)
    assert digits(p.cov.diagonal(), cov.diagonal()) >= (8 if hard else 12)


@given(st.integers(0, 10**6), st.integers(1, 5), st.lists(st.integers(0, 40), min_size=1, max_size=6))
def test_any_mix_of_rows_blocks_and_merges_is_the_batch_formula(seed, features, sizes):
    X, y = regression(sum(sizes) + 1, features, seed)
    random = np.random.default_rng(seed)
    p = SequentialPosterior(features, prior_precision=2.0, noise_precision=BETA)
    for rows in np.split(random.permutation(len(X)), np.cumsum(sizes)):
        part = SequentialPosterior(features, prior_precision=2.0, noise_precision=BETA) if random.random() < 0.4 else p
        by_rows(part, X[rows], y[rows]) if random.random() < 0.5 else part.update_batch(X[rows], y[rows])
        if part is not p:
            p.merge(part)
    mean, cov = exact_posterior(with_ones(X), y, 2.0, BETA)
    np.testing.assert_allclose(p.mean, mean, rtol=0, atol=1e-12 * np.abs(mean).max())
    np.testing.assert_allclose(p.cov, cov, rtol=0, atol=1e-12 * cov.max())
    assert p.n_rows == len(X)


@pytest.mark.parametrize("scale", [1e-150, 1e-60, 1e60])
@pytest.mark.parametrize("feed", [by_rows, by_chunks])
def test_extreme_units_neither_overflow_nor_underflow(scale, feed):
    X, y = regression(20_000, 3)
    expected = np.linalg.lstsq(with_ones(X), y)[0]
    p = feed(SequentialPosterior(3, ridge=0), X * [scale, 1, 1], y)
    np.testing.assert_allclose(p.mean * [1, scale, 1, 1], expected, rtol=1e-11)


NIST = {"Norris": 11.5, "Pontius": 11, "NoInt1": 14, "NoInt2": 14, "Filip": 6.5, "Longley": 12}
NIST |= {"Wampler1": 8.5, "Wampler2": 11.5, "Wampler3": 8, "Wampler4": 6.5, "Wampler5": 4.5}


@pytest.mark.parametrize("name", NIST)
@pytest.mark.parametrize("chunk", ["rows", 5, None])
def test_nist_certified_values(reference, name, chunk):
    certified = json.loads((reference / "nist/certified.json").read_text())[name]
    data = np.loadtxt(reference / f"nist/{name}.csv", delimiter=",", skiprows=1)
    y, X = data[:, 0], data[:, 1:]
    if X.shape[1] == 1:
        X = X ** np.arange(1, certified["degree"] + 1)
    p = SequentialPosterior(X.shape[1], ridge=0, intercept=certified["intercept"])
    by_rows(p, X, y) if chunk == "rows" else by_chunks(p, X, y, chunk)
    assert digits(p.mean, certified["coefficients"]) >= NIST[name]
    assert digits(p.se, certified["standard_errors"]) >= min(NIST[name], 8)
    assert digits(p.noise_sd, certified["residual_sd"]) >= min(NIST[name], 8)
