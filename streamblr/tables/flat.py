"""Posteriors as Arrow columns, a row to a coefficient, for checkpoints and tables."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.terms import Design
from streamblr.linalg.arrays import Array, Mask
from streamblr.tables.fits import Fit

_PER_REGRESSION = ("noise_sd", "dof", "log_evidence")


def present_in(fit: Fit) -> Mask:
    """(b, 1 + features): the coefficients that each regression of the stack shows."""
    layout = fit.posterior.penalty.layout
    present = np.ones((len(fit.keys), len(layout.names)), bool) if fit.seen is None else fit.seen.copy()
    present[:, 0] = layout.intercept
    return np.repeat(present, layout.targets, axis=0)


def _values(fit: Fit, name: str) -> Array:
    """A result of the posterior, NaN for a regression that is undetermined."""
    determined = fit.posterior.determined
    with np.errstate(all="ignore"):
        values: Array = getattr(fit.posterior, name)
    return values if determined.all() else np.where(determined.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan)


def flat_columns(design: Design, fits: list[Fit], *, with_cov: bool = False) -> dict[str, pa.Array]:
    """One row for each coefficient of each group and target. `cov` holds its row of Sigma_N."""
    parts: dict[str, list[Any]] = {
        name: [] for name in ("group", "target", "name", "mean", "se", "rows", *_PER_REGRESSION)
    }
    keys: list[str] = []
    names: list[str] = []
    cov, lengths, targets = [np.empty(0)], [np.zeros(1, int)], len(design.targets)
    for fit in fits:
        present = present_in(fit)
        member, coefficient = np.nonzero(present)
        found: dict[str, Any] = {
            "group": len(keys) + member // targets,
            "target": member % targets,
            "name": len(names) + coefficient,
        }
        found |= {name: _values(fit, name)[present] for name in ("mean", "se")}
        found |= {name: _values(fit, name)[member] for name in _PER_REGRESSION}
        found["rows"] = fit.posterior.joint.rows[member].astype(np.int64)
        for name, values in found.items():
            parts[name].append(values)
        keys += fit.keys
        names += fit.posterior.penalty.layout.names
        if with_cov:
            full = _values(fit, "cov")
            cov.append(full.ravel() if present.all() else full[present[:, :, None] & present[:, None, :]])
            lengths.append(present.sum(axis=1)[member])
    joined = {name: np.concatenate(values or [np.empty(0)]) for name, values in parts.items()}
    texts = {
        "group": [None] if design.settings.by is None else keys,
        "target": design.settings.target_names,
        "name": names,
    }
    columns = {
        name: buffers.strings(texts[name], values) if name in texts else buffers.from_numpy(values)
        for name, values in joined.items()
    }
    if with_cov:
        offsets = buffers.from_numpy(np.cumsum(np.concatenate(lengths), dtype=np.int64))
        columns["cov"] = pa.LargeListArray.from_arrays(
            offsets, buffers.from_numpy(np.concatenate(cov) if len(cov) != 2 else cov[1])
        )
    return columns
