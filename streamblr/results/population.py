"""How pooled groups differ: the spread of their coefficients, and each one's difference from the population."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.features import Features
from streamblr.inference.layout import NUMERIC
from streamblr.inference.population.population import Population
from streamblr.inference.results import by_target
from streamblr.linalg.arrays import Array
from streamblr.results.columns import in_order_of_groups
from streamblr.results.components import Component
from streamblr.results.snapshot import Fit, Snapshot


def _component(names: list[str], covariances: Array) -> Component:
    """From one covariance for each target."""
    sd = np.sqrt(np.einsum("tii->ti", covariances))
    correlation = covariances / (sd[:, :, None] * sd[:, None, :])
    return Component(names, by_target(sd), correlation if len(sd) > 1 else correlation[0])


def population_components(features: Features, population: Sequence[Population]) -> dict[str, Component]:
    """The `by` column's spread in each coefficient and categorical term, and each category's common effects."""
    layout, design = features.layout, features.design
    numeric = np.flatnonzero(np.append(layout.intercept, layout.families == NUMERIC))
    names = [*(layout.names[i] for i in numeric), *layout.categorical]
    level_variances = np.array([one.sds_of_levels() for one in population]) ** 2
    between = np.zeros((len(population), len(names), len(names)))
    for cov, one, variances in zip(between, population, level_variances, strict=True):
        root = one.spread_of_coefficients()[numeric]
        cov[...] = np.diag(np.append(np.zeros(len(numeric)), variances[1]))
        cov[: len(numeric), : len(numeric)] = root @ root.T
    found = {str(design.settings.by): _component(names, between)}
    terms = defaultdict(list)
    for i, term in enumerate(design.sparse):
        terms[term.key].append(i)
    for column, own in terms.items():
        common = level_variances[:, 0, own, None] * np.eye(len(own))
        found.setdefault(column, _component([design.sparse[i].effect for i in own], common))
    return found


def _differences(fit: Fit, usual: Fit) -> pa.Table:
    posterior, targets = fit.posterior, fit.features.design.settings.target_names
    member, coefficient = np.nonzero(posterior.shown)
    group, target = np.divmod(member, len(targets))
    names, places = fit.features.layout.names, {name: i for i, name in enumerate(usual.features.layout.names)}
    padded = np.pad(usual.posterior.mean, [(0, 0), (0, 1)])  # a level that the population lacks has no common effect
    means = padded[:, [places.get(name, -1) for name in names]]
    columns = {
        "group": buffers.strings(fit.keys, group),
        "target": buffers.strings(targets, target),
        "term": buffers.strings(names, coefficient),
        "rows": buffers.from_numpy(posterior.rows[member].astype(np.int64)),
        "mean": buffers.from_numpy(posterior.mean[member, coefficient] - means[target, coefficient]),
        "se": buffers.from_numpy(posterior.se[member, coefficient]),
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def group_effects(snapshot: Snapshot) -> pa.Table:
    """Each key's coefficients less the population's, with the standard errors of the key's own."""
    assert snapshot.newcomer is not None
    table = in_order_of_groups(pa.concat_tables(_differences(fit, snapshot.newcomer) for fit in snapshot.fits))
    table = table.rename_columns(["level", *table.column_names[1:]]).select(
        ["target", "level", "term", "rows", "mean", "se"]
    )
    return table.drop_columns("target") if len(snapshot.design.targets) == 1 else table
