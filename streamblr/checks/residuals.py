"""A chunk's outcomes beside their predictive distributions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamblr.design.chunks import Chunk
from streamblr.inference.prediction import Prediction
from streamblr.linalg.arrays import Array, Indices
from streamblr.results.predictor import Predictor
from streamblr.results.unseen import UnseenLevels


class Residuals(NamedTuple):
    """The rows of a chunk that could be scored. `y` and the prediction's arrays are (targets, rows)."""

    rows: Indices
    y: Array
    prediction: Prediction  # `se` allows for each row's weight
    skipped: int  # for a missing value
    unscored: int  # because the model had no finite interval for them
    unseen: UnseenLevels


def residuals(predictor: Predictor, chunk: Chunk) -> Residuals:
    encoded = predictor.encode(chunk, targets=True)
    block = encoded.block
    y = block.values[-len(predictor.design.targets) :].copy()
    (mean, se, se_mean, dof), unseen = predictor(encoded)
    if block.weights is not None:
        with np.errstate(invalid="ignore"):
            se = np.sqrt(se_mean**2 + (se**2 - se_mean**2) / block.weights)
    rows = np.arange(len(block)) if encoded.kept is None else encoded.kept
    if not (scored := np.isfinite(se).all(axis=0)).all():
        rows = rows[scored]
        y, mean, se, se_mean, dof = (values[:, scored] for values in (y, mean, se, se_mean, dof))
    return Residuals(rows, y, Prediction(mean, se, se_mean, dof), encoded.skipped, len(block) - len(rows), unseen)
