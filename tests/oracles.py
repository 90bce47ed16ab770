"""Independent answers: exact rational arithmetic, batch QR and the textbook formulas."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import scipy.linalg


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def _integers(column):
    """The column as integers over one power of two."""
    ratios = [value.as_integer_ratio() for value in column.tolist()]
    denominator = max(d for _, d in ratios)
    return np.array([n * (denominator // d) for n, d in ratios], dtype=object), denominator


def exact_posterior(X, y, alpha, beta):
    """mu_N and Sigma_N for the prior N(0, I / alpha), with no rounding until the end."""
    columns = [_integers(column) for column in np.column_stack([X, y]).T]
    p = X.shape[1]
    gram = [[Fraction(beta) * Fraction(a.dot(b), da * db) for b, db in columns] for a, da in columns[:p]]
    rows = [[*gram[i], *(Fraction(i == j) for j in range(p))] for i in range(p)]
    for i in range(p):
        rows[i][i] += Fraction(alpha)
    for i in range(p):
        rows[i] = [value / rows[i][i] for value in rows[i]]
        for j in range(p):
            if j != i:
                rows[j] = [a - rows[j][i] * b for a, b in zip(rows[j], rows[i], strict=True)]
    solved = np.array([[float(value) for value in row[p:]] for row in rows])
    return solved[:, 0], solved[:, 1:]


def exact_triangle(rows):
    """R with R'R = rows'rows, for independent columns. Elimination is exact, and only the last square root rounds."""
    columns = [_integers(column) for column in rows.T]
    gram = [[Fraction(a.dot(b), da * db) for b, db in columns] for a, da in columns]
    triangle = np.zeros((len(gram), len(gram)))
    for i, pivot_row in enumerate(gram):
        for j in range(i + 1, len(gram)):
            gram[j] = [a - pivot_row[j] / pivot_row[i] * b for a, b in zip(gram[j], pivot_row, strict=True)]
        pivot = pivot_row[i]
        root = (Decimal(pivot.numerator) / pivot.denominator).sqrt()  # the square may be too small for a float
        triangle[i, i:] = [float(value / pivot * Fraction(root)) for value in pivot_row[i:]]
    return triangle


def qr_triangle(rows):
    """NumPy's R for rows of shape (..., n, k), made square and with no negative pivot."""
    size = rows.shape[-1]
    triangle = np.linalg.qr(np.concatenate([rows, np.zeros((*rows.shape[:-2], size, size))], axis=-2), mode="r")
    return triangle * np.copysign(1.0, np.diagonal(triangle, axis1=-2, axis2=-1))[..., None]


def assert_triangle(found, expected, tolerance=1e-13):
    """Upper, and close in each column beside that column's own size."""
    assert found.shape == expected.shape and not np.tril(found, -1).any()
    assert (np.abs(found - expected) <= tolerance * np.abs(expected).max(axis=-2, keepdims=True)).all()


def qr_mean(X, y, alpha, beta):
    p = X.shape[1]
    stacked = np.vstack([np.sqrt(beta) * np.column_stack([X, y]), np.sqrt(alpha) * np.eye(p, p + 1)])
    r = np.linalg.qr(stacked, mode="r")
    return scipy.linalg.solve_triangular(r[:p, :p], r[:p, p])


def batch_posterior(X, y, precision, beta, mean=None, weights=None):
    weights = np.ones(len(X)) if weights is None else weights
    cov = np.linalg.inv(precision + beta * (X.T * weights) @ X)
    pull = 0 if mean is None else precision @ mean
    return cov @ (pull + beta * (X.T * weights) @ y), cov


def digits(estimate, truth):
    """The fewest correct digits among the entries, absolute where the truth is zero."""
    truth = np.asarray(truth, float)
    error = np.abs(estimate - truth) / np.where(truth == 0, 1, np.abs(truth))
    return -np.log10(max(np.max(error), 1e-16))


def regression(rows, features, seed=0, noise=0.5):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    slopes = random.uniform(1, 2, features) * random.choice([-1, 1], features)
    return X, 1.5 + X @ slopes + noise * random.normal(size=rows)


def hard_case(name, rows=20_000):
    """Seven columns that are benign, or that make the normal equations lose digits."""
    random = np.random.default_rng(1)
    X = random.normal(size=(rows, 7))
    if name == "epoch":
        X[:, 0] = 1.7e9 + np.sort(random.uniform(0, 1e5, rows))
    elif name == "collinear":
        X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    elif name == "polynomial":
        X = random.uniform(1, 3, (rows, 1)) ** np.arange(1, 8)
    elif name == "correlated":
        X = X + 6 * random.normal(size=(rows, 1))
    slopes = random.uniform(1, 2, 7) * np.where(X.mean(axis=0) > 1e6, 1e-4, 1)
    y = 2 + X @ slopes + random.normal(size=rows) * (1e-5 if name == "near-perfect" else 0.5)
    return X, y


def by_rows(posterior, X, y, weights=None):
    for i in range(len(X)):
        posterior.update(X[i], y[i], 1.0 if weights is None else weights[i])
    return posterior


def by_chunks(posterior, X, y, size=None, weights=None):
    size = size or len(X)
    for i in range(0, len(X), size):
        posterior.update_batch(X[i : i + size], y[i : i + size], None if weights is None else weights[i : i + size])
    return posterior
