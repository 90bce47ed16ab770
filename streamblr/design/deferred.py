"""A chunk's rows, kept as they are because their groups' summaries would be far larger."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamblr.design.chunks import Encoded
from streamblr.design.terms import Design, Levels
from streamblr.linalg.arrays import Indices
from streamblr.linalg.thresholds import slices_of_stack
from streamblr.summaries.blocks import Block, summarise
from streamblr.summaries.summary import Summary


@dataclass(frozen=True, eq=False)
class DeferredRows:
    design: Design
    source: str
    keys: list[str]
    levels: Levels
    block: Block  # in the order of the keys, without the spare row of its values
    sizes: Indices  # each key's rows

    @classmethod
    def of(cls, design: Design, rows: Encoded, source: str) -> DeferredRows:
        assert rows.groups is not None
        order = np.argsort(rows.groups.astype(np.min_scalar_type(len(rows.keys))), kind="stable")
        block = replace(rows.block, values=rows.block.values[1:]).take(order)
        block.sparse = [replace(term, codes=term.codes.astype(np.min_scalar_type(term.size))) for term in block.sparse]
        return cls(design, source, rows.keys, rows.levels, block, np.bincount(rows.groups))

    def __len__(self) -> int:
        return len(self.block)

    @property
    def nbytes(self) -> int:
        return self.block.values.nbytes + sum(term.codes.nbytes for term in self.block.sparse)

    def summaries(self) -> Iterator[tuple[list[str], Summary]]:
        """A slice of the keys at a time."""
        starts = np.append(0, np.cumsum(self.sizes))
        for some in slices_of_stack(len(self.keys), self.block.width):
            block, sizes = self.block.take(np.arange(starts[some.start], starts[some.stop])), self.sizes[some]
            block.values = np.pad(block.values, [(1, 0), (0, 0)])
            block.sparse = [replace(term, codes=term.codes.astype(np.intp)) for term in block.sparse]
            groups = np.repeat(np.arange(len(sizes)), sizes)
            yield self.keys[some], summarise(block, self.design.settings.forgetting, groups, len(sizes))
