"""The batch formula for one target of a keyed model, by a route of its own: SciPy's sparse products and NumPy's QR.

Of the model it takes the statement of the prior. Each key's effects are root @ u, where u has a standard normal prior
or none.

Where levels explain nearly all of a column, eliminating them would cancel its digits. So the rows are taken less a
guess at what the largest key explains. That is a change of variables, under which any guess gives the same answer.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from streamblr.checks.level_sums import LevelColumns, LevelSums
from streamblr.checks.sparse_factor import SparseFactor, triangle_of, whitener_of
from streamblr.inference.mixed.solution import Solution
from streamblr.linalg.arrays import Array, Indices
from streamblr.summaries.level_blocks import ONES
from streamblr.summaries.summary import FADED


@dataclass
class KeyedSolution:
    """Coefficients run over the columns of Z, and then the intercept's place and the numeric features."""

    mean: Array
    variances: Array  # of those that were asked for, relative to the noise
    least_spreads: Array  # about the SD that each would have, relative to the noise, if all the others were known
    residual: float  # the root of the least misfit
    reach: float  # the norm of all that is subtracted to leave it
    condition: float  # how many times over an error in the sums could show in the results
    subtracted: float  # the root of what is taken from the misfit as a sum of squares, and not by QR


class KeyedBatch:
    """Raises LinAlgError where sums of products cannot tell the coefficients apart."""

    def __init__(self, solution: Solution, guess: LevelSums) -> None:
        problem = solution.problem
        self._solution, self._columns = solution, LevelColumns.of(problem.summary)
        self._origin, self._layout = problem.summary.origin, problem.layout.numeric
        sizes = [span.stop - span.start for span in self._columns.spans]
        key = int(np.argmax(sizes))
        self._largest, self._block = self._columns.spans[key], len(self._columns.owns[key])
        self._state_levels(guess)
        self._state_numeric()
        products, right = self._normal_equations(guess)
        whitener = whitener_of(products[self._largest, self._largest], self._block)
        self._guess = whitener.T @ (whitener @ right[self._largest])
        self._r = np.zeros((self._mix.shape[1],) * 2)

    def _state_levels(self, guess: LevelSums) -> None:
        """From u to the effects as users read them and as Z needs them, and the precisions of u."""
        problem, columns, roots, shifted, precisions = self._solution.problem, self._columns, [], [], []
        each = zip(self._solution.tuning.roots, columns.owns, columns.levels, problem.stated.flat, strict=True)
        for root, own, levels, flat in each:
            root, shift = root.copy(), np.eye(len(own))
            if own[0] == ONES:
                shift[0] += self._origin[own]
                if flat[0]:  # a flat prior is flat in any basis, so flat slopes may turn about the origin
                    root[0, flat] -= self._origin[own][flat]
            roots.append(sparse.kron(sparse.eye_array(levels), root))
            shifted.append(sparse.kron(sparse.eye_array(levels), shift @ root))
            precisions.append(np.tile(np.where(flat, 0.0, 1.0), levels))
        self._root, self._shifted_root = sparse.block_diag(roots, "csr"), sparse.block_diag(shifted, "csr")
        self._precisions = np.concatenate(precisions)
        # Flat effects and a flat coefficient of one column can trade any amount. Holding one level near zero picks a
        # solution, and taking the effects about their average then removes every trace of that choice.
        squares = guess.among.diagonal()
        for key, column in problem.pinned:
            places = columns.places(key, np.arange(columns.levels[key]))[:, column]
            self._precisions[places[squares[places].argmax()]] = squares[places].max()

    def _state_numeric(self) -> None:
        """From V to the numeric columns and the target, and from their unknowns to the coefficients."""
        problem, layout, origin = self._solution.problem, self._layout, self._origin
        root, size = self._solution.tuning.numeric_root, 1 + layout.features
        raw = np.eye(len(origin))
        raw[ONES] += origin
        # Columns are taken about their origin, except in so far as a prior holds the intercept in its place.
        weight = float(problem.summary.total.weight[FADED])
        shift = origin * (layout.intercept * weight / (weight + root[0, 0] ** 2))
        about, target = raw - np.outer(np.eye(len(origin))[ONES], shift), len(origin) - layout.targets + problem.target
        self._mix = about[:, [*np.arange(size)[layout.shown], target]]
        for own, means in zip(self._columns.owns, problem.stated.level_means, strict=True):
            self._mix[:, -1] -= raw[:, own] @ means
        self._to_raw, self._offset = np.eye(size), np.zeros(size)
        self._to_raw[0] -= shift[:size]
        self._to_raw, self._offset[0] = self._to_raw[:, layout.shown], shift[target]
        self._prior_rows = root @ np.column_stack([self._to_raw, problem.stated.means[problem.target] - self._offset])

    def _normal_equations(self, sums: LevelSums) -> tuple[sparse.csr_array, Array]:
        """Their rows for u: against u, and against the numeric columns and the target."""
        root = self._shifted_root
        products = root.T @ sums.among @ root + sparse.diags_array(self._precisions)
        return products.tocsr(), root.T @ (sums.with_values @ self._mix)

    def add(self, levels: sparse.csr_array, values: Array) -> None:
        """Rows of Z and V, each multiplied by the root of its weight."""
        explained = (levels @ self._shifted_root)[:, self._largest] @ self._guess
        self._r = triangle_of(self._r, values @ self._mix - explained)

    def _centring(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The averages of the effects that are read as differences, and what each adds to every coefficient."""
        columns, centred = self._columns, self._solution.centred
        averages, moves = np.zeros((2, len(centred), columns.count + len(self._offset)))
        for i, (key, own) in enumerate(centred):
            places = columns.places(key, np.arange(columns.levels[key]))[:, own]
            averages[i, places], moves[i, places] = 1 / len(places), -1.0
            moves[i, columns.count + columns.owns[key][own]] = 1.0
        return sparse.csr_array(averages), sparse.csr_array(moves.T)

    def solve(self, sums: LevelSums, wanted: Indices, value_norms: Array) -> KeyedSolution:
        """With the variances of the `wanted` coefficients. `value_norms` are those of V's columns about zero."""
        r = triangle_of(self._r, np.sqrt(self._precisions[self._largest, None]) * self._guess, self._prior_rows)
        factor = SparseFactor(*self._normal_equations(sums), self._largest, self._block, self._guess, r)
        to_coefficients = sparse.block_diag([self._root, sparse.csr_array(self._to_raw)], "csr")
        averages, moves = self._centring()
        mean = to_coefficients @ factor.mean()
        each = zip(self._solution.problem.stated.level_means, self._columns.levels, strict=True)
        mean += moves @ (averages @ mean) + np.concatenate([*(np.tile(*pair) for pair in each), self._offset])
        covariance = factor.covariance(sparse.vstack([to_coefficients[wanted], averages @ to_coefficients], "csr"))
        centring = np.hstack([np.eye(len(wanted)), moves[wanted].toarray()])
        variances = np.einsum("ij,ij->i", centring @ covariance, centring)
        least_spreads = np.sqrt(to_coefficients.power(2) @ (1 / factor.squares))
        sizes = np.maximum(variances, least_spreads[wanted] ** 2)
        lost_in_centring = np.max(covariance.diagonal()[: len(wanted)] / np.where(sizes > 0, sizes, np.inf))
        norms = value_norms[: len(self._offset)]
        condition = np.linalg.norm(norms[self._layout.shown] @ np.abs(factor.numeric_root)) + factor.condition
        target = self._solution.problem.target - self._layout.targets
        reach = value_norms[target] + value_norms @ np.abs(self._mix[:, -1]) + norms @ np.abs(mean[-len(norms) :])
        return KeyedSolution(
            mean, variances, least_spreads, factor.residual, reach, condition + lost_in_centring, factor.subtracted
        )
