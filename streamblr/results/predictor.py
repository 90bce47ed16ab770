"""Predictions for chunks of rows, from a snapshot."""

from __future__ import annotations

from collections import Counter

import numpy as np

from streamblr.design.chunks import Chunk, Encoded, encode
from streamblr.design.terms import Levels
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.gram import Indicators
from streamblr.results.keyed import AnySnapshot, KeyedSnapshot
from streamblr.results.keyed_predictor import predict_keyed
from streamblr.results.snapshot import Fit, Snapshot
from streamblr.results.unseen import UnseenLevels
from streamblr.summaries.blocks import Block, members_of

# Cells of working memory for a slice of rows.
_SLICE_CELLS = 1 << 20
# Groups are predicted together, rather than one by one, below so many rows each and up to so many columns.
_SMALL_GROUP_ROWS, _SMALL_GROUP_COLUMNS = 1_000, 64


def _aligned(fit: Fit, block: Block, levels: Levels, groups: int | Indices) -> tuple[Block, list[Mask]]:
    """The block's features over the fit's levels, and for each term the rows whose group lacks their level."""
    features, design, absent = fit.features, fit.features.design, fit.posterior.penalty.absent
    sparse, unseen = [], []
    for term, (indicators, own) in enumerate(zip(block.sparse, levels, strict=True)):
        codes = np.array([features.code(term, level) for level in own], np.intp)[indicators.codes]
        lacking, aligned = codes < 0, Indicators(np.maximum(codes, 0), len(features.levels[term]), indicators.values)
        if aligned.size and absent.any():
            lacking |= absent[groups * len(design.targets), features.starts[term] + aligned.codes]
        if aligned.size:
            sparse.append(aligned.scaled(np.where(lacking, 0.0, 1.0)) if lacking.any() else aligned)
        unseen.append(lacking)
    order = design.order(features.levels, 0) if sparse else None
    return Block(block.values[: 1 + design.dense_width], sparse=sparse, order=order), unseen


def _add_unseen(
    fit: Fit, moments: Array, term: int, indicators: Indicators, own: Levels, rows: Indices, members: int | Indices
) -> None:
    """A term's unseen levels share one prior, unless it is given by name."""
    codes = indicators.codes[rows]
    for code in np.unique(codes) if fit.posterior.penalty.prior.by_name else codes[:1]:
        at = rows[codes == code] if fit.posterior.penalty.prior.by_name else rows
        values = np.ones(len(at)) if indicators.values is None else indicators.values[at]
        fit.posterior.add_unseen(
            moments[0], moments[1], at, fit.features.unseen(term, own[term][code], values), members
        )


