"""Learning the population from the groups' summaries, a slice of groups at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from streamblr.inference import evidence
from streamblr.inference.layout import NUMERIC
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.inference.population.basis import Basis, varies
from streamblr.inference.population.marginal import Marginal, mean_and_root
from streamblr.inference.population.noise import LEAST_VARIANCE, Noise
from streamblr.inference.population.population import Population, aged
from streamblr.inference.population.spread import Spread
from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_update import block_update
from streamblr.linalg.thresholds import slices_of_stack
from streamblr.runtime.blas import serial_blas
from streamblr.summaries.store import SummaryStore
from streamblr.summaries.summary import FADED, LIFETIME, Summary

# The spread and the noise are learned from so many groups at most, or from fewer if they are wide.
_SAMPLE, _SMALLEST_SAMPLE, _SAMPLE_COLUMNS = 2_000, 200, 5_000
_MOST_ROUNDS = 40
# The search ends once a round gains less in log posterior, and changes the noise by less.
_LEAST_GAIN, _LEAST_CHANGE = 0.01, 0.02
# The mean of the intercepts is within about so many of the target's SDs of its mean. That only keeps it proper.
_WIDEST = 1e8

_Reader = Callable[[Indices], Summary]


def _sample(read: _Reader, groups: Indices, basis: Basis) -> Indices:
    """Groups at even steps through an order that depends on their rows alone: by number, and then by a projection."""
    width = len(basis.centre)
    if len(groups) <= (size := min(_SAMPLE, max(_SAMPLE_COLUMNS // width, _SMALLEST_SAMPLE))):
        return groups
    direction, counts, projections = 1 + np.sqrt(np.arange(2, len(basis.matrix) + 3)) % 1 / np.e, [], []
    for some in slices_of_stack(len(groups), width):
        data = read(groups[some])
        counts.append(data.rows)
        projections.append(np.linalg.norm(basis.rows(data.factor) @ direction, axis=1))
    order = np.lexsort([np.concatenate(projections), np.concatenate(counts)])
    return np.asarray(groups[order[(2 * np.arange(size) + 1) * len(groups) // (2 * size)]])


class _Ties(NamedTuple):
    """A target that has not varied within a group, as a rare event need not, is no sign of little noise.

    So such a group is given the `mean_square` of all residuals, and a `scale` on every group keeps the total right.
    """

    mean_square: float
    scale: float

    @classmethod
    def of(cls, data: Summary, squares: Array, dof: Array) -> _Ties:
        unscaled = cls(max(float(squares.sum() / dof.sum()), LEAST_VARIANCE), 1.0)
        return unscaled._replace(scale=unscaled.mean_square * dof.sum() / unscaled.evened(data, squares, dof).sum())

    def evened(self, data: Summary, squares: Array, dof: Array) -> Array:
        tied = (varies(data.factor)[:, -1] == 0) & (data.rows > 1)
        return self.scale * np.where(tied, self.mean_square * dof, np.maximum(squares, LEAST_VARIANCE * dof))


def _search(
    data: Summary, basis: Basis, prior: Array, spread: Spread, noise: Noise
) -> tuple[Array, Spread, Noise, _Ties]:
    """The mean, the spread and the noise that some groups suggest."""
    rows, variances = basis.rows(data.factor), np.full(len(data), noise.variance)
    for _ in range(_MOST_ROUNDS):
        marginal = Marginal.of(rows, spread.root, variances)
        mean, root = mean_and_root(marginal.added_to(prior))
        leverage = marginal.rows[:, :, :-1] @ root
        of_mean = marginal.whitening.swapaxes(1, 2) @ leverage
        trace = marginal.trace() + variances * np.einsum("bij,bij->b", of_mean, of_mean)
        squares, dof = marginal.squares(mean), np.maximum(data.count - trace, 1e-6 * data.count)
        ties = _Ties.of(data, squares, dof)
        squares = ties.evened(data, squares, dof)

        spread, gain = spread.improved(marginal, mean, leverage, 2 / np.maximum(noise.dof + dof, 4.0))
        before, noise = variances, noise.improved(squares, dof)
        variances = noise.of_groups(squares, dof)
        if gain < _LEAST_GAIN and np.mean(np.log(variances / before) ** 2) < _LEAST_CHANGE**2:
            break
    return mean, spread, noise, ties


def _prior_of_mean(line: Posterior, basis: Basis, noise_sd: float) -> Array:
    """The population's mean has the prior that one line through all the rows has. See `Population.known`."""
    size, first = len(basis.matrix), int(basis.intercept)
    slopes = line.penalty.factor(line.tuning, None).triangle[0, :-1, :-1]
    rows = np.pad(slopes @ basis.matrix[first:] / noise_sd, [(0, 0), (0, 1)])
    return block_update(np.diag(np.append(np.full(size, 1 / _WIDEST), 0.0)), rows)


