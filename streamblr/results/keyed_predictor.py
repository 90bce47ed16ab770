"""Predictions for a block of rows, from a model in the keyed form."""

from __future__ import annotations

from collections import Counter

import numpy as np

from streamblr.design.chunks import Encoded
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.linalg.arrays import Array, times
from streamblr.results.keyed import KeyedFit
from streamblr.results.unseen import UnseenLevels
from streamblr.runtime.blas import serial_blas


@serial_blas
def predict_keyed(fit: KeyedFit, rows: Encoded) -> tuple[Array, UnseenLevels]:
    """Moments of shape (4, targets, rows). The block's features are overwritten."""
    assert rows.keyed is not None
    posterior, codes, unseen = fit.posterior, [], UnseenLevels()
    for key, directory, (own, labels) in zip(fit.keys.layout.keys, fit.directories, rows.keyed, strict=True):
        codes.append(directory.codes(labels)[own])
        if len(lacking := own[codes[-1] == UNSEEN]):
            example = ":".join(str(column[lacking[0]].as_py()) for column in labels)
            unseen += UnseenLevels(Counter({key.name: len(lacking)}), {key.name: example})
    origin = posterior.summary.origin[: -len(posterior.solutions)]
    values = rows.block.values[: len(origin)]
    values[0] = 1.0
    values -= origin[:, None]
    moments = np.empty((4, len(posterior.solutions), len(rows.block)))
    for target, (solution, noise_sd) in enumerate(zip(posterior.solutions, posterior.noise_sd, strict=True)):
        mean, variance = solution.line(values, codes)
        moments[:3, target] = mean, noise_sd * np.sqrt(1.0 + variance), times(np.asarray(noise_sd), np.sqrt(variance))
        moments[3, target] = posterior.dof[target]
    return moments, unseen
