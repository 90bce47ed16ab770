"""Coefficients in the units of the target, so that they compare. The page and the figure both draw these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streamblr.design.terms import Design, Levels, Term
from streamblr.errors import UsageError
from streamblr.inference.posterior import times
from streamblr.inference.prediction import quantile
from streamblr.linalg.arrays import Array
from streamblr.model import Model
from streamblr.summaries.forgetting import FADED

_NUMERIC = "Numeric columns, per SD"


@dataclass(frozen=True, eq=False)
class Panel:
    """The rows of one chart."""

    title: str
    axis: str
    names: list[str]
    values: Array  # (3, rows): the estimate, and the lower and upper ends of its bar

    def largest(self, most: int) -> Panel:
        """The `most` rows that lie furthest from zero, from the highest down."""
        kept = np.argsort(-np.abs(self.values[0]), kind="stable")[:most]
        kept = kept[np.argsort(-self.values[0, kept], kind="stable")]
        title = self.title + f" (largest {most:,} of {len(self.names):,})" * (len(self.names) > most)
        return replace(self, title=title, names=[self.names[i] for i in kept], values=self.values[:, kept])


@dataclass(frozen=True, eq=False)
class Regression:
    """One group's effects on one target. The names, terms and correlations include any intercept."""

    panels: list[Panel]
    names: list[str]
    terms: list[str]
    root: Array  # of the effects' covariance, up to a factor

    @cached_property
    def correlations(self) -> Array:
        """NaN for an effect that is fixed, as the only level of a column is."""
        with np.errstate(invalid="ignore"):
            unit = self.root / np.linalg.norm(self.root, axis=1, keepdims=True)
        return np.asarray(unit @ unit.T)

    def strongest_pairs(self, most: int, categorical: set[str]) -> list[tuple[str, str, float]]:
        """Levels of one column are left out: as differences from their average, they must correlate."""
        families = np.array([self.terms.index(term) if term in categorical else i for i, term in enumerate(self.terms)])
        size = np.triu(np.nan_to_num(np.abs(self.correlations)) * (families[:, None] != families), 1).ravel()
        best = np.argpartition(-size, min(most, len(size)) - 1)[:most]
        pairs = (divmod(int(at), len(families)) for at in best[np.argsort(-size[best])] if size[at] > 0)
        return [(self.names[i], self.names[j], float(self.correlations[i, j])) for i, j in pairs]


def _blocks(design: Design, levels: Levels) -> Iterator[tuple[Term, range]]:
    """Sets of features that share a scale: each numeric column, and all the levels of a categorical term."""
    for term, span in zip(design.terms, design.spans(levels), strict=True):
        yield from [(term, span)] if term.categorical else ((term, range(i, i + 1)) for i in span)


