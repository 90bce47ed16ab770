"""Scores of predictions, from sums that any number of chunks add to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamblr.checks.residuals import Residuals
from streamblr.design.labels import printable
from streamblr.inference.prediction import quantile
from streamblr.inference.results import by_target
from streamblr.linalg.arrays import Array, Indices
from streamblr.results.formatting import aligned, jsonable
from streamblr.results.unseen import UnseenLevels

LEVELS = (0.5, 0.8, 0.95)
# The sums kept for each set of rows and each target. Coverage counts follow, one for each of LEVELS.
_ROWS, _MEAN, _SPREAD, _ERROR, _DENSITY, _COVERED = range(6)


def no_sums(targets: int) -> Array:
    return np.zeros((_COVERED + len(LEVELS), targets))


def score_sums(found: Residuals, sets: Indices, count: int) -> Array:
    """(sets, sums, targets)."""
    prediction = found.prediction
    error = np.abs(found.y - prediction.mean)
    covered = [error <= quantile(level, prediction.dof) * prediction.se for level in LEVELS]

    def total(each: Array) -> Array:
        return np.array([np.bincount(sets, row, count) if count > 1 else [row.sum()] for row in each], float)

    rows = np.bincount(sets, minlength=count) * np.ones((len(error), 1))
    mean = total(found.y) / np.maximum(rows, 1)
    others = [(found.y - mean[:, sets]) ** 2, error**2, prediction.log_density(found.y), *covered]
    return np.array([rows, mean, *map(total, others)]).transpose(2, 0, 1)


def joined_sums(a: Array, b: Array) -> Array:
    """The mean and the spread about it combine by Chan's formula, and the other sums add."""
    total, gap = a + b, b[..., _MEAN, :] - a[..., _MEAN, :]
    share = b[..., _ROWS, :] / np.maximum(total[..., _ROWS, :], 1)
    total[..., _MEAN, :] = a[..., _MEAN, :] + share * gap
    total[..., _SPREAD, :] += a[..., _ROWS, :] * share * gap**2
    return total


@dataclass(frozen=True)
class Scores:
    """Numbers, or arrays for several targets. `by` holds the scores for each level of the chosen column."""

    rows: int
    rmse: Any
    r2: Any
    mean_log_density: Any
    coverage: dict[str, Any]
    skipped: int = 0
    unscored: int = 0
    targets: tuple[str, ...] = ()
    column: str | None = None
    by: dict[str, Scores] = field(default_factory=dict)
    unseen: UnseenLevels = field(default_factory=UnseenLevels)
    filtered: int = 0

    @classmethod
    def of(cls, sums: Array) -> Scores:
        with np.errstate(all="ignore"):
            each, r2 = sums / sums[_ROWS], np.where(sums[_SPREAD] > 0, 1 - sums[_ERROR] / sums[_SPREAD], np.nan)
        rmse, r2, density, *covered = (by_target(one) for one in (np.sqrt(each[_ERROR]), r2, *each[_DENSITY:]))
        return cls(int(sums[_ROWS, 0]), rmse, r2, density, dict(zip(map(str, LEVELS), covered, strict=True)))

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]

    def to_dict(self) -> dict[str, Any]:
        """What `streamblr evaluate --json` prints."""
        result = {name: jsonable(np.array(getattr(self, name))) for name in ("rows", "rmse", "r2", "mean_log_density")}
        result["coverage"] = {level: jsonable(np.array(share)) for level, share in self.coverage.items()}
        if self.targets:
            result |= {"targets": list(self.targets), "skipped": self.skipped, "unscored": self.unscored}
            result |= {"filtered": self.filtered, "unseen": dict(self.unseen.rows)}
        return result | ({"by": {key: scores.to_dict() for key, scores in self.by.items()}} if self.column else {})

    def __str__(self) -> str:
        tables = []
        for t, target in enumerate(self.targets or ["the target"]):
            rows = [[self.column or "", "rows", "rmse", "r2", "log density", *(f"in {level:.0%}" for level in LEVELS)]]
            for key, scores in [("(all)", self), *self.by.items()]:
                figures = [f"{np.ravel(one)[t]:.4g}" for one in (scores.rmse, scores.r2, scores.mean_log_density)]
                shares = [f"{np.ravel(share)[t]:.1%}" for share in scores.coverage.values()]
                rows.append([key, f"{scores.rows:,}", *figures, *shares])
            tables.append(f"Scores on the scale of {printable(target)}\n\n{aligned(rows)}")
        notes = [f"{self.filtered:,} rows fail the filter."] if self.filtered else []
        if self.skipped:
            notes.append(f"{self.skipped:,} rows lack a value.")
        if self.unscored:
            notes.append(f"{self.unscored:,} rows had no finite interval, and are not scored.")
        if self.unseen:
            notes.append(printable(str(self.unseen)))
        return "\n\n".join([*tables, " ".join(notes)]).rstrip()
