"""What a model assumes of each term: numeric, pooled with some SD, or fixed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamblr.design.terms import Design
from streamblr.inference.pooling import pooling
from streamblr.inference.posterior import Posterior
from streamblr.inference.results import by_target
from streamblr.linalg.arrays import Array, times
from streamblr.results.formatting import jsonable
from streamblr.results.keyed import AnySnapshot, KeyedFit, KeyedSnapshot
from streamblr.results.snapshot import Snapshot

# More numeric terms than this share one line of the table.
_MOST_NUMERIC = 5


@dataclass(frozen=True, eq=False)
class Component:
    """The spread of the effects that vary with one column. With t > 1 targets, `sd` is (q, t) and `correlation`
    is (t, q, q)."""

    names: list[str]  # "intercept" for the levels' own effects, and a numeric column for slopes by level
    sd: Array  # (q,)
    correlation: Array  # (q, q)

    def to_dict(self) -> dict[str, Any]:
        return {"names": self.names, "sd": jsonable(self.sd), "correlation": jsonable(self.correlation)}


def components(design: Design, posterior: Posterior) -> list[dict[str, Component]]:
    """For each group of a stack, its pooled terms by column. Each term has a prior of its own, so none correlate."""
    targets = len(design.targets)
    sds: dict[str, dict[str, Array]] = defaultdict(dict)
    for family, term in enumerate(design.sparse, 1):
        if not (found := pooling(posterior, family)).flat:
            sds[term.key][term.effect] = found.sd.reshape(-1, targets)

    def component(own: dict[str, Array], group: int) -> Component:
        correlation = np.eye(len(own)) if targets == 1 else np.tile(np.eye(len(own)), (targets, 1, 1))
        return Component(list(own), by_target(np.stack([sd[group] for sd in own.values()], axis=1)), correlation)

    groups = range(len(posterior.rows) // targets)
    return [{key: component(own, group) for key, own in sds.items()} for group in groups]


def keyed_components(fit: KeyedFit) -> dict[str, Component]:
    """In the formula's order. Where an SD is zero, its correlations are too."""
    posterior, pooled = fit.posterior, defaultdict(list)
    for _, key, own, _ in fit.spans() if posterior.solutions else ():
        if not posterior.solutions[0].problem.stated.flat[key][own]:
            pooled[key].append(own)
    found = {}
    for key, columns in pooled.items():
        spreads = np.array([solution.spread(key)[np.ix_(columns, columns)] for solution in posterior.solutions])
        sds = np.sqrt(np.einsum("tii->ti", spreads))
        divisors = np.where(sds > 0, sds, 1.0)
        correlation = np.clip(spreads / divisors[:, :, None] / divisors[:, None], -1.0, 1.0)
        np.einsum("tii->ti", correlation)[...] = 1.0
        names, sd = [fit.keys.term(key, own).effect for own in columns], times(posterior.noise_sd[:, None], sds)
        found[fit.keys.term(key, 0).key] = Component(
            names, by_target(sd), correlation if len(sd) > 1 else correlation[0]
        )
    return found


def _median(values: Array) -> str:
    known = np.sort(values[~np.isnan(values)])
    if not len(known):
        return ""
    return f"{median:.4g}" if (median := known[(len(known) - 1) // 2]) < np.inf else "unknown"


def _dense_cells(snapshot: Snapshot) -> dict[str, list[str]]:
    design, found = snapshot.design, {}
    for family, (term, levels) in enumerate(zip(design.sparse, snapshot.features.levels, strict=True), 1):
        each = [pooling(fit.posterior, family) for fit in snapshot.fits]
        if all(one.flat for one in each) if each else term.fixed:
            found[term.name] = ["fixed", f"{len(levels):,}", ""]
        else:
            sds = np.concatenate([[], *(one.sd for one in each)]).reshape(-1, len(design.targets))
            found[term.name] = ["pooled", f"{len(levels):,}", ", ".join(filter(None, map(_median, sds.T)))]
    return found


def _keyed_cells(fit: KeyedFit) -> dict[str, list[str]]:
    pooled, found = keyed_components(fit), {}
    for term, key, _, _ in fit.spans():
        found[term.name] = ["fixed", f"{len(fit.directories[key]):,}", ""]
        if term.key in pooled and term.effect in (one := pooled[term.key]).names:
            place, correlation = one.names.index(term.effect), one.correlation.reshape(-1, len(one.sd), len(one.sd))
            sd = ", ".join(f"{value:.4g}" for value in np.atleast_1d(one.sd[place]))
            earlier = [(name, correlation[:, place, i]) for i, name in enumerate(one.names[:place])]
            notes = [f"{', '.join(f'{r:.2f}' for r in own)} with {name}" for name, own in earlier if own.any()]
            found[term.name] = ["pooled", found[term.name][1], sd, "; ".join(notes)]
    return found


def term_cells(snapshot: AnySnapshot) -> list[list[str]]:
    """A header, and a row for each term. With groups the SD is the median group's."""
    design, rows = snapshot.design, []
    categorical = _keyed_cells(snapshot.fit) if isinstance(snapshot, KeyedSnapshot) else _dense_cells(snapshot)
    for term in design.terms:
        if term.categorical:
            rows.append([term.name, *categorical[term.name]])
        elif len(design.dense) <= _MOST_NUMERIC:
            rows.append([term.name, "numeric", "", ""])
        elif term is design.dense[0]:
            rows.append([f"{term.name} and {len(design.dense) - 1:,} more", "numeric", "", ""])
    header = ["term", "kind", "levels", "SD" if design.settings.by is None else "median SD", "correlation"]
    width = 2 if not design.sparse else 5 if any(any(row[4:]) for row in rows) else 4
    return [[*row, ""][:width] for row in [header, *rows]]
