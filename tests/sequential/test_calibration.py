"""Coverage and held-out error of the automatic prior over a seeded grid.

A case's replicates are the groups of one model, so that thousands of fits take a moment. A sample of the grid runs
by default, and all of it with STREAMBLR_FULL_GRID=1.
"""

import itertools
import os
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from oracles import by_chunks, by_rows, with_ones
from sklearn.linear_model import BayesianRidge

from streamblr import Model, SequentialPosterior
from streamblr.inference.penalty import Penalty

FULL = bool(os.environ.get("STREAMBLR_FULL_GRID"))
HELD_OUT = 40
R2 = (0.0, 0.5, 0.9, 0.9999)
KINDS = ("independent", "correlated", "duplicate", "rare", "heavy", "one large", "weakest")


class Case(NamedTuple):
    kind: str
    rows: int
    width: int
    r2: float
    half_life: float | None = None

    def __str__(self):
        return "-".join(map(str, self))

    @property
    def random(self):
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    @property
    def weights(self):
        return 0.5 ** (np.arange(self.rows)[::-1] / (self.half_life or np.inf))


def over(cases, one_in):
    chosen = [case for case in cases if FULL or zlib.crc32(str(case).encode()) % one_in == 0]
    return pytest.mark.parametrize("case", chosen, ids=str)


