"""Posteriors as Arrow columns, a row to a coefficient, for checkpoints and tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.labels import by_value
from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array

_PER_REGRESSION = ("noise_sd", "dof", "log_evidence")


def determined_values(posterior: Posterior, name: str) -> Array:
    """A result of the posterior, NaN for a regression that is undetermined."""
    determined = posterior.determined
    with np.errstate(all="ignore"):
        values: Array = getattr(posterior, name)
    return values if determined.all() else np.where(determined.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan)


def in_order_of_groups(table: pa.Table) -> pa.Table:
    """Sorted by the column `group`, with keys that are numbers in the order of their values."""
    keys = table["group"].to_pylist()
    rank = {key: i for i, key in enumerate(sorted(set(keys), key=by_value))}
    return table.take(buffers.from_numpy(np.argsort([rank[key] for key in keys], kind="stable")))


def coefficient_columns(
    stacks: Sequence[tuple[Sequence[str | None], Posterior]], targets: list[str], *, with_cov: bool = False
) -> dict[str, pa.Array]:
    """One row for each coefficient of each key and target. `cov` holds its row of Sigma_N."""
    parts: dict[str, list[Any]] = {
        name: [] for name in ("group", "target", "name", "mean", "se", "rows", *_PER_REGRESSION)
    }
    texts: dict[str, list[Any]] = {"group": [], "target": targets, "name": []}
    cov, lengths = [np.empty(0)], [np.zeros(1, int)]
    for keys, posterior in stacks:
        shown = posterior.shown
        member, coefficient = np.nonzero(shown)
        found: dict[str, Any] = {
            "group": len(texts["group"]) + member // len(targets),
            "target": member % len(targets),
            "name": len(texts["name"]) + coefficient,
            "rows": posterior.rows[member].astype(np.int64),
        }
        found |= {name: determined_values(posterior, name)[shown] for name in ("mean", "se")}
        found |= {name: determined_values(posterior, name)[member] for name in _PER_REGRESSION}
        for name, values in found.items():
            parts[name].append(values)
        texts["group"] += keys
        texts["name"] += posterior.penalty.layout.names
        if with_cov:
            full = determined_values(posterior, "cov")
            cov.append(full.ravel() if shown.all() else full[shown[:, :, None] & shown[:, None, :]])
            lengths.append(shown.sum(axis=1)[member])
    joined = {name: np.concatenate(values or [np.empty(0)]) for name, values in parts.items()}
    columns = {
        name: buffers.strings(texts[name], values) if name in texts else buffers.from_numpy(values)
        for name, values in joined.items()
    }
    if with_cov:
        offsets = buffers.from_numpy(np.cumsum(np.concatenate(lengths), dtype=np.int64))
        values = cov[1] if len(cov) == 2 else np.concatenate(cov)
        columns["cov"] = pa.LargeListArray.from_arrays(offsets, buffers.from_numpy(values))
    return columns