class Effects:
    """A model as it was at one moment."""

    def __init__(self, model: Model, level: float) -> None:
        _, state, _, table = model.frozen()
        if state is None or not state.rows:
            raise UsageError("The model has no rows yet, so there is nothing to show. Fit it first.")
        quantile(level, np.inf)  # refuses a level that is no probability
        self.state, self.design, self.level = state, state.design, level
        self.table, self.targets = replace(table, level=level), state.design.settings.target_names

    @cached_property
    def _sds(self) -> Array:
        """Each block's SD over the rows of all groups. A term's level columns add up to its numeric part."""
        stacked, members = self.state.only_stacked(), self.state.members.values()
        parts = [(stacked.levels, stacked.summary)] * bool(stacked.keys)
        parts += [(member.levels, member.live.views()[None]) for member in members if member.live.rows]
        moments = []
        for levels, views in parts:
            data, features = views[:, FADED], self.design.features(levels)
            starts = np.array([span.start for _, span in _blocks(self.design, levels)], np.intp)
            mean, factor = (np.add.reduceat(one[..., :features], starts, axis=-1) for one in (data.mean, data.factor))
            moments.append((data.weight, mean, (factor**2).sum(axis=1)))
        weights, means, squares = map(np.concatenate, zip(*moments, strict=True))
        between = weights @ (means - np.average(means, axis=0, weights=weights)) ** 2
        return np.asarray(np.sqrt((squares.sum(axis=0) + between) / weights.sum()))

    def _scales(self, levels: Levels) -> Array:
        """What multiplies each coefficient, the intercept first. An SD of 0 would make any effect look certain."""
        scales = np.ones(1 + self.design.features(levels))
        for (term, span), sd in zip(_blocks(self.design, levels), self._sds, strict=True):
            scales[1 + span.start : 1 + span.stop] = sd if term.numeric and sd > 0 else 1.0
        return scales

    def _panels(self, levels: Levels, values: Array, axis: str, level_title: str) -> list[Panel]:
        """`values` is (3, 1 + features), and NaN for a coefficient that has no estimate."""
        names = self.design.layout(levels).names
        rows: dict[str, list[int]] = {_NUMERIC: []}
        for (term, span), sd in zip(_blocks(self.design, levels), self._sds, strict=True):
            for i in span if term.numeric and sd == 0 else ():
                names[1 + i] += " (constant)"
            title = f"Slopes of {term.name}, per SD" if term.numeric else level_title.format(term.name)
            rows.setdefault(title if term.categorical else _NUMERIC, []).extend(1 + i for i in span)
        if not self.design.terms:
            rows["Intercept"] = [0]
        known = {title: [i for i in own if not np.isnan(values[0, i])] for title, own in rows.items()}
        return [Panel(title, axis, [names[i] for i in own], values[:, own]) for title, own in known.items() if own]

    def regression(self, key: str, target: int) -> Regression:
        """Levels are measured from their average over the rows. That takes out the uncertainty which they
        share with the intercept, and which would hide the differences between them."""
        member = self.state.member(key)
        posterior = member.live.snapshot().require_determined()
        layout, shares = posterior.penalty.layout, member.live.views()[FADED].mean
        # The means ride along as the first column, so that one transformation serves them and the root.
        columns = np.column_stack([posterior.mean[target], np.zeros(len(layout.names)), posterior.slope_root[target]])
        columns[0, 1] = np.sqrt(posterior.level_variance[target])
        for term, span in _blocks(self.design, member.levels):
            if layout.intercept and not term.numeric:
                own = np.array(span)
                average = shares[own] / shares[own].sum() @ columns[1 + own]
                columns[1 + own] -= average
                columns[0] += average
        scales, root = self._scales(member.levels), columns[:, 1:]
        se = times(posterior.noise_sd[target, None], scales * np.linalg.norm(root, axis=1))
        values = np.tile(scales * columns[:, 0], (3, 1))
        values[1:] += np.outer([-1, 1], quantile(self.level, posterior.dof[target]) * se)
        axis = f"Effect on {self.targets[target]}, with {100 * self.level:.6g}% interval"
        panels = self._panels(member.levels, values, axis, "Levels of {}" + ", against the average" * layout.intercept)
        return Regression(panels, layout.names[layout.shown], layout.terms[layout.shown], root[layout.shown])

    def across_groups(self, target: int) -> list[Panel]:
        """The median of the groups' estimates, and the range that holds nine in ten of them."""
        estimates: dict[str, list[Array]] = defaultdict(list)
        for fit in self.table.fits:
            posterior, own = fit.posterior, slice(target, None, len(self.targets))
            with np.errstate(all="ignore"):
                means = posterior.mean[own]
            known = posterior.determined[own, None] & (np.ones(means.shape, bool) if fit.seen is None else fit.seen)
            for name, column, mask in zip(posterior.penalty.layout.names, means.T, known.T, strict=True):
                estimates[name].append(column[mask])
        levels = self.state.levels()
        each = (np.concatenate([[], *estimates[name]]) for name in self.design.layout(levels).names)
        values = np.array([np.quantile(one, [0.5, 0.05, 0.95]) if len(one) else [np.nan] * 3 for one in each]).T
        axis = f"Effect on {self.targets[target]}: median and middle 90% of groups"
        return self._panels(levels, values * self._scales(levels), axis, "Levels of {}")

    @cached_property
    def groups(self) -> list[tuple[str, int, Array | None]]:
        """Each key, from the most rows down, with its rows and, unless it is undetermined, its noise SDs."""
        found: list[tuple[str, int, Array | None]] = []
        for fit in self.table.fits:
            posterior, shape = fit.posterior, (len(fit.keys), len(self.targets))
            each = (
                values.reshape(shape) for values in (posterior.joint.rows, posterior.noise_sd, posterior.determined)
            )
            found += [
                (key, int(n[0]), sd if ok.all() else None) for key, n, sd, ok in zip(fit.keys, *each, strict=True)
            ]
        return sorted(found, key=lambda group: (-group[1], group[0]))
