"""The user's prior, laid over a keyed summary's columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamblr.inference.mixed.layout import FIXED, PLAIN, MixedLayout
from streamblr.inference.priors import Prior
from streamblr.linalg.arrays import Array, Mask


@dataclass(frozen=True, eq=False)
class StatedPrior:
    """A bar's variances are learned under any prior that does not name its terms."""

    prior: Prior
    means: Array  # (targets, 1 + numeric features)
    root: Array  # of the numeric coefficients' precision. It is zero under the automatic prior.
    noise_sd: Array  # (targets,), NaN unless stated
    # For each key, and each column that varies by its levels:
    level_means: list[Array]
    level_sds: list[Array]  # NaN where it is learned, and infinite where it is flat

    @classmethod
    def of(cls, prior: Prior, layout: MixedLayout) -> StatedPrior:
        means, root, noise_sd = prior.arrays(layout.numeric)
        level_means, level_sds = [], []
        for key in layout.keys:
            own_means, sds = np.zeros(len(key.own)), np.full(len(key.own), np.nan)
            for i, (term, bar) in enumerate(zip(key.terms, key.bars, strict=True)):
                if bar == FIXED or (bar == PLAIN and not prior.automatic) or prior.states_width_of(term):
                    own_means[i], inverse = prior.of_new(term, term, layout.numeric)
                    sds[i] = 1 / inverse if inverse else np.inf
            level_means.append(np.where(sds < np.inf, own_means, 0.0))
            level_sds.append(sds)
        return cls(prior, means, np.diag(root * (not prior.automatic)), noise_sd, level_means, level_sds)

    @property
    def flat(self) -> list[Mask]:
        return [sds == np.inf for sds in self.level_sds]

    @property
    def has_widths(self) -> bool:
        """Whether any coefficient has a stated prior that is not flat."""
        return bool(self.root.any()) or any(np.isfinite(sds).any() for sds in self.level_sds)

    def is_flat(self, coefficient: int) -> bool:
        return not self.root[coefficient, coefficient]
