"""The noise and its degrees of freedom, which must allow for strengths that were fitted to the same rows."""

from __future__ import annotations

import numpy as np

from streamblr.inference.automatic.numeric import LEAST_SQUARES_FROM
from streamblr.linalg.arrays import Array

# The most degrees of freedom that guessing the shared strength costs.
_GUESS_COST = 2.0


def dof_and_divisor(
    *, misfit: Array, penalty: Array, trace: Array, count: Array, free: Array, width: Array, terms: int, kish: Array
) -> tuple[Array, Array]:
    """Student's degrees of freedom, and what to divide the `misfit` by for the noise variance. All are (b,).

    The misfit is the residual sum of squares plus the `penalty`. `trace` is the hat matrix's, less the `free` flat
    coefficients. There are `width` numeric columns that have varied, and so many pooled `terms`.
    """
    # Faded rows say more than their count. Least squares ignores that, so the allowance for it fades too.
    relief = 1 + (kish - 1) * np.clip((LEAST_SQUARES_FROM - count / (width + 1)) / 3, 0, 1)
    spare = count - free / relief
    left = np.maximum(spare - trace / relief, 0.0)
    cost = np.where(width > 0, np.clip(3 - count / np.maximum(width, 1) / 2, 0, _GUESS_COST), 0.0)
    dof = np.maximum(left - cost, np.clip(spare, 0, 1))
    # The noise is the residual squares over their degrees of freedom, unless the misfit itself says more.
    residual_share = np.maximum(1 - penalty / misfit, 1e-12)
    divisor = np.minimum(np.minimum(left, dof) / residual_share, spare + terms)
    dof = np.maximum(dof, (left - cost) * relief)
    # With fewer rows than columns a new row lies mostly in directions that only the prior knows. Its width then
    # matters more than the noise, and every row tells that.
    unexplored = np.clip(1 - spare / np.maximum(width, 1), 0, 1)
    dof = np.maximum(dof, np.minimum(spare, 1 + (spare - 2) * unexplored))
    return dof, np.where(left > 1e-6, divisor, spare)