def numeric_cases(widths):
    for kind, width, r2 in itertools.product(KINDS, widths, R2):
        sizes = {3, width // 2, width, width + 2, *(int(k * width) for k in (1.5, 2, 3, 5, 8, 20))}
        yield from (Case(kind, rows, width, r2) for rows in sorted(sizes) if rows >= 3)


def forgetting_cases():
    for kind, width, ratio, r2 in itertools.product(KINDS[:2], (1, 3, 8), (1, 2, 5, 12), (0.0, 0.5, 0.99)):
        count = ratio * (width + 1) + 1
        yield Case(kind, 4 * count, width, r2, round(-1 / np.log2(1 - 1 / count), 2))


def draw(case, replicates):
    """X and y, with held-out rows after the case's own. The columns and the noise have a variance of 1."""
    random, shape = case.random, (replicates, case.rows + HELD_OUT, case.width)
    X, mix, index = random.standard_normal(shape), np.eye(case.width), np.arange(case.width)
    w = random.standard_normal((replicates, case.width))
    if case.kind == "rare":
        X = (random.random(shape) < 0.05) / np.sqrt(0.05 * 0.95)
    elif case.kind == "heavy":
        X = random.standard_t(3, shape) / np.sqrt(3)
    elif case.kind in ("correlated", "weakest"):
        mix = np.linalg.cholesky(0.9 ** abs(index[:, None] - index)).T
    elif case.kind == "duplicate":
        for second in range(1, min(case.width, case.width // 2 + 1), 2):
            mix[second - 1 : second + 1, second] = 1, 0.001
    if case.kind == "one large":
        w = np.where(index == 0, 1, 0.001 * w)
    elif case.kind == "weakest":
        w[:] = np.linalg.eigh(mix.T @ mix)[1][:, 0]
    w *= np.sqrt(case.r2 / (1 - case.r2)) / np.linalg.norm(w @ mix.T, axis=1, keepdims=True)
    X = X @ mix
    return X, (X @ w[..., None])[..., 0] + random.standard_normal(shape[:2])


@pytest.fixture(autouse=True)
def _separate_groups(monkeypatch):
    """Replicates must not borrow from each other. One test below holds that each then gets its own fit."""
    monkeypatch.setattr(Penalty, "pools_groups", False)


def as_groups(case, columns, y):
    """The held-out predictions of one model with a group for each replicate."""
    columns = columns | {"y": y, "replicate": np.indices(y.shape)[0]}
    learned, held_out = (
        pa.table({name: values[:, rows].ravel() for name, values in columns.items()})
        for rows in (slice(case.rows), slice(case.rows, None))
    )
    model = Model("y", list(columns)[:-2], by="replicate", half_life=case.half_life)
    model.update_table(learned)
    found = model.predict(held_out)
    return [values.reshape(len(y), -1) for values in (found.mean, *found.interval())]


def assert_covers(case, y, lower, upper, coefficients):
    """Between 92% and 97%, give or take two standard errors of this sample."""
    covered = ((lower <= y[:, case.rows :]) & (y[:, case.rows :] <= upper)).mean(axis=1)
    slack = 2 * covered.std() / np.sqrt(len(covered))
    # A column that has never been 1 can move the target by a hundred noise SDs, and no row shows it.
    blind = case.kind == "rare" and case.rows <= 12 and case.r2 > 0.99
    assert covered.mean() + slack >= (0.85 if blind else 0.92)
    if case.weights.sum() >= 5 * coefficients:
        assert covered.mean() - slack <= 0.97


def assert_accurate(case, X, y, mean):
    """Against the peers on some of the replicates. Least squares has no finite error with few spare rows."""
    if case.half_life or case.rows < max(2 * X.shape[2], X.shape[2] + 5):
        return
    errors, n = [], case.rows
    for x, target, own in itertools.islice(zip(X, y, mean, strict=True), 200 // X.shape[2] + 15):
        exact = with_ones(x[n:]) @ np.linalg.lstsq(with_ones(x[:n]), target[:n])[0]
        fits = own, exact, BayesianRidge().fit(x[:n], target[:n]).predict(x[n:])
        errors.append([np.mean((fit - target[n:]) ** 2) for fit in fits])
    own, *peers = np.transpose(errors)
    best = min(peers, key=np.mean)
    excess = own - 1.1**2 * best
    assert excess.mean() <= 2 * excess.std() / np.sqrt(len(excess))


@over([*numeric_cases((1, 3, 8, 20, 50)), *forgetting_cases()], one_in=17)
def test_blocks(case):
    X, y = draw(case, int(np.clip(2000 / case.width**1.2, 20, 500)))
    mean, lower, upper = as_groups(case, {f"x{j}": X[..., j] for j in range(case.width)}, y)
    assert_covers(case, y, lower, upper, 1 + case.width)
    assert_accurate(case, X, y, mean)


@over([case for case in [*numeric_cases((8, 50)), *forgetting_cases()] if case.rows <= 160], one_in=55)
def test_rows(case):
    X, y = draw(case, 30 if case.width < 50 else 15)
    found = []
    for x, target in zip(X, y, strict=True):
        p = by_rows(SequentialPosterior(case.width, half_life=case.half_life), x[: case.rows], target[: case.rows])
        found.append([(f := p.predict(x[case.rows :])).mean, *f.interval()])
    mean, lower, upper = np.transpose(found, (1, 0, 2))
    assert_covers(case, y, lower, upper, 1 + case.width)
    assert_accurate(case, X, y, mean)


@over(
    [Case("nested", int(k * shops), shops, r2) for shops in (6, 12, 30) for k in (0.5, 1, 2, 4, 8, 20) for r2 in R2],
    one_in=6,
)
def test_shops_within_regions(case):
    random, shape, regions = case.random, (2400 // case.width, case.rows + HELD_OUT), case.width // 3
    shop, x = random.integers(case.width, size=shape), random.standard_normal((*shape, 2))
    X = np.concatenate([x, np.eye(regions)[shop % regions], np.eye(case.width)[shop]], axis=2)
    w = random.standard_normal((len(X), X.shape[2], 1)) / 2 * np.sqrt(case.r2 / (1 - case.r2))
    y = (X @ w)[..., 0] + random.standard_normal(shape)
    columns = {"a": x[..., 0], "b": x[..., 1], "region": (shop % regions).astype(str), "shop": shop.astype(str)}
    mean, lower, upper = as_groups(case, columns, y)
    assert_covers(case, y, lower, upper, 1 + X.shape[2])
    assert_accurate(case, X, y, mean)


@pytest.mark.parametrize(("rows", "shops", "r2"), [(8, 6, 0.9), (30, 12, 0.0), (100, 60, 0.9)])
def test_events_that_bring_new_levels(rows, shops, r2):
    case = Case("events", rows, shops, r2)
    random, shape = case.random, (200 // rows + 4, rows + HELD_OUT)
    shop, x = random.integers(shops, size=shape), random.standard_normal(shape)
    effects = np.take_along_axis(random.standard_normal((len(x), shops)), shop, axis=1)
    y, found = (x + effects) * np.sqrt(r2 / (1 - r2) / 2) + random.standard_normal(shape), []
    for each in zip(x, shop, y, strict=True):
        events = [{"x": value, "shop": f"s{level}", "y": target} for value, level, target in zip(*each, strict=True)]
        model = Model("y", ["x", "shop"])
        model.update_many(events[:rows])
        found.append(model.predict(events[rows:]).interval())
    assert_covers(case, y, *np.transpose(found, (1, 0, 2)), 2 + shops)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [4, 15, 70])
def test_a_group_is_fitted_as_it_would_be_alone(kind, rows):
    case = Case(kind, rows, 6, 0.9)
    X, y = draw(case, 300)
    together = np.array(as_groups(case, {f"x{j}": X[..., j] for j in range(6)}, y))
    for i in range(10):
        alone = by_chunks(SequentialPosterior(6), X[i, :rows][::-1], y[i, :rows][::-1], 3).predict(X[i, rows:])
        np.testing.assert_allclose(together[:, i], [alone.mean, *alone.interval()], rtol=1e-7, atol=1e-7)
