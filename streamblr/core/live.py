"""The state of one regression as it learns: its summary, and a posterior factor kept current beside it."""

from __future__ import annotations

import copy
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from streamblr.inference.layout import NUMERIC
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.inference.posterior import Posterior
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices
from streamblr.summaries.blocks import Block, summarise
from streamblr.summaries.dense import ROWS, Summary
from streamblr.summaries.forgetting import FADED, LIFETIME, Forgetting

# What packing a row for the kernels raises if it needs the careful path, which converts it or names its fault.
NOT_PLAIN = (KeyError, TypeError, ValueError, IndexError, OverflowError, struct.error)
_NARROW = 32
_BLOCKS_BEFORE_SETTLING = 64
_SETTLINGS_BEFORE_REBUILDING = 4


@cache
def kernels() -> Any:
    from streamblr.core import rows

    return rows


@dataclass
class Carry:
    """What row updates hand on to each other besides the summary.

    It is state, not a cache: it goes into checkpoints. Where it is absent it is a pure function of the
    summary, so building it early, as reading and saving do, changes no later result.
    """

    tuning: Tuning
    left: float  # rows until the prior is tuned again
    joint: Summary | None  # of shape (targets,)


def _rows_between_tunings(age: float, features: int) -> float:
    """An eighth of the rows since the last new level, within bounds that keep the O(d^3) amortised to O(d^2).

    A wide model first doubles its rows. The upper bound limits how long the prior can lag behind the data.
    """
    shortest = min(age, features) if features > _NARROW else 1
    return max(1.0, shortest, min(age // 8, max(2048, 64 * features)))


class Live:
    """Not thread-safe: its owner holds a lock. Rows are float64 vectors, and unusable ones change nothing.

    Every update rounds the whole factor that it lands in. So rows and blocks land in `recent`, which joins
    `settled` from time to time, and a long stream of small updates stays as accurate as one batch.
    """

    def __init__(
        self,
        penalty: Penalty,
        forgetting: Forgetting,
        settled: Summary | None = None,
        recent: Summary | None = None,
        blocks: int = 0,
        carry: Carry | None = None,
        widened_at: int = 0,
    ) -> None:
        self.penalty, self.forgetting = penalty, forgetting
        self.settled = settled or Summary.empty(penalty.layout.features + penalty.layout.targets, forgetting.views)
        self.recent = recent or self._nothing()
        self.blocks = blocks  # how many `recent` has taken
        self.widened_at = widened_at  # the rows before the last new level
        self._carry = carry
        self._forget_derived()

    def __reduce__(self) -> tuple[Any, ...]:
        return Live, (
            self.penalty,
            self.forgetting,
            self.settled,
            self.recent,
            self.blocks,
            self._carry,
            self.widened_at,
        )

    def copy(self) -> Live:
        carry = copy.deepcopy(self._carry)
        return Live(
            self.penalty, self.forgetting, self.settled, self.recent.copy(), self.blocks, carry, self.widened_at
        )

    def under(self, penalty: Penalty) -> Live:
        """The same rows under another prior."""
        return Live(penalty, self.forgetting, self.settled, self.recent.copy(), self.blocks, None, self.widened_at)

    def _nothing(self) -> Summary:
        empty = Summary.empty(self.settled.width, self.forgetting.views)
        empty.clock[...] = self.settled.clock
        return empty

    def _forget_derived(self) -> None:
        self._snapshot: Posterior | None = None
        self._checked = False
        # Arguments for the kernels, gathered once because an event has only microseconds.
        self._updater: tuple[Any, ...] | None = None
        self._predictor: tuple[Any, ...] | None = None

    @property
    def rows(self) -> int:
        return int(self.settled.rows[FADED] + self.recent.rows[FADED])

    def views(self) -> Summary:
        """The summary of every row, of shape (views,). Later updates do not change it."""
        if not self.recent.rows[FADED]:
            return self.settled
        return self.forgetting.joined(self.settled, self.recent.copy())

    def _settle(self) -> None:
        self.settled = self.views()
        self.recent, self.blocks = self._nothing(), 0

    def carry(self) -> tuple[Carry, Summary]:
        """The carry and its factor, built if need be."""
        carry = self._carry
        if carry is not None and carry.joint is not None:
            return carry, carry.joint
        self._snapshot = posterior = Posterior.fit(self.penalty, self.views()[None], carry.tuning if carry else None)
        joint = posterior.joint.copy()
        joint.clock[...] = 0.0
        if carry is None:
            left = _rows_between_tunings(self.rows - self.widened_at, joint.width - 1)
            carry = self._carry = Carry(posterior.tuning, left if self.penalty.prior.tuned else math.inf, None)
        carry.joint = joint
        return carry, joint

    def snapshot(self) -> Posterior:
        carry, joint = self.carry()
        if self._snapshot is None:
            if self.forgetting:
                self._snapshot = Posterior.fit(self.penalty, self.views()[None], carry.tuning)
            else:
                self._snapshot = Posterior(self.penalty, carry.tuning, joint.copy(), self._checked)
        if not self._checked:
            self._checked = bool(self._snapshot.determined.all())
        return self._snapshot

    def absorb(self, views: Summary) -> None:
        """Take in the summary of later rows."""
        if not views.rows[FADED]:
            return
        self._took_block(self.forgetting.joined(self.recent, views.copy()))

    def absorb_few(self, block: Block) -> None:
        """Take in a small block without weights or forgetting, for which a summary of its own would cost most."""
        if self.recent.cells[FADED, ROWS] >= len(block) / 4:
            self._took_block(self.recent.with_rows(block.values))
        else:
            self.absorb(summarise(block, self.forgetting)[0])

    def _took_block(self, recent: Summary) -> None:
        self.recent = recent
        self.blocks += 1
        if self.blocks >= _BLOCKS_BEFORE_SETTLING:
            self._settle()
        self._carry = None
        self._forget_derived()

    def update(self, x: Array, y: float, weight: float, time: float) -> bool:
        """Take in one row, unless it is unusable. With several targets, `x` ends with all but the last."""
        if self._updater is None:
            carry, joint = self.carry()
            half_life = self.forgetting.half_life
            self._updater = (
                kernels().update_row,
                self.recent.cells,
                joint.cells,
                half_life,
                self._constants(),
                carry,
            )
        kernel, recent, joint, half_life, constants, carry = self._updater
        status = kernel(recent, joint, x, y, weight, time, half_life, constants)
        if status:
            codes = kernels()
            if status in (codes.IGNORED, codes.REFUSED):
                return bool(status == codes.IGNORED)
            if status == codes.WOKEN:
                self._rescale_woken(x, weight, constants)
                return self.update(x, y, weight, time)
            if status == codes.FULL:
                self._settle()
                self._updater = None
            if status == codes.STALE or self._has_drifted():
                carry.joint = None
                self._forget_derived()
        self._snapshot = None
        carry.left -= 1
        if carry.left <= 0:
            self._carry = None
            self._forget_derived()
        return True

    def _has_drifted(self) -> bool:
        """Whether to rebuild the posterior factor after settling, which clears the rounding that it has gathered."""
        period = kernels().settling_rows(self.settled.width)
        return bool(self.forgetting) or self.rows // period % _SETTLINGS_BEFORE_REBUILDING == 0

    def _constants(self) -> Array:
        """The value of each numeric column that gives the automatic prior no scale yet, and NaN for the others."""
        layout = self.penalty.layout
        parts = [part[LIFETIME] for part in (self.settled, self.recent) if part.rows[LIFETIME]]
        if not (parts and self.penalty.prior.automatic):
            return np.empty(0)
        still = np.all(
            [(part.squares(centred=layout.intercept) == 0) & (part.mean == parts[0].mean) for part in parts],
            0,
        )
        still = still[: layout.features] & (layout.families == NUMERIC)
        return np.where(still, parts[0].mean[: layout.features], np.nan) if still.any() else np.empty(0)

    def _rescale_woken(self, x: Array, weight: float, constants: Array) -> None:
        """The first row that differs in a constant column gives that column's prior its scale."""
        carry, joint = self.carry()
        gap = np.abs(x[: len(constants)] - constants)
        factors = np.where(gap > 0, gap * math.sqrt(weight), 1.0)
        constants[gap > 0] = np.nan
        triangles.diagonal(joint.factor)[:, :-1] *= factors
        carry.tuning = replace(carry.tuning, scales=carry.tuning.scales * np.append(1.0, factors))
        self._predictor = None

    def predict(self, x: Array) -> tuple[Any, ...]:
        """Mean, se, se_mean and dof at one row. The last is negative if the row is unusable."""
        if self._predictor is None:
            self._predictor = self._prepare_predictions()
        kernel, joint, prior, noise_sd = self._predictor
        moments: tuple[Any, ...] = kernel(joint, x, noise_sd) if prior is None else kernel(joint, prior, x, noise_sd)
        return moments

    def _prepare_predictions(self) -> tuple[Callable[..., tuple[Any, ...]], Any, Any, Any]:
        carry, joint = self.carry()
        if self.penalty.flat[1:].any():
            self.snapshot().require_determined()
        targets = self.penalty.layout.targets
        kernel, priors = kernels().predict_row, [None] * targets
        if self.forgetting:
            cells = self.penalty.as_rows(carry.tuning, None).cells
            cells[:, kernels().PRIOR_IS_FULL] = self.penalty.root.ndim == 2
            kernel, priors = kernels().predict_faded_row, list(cells)
        each = list(zip(joint.cells, priors, carry.tuning.noise_sd.tolist(), strict=True))
        if targets == 1:
            return kernel, *each[0]

        def every_target(_: None, x: Array, __: None) -> tuple[Any, ...]:
            moments = np.array([kernel(j, x, sd) if p is None else kernel(j, p, x, sd) for j, p, sd in each])
            return *moments.T[:3], float(moments[0, 3])

        return every_target, None, None, None

    def widened(self, penalty: Penalty, positions: Indices, *, carried: bool) -> Live:
        """The same state with new levels, in O(d^2). `positions` are the present features' new places.

        Rows go on with the present tuning, and so ask for it to be `carried`. A block would discard it.
        """
        features, targets = penalty.layout.features, penalty.layout.targets
        columns = np.append(positions, features + np.arange(targets))
        settled, recent = (part.widened(columns, features + targets) for part in (self.settled, self.recent))
        carry = self._widened_carry(penalty, positions) if carried else None
        return Live(penalty, self.forgetting, settled, recent, self.blocks, carry, self.rows)

    def _widened_carry(self, penalty: Penalty, positions: Indices) -> Carry:
        carry, joint = self.carry()
        features = penalty.layout.features
        new = np.setdiff1d(np.arange(features), positions)
        scales = np.empty((len(joint.rows), 1 + features))
        scales[:, np.append(0, 1 + positions)] = carry.tuning.scales
        scales[:, 1 + new] = carry.tuning.level_scales[:, penalty.layout.families[new] - 1]
        joint = joint.widened(np.append(positions, features), features + 1)
        roots = penalty.root[1 + new] * scales[:, 1 + new] * np.exp2(joint.clock / 2)[:, None]
        joint.factor[:, new, new] = roots
        joint.factor[:, new, -1] = roots * penalty.means[:, 1 + new]
        # A flat level changes the constraints and the degrees of freedom, so that factor is built afresh.
        kept = None if penalty.flat[1 + new].any() else joint
        # The strengths knew nothing of this level, so the schedule starts again.
        left = min(carry.left, 1 if features <= _NARROW else features) if penalty.prior.tuned else carry.left
        return Carry(replace(carry.tuning, scales=scales), left, kept)
