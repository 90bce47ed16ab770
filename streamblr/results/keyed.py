"""A model in the keyed form, as it was at one moment. Any number of threads may read it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.directory import Directory
from streamblr.design.key_labels import TEXT
from streamblr.design.keys import Keys
from streamblr.design.named_summary import Skipped
from streamblr.design.terms import Design, Term
from streamblr.inference.mixed.layout import NUMERIC_PART
from streamblr.inference.mixed.posterior import MixedPosterior
from streamblr.inference.mixed.solution import Solution
from streamblr.linalg.arrays import Array, Indices, times
from streamblr.results.snapshot import Snapshot
from streamblr.runtime.blas import serial_blas
from streamblr.summaries.keyed import KeyedSummary


def names_of(keys: Keys, directories: list[Directory]) -> pa.Array:
    """Of the coefficients, with the intercept's place."""
    numeric = buffers.strings(keys.layout.numeric.names).cast(TEXT)
    parts = [
        numeric[own : own + 1] if key == NUMERIC_PART else directories[key].coefficient_names(keys.term(key, own))
        for key, own in keys.layout.order
    ]
    return pa.concat_arrays(parts)


def _name_list(keys: Keys, directories: list[Directory]) -> list[str]:
    return list(names_of(keys, directories).to_pylist())


@dataclass(frozen=True, eq=False)
class KeyedFit:
    keys: Keys
    directories: list[Directory]
    posterior: MixedPosterior

    @classmethod
    def of(
        cls,
        keys: Keys,
        summary: KeyedSummary,
        directories: list[Directory],
        solutions: list[Solution],
        failure: str | None,
    ) -> KeyedFit:
        def orders() -> list[Indices]:
            return [directory.order for directory in directories]

        naming = partial(_name_list, keys, directories)
        return cls(keys, directories, MixedPosterior(summary, keys.layout, solutions, failure, orders, naming))

    def spans(self) -> list[tuple[Term, int, int, slice]]:
        """Each categorical term, its key, its place among that key's columns, and its coefficients."""
        found, start = [], 0
        for key, own in self.keys.layout.order:
            size = 1 if key == NUMERIC_PART else len(self.directories[key])
            if key != NUMERIC_PART:
                found.append((self.keys.term(key, own), key, own, slice(start, start + size)))
            start += size
        return found


@dataclass(frozen=True, eq=False)
class KeyedSnapshot:
    design: Design
    fit: KeyedFit
    rows: int
    skipped: Skipped
    names: pa.Array | None = None  # what `names_of` gives, if it is at hand

    def require_determined(self) -> KeyedSnapshot:
        self.fit.posterior.require_determined()
        return self

    def table(self, *, with_cov: bool = False) -> dict[str, pa.Array]:
        """The columns of a table with a row for each coefficient. Sigma_N comes as its diagonal blocks."""
        posterior, shown = self.fit.posterior, self.fit.keys.layout.numeric.shown
        names = (names_of(self.fit.keys, self.fit.directories) if self.names is None else self.names)[shown]
        targets = self.design.settings.target_names
        target = np.repeat(np.arange(len(targets), dtype=np.int16), len(names))
        columns = {
            "group": pa.nulls(len(target), pa.string()),
            "target": buffers.strings(targets).take(buffers.from_numpy(target)),
            "name": pa.concat_arrays([names] * len(targets)) if len(targets) > 1 else names,
            "mean": buffers.from_numpy(posterior.mean[:, shown].ravel()),
            "se": buffers.from_numpy(posterior.se[:, shown].ravel()),
            "rows": buffers.from_numpy(np.full(len(target), self.rows)),
        }
        for name in "noise_sd", "dof", "log_evidence":
            columns[name] = buffers.from_numpy(np.repeat(getattr(posterior, name), len(names)))
        if with_cov and posterior.failure is None:
            columns["cov_block"] = self._blocks()
        return columns

    @serial_blas
    def _blocks(self) -> pa.Array:
        """Each coefficient's row of its block: the numeric coefficients, or the effects of its own level."""
        posterior, layout = self.fit.posterior, self.fit.keys.layout
        values, lengths = list[Array](), [np.zeros(1, np.int64)]
        for solution, noise_sd in zip(posterior.solutions, posterior.noise_sd, strict=True):
            numeric, keys = solution.blocks
            for key, own in layout.order[layout.numeric.shown]:
                if key == NUMERIC_PART:
                    rows = numeric[None, own, layout.numeric.shown]
                else:
                    columns = [column for other, column in layout.order if other == key]
                    rows = keys[key][own, columns].take(posterior.orders[key], axis=1).T
                values.append(times(np.asarray(noise_sd**2), rows).ravel())
                lengths.append(np.full(len(rows), rows.shape[1]))
        offsets = buffers.from_numpy(np.cumsum(np.concatenate(lengths)))
        return pa.LargeListArray.from_arrays(offsets, buffers.from_numpy(np.concatenate(values)))


AnySnapshot = Snapshot | KeyedSnapshot
