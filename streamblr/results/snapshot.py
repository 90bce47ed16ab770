"""A model as it was at one moment. Later updates do not change it, and any number of threads may read it."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa

from streamblr.design.features import Features
from streamblr.design.labels import level_of
from streamblr.design.named_summary import Skipped
from streamblr.design.terms import Design
from streamblr.inference.abridged import Abridged
from streamblr.inference.population.population import Population
from streamblr.inference.posterior import Posterior
from streamblr.results.columns import coefficient_columns
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.summary import Summary


@dataclass(frozen=True, eq=False)
class Fit:
    """Groups that share their levels. The posterior's stack runs over the keys, and within each over the targets."""

    keys: list[str]
    features: Features
    posterior: Posterior
    summary: Summary | None = None  # of shape (groups, views), if it was asked for

    def members(self, group: int) -> slice:
        """One group's regressions in the stack."""
        targets = len(self.features.design.targets)
        return slice(group * targets, (group + 1) * targets)


@dataclass(frozen=True, eq=False)
class Snapshot:
    features: Features  # over the levels of all groups
    fits: list[Fit]
    newcomer: Fit | None  # answers for a key that was never seen, if the population or the prior can
    rows: int
    skipped: Skipped
    population: tuple[Population, ...]  # one for each target, if the groups are pooled

    @property
    def design(self) -> Design:
        return self.features.design

    def _key(self, text: str) -> str:
        return level_of(self.design.settings.by or "", text, self.features.apart)

    @cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        return {self._key(key): (f, g) for f, fit in enumerate(self.fits) for g, key in enumerate(fit.keys)}

    def place(self, key: str) -> tuple[int, int]:
        """The number of a key's fit and its group there, however it is spelled. The first is -1 for an unseen key."""
        return self._places.get(self._key(key), (-1, 0))

    def table(self, *, with_cov: bool = False) -> dict[str, pa.Array]:
        """The columns of a table with a row for each coefficient. Abridged posteriors go without `cov`."""
        with_cov = with_cov and not any(isinstance(fit.posterior, Abridged) for fit in self.fits)
        settings = self.design.settings
        stacks = [([None] if settings.by is None else fit.keys, fit.posterior) for fit in self.fits]
        return coefficient_columns(stacks, settings.target_names, with_cov=with_cov)

    def require_determined(self) -> Snapshot:
        """Among groups, one that is undetermined spoils no other, so only a model without groups is refused."""
        if self.design.settings.by is None:
            self.fits[0].posterior.require_determined()
        return self
