"""A scikit-learn regressor over SequentialPosterior."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from streamblr import DataError, SequentialPosterior, Stated

Array = NDArray[np.float64]
_BLOCK_VALUES = 1_000_000


def _dense_blocks(X: Any) -> Iterator[tuple[slice, Array]]:
    """A sparse matrix is only ever dense a block at a time."""
    if not sparse.issparse(X):
        yield slice(None), X
        return
    step = max(_BLOCK_VALUES // X.shape[1], X.shape[1])
    for start in range(0, X.shape[0], step):
        yield slice(start, start + step), X[start : start + step].toarray()


class BayesianRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Exact Bayesian linear regression. Any run of `partial_fit` calls gives what one `fit` would.

    The arguments are those of `streamblr.SequentialPosterior`, with `fit_intercept` for its `intercept`, and
    `half_life` in rows. `sample_weight` holds precision weights: a row of weight 2 has half the noise variance.
    After fitting, `posterior_` is the SequentialPosterior, for covariances, intervals, draws and checkpoints.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        prior_mean: Stated = None,
        prior_precision: Stated = None,
        prior_cov: Stated = None,
        ridge: Stated = None,
        noise_precision: Stated = None,
        ard: bool = False,
        half_life: float | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.prior_mean = prior_mean
        self.prior_precision = prior_precision
        self.prior_cov = prior_cov
        self.ridge = ridge
        self.noise_precision = noise_precision
        self.ard = ard
        self.half_life = half_life

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Start from the prior, and learn from `X` of shape (rows, features) and `y` of (rows,) or (rows, targets)."""
        if self.__sklearn_is_fitted__():
            del self.posterior_
        if not self.partial_fit(X, y, sample_weight).posterior_.n_rows:
            del self.posterior_
            raise DataError("Every sample weight is zero, so there is nothing to fit.")
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from more rows. Bad input changes nothing."""
        first = not self.__sklearn_is_fitted__()
        X, y = validate_data(self, X, y, reset=first, accept_sparse="csr", multi_output=True, y_numeric=True)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        if weights is not None:
            if weights.shape not in ((), y.shape[:1]):
                raise DataError(f"sample_weight must have the shape {y.shape[:1]}, not {weights.shape}.")
            weights = np.broadcast_to(weights, y.shape[:1])
        if first:
            options = self.get_params()
            options |= {"intercept": options.pop("fit_intercept"), "n_targets": y.shape[1] if y.ndim > 1 else 1}
            posterior = SequentialPosterior(X.shape[1], **options)
            self._target_shape = y.shape[1:]
        else:
            # A later block may be refused, and then the earlier ones must not count.
            posterior = copy.copy(self.posterior_) if sparse.issparse(X) else self.posterior_
        for rows, block in _dense_blocks(X):
            posterior.update_batch(block, y[rows], None if weights is None else weights[rows])
        self.posterior_: SequentialPosterior = posterior
        return self

    def _coefficients(self) -> Array:
        """(1 + features,) or (targets, 1 + features), with 0 for an intercept that the model lacks."""
        check_is_fitted(self)
        mean = self.posterior_.mean.T.reshape(*self._target_shape, -1)
        return mean if self.posterior_.names[0] == "intercept" else np.insert(mean, 0, 0.0, axis=-1)

    @property
    def coef_(self) -> Array:
        """The slopes' posterior mean, solved for on reading so that `partial_fit` need not."""
        return self._coefficients()[..., 1:]

    @property
    def intercept_(self) -> Any:
        return self._coefficients().T[0]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, with `return_std`, the standard error for a new observation of weight 1."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr")
        mean = X @ self.coef_.T + self.intercept_
        if not return_std:
            return mean
        se = np.concatenate([self.posterior_.predict(block).se for _, block in _dense_blocks(X)])
        return mean, se.reshape(mean.shape)
