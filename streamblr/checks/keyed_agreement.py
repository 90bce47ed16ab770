"""How closely a keyed model agrees with its rows, found in one pass and in memory that follows its levels and pairs.

As for a dense model, its summary is compared as moments, and then its posterior with the batch formula's.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

import numpy as np

from streamblr.checks.agreement import (
    MOMENT_TOLERANCE,
    TOLERANCE,
    Agreement,
    differing_rows,
    digits,
    least_noise,
    relative_error,
)
from streamblr.checks.batch import Batch
from streamblr.checks.keyed_batch import KeyedBatch, KeyedSolution
from streamblr.checks.level_sums import LevelColumns, LevelSums
from streamblr.design.chunks import Chunk, encode
from streamblr.inference.layout import Layout
from streamblr.inference.mixed.layout import NUMERIC_PART
from streamblr.inference.mixed.solution import UNSEEN, Coefficients
from streamblr.linalg.arrays import Array, Indices
from streamblr.results.keyed import KeyedSnapshot
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.keyed import FADED_AWAY
from streamblr.summaries.summary import FADED

# Standard errors are compared for so many levels of each key, spread from the smallest level to the largest.
_LEVELS_SAMPLED = 200
_SLICE_ROWS = 1 << 14
# The rows' worth that a level may have lost by fading away, which it can do once in each file or chunk.
_MOST_FADED_AWAY = 100 * FADED_AWAY
# A column's offset from zero is known to about 16 rounding errors, which is this share of the moments' tolerance.
_OFFSET_SHARE = 4e-4


class KeyedCheck:
    """Give it all the rows, in the model's order, and then ask for `differences` and `agreements`."""

    def __init__(self, snapshot: KeyedSnapshot) -> None:
        self._design, self._fit, self.posterior = snapshot.design, snapshot.fit, snapshot.fit.posterior
        self._summary = summary = self.posterior.summary
        self._forgetting = forgetting = snapshot.design.settings.forgetting
        self._columns, self._theirs = LevelColumns.of(summary), LevelSums.of(summary)
        self._sums = LevelSums.zeros(self._columns, len(summary.origin))
        self._totals = [Batch(len(summary.origin) - 1, view) for view in (forgetting, Forgetting())[: forgetting.views]]
        self._batches: list[KeyedBatch] = []
        with suppress(np.linalg.LinAlgError):
            self._batches = [KeyedBatch(solution, self._theirs) for solution in self.posterior.solutions]
        self._waiting: list[tuple[Array, Indices]] = []
        self._has_faded = False  # whether any row is so old that its level may have lost it
        self.unknown_levels: Counter[str] = Counter()
        self.sampled = self._sample()

    def _kept(self, count: int, times: Array | None) -> Array:
        """What forgetting leaves of the next rows' weights, by the model's clock. `_totals` check that clock."""
        if times is None:
            ages = self._summary.rows - self._totals[FADED].rows - np.arange(1.0, count + 1)
        else:
            ages = self._summary.total.clock[FADED] - times
        return np.asarray(0.5 ** (np.maximum(ages, 0.0) / self._forgetting.half_life))

    def add(self, chunk: Chunk) -> int:
        encoded = encode(self._design, chunk, keyed=True)
        if encoded.keyed is None:
            return 0
        block = encoded.block
        values, given = block.values.T.copy(), np.ones(len(block)) if block.weights is None else block.weights
        weights = given * self._kept(len(block), block.times)
        for some in (slice(start, start + _SLICE_ROWS) for start in range(0, len(block), _SLICE_ROWS)):
            for total in self._totals:
                total.add(values[some, 1:], given[some], None if block.times is None else block.times[some])
        faded = (weights < _MOST_FADED_AWAY * self._summary.row_weight) & bool(self._forgetting)
        self._has_faded |= bool(faded.any())
        each = zip(self._fit.directories, encoded.keyed, strict=True)
        codes = np.array([directory.codes(labels)[own] for directory, (own, labels) in each])
        for key, levels in zip(self._fit.keys.layout.keys, codes, strict=True):
            self.unknown_levels[key.name] += int(np.count_nonzero((levels == UNSEEN) & ~faded))
        values[:, 0] = 1.0
        self._waiting.append((np.sqrt(weights)[:, None] * (values - self._summary.origin), codes))
        # Adding to the sums costs as much as their size, so rows wait until they are worth it.
        if 8 * sum(len(values) for values, _ in self._waiting) >= self._summary.size:
            self._add_waiting()
        return len(block)

    def _add_waiting(self) -> None:
        if self._waiting:
            values, codes = np.vstack([one for one, _ in self._waiting]), np.hstack([one for _, one in self._waiting])
            self._waiting, levels = [], self._columns.rows(values, list(codes))
            self._sums.add(levels, values)
            for batch in self._batches:
                batch.add(levels, values)

    def differences(self) -> list[str]:
        """Between the sources' moments and the summary's."""
        self._add_waiting()
        if not self._totals[FADED].rows:
            return ["the sources have none of the model's rows"]
        keys, targets = self._fit.keys, self._design.settings.target_names
        slopes = [self._design.sparse[term].effect for term in keys.slopes]
        names = [*keys.layout.numeric.terms[1:], *slopes, *targets]
        layout = Layout.numeric(len(names) - len(targets), True, len(targets))
        for view, total in enumerate(self._totals):
            if fault := differing_rows(self._summary.total[view], total, layout, names):
                return [fault]
        return self._differing_levels()

    def _differing_levels(self) -> list[str]:
        total, origin, columns = self._totals[FADED], self._summary.origin, self._columns
        sizes = np.append(1.0, np.sqrt(total.cov.diagonal() + (total.mean - origin[1:]) ** 2))
        sizes += _OFFSET_SHARE * np.abs(origin)
        lost = _MOST_FADED_AWAY * self._summary.row_weight / MOMENT_TOLERANCE if self._has_faded else 0.0
        if self._has_faded:  # rows that are long gone may have been far larger than those of today
            lifetime = self._totals[-1]
            sizes[1:] += np.sqrt(lifetime.cov.diagonal() + (lifetime.mean - origin[1:]) ** 2)
        each = zip(self._summary.keys, columns.owns, strict=True)
        typical = np.concatenate([np.outer(np.sqrt(key.totals[FADED] + lost), sizes[own]).ravel() for key, own in each])
        norms = np.sqrt(self._sums.among.diagonal()) + typical
        differing = self._sums.differing(self._theirs, norms, np.sqrt(total.weight + lost) * sizes, MOMENT_TOLERANCE)
        found = []
        for key, directory, span in zip(self._fit.keys.layout.keys, self._fit.directories, columns.spans, strict=True):
            if len(levels := np.flatnonzero(differing[span].reshape(len(directory), -1).any(axis=1))):
                example = ":".join(directory.name(int(levels[0])))
                found.append(
                    f"the sources' rows differ from the model's in {len(levels):,} of the levels of {key.name!r}, "
                    f"such as {example!r}"
                )
        return found

    def _sample(self) -> Indices:
        """The coefficients whose standard errors are compared, in the order of a `KeyedSolution`."""
        places, numeric = [], self._fit.keys.layout.numeric
        for i, key in enumerate(self._summary.keys):
            ranks = np.unique(np.linspace(0, len(key) - 1, _LEVELS_SAMPLED).round().astype(np.intp))
            places.append(self._columns.places(i, np.argsort(key.totals[FADED], kind="stable")[ranks]).ravel())
        return np.concatenate([*places, self._columns.count + np.arange(1 + numeric.features)[numeric.shown]])

    def _reordered(self, reported: Array) -> Array:
        """From the order in which users read the coefficients to that of a `KeyedSolution`."""
        layout, columns = self._fit.keys.layout, self._columns
        places = [
            [columns.count + own] if key == NUMERIC_PART else columns.places(key, self.posterior.orders[key])[:, own]
            for key, own in layout.order
        ]
        values = np.empty(len(reported))
        values[np.concatenate(places)] = reported
        return values

    def _reported_variances(self, target: int) -> Array:
        """Relative to the noise, since infinite standard errors would have nothing to compare."""
        posterior = self.posterior
        if 0 < (noise_sd := posterior.noise_sd[target]) < np.inf:
            return self._reordered((posterior.se[target] / noise_sd) ** 2)
        numeric, keys = posterior.solutions[target].blocks
        diagonals = Coefficients(numeric.diagonal()[None], [np.einsum("iil->il", key)[None] for key in keys])
        return self._reordered(posterior.in_order(diagonals)[0])

    def _noise(self, target: int, residual: float, column: Array) -> tuple[float, float]:
        """The noise SD and its degrees of freedom. `column` is the target's in the factor of all the rows."""
        solution = self.posterior.solutions[target]
        if not np.isnan(solution.tuning.noise_sd):
            return solution.tuning.noise_sd, np.inf
        is_constant = np.linalg.norm(column[1:]) <= TOLERANCE * np.linalg.norm(column)
        dof = self._totals[FADED].count - solution.folded.free
        if dof <= 0 or (is_constant and self.posterior.noise_sd[target] == np.inf):
            return np.inf, 0.0
        return residual / np.sqrt(dof), dof

    def _agreement(self, target: int, expected: KeyedSolution) -> Agreement:
        posterior, total, sampled = self.posterior, self._totals[FADED], self.sampled
        column = total.unshifted[:, target - len(posterior.solutions)]
        noise_sd, dof = self._noise(target, expected.residual, column)
        noise = max(noise_sd if noise_sd < np.inf else 0.0, least_noise(column))
        units = expected.least_spreads.copy()
        units[sampled] = np.maximum(units[sampled], np.sqrt(np.abs(expected.variances)))

        # A coefficient that is zero within its error has no digits of its own to get right.
        scales = np.maximum(np.abs(expected.mean), noise * units)
        mean_error = relative_error(self._reordered(posterior.mean[target]), expected.mean, scales)
        variances = self._reported_variances(target)[sampled]
        se_error = relative_error(variances, expected.variances, 2 * units[sampled] ** 2)
        se_error = max(se_error, relative_error(posterior.noise_sd[target], noise_sd, noise))

        # First-order bounds on what an error in each of the sums can do.
        tolerance = _MOST_FADED_AWAY if self._has_faded else TOLERANCE
        reach, subtracted = (size / noise if noise else 0.0 for size in (expected.reach, expected.subtracted))
        within_rounding = (
            mean_error <= tolerance * expected.condition * (1 + reach)
            and se_error <= tolerance * (expected.condition * (1 + subtracted**2 / max(dof, 1.0)) + reach)
            and relative_error(posterior.dof[target], dof, total.count) <= MOMENT_TOLERANCE
        )
        return Agreement(digits(mean_error), digits(se_error), bool(within_rounding))

    @np.errstate(all="ignore")
    def agreements(self) -> list[Agreement]:
        """For each target. There are none if sums of products cannot tell the coefficients apart."""
        self._add_waiting()
        norms = np.linalg.norm(self._totals[FADED].unshifted, axis=0)
        try:
            solved = (batch.solve(self._sums, self.sampled, norms) for batch in self._batches)
            return [self._agreement(target, expected) for target, expected in enumerate(solved)]
        except np.linalg.LinAlgError:
            return []
