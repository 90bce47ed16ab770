"""The Cholesky factor of a block of rows, at the speed of B'B and the accuracy of QR.

B'B loses twice the digits that QR does, so it is trusted only for columns that it proves well conditioned.
The other columns are replaced by their residuals on those, computed from the rows, and factored in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from streamblr.linalg import lapack, thresholds
from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.linalg.triangles import triangle_of


@dataclass(frozen=True)
class Indicators:
    """`size` columns of which row i fills only `codes[i]`, with `values[i]` or else 1."""

    codes: Indices
    size: int
    values: Array | None = None

    def __getitem__(self, rows: slice | Indices) -> Indicators:
        return Indicators(self.codes[rows], self.size, None if self.values is None else self.values[rows])

    def scaled(self, by: Array) -> Indicators:
        return Indicators(self.codes, self.size, _product(self.values, by))

    def times(self, matrix: Array) -> Array:
        """(n, m): these columns times a `matrix` of (size, m)."""
        product = np.take(matrix, self.codes, axis=0)
        if self.values is not None:
            product *= self.values[:, None]
        return product

    def dense(self) -> Array:
        """(size, n)."""
        columns = np.zeros((self.size, len(self.codes)))
        columns[self.codes, np.arange(len(self.codes))] = 1.0 if self.values is None else self.values
        return columns


def _product(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a * b


def _spans(sparse: list[Indicators]) -> list[slice]:
    ends = np.cumsum([term.size for term in sparse])
    return [slice(end - term.size, end) for term, end in zip(sparse, ends, strict=True)]


def _inner(dense: Array) -> Array:
    """Not `@`, which keeps the GIL when its result is small."""
    return np.asarray(np.dot(dense, dense.T))


def _fill_from_cells(gram: Array, terms: list[tuple[Indicators, slice]], dense: Array) -> None:
    """Sum each column once, by combination of levels, and take every term's sums from that small table."""
    shape, first = [term.size for term, _ in terms], len(gram) - len(dense)
    cells = scratch("cells", 1, dense.shape[1])[0].view(np.intp)
    cells[:] = terms[0][0].codes
    for term, _ in terms[1:]:
        cells *= term.size
        cells += term.codes
    sums = np.array([np.bincount(cells, column, math.prod(shape)) for column in dense]).reshape(-1, *shape)
    counts, axes = np.bincount(cells, minlength=math.prod(shape)).reshape(shape), list(range(len(shape)))
    for i, (_, span) in enumerate(terms):
        gram[first:, span] = np.einsum(sums, [len(axes), *axes], [len(axes), i])
        gram[span, first:] = gram[first:, span].T
        for j, (_, other) in enumerate(terms):
            gram[span, other] = np.diag(np.einsum(counts, axes, [i])) if i == j else np.einsum(counts, axes, [i, j])


def _gram(sparse: list[Indicators], dense: Array) -> Array:
    """B'B for the columns [sparse..., dense]. Indicators enter as counts and per-level sums."""
    if not sparse:
        return _inner(dense)
    first = sum(term.size for term in sparse)
    gram = np.zeros((first + len(dense), first + len(dense)))
    gram[first:, first:] = _inner(dense)
    terms = list(zip(sparse, _spans(sparse), strict=True))
    shape = [term.size for term in sparse]
    if (
        1 < len(sparse) <= thresholds.TABLE_TERMS
        and math.prod(shape) <= min(thresholds.TABLE_CELLS, dense.shape[1])
        and all(t.values is None for t in sparse)
    ):
        _fill_from_cells(gram, terms, dense)
        return gram
    for term, span in terms:
        squares = np.bincount(term.codes, _product(term.values, term.values), term.size)
        np.fill_diagonal(gram[span, span], squares)
        for j, column in enumerate(dense, first):
            gram[span, j] = gram[j, span] = np.bincount(term.codes, _product(term.values, column), term.size)
    for (a, rows), (b, columns) in combinations(terms, 2):
        table = np.bincount(a.codes * b.size + b.codes, _product(a.values, b.values), a.size * b.size)
        gram[rows, columns] = table.reshape(a.size, b.size)
        gram[columns, rows] = gram[rows, columns].T
    return gram


