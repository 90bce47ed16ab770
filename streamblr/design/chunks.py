"""From a chunk of an Arrow table to a block of numbers, with its levels and groups."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from streamblr.design import buffers, future, kinds, values
from streamblr.design.bad_rows import NO_BAD_ROWS, BadChunkError, BadRows
from streamblr.design.columns import Kind
from streamblr.design.comparisons import TEXT, WALL
from streamblr.design.expressions import Factor
from streamblr.design.filtered_chunks import passing, texts_of
from streamblr.design.key_labels import KeyColumn, Labels, crossed, of_texts
from streamblr.design.keys import keys_of
from streamblr.design.labels import by_value
from streamblr.design.numeric import Chunk as Chunk
from streamblr.design.numeric import blank_codes, numeric_of
from streamblr.design.row_digest import NO_ROWS, RowDigest
from streamblr.design.settings import stated_missing
from streamblr.design.terms import MOST_DENSE_LEVELS, Design, Level, Levels, Term
from streamblr.linalg.arrays import LARGEST, UNUSABLE, Array, Indices, Mask, scratch, suspect, unusable
from streamblr.linalg.gram import Indicators
from streamblr.summaries.blocks import Block
from streamblr.summaries.pairs import distinct


@dataclass
class Encoded:
    """The usable rows of a chunk. The block lives in the thread's scratch memory, until its next chunk."""

    block: Block
    levels: Levels  # those that occur
    keys: list[str]  # the groups that occur
    groups: Indices | None
    kept: Indices | None  # the block's rows in the chunk, unless that is all of them
    skipped: int
    missing: dict[str, int]
    # In the keyed form, each key's codes and labels. The block then has no indicators, and has the keys' slopes.
    keyed: list[tuple[Indices, Labels]] | None = None
    filtered: int = 0
    digest: RowDigest = NO_ROWS  # where it was asked for
    bad: BadRows = NO_BAD_ROWS


class _Labelled(NamedTuple):
    codes: Indices
    labels: list[Any]


def compacted(
    codes: Indices, size: int, labels_of: Callable[[Indices], list[Any]], order: Any = list, overwrite: bool = False
) -> _Labelled:
    """Codes into the distinct labels that occur. Two codes may turn out to have one label."""
    if size > 4 * len(codes) + 1024:
        used, codes = np.unique(codes, return_inverse=True)
        slots, size = np.arange(len(used)), len(used)
    else:
        used = slots = np.flatnonzero(np.bincount(codes, minlength=size))
    found = labels_of(used)
    labels = order(dict.fromkeys(found))
    if labels == found and (len(slots) == 0 or slots[-1] == len(slots) - 1):
        return _Labelled(codes, labels)
    recode = np.zeros(size, np.intp)
    recode[slots] = list(map({label: i for i, label in enumerate(labels)}.__getitem__, found))
    return _Labelled(np.take(recode, codes, out=codes if overwrite else None, mode="clip"), labels)


def _sorted(labels: Iterable[str | None]) -> list[str | None]:
    """In the order of a term's levels, so that the codes need no second pass."""
    return sorted(labels, key=lambda label: (np.inf, "\U0010ffff") if label is None else by_value(label))


class _Inputs(dict[Any, Any]):
    """Each numeric column's row of the buffer, looked up when it is asked for."""

    def __init__(self, buffer: Array, slots: dict[str, slice]) -> None:
        self._buffer, self._slots = buffer, slots

    def __missing__(self, name: str) -> Array:
        return np.asarray(self._buffer[self._slots[name].start])


