"""One target's least-squares problem, and its factor once the priors are folded in.

Each key's effects are written root @ u, so that u has a standard normal prior or none, and a variance can be zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from streamblr.errors import UndeterminedError
from streamblr.inference.mixed.layout import MixedLayout
from streamblr.inference.mixed.stated import StatedPrior
from streamblr.linalg import gram, lapack
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_arrow import (
    BlockArrow,
    Coupling,
    Scales,
    Unknowns,
    fold_blocks,
    invert_blocks,
    mirrored,
    mixed,
    solve_rows,
)
from streamblr.linalg.strips import Strips
from streamblr.linalg.triangles import triangle_of
from streamblr.summaries.keyed import KeyedSummary
from streamblr.summaries.level_blocks import ONES, LevelBlocks
from streamblr.summaries.summary import FADED

# A pivot whose square is below this share of its column's is rounding error, where it comes from sums of products.
_LOST_IN_PRODUCTS = 1e-12
# The same for the pivot itself, where it comes from a factor.
_LOST_IN_FACTOR = 1e-11


def largest_key(keys: Sequence[LevelBlocks]) -> int:
    return int(np.argmax([len(key) * len(key.own) for key in keys]))


def _own_rows(key: LevelBlocks) -> Array:
    """(q, q, levels): each level's triangle."""
    return key.rows[:, list(key.own)] * np.sqrt(key.pivots)[:, None]


class Crossing:
    """How the keys' columns overlap, which is the same for every target."""

    def __init__(self, summary: KeyedSummary) -> None:
        keys = summary.keys
        self.largest = largest_key(keys)
        self.others = [i for i in range(len(keys)) if i != self.largest]
        self.triangles = list(map(_own_rows, keys))
        sizes = [len(keys[i]) * len(keys[i].own) for i in self.others]
        self._starts, self._keys, self.width = (
            dict(zip(self.others, np.cumsum([0, *sizes]), strict=False)),
            keys,
            sum(sizes),
        )
        self.products = np.zeros((self.width, self.width))  # of the other keys' columns, in the upper triangle
        for i in self.others:
            own = self.columns(i, np.arange(len(keys[i])))
            self.products[own[:, None], own] = np.einsum("ril,rjl->ijl", self.triangles[i], self.triangles[i])
        entries = []
        for (a, b), pairs in zip(combinations(range(len(keys)), 2), summary.pairs, strict=True):
            (first, second), sums = pairs.levels, pairs.sums
            if b == self.largest:
                a, b, first, second, sums = b, a, second, first, sums.transpose(1, 0, 2)
            if a == self.largest:
                values = sums.transpose(0, 2, 1).reshape(len(sums), -1)
                entries.append((np.repeat(first, sums.shape[1]), self.columns(b, second).T.ravel(), values))
            else:
                self.products[self.columns(a, first)[:, None], self.columns(b, second)] = sums
        self.strips = Strips.of(entries, len(keys[self.largest].own), len(keys[self.largest]), self.width)

    def columns(self, key: int, levels: Indices) -> Indices:
        """(q, levels): where one of the other keys has its unknowns."""
        size = len(self._keys[key].own)
        return np.asarray(self._starts[key] + size * levels + np.arange(size)[:, None])

    def by_key(self, unknowns: Unknowns) -> list[Array]:
        """Views of (b, q, levels)."""
        views = {self.largest: unknowns.largest}
        for i in self.others:
            size, levels = self._keys[i].pivots.shape
            own = unknowns.others[:, self._starts[i] : self._starts[i] + size * levels]
            views[i] = own.reshape(len(own), levels, size).transpose(0, 2, 1)
        return [views[i] for i in range(len(views))]


