"""What each group says of the population's mean, once its own coefficients are integrated out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array
from streamblr.linalg.block_update import block_update


@dataclass(frozen=True, eq=False)
class Marginal:
    """A group's rows [A, b] have b ~ N(A mean, M), with M = variance I + A spread A'."""

    variances: Array  # (b,): of each group's noise
    whitening: Array  # (b, k, k): W with W'W = M^-1
    rows: Array  # (b, k, p + 1): W [A, b], which have unit noise

    @classmethod
    def of(cls, rows: Array, root: Array, variances: Array) -> Marginal:
        """The spread is root root'. M is never formed, since the noise may be tiny beside the spread."""
        noise = np.sqrt(variances)[:, None, None] * np.eye(rows.shape[1])
        factor = block_update(noise, (rows[:, :, :-1] @ root).swapaxes(1, 2))
        whitening = np.ascontiguousarray(triangles.invert(factor).swapaxes(1, 2))
        return cls(variances, whitening, whitening @ rows)

    def residuals(self, mean: Array) -> Array:
        """(b, k), for one mean or one for each group."""
        return np.asarray(self.rows[:, :, -1] - (self.rows[:, :, :-1] @ mean[..., None])[:, :, 0])

    def squares(self, mean: Array) -> Array:
        """Each group's residual sum of squares about its own posterior mean."""
        own = np.einsum("bji,bj->bi", self.whitening, self.residuals(mean)) * self.variances[:, None]
        return np.asarray(np.einsum("bi,bi->b", own, own))

    def trace(self) -> Array:
        """The trace of each group's hat matrix: the degrees of freedom that its own coefficients use."""
        left = self.variances * np.einsum("bij,bij->b", self.whitening, self.whitening)
        return np.asarray(self.rows.shape[1] - left)

    def added_to(self, factor: Array) -> Array:
        """The factor, (p + 1, p + 1), of what is known of the mean, with these groups too."""
        return block_update(factor, self.rows.reshape(-1, len(factor)))


def mean_and_root(factor: Array) -> tuple[Array, Array]:
    """From such a factor: the mean's estimate, and a root of its covariance."""
    top = factor[None, :-1]
    return triangles.solve(top[:, :, :-1], top[:, :, -1:])[0, :, 0], triangles.invert(top[:, :, :-1])[0]
