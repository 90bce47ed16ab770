"""Fewest correct digits in mu_N against exact rational arithmetic, for 20,000 rows and a prior precision of 1e-12."""

import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import streamblr

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracles import by_chunks, by_rows, digits, exact_posterior, hard_case, qr_mean, with_ones

CASES = ["benign", "epoch", "collinear", "polynomial"]
ALPHA = 1e-12


def _ours() -> streamblr.SequentialPosterior:
    return streamblr.SequentialPosterior(7, prior_precision=ALPHA, noise_precision=1.0)


def _river(X: np.ndarray, y: np.ndarray) -> list[float]:
    from river.linear_model import BayesianLinearRegression

    model = BayesianLinearRegression(alpha=ALPHA, beta=1.0)
    for row, target in zip(with_ones(X).tolist(), y.tolist(), strict=True):
        model.learn_one(dict(enumerate(row)), target)
    return [model.predict_one({i: 1.0}) for i in range(8)]


def _bandits(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    from bayesianbandits import NormalRegressor

    return NormalRegressor(alpha=ALPHA, beta=1.0).partial_fit(with_ones(X), y).coef_


def _sklearn(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import BayesianRidge

    model = BayesianRidge(
        alpha_init=1.0,
        lambda_init=ALPHA,
        alpha_1=1e30,
        alpha_2=1e30,
        lambda_1=1e30 * ALPHA,
        lambda_2=1e30,
        fit_intercept=False,
    )
    return model.fit(with_ones(X), y).coef_


def _polars_online(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    import polars as pl
    import polars_online as po

    frame = pl.DataFrame(X).with_columns(y=y)
    spec = po.spec.ewridge(
        "m", targets=["y"], features=frame.columns[:-1], half_life=np.inf, ridge=ALPHA, ridge_scale="sum"
    )
    bank = po.ModelBank([spec])
    bank.fit(frame)
    return np.ravel(po.gram.solve(bank.gram("m")[0], ridge=ALPHA / len(X), standardize=False))


def rows() -> Iterator[list[str]]:
    methods = {
        "streamblr, one block": lambda X, y: by_chunks(_ours(), X, y).mean,
        "streamblr, row by row": lambda X, y: by_rows(_ours(), X, y).mean,
        "Batch Householder QR, in memory": lambda X, y: qr_mean(with_ones(X), y, ALPHA, 1.0),
        "scikit-learn `BayesianRidge`, in memory": _sklearn,
        **({"polars-online": _polars_online} if find_spec("polars_online") else {}),
        "bayesianbandits": _bandits,
        "River, row by row": _river,
    }
    cases = [(X, y, exact_posterior(with_ones(X), y, ALPHA, 1.0)[0]) for X, y in map(hard_case, CASES)]
    orders = [np.random.default_rng(seed).permutation(20_000) for seed in range(5)]
    for name, method in methods.items():
        cells = []
        for X, y, exact in cases:
            with warnings.catch_warnings(action="ignore"):
                try:
                    cells.append(f"{max(0, np.median([digits(method(X[o], y[o]), exact) for o in orders])):.1f}")
                except (np.linalg.LinAlgError, ValueError):
                    cells.append("fails")
        yield [name, *cells]