class _Encoder:
    def __init__(self, design: Design, chunk: Chunk, targets: bool, learning: bool, keyed: bool) -> None:
        self.design, self.chunk, self.learning = design, chunk, learning
        self.keyed = keyed or (learning and bool(design.settings.bars))
        self.rows = chunk.table.num_rows
        self.numeric = numeric_of(design, targets)
        self.columns = self.numeric.columns
        overridden = chunk.missing_values is not None
        self.missing_values = chunk.missing_values if overridden else design.settings.missing_values
        self.missing: dict[str, Mask] = {}
        self.kept: Indices | None = None
        self.numbers: dict[Any, Any] = {}
        self.categories: dict[str, _Labelled | KeyColumn] = {}  # by factor, for the rows that are kept
        self.labelled: dict[str, _Labelled | KeyColumn] = {}

    def _refuse(self, name: str, bad: Mask, problem: Callable[[int], str]) -> NoReturn:
        """`bad` marks some of the rows that are kept so far, and `problem` takes the place of one among those."""
        places = np.flatnonzero(bad).tolist()
        place_of = dict(zip(places if self.kept is None else self.kept[places].tolist(), places, strict=True))
        raise BadChunkError.at(
            place_of, lambda row: f"{self.chunk.source}, {self.chunk.locate(row)}: {name!r} {problem(place_of[row])}"
        )

    def _read(self) -> Array:
        buffer, self.missing = self.numeric.read(self.chunk, stated_missing(self.missing_values))
        if suspect(buffer[1:]):
            for name, slot in self.numeric.slots.items():
                if (bad := unusable(buffer[slot])) is not None:
                    self._sort_out(name, np.logical_or.reduce(bad), buffer[slot])
        for name in self.numeric.labelled:
            if self.learning and name in self.design.taken_for_text:
                self._require_no_fraction(name)
            found = self.labelled[name] = self._label(name, self.chunk.table.column(name))
            if isinstance(found, KeyColumn):
                self.missing |= {} if found.missing is None else {name: found.missing}
            elif None in found.labels:
                self.missing[name] = found.codes == found.labels.index(None)
        return buffer

    def _require_no_fraction(self, name: str) -> None:
        column = self.chunk.table.column(name)
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            numbers = buffers.floats(buffers.whole(column.cast(pa.float64()))).copy()
            blank_codes(numbers, column.type, stated_missing(self.missing_values).numbers)
            if (fractions := np.floor(numbers) < numbers).any():
                self._refuse(name, fractions, lambda row: kinds.not_a_level(f"{numbers[row]:g}"))

    def _require_before_limit(self, times: Array) -> None:
        if (ahead := times >= self.chunk.time_limit).any():
            self._refuse(str(self.design.settings.time), ahead, lambda row: future.problem(self.design, times[row]))

    def _sort_out(self, name: str, bad: Mask, out: Array) -> None:
        """NaN is missing, like null. Infinity is an error."""

        def problem(row: int) -> str:
            value = out[np.nanargmax(np.abs(out[:, row])), row]
            return f"is {value:g}, infinite or too large. Correct it or make it null."

        rows = np.flatnonzero(bad & ~self.missing[name] if name in self.missing else bad)
        if len(endless := rows[(np.abs(out[:, rows]) > LARGEST).any(axis=0)]):
            self._refuse(name, np.isin(np.arange(self.rows), endless), problem)
        self.missing[name] = self.missing[name] | bad if name in self.missing else bad

    def _label(self, name: str, column: pa.ChunkedArray) -> _Labelled | KeyColumn:
        """The chunk takes the keyed form as soon as a column has too many levels for the dense one."""
        mine = [any(factor.name == name for factor in term.categorical) for term in self.design.sparse]
        in_term, missing = any(mine), None
        if self.missing_values is not None and name in self.numeric.labelled:
            missing = stated_missing(self.missing_values)

        def labels_of(codes: Indices) -> list[str | None]:
            # An ID column is refused before its values become Python strings. Half might be in skipped rows.
            if self.learning and len(codes) > 2 * self.design.settings.max_coefficients:
                self.design.require_room([range(len(codes) * own) for own in mine], self.chunk.source)
            labels = coded.labels(codes)
            if missing is None:
                return labels
            return [None if label is None or values.is_missing_level(label, missing) else label for label in labels]

        try:
            if self.keyed:
                return KeyColumn.of(column, missing)
            coded = values.Coded(column)
            if in_term and self._outgrows(coded.codes, coded.size):
                return KeyColumn.of(coded, missing)
            return compacted(coded.codes, coded.size, labels_of, _sorted if in_term else list, True)
        except values.Unfit as error:
            if problems := values.unfit_levels(column):
                raise self.chunk.unfit(name, problems) from None
            if pa.types.is_dictionary(column.type):  # the value at fault may be that of no row
                return self._label(name, column.cast(column.type.value_type))
            raise error.of(name, self.chunk.source) from None

    def _outgrows(self, codes: Indices, size: int) -> bool:
        """Whether these codes alone call for the keyed form. The margin allows for null and for skipped rows."""
        most = 2 * MOST_DENSE_LEVELS
        return self.learning and size > most and not self.design.dense_because and len(distinct(codes, size)[0]) > most

    def _computed(self, factors: tuple[Factor, ...]) -> Array:
        with np.errstate(all="ignore"):
            product: Array = reduce(np.multiply, (factor.evaluate(self.numbers) for factor in factors))
        if (bad := unusable(product)) is not None:
            inputs = [name for factor in factors for name in factor.inputs if name in self.numeric.slots]

            def problem(row: int) -> str:
                given = ", ".join(f"{name} = {self.numbers[name][row]:g}" for name in inputs)
                return f"is {UNUSABLE} at {given}. Correct the row or change the formula."

            self._refuse(":".join(factor.name for factor in factors), bad, problem)
        return product

    def _categories(self, factor: Factor) -> _Labelled | KeyColumn:
        if factor.name not in self.categories:
            self.categories[factor.name] = self._kept_categories(factor)
        return self.categories[factor.name]

    def _kept_categories(self, factor: Factor) -> _Labelled | KeyColumn:
        if factor.column in self.labelled:
            if isinstance(found := self.labelled[factor.column], KeyColumn):
                return found if self.kept is None else KeyColumn(found.codes[self.kept], found.labels)
            if self.kept is None:
                return found
            codes, labels = found
            return compacted(codes[self.kept], len(labels), lambda used: [labels[i] for i in used.tolist()], list, True)
        if factor.column and self.columns[factor.column].kind is not Kind.NUMBER:
            column = self.chunk.table.column(factor.column)
            return self._label(factor.name, column if self.kept is None else column.take(buffers.from_numpy(self.kept)))
        return self._label(factor.name, pa.chunked_array([buffers.from_numpy(self._computed((factor,)))]))

    def _indicators(self, term: Term) -> tuple[Indicators, list[Level]] | None:
        """None if the term is too large for them."""
        codes, levels = None, list[Level]([()])
        for factor in term.categorical:
            if isinstance(found := self._categories(factor), KeyColumn):
                return None
            own, labels = found
            if codes is None:
                codes, levels = own, [(label,) for label in labels]
                continue
            if self._outgrows(codes := codes * len(labels) + own, len(levels) * len(labels)):
                return None

            def cells(used: Indices, levels: list[Level] = levels, labels: list[str] = labels) -> list[Level]:
                return [(*levels[cell // len(labels)], labels[cell % len(labels)]) for cell in used.tolist()]

            codes, levels = compacted(codes, len(levels) * len(labels), cells)
        assert codes is not None
        multiplier = self._computed(term.numeric).copy() if term.numeric else None
        return Indicators(codes, len(levels), multiplier), levels

    def _key(self, factors: tuple[Factor, ...]) -> tuple[Indices, Labels]:
        each = [self._categories(factor) for factor in factors]
        return crossed(
            [one.used() if isinstance(one, KeyColumn) else (one.codes, of_texts(one.labels)) for one in each]
        )

    def _keys(self, block: Block) -> list[tuple[Indices, Labels]]:
        """The slopes that are no features go into the block, before the targets."""
        design, keys = self.design, keys_of(self.design)
        found = [self._key(keys.factors(i)) for i in range(len(keys.terms))]
        if slopes := [self._computed(design.sparse[term].numeric) for term in keys.slopes]:
            features, targets = np.split(block.values, [1 + design.dense_width])
            block.values = np.vstack([features, *slopes, targets])
        return found

    def _digest(self, buffer: Array, dropped: Indices | None) -> RowDigest:
        kept = slice(None) if self.kept is None else self.kept
        levels = {name: (found.codes[kept], found.labels) for name, found in self.labelled.items()}
        return self.numeric.digester.digest(buffer, levels, dropped)

    def encode(self, digest: bool) -> Encoded:
        design, settings = self.design, self.design.settings
        buffer, slots, width = self._read(), self.numeric.slots, self.numeric.width
        gone = reduce(np.logical_or, self.missing.values()) if self.missing else None
        skipped = 0 if gone is None else int(np.count_nonzero(gone))
        missing = {name: int(np.count_nonzero(rows)) for name, rows in self.missing.items()}
        if settings.weight in slots and (idle := buffer[slots[settings.weight].start] <= 0).any():
            weights = buffer[slots[settings.weight].start]
            if (negative := (weights < 0) & (True if gone is None else ~gone)).any():
                self._refuse(settings.weight, negative, lambda _: "is negative. A weight must be 0 or more.")
            gone = idle if gone is None else gone | idle
        block = Block(buffer[: 1 + width])
        if gone is not None:
            special = any(
                [self.numeric.computed, design.sparse, settings.weight, settings.by, settings.time, settings.forgetting]
            )
            if self.learning and not special and 3 * skipped < self.rows:
                block.dropped = np.flatnonzero(gone)  # cheaper than moving all the other rows
            else:
                self.kept = np.flatnonzero(~gone)
                buffer = np.take(buffer, self.kept, 1, scratch("kept", len(buffer), len(self.kept)), "clip")
                block.values = buffer[: 1 + width]
        if not len(block):
            return Encoded(block, design.no_levels(), [], None, self.kept, skipped, missing)

        digested = self._digest(buffer, block.dropped) if digest else NO_ROWS
        self.numbers = _Inputs(buffer, slots)
        for name, row in self.numeric.walls.items():
            self.numbers[name, WALL] = buffer[row]
        for name in filter(self.columns.__contains__, design.compared_texts):
            texts = texts_of(self.chunk, name, self.missing_values)
            self.numbers[name, TEXT] = texts if self.kept is None else texts.at(self.kept)
        for row, factors in self.numeric.computed.items():
            buffer[row] = self._computed(factors)
        # Copies, since either may also be a feature, which is shifted in place.
        block.weights, block.times = (
            self.numbers[name].copy() if name in slots else None for name in (settings.weight, settings.time)
        )
        if self.chunk.time_limit < math.inf and block.times is not None:
            self._require_before_limit(block.times)
        found = [] if self.keyed else list(takewhile(bool, map(self._indicators, design.sparse)))
        sparse, levels = [one[0] for one in found if one], [one[1] for one in found if one]
        if len(found) < len(design.sparse) or (self.learning and design.needs_keys(list(map(len, levels)))):
            keyed = self._keys(block)
            return Encoded(block, design.no_levels(), [""], None, self.kept, skipped, missing, keyed, digest=digested)
        block.sparse = sparse
        if levels:
            if self.learning:
                design.require_room(levels, self.chunk.source)
            block.order = design.order(levels, width - design.dense_width)
        groups, keys = None, [""]
        if settings.by is not None:
            groups, keys = self._categories(Factor(settings.by))[:2]
        return Encoded(block, levels, keys, groups, self.kept, skipped, missing, digest=digested)


def encode(
    design: Design,
    chunk: Chunk,
    *,
    targets: bool = True,
    learning: bool = False,
    keyed: bool = False,
    digest: bool = False,
) -> Encoded:
    """Rows with a missing value are left out and counted. Without `targets`, only the features are read.

    With them, the rows that fail the model's filter are left out first, and nothing else in them is looked at.
    For `learning`, the limit on coefficients holds, the block may mark rows as dropped instead, and it is `keyed`
    wherever it needs to be. With `digest`, the usable rows are digested too. A bad row is an error, unless the chunk
    skips those.
    """
    bad, rest = chunk.bad, chunk
    good: Indices | None = None
    while True:  # each round leaves out all the rows that have one kind of fault in one column
        try:
            rows = _encode_passing(design, rest, targets, learning, keyed, digest)
            break
        except BadChunkError as error:
            if not chunk.skips_bad_rows:
                raise
            good = np.delete(np.arange(chunk.table.num_rows) if good is None else good, error.rows)
            bad, rest = bad.plus(error.found), chunk.taken(good)
    if good is not None:
        rows.kept = good if rows.kept is None else good[rows.kept]
    rows.bad = bad
    return rows


def _encode_passing(design: Design, chunk: Chunk, targets: bool, learning: bool, keyed: bool, digest: bool) -> Encoded:
    def encoded(some: Chunk) -> Encoded:
        if some.table.num_rows:
            return _Encoder(design, some, targets, learning, keyed).encode(digest)
        nothing = Block(np.empty((1 + numeric_of(design, targets).width, 0)))
        return Encoded(nothing, design.no_levels(), [], None, None, 0, {})

    if design.filter is None or not targets or chunk.is_filtered:
        return encoded(chunk)
    passed = passing(design.filter, chunk)
    try:
        rows = encoded(passed.chunk)
    except BadChunkError as error:
        error.rows = error.rows if passed.kept is None else passed.kept[error.rows].tolist()
        raise
    if passed.kept is not None:
        rows.kept = passed.kept if rows.kept is None else passed.kept[rows.kept]
    rows.filtered, rows.skipped = passed.filtered, rows.skipped + passed.undecided
    rows.missing = Counter(rows.missing) + Counter(passed.missing)
    return rows
