"""Finished posteriors for some of a model's groups, and predictions for chunks of rows from them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamblr.design.chunks import Encoded
from streamblr.design.terms import Design, Level, Levels
from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.gram import Indicators
from streamblr.summaries.blocks import Block, members_of
from streamblr.tables.member import unseen_prior

# Cells of working memory for a slice of rows.
_SLICE_CELLS = 1 << 20


@dataclass(frozen=True, eq=False)
class Fit:
    """Groups that share a layout. The posterior's stack runs over the keys, and within each over the targets."""

    keys: list[str]
    levels: Levels
    posterior: Posterior
    seen: Mask | None = None  # (groups, 1 + features): the coefficients that each group has, unless all

    @cached_property
    def _places(self) -> list[dict[Level, int]]:
        return [{level: i for i, level in enumerate(own)} for own in self.levels]

    def _aligned(self, design: Design, block: Block, levels: Levels) -> tuple[Block, list[tuple[int, Indicators]]]:
        """The block's features over this fit's levels, and for each term its rows at levels that have none."""
        sparse, unseen = [], []
        for term, (indicators, own) in enumerate(zip(block.sparse, levels, strict=True)):
            places = np.array([self._places[term].get(level, -1) for level in own], np.intp)[indicators.codes]
            aligned = Indicators(np.maximum(places, 0), len(self.levels[term]), indicators.values)
            if places.min() < 0:
                aligned = aligned.scaled((places >= 0).astype(float))
                unseen.append((term, indicators.scaled((places < 0).astype(float))))
            sparse += [aligned] * bool(aligned.size)
        order = design.order(self.levels, 0) if sparse else None
        return Block(block.values[: 1 + design.dense_width], sparse=sparse, order=order), unseen

    def predict(self, design: Design, block: Block, levels: Levels, groups: int | Indices) -> Array:
        """(4, targets, rows): the mean, se, se_mean and dof, NaN where a group is undetermined."""
        posterior, targets = self.posterior, len(design.targets)
        block, unseen = self._aligned(design, block, levels)
        results = np.empty((4, targets, len(block)))
        cells = (1 + block.width) ** (1 if isinstance(groups, int) else 2)
        step = max(_SLICE_CELLS // cells, 512 if isinstance(groups, int) else 1)
        for target in range(targets):
            members = groups * targets + target
            mean, variance = results[:2, target]
            for start in range(0, len(block), step):
                rows = slice(start, start + step)
                part = Block(block.values[:, rows], sparse=[term[rows] for term in block.sparse], order=block.order)
                part.values = part.values.copy() if targets > 1 else part.values
                mean[rows], variance[rows] = posterior.line(
                    part, members if isinstance(members, int) else members[rows]
                )
            for term, indicators in unseen:
                assert indicators.values is not None
                rows_at = np.flatnonzero(indicators.values)
                for code in np.unique(indicators.codes[rows_at]) if design.settings.prior.by_name else [None]:
                    at = rows_at if code is None else rows_at[indicators.codes[rows_at] == code]
                    centre, relative = unseen_prior(design, posterior, term, levels[term][code or 0])
                    mean[at] += centre * indicators.values[at]
                    variance[at] += (
                        relative[members if isinstance(members, int) else members[at]] * indicators.values[at]
                    ) ** 2
            results[1:3, target] = posterior.errors(variance, members)
            results[3, target] = posterior.dof[members]
            if not posterior.determined.all():
                results[:, target] = np.where(posterior.determined[members], results[:, target], np.nan)
        return results


class Predictor:
    """A model as it was at one moment, for any number of threads."""

    def __init__(self, design: Design, fits: list[Fit], newcomer: Fit | None) -> None:
        """`newcomer` answers for keys that were never seen, if the prior alone can."""
        self.design = design
        self._fits = fits if newcomer is None else [*fits, newcomer]
        self._homes = {key: (f, g) for f, fit in enumerate(fits) for g, key in enumerate(fit.keys)}
        self.chunk_rows = min(design.chunk_rows, 64_000 if len(fits) < 100 else 500_000)
        self._elsewhere = (-1 if newcomer is None else len(fits), 0)

    def __call__(self, rows: Encoded) -> Array:
        """(4, targets, rows of the block): the mean, se, se_mean and dof. The block's features are overwritten."""
        design, block = self.design, rows.block
        if rows.groups is None and len(block):
            return self._fits[0].predict(design, block, rows.levels, 0)
        results = np.full((4, len(design.targets), len(block)), np.nan)
        if rows.groups is None:
            return results
        fit_of, group_of = np.array([self._homes.get(key, self._elsewhere) for key in rows.keys]).T
        # Many small groups are predicted together, and each large or wide one by itself.
        together = 1_000 * len(rows.keys) > len(block) and block.width <= 64
        sets = fit_of + 1 if together else np.arange(len(rows.keys))
        if together and (fit_of == fit_of[0]).all() and fit_of[0] >= 0:
            return self._fits[int(fit_of[0])].predict(design, block, rows.levels, group_of[rows.groups])
        for chosen in members_of(sets[rows.groups], int(sets.max()) + 1):
            if len(chosen) and fit_of[first := rows.groups[chosen[0]]] >= 0:
                groups = group_of[rows.groups[chosen]] if together else int(group_of[first])
                results[:, :, chosen] = self._fits[fit_of[first]].predict(
                    design, block.take(chosen), rows.levels, groups
                )
        return results