def _trusted(root: Array, rank: int) -> tuple[int, Array]:
    """How many leading columns of a unit-scaled factor are well conditioned, and their inverse factor."""
    inverse = lapack.inverse(root[:rank, :rank])
    sound = np.einsum("ij,ij->j", inverse, inverse) <= thresholds.GRAM_AMPLIFICATION
    count = rank if sound.all() else int(sound.argmin())
    return count, inverse[:count, :count]


def _residual_rows(sparse: list[Indicators], dense: Array, mix: Array, rounds: int) -> Array:
    """A factor of the columns B @ mix, which are formed a slice of rows at a time."""
    width = mix.shape[1]
    step = max(thresholds.RESIDUAL_VALUES // width, 8 * width)
    triangle = np.empty((0, width))
    for start in range(0, dense.shape[1], step):
        part = slice(start, start + step)
        residuals = mix[-len(dense) :].T @ dense[:, part]
        for term, span in zip(sparse, _spans(sparse), strict=True):
            residuals += term[part].times(mix[span]).T
        latest = factor([], residuals, rounds=rounds)
        triangle = triangle_of(np.vstack([triangle, latest])) if start else latest
    return triangle


def _householder(sparse: list[Indicators], dense: Array, order: Indices | None) -> Array:
    columns = np.vstack([*(term.dense() for term in sparse), dense]) if sparse else dense
    return triangle_of((columns if order is None else columns[order]).T)


def factor(
    sparse: list[Indicators], dense: Array, order: Indices | None = None, rounds: int = thresholds.GRAM_ROUNDS
) -> Array:
    """The upper factor of the columns [sparse..., dense], taken in `order`.

    `dense` is (k, n), a column to a row of memory, and may be overwritten.
    """
    width, count = len(dense) + sum(term.size for term in sparse), dense.shape[1]
    if rounds == 0 or count < thresholds.GRAM_ROWS_PER_COLUMN * width or count * width * width < thresholds.GRAM_FLOPS:
        return _householder(sparse, dense, order)
    gram = _gram(sparse, dense)
    norms = scale = np.sqrt(gram.diagonal())
    if norms.min() < thresholds.GRAM_SMALLEST_NORM:
        tiny = norms < thresholds.GRAM_SMALLEST_NORM
        if dense[tiny[-len(dense) :]].any():  # their squares underflowed
            return _householder(sparse, dense, order)
        norms, scale = np.where(tiny, 0.0, norms), np.where(tiny, 1.0, norms)
    gram /= scale
    gram /= scale[:, None]
    np.fill_diagonal(gram, 1.0)

    pivots, good = np.arange(width), 0
    if not sparse:
        root, failed = lapack.cholesky(gram.T)
        good, inverse = _trusted(root, failed - 1 if failed else width)
    pivoted = bool(sparse) or good < width - 1
    if pivoted:
        root, pivots, rank = lapack.pivoted_cholesky(gram.T, 0.5 / thresholds.GRAM_AMPLIFICATION)
        good, inverse = _trusted(root, rank)
    if good == width:
        root *= norms[pivots]
    else:
        lead, rest = pivots[:good], pivots[good:]
        root[:good, good:] = inverse.T @ gram[lead[:, None], rest]
        mix = np.zeros((width, len(rest)))
        mix[lead] = inverse @ root[:good, good:] * (-norms[rest] / scale[lead, None])
        mix[rest] = np.eye(len(rest))
        root[:good] *= norms[pivots]
        root[good:, good:] = _residual_rows(sparse, dense, mix, rounds - 1)
    if order is None and not pivoted:
        return np.asarray(root)
    columns = np.argsort(pivots)
    return triangle_of(root[:, columns if order is None else columns[order]])


def level_slices(levels: int, cells: int) -> list[slice]:
    """Runs of levels whose `cells` each fit in the cache together."""
    step = max(thresholds.LEVEL_SLICE_CELLS // max(cells, 1), 256)
    return [slice(start, start + step) for start in range(0, levels, step)]


def factors_by_slice(rows: Callable[[slice], Array], levels: int, cells: int) -> list[Array]:
    """Factors of the `rows` that each run of levels gives, as (columns, q, levels), and that may be overwritten."""
    return [factor([], (own := rows(run)).reshape(len(own), -1)) for run in level_slices(levels, cells)]
