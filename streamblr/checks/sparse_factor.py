"""Sparse normal equations, eliminated in the order: the largest key, the other keys, the numeric columns."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from streamblr.checks.level_sums import block_diagonal
from streamblr.linalg.arrays import Array


def triangle_of(*rows: Array) -> Array:
    return np.asarray(np.linalg.qr(np.vstack(rows), mode="r"))


def whitener_of(products: sparse.csr_array, size: int) -> sparse.csr_array:
    """H with H @ products @ H' = I, for a matrix of diagonal blocks of this size."""
    entries, blocks = products.tocoo(), np.zeros((products.shape[0], size))
    blocks[entries.row, entries.col % size] = entries.data
    return block_diagonal(np.asarray(np.linalg.inv(np.linalg.cholesky(blocks.reshape(-1, size, size)))))


class SparseFactor:
    """The unknowns are the keys' u, and then the numeric ones. Raises LinAlgError."""

    def __init__(
        self, products: sparse.csr_array, right: Array, largest: slice, block: int, guess: Array, r: Array
    ) -> None:
        """`products` are among u, and `right` between u and the numeric columns with the target.

        The `largest` key's products are diagonal blocks of size `block`. `r` is the QR factor of the numeric columns
        and the target, less that key's columns times `guess`.
        """
        others = np.delete(np.arange(len(right)), largest)
        self._largest, self._others, self._guess = largest, others, guess
        right = right - products[:, largest] @ guess
        self._whitener = whitener_of(products[largest, largest], block)
        self._strips = self._whitener @ products[largest][:, others]
        self._beside = self._whitener @ right[largest]
        middle = np.linalg.cholesky((products[others][:, others] - self._strips.T @ self._strips).toarray())
        self._middle_inverse = _inverse(middle.T).T
        self._across = self._middle_inverse @ (right[others] - self._strips.T @ self._beside)

        # What the keys take from the numeric columns is subtracted as a share of those, which keeps QR's digits.
        taken, inverse = np.vstack([self._beside, self._across]), _inverse(r[:-1, :-1])
        shares = taken[:, :-1] @ inverse
        from_target = taken[:, -1] - shares @ r[:-1, -1]
        widening = _inverse(np.linalg.cholesky(np.eye(len(inverse)) - shares.T @ shares).T)
        step = -widening.T @ (shares.T @ from_target)
        self._numeric_mean, self.numeric_root = inverse @ (r[:-1, -1] + widening @ step), inverse @ widening
        self.residual = float(np.sqrt(max(r[-1, -1] ** 2 - from_target @ from_target - step @ step, 0.0)))

        diagonal = products.diagonal()
        self.squares = np.append(diagonal, (r[:, :-1] ** 2).sum(axis=0))
        # How many times over an error in the products could show in the solution.
        self.condition = float(
            np.max(self._whitener.power(2).sum(axis=0) * diagonal[largest])
            * np.max((self._middle_inverse**2).sum(axis=0) * diagonal[others], initial=1.0)
            * np.max((widening**2).sum(axis=1), initial=1.0)
        )
        self.subtracted = float(np.linalg.norm(taken[:, -1]))

    def mean(self) -> Array:
        combination, u = np.append(-self._numeric_mean, 1.0), np.empty(len(self._guess) + len(self._others))
        u[self._others] = others = self._middle_inverse.T @ (self._across @ combination)
        left = self._beside @ combination - self._strips @ others
        u[self._largest] = self._guess @ combination + self._whitener.T @ left
        return np.append(u, self._numeric_mean)

    def covariance(self, combinations: sparse.csr_array) -> Array:
        """Among some linear combinations of the unknowns, relative to the noise."""
        of_largest, count = combinations[:, self._largest], len(self._guess) + len(self._others)
        largest = of_largest @ self._whitener.T
        others = (combinations[:, self._others] - largest @ self._strips).toarray() @ self._middle_inverse.T
        taken = of_largest @ self._guess + largest @ self._beside + others @ self._across
        numeric = (combinations[:, count:].toarray() - taken[:, :-1]) @ self.numeric_root
        return np.asarray((largest @ largest.T).toarray() + others @ others.T + numeric @ numeric.T)


def _inverse(upper: Array) -> Array:
    return np.asarray(solve_triangular(upper, np.eye(len(upper)))) if len(upper) else upper
