"""Coefficients in the units of the target, so that they compare. The page and the figure both draw these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pyarrow as pa

from streamblr.design.features import Features
from streamblr.design.terms import Design, Levels, Term
from streamblr.errors import UsageError
from streamblr.inference.prediction import quantile
from streamblr.linalg.arrays import Array
from streamblr.results.coefficients import Coefficients
from streamblr.results.keyed import AnySnapshot
from streamblr.results.snapshot import Fit, Snapshot
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.summary import FADED, Summary

NUMERIC_TITLE = "Numeric columns, per SD"


@dataclass(frozen=True, eq=False)
class Panel:
    """The rows of one chart."""

    title: str
    axis: str
    names: list[str] | pa.Array
    values: Array  # (3, rows): the estimate, and the lower and upper ends of its bar
    note: str = ""
    with_histogram: bool = False  # of all the estimates, if there is room for only the largest

    def largest(self, most: int) -> Panel:
        """The `most` rows that lie furthest from zero, from the highest down."""
        kept = np.argsort(-np.abs(self.values[0]), kind="stable")[:most]
        kept = kept[np.argsort(-self.values[0, kept], kind="stable")]
        title = f"{self.title} (largest {most:,} of {len(self.names):,})" if len(self.names) > most else self.title
        return replace(self, title=title, names=[str(self.names[i]) for i in kept], values=self.values[:, kept])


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


def _faded(fit: Fit) -> Summary:
    assert fit.summary is not None
    return fit.summary[:, FADED]


def require_drawable(snapshot: AnySnapshot, level: float) -> None:
    if not snapshot.rows:
        raise UsageError("The model has no rows yet, so there is nothing to show. Fit it first.")
    quantile(level, np.inf)  # refuses a level that is no probability


def effect_axis(target: str, level: float) -> str:
    return f"Effect on {target}, with {100 * level:.6g}% interval"


class Effects:
    """A model as it was at one moment."""

    def __init__(self, snapshot: Snapshot, level: float) -> None:
        """The snapshot must have its summaries."""
        require_drawable(snapshot, level)
        self.snapshot, self.design, self.level = snapshot, snapshot.design, level
        self.table, self.targets = Coefficients(snapshot, level), snapshot.design.settings.target_names

    @cached_property
    def _sds(self) -> Array:
        """Each block's SD over the rows of all groups. A term's level columns add up to its numeric part."""
        moments = []
        for fit in self.snapshot.fits:
            spans = [span for _, span in _blocks(self.design, fit.features.levels)]
            blocks = np.repeat(np.arange(len(spans)), list(map(len, spans)))
            data = _faded(fit).selected(np.arange(len(blocks))).extended(blocks, len(spans))
            moments.append((data.weight, data.mean, data.squares(centred=True)))
        weights, means, squares = map(np.concatenate, zip(*moments, strict=True))
        between = weights @ (means - np.average(means, axis=0, weights=weights)) ** 2
        return np.asarray(np.sqrt((squares.sum(axis=0) + between) / weights.sum()))

    def _scales(self, levels: Levels) -> Array:
        """What multiplies each coefficient, the intercept first. An SD of 0 would make any effect look certain."""
        scales = np.ones(1 + self.design.features(levels))
        for (term, span), sd in zip(_blocks(self.design, levels), self._sds, strict=True):
            scales[1 + span.start : 1 + span.stop] = sd if term.numeric and sd > 0 else 1.0
        return scales

    def _panels(self, features: Features, values: Array, axis: str) -> list[Panel]:
        """`values` is (3, 1 + features), and NaN for a coefficient that has no estimate."""
        names, levels = list(features.layout.names), features.levels
        centred = {term.levels.start for term in features.layout.centred}
        rows: dict[str, list[int]] = {NUMERIC_TITLE: []}
        for (term, span), sd in zip(_blocks(self.design, levels), self._sds, strict=True):
            for i in span if term.numeric and sd == 0 else ():
                names[1 + i] += " (constant)"
            title = f"Slopes of {term.name}, per SD" if term.numeric else f"Levels of {term.name}"
            title += ", against the average" if 1 + span.start in centred else ""
            rows.setdefault(title if term.categorical else NUMERIC_TITLE, []).extend(1 + i for i in span)
        if not self.design.terms:
            rows["Intercept"] = [0]
        known = {title: [i for i in own if not np.isnan(values[0, i])] for title, own in rows.items()}
        return [Panel(title, axis, [names[i] for i in own], values[:, own]) for title, own in known.items() if own]

    def regression(self, key: str, target: int) -> Regression:
        number, group = self.snapshot.place(key)
        fit = self.snapshot.fits[number]
        posterior, member = fit.posterior, fit.members(group).start + target
        posterior.require_determined(member)
        layout, shown = posterior.penalty.layout, posterior.shown[member]
        reach = quantile(self.level, posterior.dof[member]) * posterior.se[member]
        values = np.tile(posterior.mean[member], (3, 1))
        values[1:] += np.outer([-1, 1], reach)
        values[:, 1:][:, ~shown[1:]] = np.nan
        axis = effect_axis(self.targets[target], self.level)
        panels = self._panels(fit.features, values * self._scales(fit.features.levels), axis)
        root = np.pad(posterior.slope_root[member], [(0, 0), (1, 0)])
        root[0, 0] = np.sqrt(posterior.level_variance[member])
        return Regression(panels, list(compress(layout.names, shown)), list(compress(layout.terms, shown)), root[shown])

    def across_groups(self, target: int) -> list[Panel]:
        """The median of the groups' estimates, and the range that holds nine in ten of them."""
        estimates: dict[str, list[Array]] = defaultdict(list)
        for fit in self.snapshot.fits:
            posterior, own = fit.posterior, slice(target, None, len(self.targets))
            with np.errstate(all="ignore"):
                means = posterior.mean[own]
            known = posterior.determined[own, None] & posterior.shown[own]
            for name, column, mask in zip(posterior.penalty.layout.names, means.T, known.T, strict=True):
                estimates[name].append(column[mask])
        features = self.snapshot.features
        each = (np.concatenate([[], *estimates[name]]) for name in features.layout.names)
        values = np.array([np.quantile(one, [0.5, 0.05, 0.95]) if len(one) else [np.nan] * 3 for one in each]).T
        axis = f"Effect on {self.targets[target]}: median and middle 90% of groups"
        return self._panels(features, values * self._scales(features.levels), axis)

    @cached_property
    def groups(self) -> list[tuple[str, int, Array | None]]:
        """Each key, from the most rows down, with its rows and, unless it is undetermined, its noise SDs."""
        found: list[tuple[str, int, Array | None]] = []
        for fit in self.snapshot.fits:
            posterior, shape = fit.posterior, (len(fit.keys), len(self.targets))
            each = (values.reshape(shape) for values in (posterior.rows, posterior.noise_sd, posterior.determined))
            found += [
                (key, int(n[0]), sd if ok.all() else None) for key, n, sd, ok in zip(fit.keys, *each, strict=True)
            ]
        return sorted(found, key=lambda group: (-group[1], group[0]))
