"""The numeric coefficients' prior in a mixed model. By default it is flat, as in REML, wherever the rows allow."""

from __future__ import annotations

import numpy as np

from streamblr.inference.mixed.problem import Problem, undetermined
from streamblr.linalg.arrays import Array, Mask
from streamblr.summaries.summary import FADED, LIFETIME

# The strength for columns that repeat each other, as a share of their squares. They then share their effect.
_DUPLICATE_SHARE = 1e-10


def _dependent(problem: Problem) -> tuple[Mask, int]:
    """The columns that are in some combination which is zero to within rounding, and the number of those."""
    flat = problem.stated.flat[problem.crossing.largest]
    total, prior_rows = problem.total_rows, problem.prior_rows(problem.stated.root)
    rows = problem.eliminate(np.diag(flat * 1.0), prior_rows)[2] if flat.any() else np.vstack([total, prior_rows])
    size = np.sqrt(problem.summary.total.weight[FADED]) * np.abs(problem.summary.origin[problem.columns])
    rounding = 2e-13 * np.linalg.norm(total[:, :-1], axis=0) + 4e-16 * size
    _, sizes, directions = np.linalg.svd(rows[:, :-1] / np.where(rounding > 0, rounding, 1.0), full_matrices=False)
    null = directions[sizes < 1]
    return np.asarray(np.linalg.norm(null, axis=0) > 1e-5), len(null)


def numeric_prior(problem: Problem) -> tuple[Array, int]:
    """The root of its precision, and the degrees of freedom that the flat coefficients use."""
    stated, layout, total = problem.stated, problem.layout.numeric, problem.summary.total
    (involved, null), features = _dependent(problem), layout.features
    involved = involved[layout.intercept :]
    if not stated.prior.automatic:
        if null:
            names = dict.fromkeys(repr(layout.terms[1 + i]) for i in np.flatnonzero(involved))
            raise undetermined(f"{' and '.join(names)} cannot be told from the other terms")
        return stated.root, int((stated.root.diagonal()[layout.shown] == 0).sum())
    squares = total.squares(centred=layout.intercept)[:, :features]
    one_row = squares[LIFETIME] / total.rows[LIFETIME]
    strengths = np.where(involved, _DUPLICATE_SHARE * squares[FADED], 0.0)
    # A column that has never varied, or that forgetting has silenced, gets one row's worth.
    silent = (squares[FADED] < one_row) | (squares[FADED] == 0)
    strengths[silent] = np.where(one_row > 0, one_row, problem.summary.row_weight)[silent]
    return np.diag(np.sqrt(np.append(0.0, strengths))), len(problem.columns) - max(null, int(silent.sum()))