def _predict(fit: Fit, block: Block, levels: Levels, groups: int | Indices) -> tuple[Array, list[Mask]]:
    """The moments, NaN where a group is undetermined, and each term's rows with an unseen level."""
    posterior, targets = fit.posterior, len(fit.features.design.targets)
    aligned, unseen = _aligned(fit, block, levels, groups)
    results = np.empty((4, targets, len(block)))
    cells = (1 + aligned.width) ** (1 if isinstance(groups, int) else 2)
    step = max(_SLICE_CELLS // cells, 512 if isinstance(groups, int) else 1)
    for target in range(targets):
        members = groups * targets + target
        mean, variance = moments = results[:2, target]
        for start in range(0, len(block), step):
            rows = slice(start, start + step)
            values = aligned.values[:, rows].copy() if targets > 1 else aligned.values[:, rows]
            part = Block(values, sparse=[term[rows] for term in aligned.sparse], order=aligned.order)
            mean[rows], variance[rows] = posterior.line(part, members if isinstance(members, int) else members[rows])
        for term, lacking in enumerate(unseen):
            _add_unseen(fit, moments, term, block.sparse[term], levels, np.flatnonzero(lacking), members)
        results[1:3, target] = posterior.errors(variance, members)
        results[3, target] = posterior.dof[members]
        if not posterior.determined.all():
            results[:, target] = np.where(posterior.determined[members], results[:, target], np.nan)
    return results, unseen


class Predictor:
    """Gives moments of shape (4, targets, rows): the mean, se, se_mean and dof. They are NaN where there is none."""

    def __init__(self, snapshot: AnySnapshot) -> None:
        self._snapshot, self.design = snapshot.require_determined(), snapshot.design
        many_fits = isinstance(snapshot, Snapshot) and len(snapshot.fits) >= 100
        self.chunk_rows = min(self.design.chunk_rows, 500_000 if many_fits else 64_000)

    def encode(self, chunk: Chunk, *, targets: bool) -> Encoded:
        return encode(self.design, chunk, targets=targets, keyed=isinstance(self._snapshot, KeyedSnapshot))

    def of_chunk(self, chunk: Chunk) -> tuple[Array, UnseenLevels]:
        """For every row of a chunk, including those that lack a feature."""
        rows = self.encode(chunk, targets=False)
        found, unseen = self(rows)
        if rows.kept is None:
            return found, unseen
        moments = np.full((*found.shape[:2], chunk.table.num_rows), np.nan)
        moments[:, :, rows.kept] = found
        return moments, unseen

    def __call__(self, rows: Encoded) -> tuple[Array, UnseenLevels]:
        """For the rows of a block, whose features are overwritten."""
        if not len(rows.block):
            return np.empty((4, len(self.design.targets), 0)), UnseenLevels()
        if isinstance(self._snapshot, KeyedSnapshot):
            return predict_keyed(self._snapshot.fit, rows)
        if rows.groups is None:
            moments, unseen = _predict(self._snapshot.fits[0], rows.block, rows.levels, 0)
            return moments, self._counted(rows, unseen)
        fit_of, group_of = np.array(list(map(self._snapshot.place, rows.keys))).T
        moments, unseen = self._by_group(self._snapshot, rows, rows.groups, fit_of, group_of)
        found = self._counted(rows, unseen)
        if len(strangers := rows.groups[(fit_of < 0)[rows.groups]]):
            by = str(self.design.settings.by)
            found = UnseenLevels(Counter({by: len(strangers)}), {by: rows.keys[strangers[0]]}) + found
        return moments, found

    def _by_group(
        self, snapshot: Snapshot, rows: Encoded, groups: Indices, fit_of: Indices, group_of: Indices
    ) -> tuple[Array, list[Mask]]:
        block, fits = rows.block, [*snapshot.fits, snapshot.newcomer]
        together = len(block) < _SMALL_GROUP_ROWS * len(rows.keys) and block.width <= _SMALL_GROUP_COLUMNS
        if together and (fit_of == fit_of[0]).all() and (fit := fits[fit_of[0]]):
            return _predict(fit, block, rows.levels, group_of[groups])
        moments = np.full((4, len(self.design.targets), len(block)), np.nan)
        unseen = np.zeros((len(block.sparse), len(block)), bool)
        sets = fit_of + 1 if together else np.arange(len(rows.keys))
        for chosen in members_of(sets[groups], int(sets.max()) + 1):
            if len(chosen) and (fit := fits[fit_of[first := groups[chosen[0]]]]):
                own = group_of[groups[chosen]] if together else int(group_of[first])
                moments[:, :, chosen], lacking = _predict(fit, block.take(chosen), rows.levels, own)
                if lacking and fit.keys:  # an unseen key lacks every level, and is counted as a key
                    unseen[:, chosen] = lacking
        return moments, list(unseen)

    def _counted(self, rows: Encoded, unseen: list[Mask]) -> UnseenLevels:
        """A row counts once for a column, however many terms use it."""
        masks: dict[str, Mask] = {}
        examples: dict[str, str] = {}
        for term, own, indicators, lacking in zip(
            self.design.sparse, rows.levels, rows.block.sparse, unseen, strict=True
        ):
            if lacking.any():
                column = term.key
                masks[column] = masks[column] | lacking if column in masks else lacking
                examples.setdefault(column, ":".join(own[indicators.codes[lacking.argmax()]]))
        return UnseenLevels(Counter({column: int(mask.sum()) for column, mask in masks.items()}), examples)
