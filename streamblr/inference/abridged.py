"""A posterior that keeps its results for each coefficient, and lets go of its matrices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from streamblr.inference.posterior import Posterior
from streamblr.linalg.cholesky import Cholesky
from streamblr.runtime.lazy import cached_property

_RESULTS = ("determined", "mean", "se", "noise_sd", "dof", "log_evidence", "strengths")


class Abridged(Posterior):
    """For thousands of wide groups. What needs the factor, as a prediction does, has it solved for again."""

    _solve: Callable[[], Posterior]

    def __init__(self, solve: Callable[[], Posterior]) -> None:
        whole = solve()
        with np.errstate(all="ignore"):
            kept = {name: getattr(whole, name) for name in ("penalty", "rows", "count", "log_weight", *_RESULTS)}
        tuning = whole.tuning._replace(made_up=np.empty((len(whole.rows), 0)))
        vars(self).update(kept, tuning=tuning, _solve=solve)

    @cached_property
    def factor(self) -> Cholesky:
        return self._solve().factor
