"""A key's levels once their spellings are tied together: their names, their order, and the way to find one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamblr.design import key_labels
from streamblr.design.key_labels import BETWEEN_LABELS, INTEGER, Labels
from streamblr.design.keyed_rows import KeyedRows
from streamblr.design.keys import keys_of
from streamblr.design.labels import Apart, level_of
from streamblr.design.terms import Design, Level, Term
from streamblr.design.text_index import TextIndex
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.linalg.arrays import Indices
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.keyed import KeyedSummary


@dataclass(frozen=True, eq=False)
class Directory:
    factors: list[str]
    apart: Apart
    shared: Labels  # what all the spellings of each level have in common
    names: Labels

    @classmethod
    def of(cls, factors: list[str], labels: Labels, apart: Apart) -> tuple[Directory, Indices | None]:
        """And each label's level, unless they are all different ones."""
        each = [key_labels.resolved(*pair, apart) for pair in zip(factors, labels, strict=True)]
        shared, names = tuple(shared for shared, _ in each), tuple(names for _, names in each)
        if any(a is not b for a, b in zip(shared, labels, strict=True)):
            codes, tied = key_labels.encoded(shared)
            if len(tied[0]) < len(codes):
                any_label = np.empty(len(tied[0]), np.intp)
                any_label[codes] = np.arange(len(codes))
                return cls(factors, apart, tied, tuple(key_labels.taken(own, any_label) for own in names)), codes
        return cls(factors, apart, shared, names), None

    @classmethod
    def empty(cls, factors: list[str], apart: Apart) -> Directory:
        labels = (key_labels.of_texts([]),) * len(factors)
        return cls(factors, apart, labels, labels)

    def __iter__(self) -> Iterator[Level]:
        return map(self.name, range(len(self)))

    @cached_property
    def is_respelled(self) -> bool:
        """Whether any level's name may differ from what its spellings have in common."""
        return any(a is not b for a, b in zip(self.shared, self.names, strict=True))

    @cached_property
    def size(self) -> int:
        return len(self.names[0])

    def __len__(self) -> int:
        return self.size

    @cached_property
    def order(self) -> Indices:
        return key_labels.in_order(self.names)

    @cached_property
    def _in_order(self) -> Labels:
        return tuple(key_labels.taken(column, self.order) for column in self.names)

    def level_names(self) -> pa.Array:
        """In order, such as `12` or `Oslo:2020`."""
        return key_labels.joined([piece for column in self._in_order for piece in (":", column)][1:])

    def coefficient_names(self, term: Term) -> pa.Array:
        """In order, such as `store=12:price`."""
        columns, pieces = iter(self._in_order), list[str | pa.Array]()
        for factor in term.factors:
            name = f":{factor.name}" if pieces else factor.name
            pieces += [f"{name}=", next(columns)] if factor in term.categorical else [name]
        return key_labels.joined(pieces)

    def name(self, code: int) -> Level:
        return tuple([str(column[code].as_py()) for column in self.names])

    def identify(self, level: Level) -> Level:
        return tuple([level_of(factor, text, self.apart) for factor, text in zip(self.factors, level, strict=True)])

    @cached_property
    def _numbers(self) -> Indices | None:
        """A key of integers is searched in its sorted array, and needs no table."""
        is_integers = len(self.names) == 1 and self.names[0].type == INTEGER
        return key_labels.integers(self._in_order[0]) if is_integers else None

    @cached_property
    def _index(self) -> TextIndex:
        return TextIndex(key_labels.as_bytes(self.shared))

    @cached_property
    def _label_indices(self) -> list[TextIndex]:
        """For each factor of a key that has several."""
        return [TextIndex(key_labels.as_bytes((column.unique(),))) for column in self.shared]

    def prepare(self) -> None:
        """Build now whatever the first search would."""
        self.code(("",) * len(self.factors))
        self.has_label(0, "")

    def code(self, shared: Level) -> int:
        """Of a level as `identify` gives it."""
        if (numbers := self._numbers) is None:
            return self._index.find(BETWEEN_LABELS.join(map(str.encode, shared)))
        try:
            place = bisect_left(numbers.data, int(shared[0]))  # `searchsorted` would let go of the GIL
            return int(self.order[place]) if str(numbers.item(place)) == shared[0] else UNSEEN
        except (ValueError, IndexError):
            return UNSEEN

    def codes(self, labels: Labels) -> Indices:
        """Of levels as a source spelled them."""
        if (numbers := self._numbers) is not None and labels[0].type == INTEGER:
            wanted = key_labels.integers(labels[0])
            places = np.minimum(numbers.searchsorted(wanted), len(numbers) - 1)
            return np.where(numbers[places] == wanted, self.order[places], UNSEEN)
        each = zip(self.factors, labels, strict=True)
        shared = tuple(key_labels.resolved(*pair, self.apart)[0] for pair in each)
        return self._index.find_all(key_labels.as_bytes(shared))

    def has_label(self, factor: int, shared: str) -> bool:
        """Whether any level has this one for one of its factors."""
        if len(self.factors) == 1:
            return self.code((shared,)) != UNSEEN
        return self._label_indices[factor].find(shared.encode()) != UNSEEN


def tied(design: Design, parts: Sequence[KeyedRows], apart: Apart) -> tuple[KeyedSummary, list[Directory]]:
    """The summary of all the parts' rows, with one level for all its spellings."""
    rows, keys = KeyedRows.merged(design, parts), keys_of(design)
    found = [Directory.of([f.name for f in keys.factors(i)], own, apart) for i, own in enumerate(rows.labels)]
    directories = [directory for directory, _ in found]
    if all(codes is None for _, codes in found):
        return rows.summary, directories
    recoded = [[np.arange(len(directory)) if codes is None else codes] for directory, codes in found]
    sizes = list(map(len, directories))
    return KeyedSummary.merged([rows.summary], design.settings.forgetting, recoded, sizes), directories
