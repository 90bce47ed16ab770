"""How a posterior pools each categorical term. This is all that tables of terms need to ask of a solver."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array, times


class Pooling(NamedTuple):
    flat: bool  # whether its levels have no prior
    sd: Array  # (b,): of the levels' prior. NaN if they have several priors, or a regression has no level.


def pooling(posterior: Posterior, family: int) -> Pooling:
    penalty = posterior.penalty
    levels = np.append(False, penalty.layout.families == family)
    roots = np.where(posterior.shown[:, levels], penalty.pivots[levels] * posterior.tuning.scales[:, levels], np.nan)
    least, most = (extreme.reduce(roots, axis=1, initial=np.nan) for extreme in (np.fmin, np.fmax))
    # Until the next tuning, a new level has a wider automatic prior than its term.
    shared = ((least == most) | penalty.prior.automatic) & posterior.determined
    with np.errstate(all="ignore"):
        sd = np.where(shared, times(posterior.noise_sd, 1 / most), np.nan)
    return Pooling(bool(penalty.flat[levels].all()) if levels.any() else family in penalty.layout.fixed, sd)