class Problem:
    """Its numeric columns are the summary's, about their origin where the model has an intercept, and the target.

    The rows cannot tell flat effects from a flat coefficient of the same column. A made-up row pins one of them,
    which acts only where the data say nothing, and moving the effects' average on reading undoes it.
    """

    def __init__(
        self, summary: KeyedSummary, crossing: Crossing, layout: MixedLayout, stated: StatedPrior, target: int
    ) -> None:
        self.summary, self.crossing, self.layout, self.stated, self.target = summary, crossing, layout, stated, target
        numeric, origin, identity = layout.numeric, summary.origin, np.eye(len(summary.origin))
        self.columns = np.arange(1 + numeric.features)[numeric.shown]
        self.target_column = len(origin) - numeric.targets + target
        raw = identity + np.outer(identity[ONES], origin)  # what makes each of the values as it was given
        self.mix = (identity if numeric.intercept else raw)[:, [*self.columns, self.target_column]]
        for key, means in zip(layout.keys, stated.level_means, strict=True):
            self.mix[:, -1] -= raw[:, list(key.own)] @ means
        # The coefficients as users read them, with a place for the intercept, are `to_raw` @ unknowns + `offset`.
        self.to_raw, self.offset = np.eye(1 + numeric.features)[:, numeric.shown], np.zeros(1 + numeric.features)
        if numeric.intercept:
            self.to_raw[0, 1:], self.offset[0] = -origin[self.columns[1:]], origin[self.target_column]
        self.shifts = [raw[np.ix_(key.own, key.own)] for key in layout.keys]
        rows = [key.factor_rows(self.mix) for key in summary.keys]
        self.level_rows, self.within = rows[crossing.largest], summary.keys[crossing.largest].within @ self.mix
        sums = (np.einsum("ril,krl->lik", crossing.triangles[i], rows[i]) for i in crossing.others)
        self.products = np.vstack([np.empty((0, self.mix.shape[1])), *(one.reshape(-1, one.shape[2]) for one in sums)])
        self._pin()

    def _pin(self) -> None:
        crossing, squares = self.crossing, (self.total_rows**2).sum(axis=0)
        self.pins, self.pinned = np.zeros((0, self.mix.shape[1])), []
        self.precisions, self.pin_logs = np.zeros(crossing.width), 0.0
        for i, (key, flat) in enumerate(zip(self.layout.keys, self.stated.flat, strict=True)):
            levels = len(self.summary.keys[i])
            if i != crossing.largest:
                self.precisions[crossing.columns(i, np.arange(levels))] = ~flat[:, None]
            for own, column in enumerate(key.own):
                if flat[own] and column in self.columns and self.stated.is_flat(column):
                    size = squares[at := column - self.columns[0]] or 1.0
                    if i == crossing.largest:
                        self.pins = np.vstack([self.pins, np.sqrt(size) * np.eye(len(squares))[at]])
                    else:
                        self.precisions[crossing.columns(i, np.zeros(1, np.intp))[own]] = size
                    self.pinned.append((i, own))
                    self.pin_logs += np.log(size / levels) / 2

    @property
    def total_rows(self) -> Array:
        """A factor of the numeric columns and the target, as if there were no keys."""
        rows = self.summary.total[FADED].moved(-self.summary.origin[1:]).factor.uncentred()
        return np.asarray(rows @ self.mix)

    @property
    def flat_effects(self) -> int:
        """The degrees of freedom that they use."""
        each = zip(self.summary.keys, self.stated.flat, strict=True)
        return sum(len(key) * int(flat.sum()) for key, flat in each) - len(self.pinned)

    def prior_rows(self, root: Array) -> Array:
        """For the numeric coefficients' prior, whose precision relative to the noise is root' root."""
        return np.column_stack([root @ self.to_raw, root @ (self.stated.means[self.target] - self.offset)])

    def stored_root(self, key: int, root: Array) -> Array:
        """For effects about the summary's origin."""
        return np.asarray(self.shifts[key] @ root)

    def eliminate(self, root: Array, prior_rows: Array) -> tuple[Array, Coupling, Array]:
        """The largest key's triangles and their coupling, and the factor of what they leave of the other columns."""
        i = self.crossing.largest
        rows = np.einsum("ril,ic->rcl", self.crossing.triangles[i], self.stored_root(i, root))
        with np.errstate(all="ignore"):
            blocks, beside, left = fold_blocks(rows, np.where(self.stated.flat[i], 0.0, 1.0))
        for own in np.flatnonzero(self.stated.flat[i]):
            if not (blocks[own, own] > _LOST_IN_FACTOR * np.linalg.norm(rows[:, own], axis=0)).all():
                raise undetermined(f"Some levels have too few rows to tell {self.layout.keys[i].terms[own]!r}")
        cells = self.level_rows[..., 0].size
        between = gram.factors_by_slice(
            lambda run: mixed(left[..., run], self.level_rows[..., run]), rows.shape[2], cells
        )
        corner = triangle_of(np.vstack([*between, self.within, self.pins, prior_rows]))
        return blocks, Coupling(beside, self.level_rows), corner

    def factor(self, roots: Sequence[Array], numeric_root: Array) -> BlockArrow:
        """Of the data and the priors together. Raises UndeterminedError."""
        crossing, others = self.crossing, self.crossing.others
        blocks, coupling, corner = self.eliminate(roots[crossing.largest], self.prior_rows(numeric_root))
        inverse, root = invert_blocks(blocks), self.stored_root(crossing.largest, roots[crossing.largest])
        scales = Scales([self.stored_root(i, roots[i]) for i in others], [len(self.summary.keys[i]) for i in others])
        if not others:
            return BlockArrow(
                blocks, inverse, crossing.strips, scales, coupling, crossing.products, self.products, corner
            )
        strips = crossing.strips.mixed(np.einsum("jil,kj->ikl", inverse, root))
        products = crossing.products - strips.gram()
        products = scales.around(products if scales.diagonal is not None else mirrored(products))
        products[np.diag_indices(crossing.width)] += self.precisions
        middle = self._middle(products, scales)
        right = scales.after(self.products.T - strips.transposed_times(mixed(*coupling)))
        across = solve_rows(middle, right, transposed=True).T
        return BlockArrow(blocks, inverse, strips, scales, coupling, middle, across, self._reduced(corner, across))

    def _middle(self, products: Array, scales: Scales) -> Array:
        crossing = self.crossing
        root, failed = lapack.cholesky_by_rows(products)
        lost = (self.precisions == 0) & (root.diagonal() ** 2 <= _LOST_IN_PRODUCTS * crossing.products.diagonal())
        if failed or lost.any():
            at = int(lost.argmax()) if lost.any() else failed - 1
            key = next(i for i, span in zip(crossing.others, scales.spans, strict=True) if at < span.stop)
            raise undetermined(f"The levels of {self.layout.keys[key].name!r} are collinear with the other terms")
        return root

    def _reduced(self, corner: Array, across: Array) -> Array:
        """The factor of corner'corner - across'across. Working relative to `corner` keeps its digits."""
        size, regular = len(corner) - 1, corner + np.diag(corner.diagonal() == 0)
        shares = solve_rows(regular, across, transposed=True)
        rest = np.eye(size + 1) - shares.T @ shares
        step, failed = np.zeros(rest.shape), 0
        if size:
            step[:-1, :-1], failed = lapack.cholesky(rest[:-1, :-1])
        if failed or (not self.precisions.all() and (step.diagonal()[:-1] ** 2 <= _LOST_IN_PRODUCTS).any()):
            at = failed - 1 if failed else int(step.diagonal()[:-1].argmin())
            raise undetermined(f"{self.layout.numeric.terms[self.columns[at]]!r} is collinear with the categories")
        step[:-1, -1] = solve_rows(step[:-1, :-1], rest[-1:, :-1], transposed=True)
        step[-1, -1] = np.sqrt(max(rest[-1, -1] - step[:-1, -1] @ step[:-1, -1], 1e-16))
        return np.asarray(step @ corner)


def undetermined(cause: str) -> UndeterminedError:
    return UndeterminedError(
        f"{cause}, so a flat prior leaves the coefficients undetermined. Leave that term out, or give it a prior: "
        f"drop fixed(), or use the default prior or a positive ridge. The rows read so far are kept."
    )
