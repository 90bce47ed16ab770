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
from streamblr.linalg.arrays import Array
from streamblr.results.formatting import jsonable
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


def _median(values: Array) -> str:
    known = np.sort(values[~np.isnan(values)])
    if not len(known):
        return ""
    return f"{median:.4g}" if (median := known[(len(known) - 1) // 2]) < np.inf else "unknown"


def term_cells(snapshot: Snapshot) -> list[list[str]]:
    """A header, and a row for each term. With groups the SD is the median group's."""
    design, rows = snapshot.design, []
    families = enumerate(snapshot.features.levels, 1)
    for term in design.terms:
        if term.categorical:
            family, levels = next(families)
            each = [pooling(fit.posterior, family) for fit in snapshot.fits]
            if all(one.flat for one in each) if each else term.fixed:
                rows.append([term.name, "fixed", f"{len(levels):,}", ""])
            else:
                sds = np.concatenate([[], *(one.sd for one in each)]).reshape(-1, len(design.targets))
                rows.append([term.name, "pooled", f"{len(levels):,}", ", ".join(filter(None, map(_median, sds.T)))])
        elif len(design.dense) <= _MOST_NUMERIC:
            rows.append([term.name, "numeric", "", ""])
        elif term is design.dense[0]:
            rows.append([f"{term.name} and {len(design.dense) - 1:,} more", "numeric", "", ""])
    header = ["term", "kind", "levels", "SD" if design.settings.by is None else "median SD"]
    return [row if design.sparse else row[:2] for row in [header, *rows]]
