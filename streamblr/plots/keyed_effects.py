"""The effects of a model in the keyed form. A key's levels stay in arrays, since there may be millions."""

from __future__ import annotations

import numpy as np

from streamblr.design.terms import Term
from streamblr.inference.mixed.layout import NUMERIC_PART
from streamblr.inference.prediction import quantile
from streamblr.linalg.arrays import Array, Indices
from streamblr.plots.effects import NUMERIC_TITLE, Effects, Panel, Regression, effect_axis, require_drawable
from streamblr.results.coefficients import Coefficients
from streamblr.results.components import keyed_components
from streamblr.results.keyed import AnySnapshot, KeyedSnapshot
from streamblr.summaries.summary import FADED


def _root(covariance: Array) -> Array:
    """Of the correlations, so that no column's units cost another its digits."""
    sds = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1.0))
    sizes, axes = np.linalg.eigh(covariance / np.outer(sds, sds))
    return np.asarray(axes * np.sqrt(np.maximum(sizes, 0.0)))


class KeyedEffects:
    """It answers as `Effects` does for a model without groups."""

    def __init__(self, snapshot: KeyedSnapshot, level: float) -> None:
        require_drawable(snapshot, level)
        self.snapshot, self.design, self.level = snapshot.require_determined(), snapshot.design, level
        self.table, self.targets = Coefficients(snapshot, level), snapshot.design.settings.target_names
        self._fit, self._components = snapshot.fit, keyed_components(snapshot.fit)
        total = snapshot.fit.posterior.summary.total[FADED]
        # Of the summary's columns. An SD of 0 would make any effect look certain, so a constant is left unscaled.
        self._sds = np.append(0.0, np.sqrt(total.squares(centred=True) / total.weight))
        self._scales = np.where(self._sds > 0, self._sds, 1.0)

    def _numeric_places(self) -> Indices:
        """Where the intercept and each numeric feature stand among the coefficients."""
        order = self._fit.keys.layout.order
        sizes = [1 if key == NUMERIC_PART else len(self._fit.directories[key]) for key, _ in order]
        return np.asarray((np.cumsum(sizes) - 1)[[key == NUMERIC_PART for key, _ in order]])

    def _intervals(self, target: int, places: slice | Indices) -> Array:
        posterior = self._fit.posterior
        mean = posterior.mean[target, places]
        reach = quantile(self.level, posterior.dof[target]) * posterior.se[target, places]
        return np.array([mean, mean - reach, mean + reach])

    def _numeric_panels(self, target: int, axis: str) -> list[Panel]:
        each = zip(self._fit.keys.layout.numeric.names, self._sds, strict=False)
        names = [name if sd > 0 else f"{name} (constant)" for name, sd in each]
        values = self._intervals(target, self._numeric_places()) * self._scales[: len(names)]
        return [Panel(NUMERIC_TITLE, axis, names[1:], values[:, 1:])] if len(names) > 1 else []

    def _pooling(self, term: Term, target: int) -> str:
        """The SD of a term's effects, and their correlations with those of the key's earlier terms."""
        component = self._components.get(term.key)
        if component is None or term.effect not in component.names:
            return "Not pooled"
        size, own = len(component.names), component.names.index(term.effect)
        sd, correlations = component.sd.reshape(size, -1), component.correlation.reshape(-1, size, size)
        unit = f" per unit of {term.effect}" if term.numeric else ""
        each = zip(component.names[:own], correlations[target, own], strict=False)
        notes = [f"correlation {correlation:.2f} with {name}" for name, correlation in each if correlation]
        return ", ".join([f"Pooled with SD {sd[own, target]:.3g}{unit}", *notes])

    def _level_panel(self, target: int, axis: str, term: Term, key: int, own: int, span: slice) -> Panel:
        layout = self._fit.keys.layout.keys[key]
        title = f"Slopes of {term.name}, per SD" if term.numeric else f"Levels of {term.key}"
        if (key, own) in self._fit.posterior.solutions[target].centred:
            title += ", against the average"
        values = self._intervals(target, span) * self._scales[layout.own[own]]
        names = self._fit.directories[key].coefficient_names(term)
        return Panel(title, axis, names, values, note=self._pooling(term, target), with_histogram=True)

    def regression(self, key: str, target: int) -> Regression:
        """Its names and correlations are those of the numeric coefficients alone."""
        layout, axis = self._fit.keys.layout.numeric, effect_axis(self.targets[target], self.level)
        panels = self._numeric_panels(target, axis)
        panels += [self._level_panel(target, axis, *span) for span in self._fit.spans()]
        covariance = self._fit.posterior.solutions[target].blocks.numeric[layout.shown, layout.shown]
        return Regression(panels, layout.names[layout.shown], list(layout.terms[layout.shown]), _root(covariance))

    def extremes(self, most: int) -> Indices:
        """The rows of `table` that are left when each term keeps its `most` levels that lie furthest from zero."""
        posterior = self._fit.posterior
        kept = np.ones(posterior.mean.shape, bool)
        for *_, span in self._fit.spans():
            if span.stop - span.start > most:
                smallest = np.argpartition(-np.abs(posterior.mean[:, span]), most)[:, most:]
                np.put_along_axis(kept[:, span], smallest, False, axis=1)
        return np.flatnonzero(kept[:, self._fit.keys.layout.numeric.shown])


AnyEffects = Effects | KeyedEffects


def effects_of(snapshot: AnySnapshot, level: float) -> AnyEffects:
    return KeyedEffects(snapshot, level) if isinstance(snapshot, KeyedSnapshot) else Effects(snapshot, level)