def _learn_target(
    store: SummaryStore, groups: Indices, now: float, line: Posterior, total: Summary, target: int
) -> Population:
    layout, tuning = line.penalty.layout, line.tuning
    basis = Basis.of(layout, total.factor[0], tuning.origins[0], layout.anchors)
    first, columns = int(layout.intercept), np.append(np.arange(layout.features), layout.features + target)
    families = np.append(np.full(first, NUMERIC), layout.families)

    def read(some: Indices) -> Summary:
        return aged(store.read(some)[:, FADED].selected(columns), store.forgetting, now)

    def slices() -> Iterator[tuple[Indices, Summary]]:
        return ((groups[some], read(groups[some])) for some in slices_of_stack(len(groups), len(columns)))

    variance = max(float(line.noise_sd[0] / basis.target_sd) ** 2, LEAST_VARIANCE)
    noise = Noise(variance, math.inf) if line.gaussian else Noise.usual(variance)
    known = _prior_of_mean(line, basis, math.sqrt(variance))
    sample = _sample(read, groups, basis)
    spread = Spread.starting(families, len(sample), variance / float(total.weight[0] / total.count[0]) / len(families))
    mean, spread, noise, ties = _search(read(sample), basis, known, spread, noise)

    variances, varied = np.zeros(groups[-1] + 1), 0
    for some, data in slices():
        varied += int(np.count_nonzero(varies(data.factor)[:, -1]))
        rows = basis.rows(data.factor)
        marginal = Marginal.of(rows, spread.root, np.full(len(some), noise.variance))
        dof = np.maximum(data.count - marginal.trace(), 0.0)
        variances[some] = noise.of_groups(ties.evened(data, marginal.squares(mean), dof), dof)
        known = Marginal.of(rows, spread.root, variances[some]).added_to(known)

    # Any one of a family's levels stands for a new one.
    examples = np.array([np.argmax(families == family) for family in range(1 + len(layout.categorical))])
    units = basis.matrix.diagonal()[examples]
    scales = np.array([tuning.family_scales[0], np.append(np.inf, tuning.scales[0, 1 - first + examples[1:]])])
    new_sds, common_sds = math.sqrt(variance) / (scales * units)
    usual_row = basis.rows(total.factor)[0, :, :-1] / math.sqrt(total.weight[0])
    sizes = varies(total.factor[0]) if layout.intercept else total.squares(centred=False)[0]
    return Population(
        basis=basis,
        known=known,
        spread=spread.root,
        noise=noise,
        variances=variances,
        groups=len(groups),
        count=float(total.count[0]),
        dof=min(noise.dof, len(groups) + 1.0),  # few groups tell little of the spread
        line_variance=float(np.sum((usual_row @ spread.root) ** 2)),
        mean_square=ties.mean_square,
        varied=varied,
        now=now,
        level_units=units,
        level_sds=np.array([new_sds, np.linalg.norm(spread.root[examples], axis=1)]),
        common_sds=common_sds,
        origins=tuning.origins[0],
        constants=np.where((layout.families == NUMERIC) & (sizes[:-1] == 0), total.mean[0, :-1], np.nan),
    )


@serial_blas
def learn(penalty: Penalty, store: SummaryStore) -> tuple[Population, ...]:
    """One for each target, or none while the rows are too few or too alike to give a target any scale."""
    groups, layout = np.flatnonzero(store.rows(slice(None))), penalty.layout
    if not len(groups):
        return ()
    now = float(store.clocks().max())

    def slice_total(some: slice) -> Summary:
        views = store.read(groups[some])
        if store.forgetting.timed:
            views[:, FADED] = aged(views[:, FADED], store.forgetting, now)
        return views.total()

    views = reduce(Summary.merged, map(slice_total, slices_of_stack(len(groups), layout.features + layout.targets)))
    data = views[:, FADED].per_target(layout.targets)
    tuning = evidence.tune(penalty, data, views[:, LIFETIME].per_target(layout.targets) if store.forgetting else data)
    lines = [_line(penalty, data, tuning, slice(target, target + 1)) for target in range(layout.targets)]
    if not (varies(data.factor)[:, -1].all() and all(line.noise_sd[0] < np.inf for line in lines)):
        return ()
    return tuple(_learn_target(store, groups, now, line, data[t : t + 1], t) for t, line in enumerate(lines))


def _line(penalty: Penalty, data: Summary, tuning: Tuning, one: slice) -> Posterior:
    """One line through all the rows, for one of the targets."""
    data, tuning = data[one], tuning.each(lambda values: values[one])
    factor = data.factor.merged(penalty.factor(tuning, data.factor))
    return Posterior(penalty, tuning, factor, data.rows, data.count, data.log_weight)
