"""Streamed scores of a model's predictions, overall and for each level of a column."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamblr.checks.residuals import Residuals, residuals
from streamblr.design import values
from streamblr.design.chunks import Chunk, compacted
from streamblr.design.columns import Column, Kind
from streamblr.design.labels import by_value, printable
from streamblr.design.terms import Design
from streamblr.errors import DataError, UndeterminedError, UsageError
from streamblr.inference.prediction import quantile
from streamblr.inference.results import by_target
from streamblr.io import scan
from streamblr.io.files import File
from streamblr.io.opening import text_options
from streamblr.io.sources import Input, discover
from streamblr.io.table import Unit
from streamblr.ledger import fingerprint
from streamblr.ledger.entries import Ledger
from streamblr.linalg.arrays import Array, Indices
from streamblr.model import Model
from streamblr.tables.coefficients import aligned, jsonable
from streamblr.tables.fits import Predictor
from streamblr.tables.tally import Tally

log = logging.getLogger("streamblr")

LEVELS = (0.5, 0.8, 0.95)
MOST_LEVELS = 100_000
_MISSING = "(missing)"
# The sums kept for each set of rows and each target. Coverage counts follow, one for each of LEVELS.
_ROWS, _MEAN, _SPREAD, _ERROR, _DENSITY, _COVERED = range(6)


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
        notes = [f"{self.skipped:,} rows lack a value."] * bool(self.skipped)
        notes += [f"{self.unscored:,} rows had no finite interval, and are not scored."] * bool(self.unscored)
        return "\n\n".join([*tables, " ".join(notes)]).rstrip()


@dataclass
class _Totals:
    overall: Array
    by: dict[str, Array] = field(default_factory=dict)
    skipped: int = 0
    unscored: int = 0

    @classmethod
    def empty(cls, design: Design) -> _Totals:
        return cls(np.zeros((_COVERED + len(LEVELS), len(design.targets))))

    def add(self, other: _Totals, column: str | None) -> None:
        self.overall = joined_sums(self.overall, other.overall)
        if other.by:
            nothing = np.zeros(self.overall.shape)
            mine = np.array([self.by.get(key, nothing) for key in other.by])
            self.by.update(zip(other.by, joined_sums(mine, np.array(list(other.by.values()))), strict=True))
        self.skipped, self.unscored = self.skipped + other.skipped, self.unscored + other.unscored
        if len(self.by) > MOST_LEVELS:
            raise DataError(f"{column!r} has more than {MOST_LEVELS:,} levels to score. Choose another `by=`.")


def _score(predictor: Predictor, chunk: Chunk, by: str | None) -> _Totals:
    found = residuals(predictor, chunk)
    totals = _Totals(score_sums(found, np.zeros(len(found.rows), np.intp), 1)[0], {}, found.skipped, found.unscored)
    if by is not None and len(found.rows):
        try:
            coded = values.Coded(chunk.table.column(by))
            sets, keys = compacted(coded.codes[found.rows], coded.size, coded.labels)
        except values.Unfit as error:
            raise error.of(by, chunk.source) from None
        totals.by = dict(
            zip([_MISSING if key is None else key for key in keys], score_sums(found, sets, len(keys)), strict=True)
        )
    return totals


def _progressively(model: Model, design: Design, units: Iterator[Unit], by: str | None) -> Iterator[_Totals]:
    """Each step is a twentieth of the rows so far, or of the half-life, so the model is never far behind."""
    forgetting, seen = design.settings.forgetting, 0
    longest = 1_000 if forgetting.timed else min(64_000, forgetting.half_life / 20)
    for chunk in (chunk for unit in units for chunk in unit.chunks()):
        start = 0
        while start < chunk.table.num_rows:
            step = int(max(10, min(seen / 20, longest)))
            part = chunk.part(start, step)
            tally = Tally.of(design, [part])
            try:
                yield _score(model.predictor(lambda _: design), part, by)
            except UndeterminedError:
                yield replace(_Totals.empty(design), skipped=tally.skipped, unscored=tally.rows)
            model.absorb(design, tally, part.source)
            start, seen = start + step, seen + part.table.num_rows


def evaluate(
    model: Model,
    sources: Any,
    *,
    by: str | None = None,
    progressive: bool = False,
    warm: bool = False,
    threads: int | None = None,
    **text: Any,
) -> Scores:
    """Score the model on files or a table, overall and for each level of the column `by`.

    `progressive` scores each chunk before a copy of the model learns from it. That copy starts from the prior,
    unless the ledger proves the sources new or `warm` vouches for that.
    `text` takes the options of `fit` for text files.
    """
    if (design := model.design) is None:
        raise UsageError("The model has no rows yet, so there is nothing to evaluate. Fit it first.")
    inputs = discover(sources).sources
    wanted = ({} if by is None else {by: Column(Kind.CATEGORY)}) | design.columns
    predictor = None if progressive else model.predictor()
    rows = design.chunk_rows if predictor is None else predictor.chunk_rows
    units = scan.units(inputs, wanted, rows, text_options(model.ledger.options, text, model.settings.missing_values))
    if predictor is not None:
        parts = scan.scan(lambda chunk: _score(predictor, chunk, by), units, threads)
    elif not (warm or _are_new(model, inputs)):
        log.info("The model may have learned from these rows, so the score starts from its prior. See `warm=True`.")
        parts = _progressively(Model.of(model.settings, None, Ledger()), design, units, by)
    else:
        parts = _progressively(copy.copy(model), design, units, by)
    totals = _Totals.empty(design)
    for part in parts:
        totals.add(part, by)
    if not totals.overall[_ROWS, 0]:
        raise DataError(
            f"No row could be scored: {totals.skipped:,} lack a value, and {totals.unscored:,} have no finite interval."
        )
    levels = {key: Scores.of(totals.by[key]) for key in sorted(totals.by, key=by_value)}
    scores = replace(Scores.of(totals.overall), targets=tuple(design.settings.target_names), column=by, by=levels)
    return replace(scores, skipped=totals.skipped, unscored=totals.unscored)


def _are_new(model: Model, sources: list[Input]) -> bool:
    """Whether the ledger proves that the model has learned from none of the sources."""
    ledger = model.ledger
    if sum(entry.rows for entry in ledger.entries) != model.n_rows or not all(isinstance(s, File) for s in sources):
        return False
    return not any(
        file.path in ledger.paths or ledger.holding(fingerprint.digests(file, file.size)[0]) for file in sources
    )
