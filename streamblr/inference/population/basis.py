"""Coordinates that are free of the columns' units and offsets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streamblr.inference.layout import NUMERIC, Layout
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_update import block_update
from streamblr.linalg.cholesky import Cholesky

# A column whose SD is less than this share of its mean varies only by rounding.
_ROUNDING = 1e-14


def varies(data: Cholesky) -> Array:
    """Each column's SD, or 0 where it is constant."""
    sd = np.sqrt(data.squares(centred=True) / np.maximum(data.weight, 1e-300)[..., None])
    return np.where(sd > _ROUNDING * np.abs(data.mean), sd, 0.0)


@dataclass(frozen=True, eq=False)
class Basis:
    """The target and the numeric columns are measured from `centre`, in SDs. Levels stay indicators.

    `matrix` turns coordinates into the line's height at the centre, if there is an intercept, and its slopes.
    """

    centre: Array  # (features + 1,), with the target last
    matrix: Array  # (p, p)
    target_sd: float

    @classmethod
    def of(cls, layout: Layout, total: Cholesky, origins: Array, anchors: Mapping[int, Indices]) -> Basis:
        """From the factor of all rows. Slopes by level turn about their term's origin."""
        numeric = np.append(layout.families == NUMERIC, True)
        centre = np.where(numeric & layout.intercept, total.mean, 0.0)
        sizes = varies(total) if layout.intercept else np.sqrt(total.squares(centred=False) / total.weight)
        matrix, plain = np.eye(layout.features), total.uncentred()[:, 1:-1]
        for family in range(1, 1 + len(layout.categorical)):
            own = np.flatnonzero(layout.families == family)
            if family in anchors:
                matrix[anchors[family], own] = -origins[family]
            sizes[own] = np.linalg.norm(plain @ matrix[:, own]) / np.sqrt(total.weight)
        matrix /= np.where(sizes[:-1] > 0, sizes[:-1], 1.0)
        if layout.intercept:
            matrix = np.pad(matrix, [(1, 0), (1, 0)])
            matrix[0, 0] = 1.0
        return cls(centre, matrix, float(sizes[-1]))

    @property
    def intercept(self) -> bool:
        return len(self.matrix) == len(self.centre)

    def rows(self, data: Cholesky) -> Array:
        """(b, features + 2, p + 1): for each group, rows with the same sums of products as its own."""
        rows = data.shifted(self.centre)[..., 0 if self.intercept else 1 :]
        change = np.pad(self.matrix, [(0, 1), (0, 1)])
        change[-1, -1] = 1 / self.target_sd
        return np.asarray(rows.reshape(-1, len(change)) @ change).reshape(rows.shape)

    def made_up_rows(self, mean: Array, root: Array, noise_sd: Array, misfit: float) -> Cholesky:
        """The factors of the priors N(mean, root root'), relative to each noise, which bring `misfit` with them.

        There may be one `mean` and `root` for all.
        """
        count, size = len(noise_sd), mean.shape[1]
        # Factored from its far corner, a covariance gives the inverse of its precision's upper factor.
        flipped = block_update(np.zeros((len(root), size, size)), (self.matrix @ root)[:, ::-1].swapaxes(1, 2))
        precision = triangles.invert(np.ascontiguousarray(flipped[:, ::-1, ::-1].swapaxes(1, 2)))
        rows = np.zeros((count, size + 1, size + 1))
        rows[:, :-1, :-1] = precision * noise_sd[:, None, None]
        rows[:, :-1, -1] = (precision @ (mean @ self.matrix.T)[:, :, None])[:, :, 0] * (
            noise_sd[:, None] * self.target_sd
        )
        rows[:, -1, -1] = np.sqrt(misfit) * self.target_sd
        if self.intercept:
            return Cholesky.of_shifted(rows, np.broadcast_to(self.centre, (count, size)))
        pinned = Cholesky.zeros(size + 1, count)
        pinned.weight[...], pinned.triangle[...] = np.inf, rows
        return pinned
