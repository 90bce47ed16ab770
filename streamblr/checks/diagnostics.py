"""Scores, calibration and residuals, from one pass over the sources in flat memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from streamblr.checks.residuals import residuals
from streamblr.checks.scores import Scores, joined_sums, score_sums
from streamblr.design.chunks import Chunk
from streamblr.io.scan import Scan
from streamblr.linalg.arrays import Array
from streamblr.results.predictor import Predictor

STATED = np.linspace(0, 1, 101)
EDGES = np.linspace(-6, 6, 49)
SAMPLED = 20_000
# Beyond this, Student's distribution function is within 2e-5 of the Gaussian one, which is far quicker.
_GAUSSIAN_DOF = 10_000


@dataclass
class Diagnostics:
    sums: Array  # as `Scores.of` takes them
    narrowest: Array  # (targets, 100): rows, by the narrowest of the STATED intervals that holds them
    errors: Array  # (targets, bins): rows by their standardised error, with the outer bins open-ended
    sample: Array  # (2, targets, rows): predictions and residuals
    skipped: int
    unscored: int

    @property
    def scores(self) -> Scores:
        return Scores.of(self.sums)

    def coverage(self, target: int) -> Array:
        """The share of rows inside each of the STATED intervals."""
        return np.asarray(np.append(0, self.narrowest[target].cumsum()) / self.narrowest[target].sum())


def _counts(values: Array, edges: Array) -> Array:
    bounds = edges[0], edges[-1]
    return np.array([np.histogram(np.clip(row, *bounds), len(edges) - 1, bounds)[0] for row in values], float)


def _of_chunk(predictor: Predictor, chunk: Chunk) -> Diagnostics:
    found = residuals(predictor, chunk)
    mean, se, _, dof = found.prediction
    error = found.y - mean
    with np.errstate(all="ignore"):
        z = np.where(error == 0, 0.0, error / se)
    tail, student = special.ndtr(-np.abs(z)), dof < _GAUSSIAN_DOF
    tail[student] = special.stdtr(dof[student], -np.abs(z[student]))
    # On the Gaussian scale, one reference curve serves groups with any degrees of freedom.
    z[student] = np.copysign(special.ndtri(tail[student]), z[student])
    sums = score_sums(found, np.zeros(len(found.rows), np.intp), 1)[0]
    counts = _counts(1 - 2 * tail, STATED), _counts(z, EDGES)
    return Diagnostics(sums, *counts, np.array([mean, error]), found.skipped, found.unscored)


def diagnose(predictor: Predictor, scan: Scan) -> Diagnostics | None:
    """None if the sources hold no row. The sample is the rows that drew the lowest random keys, in their order."""
    total, keys, random = None, np.empty(0), np.random.default_rng(0)
    for part in scan.map(partial(_of_chunk, predictor), predictor.design.columns, predictor.chunk_rows):
        keys = np.append(keys, random.random(part.sample.shape[-1]))
        if total is not None:
            part = Diagnostics(
                joined_sums(total.sums, part.sums),
                total.narrowest + part.narrowest,
                total.errors + part.errors,
                np.concatenate([total.sample, part.sample], axis=-1),
                total.skipped + part.skipped,
                total.unscored + part.unscored,
            )
        if len(keys) > SAMPLED:
            kept = np.sort(np.argpartition(keys, SAMPLED)[:SAMPLED])
            keys, part.sample = keys[kept], part.sample[..., kept]
        total = part
    return total
