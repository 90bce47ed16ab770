"""What it means that files have rows in common: a copy, an edit, or chance. Each question reads them in flat memory."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.chunks import Chunk, encode
from streamblr.design.columns import Column, Kind, Unfit, matches
from streamblr.design.key_labels import KeyColumn
from streamblr.design.missing import MissingValues
from streamblr.design.numeric import blank_codes, read_column
from streamblr.design.row_digest import NO_ROWS, Digester, Hashes, RowDigest, level_hashes, mix
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.table import Table, TypedTable
from streamblr.io.tail import Tail
from streamblr.linalg.arrays import Array, Indices

OpenFile = Callable[[File], Table]

_LEAST_CHANCE = 1e-9
# Each different row but the commonest divides the chance by e or more, so this many settle the question.
_SURELY_DISTINCTIVE = 32
_SAMPLE_ROWS = 2_048
_CHUNK_CELLS = 1 << 19
# Rows are told apart by all but this many bits of each number, which a conversion may have changed.
_UNSURE_BITS = 20
_FORMAT_SUFFIXES = re.compile(
    r"(?i)(\.(parquet|parq|pq|arrows?|feather|ipc|csv|tsv|txt|jsonl?|ndjson|gz|bz2|zst|lz4|xz|snappy))+$"
)


def could_be_chance(design: Design, files: Collection[File], open_file: OpenFile) -> bool:
    """Whether the used rows of these files are so few and coarse that another batch could hold the same ones.

    The chance is that of getting these rows again by drawing as many at random from among them, divided by ten for
    each different digit after the first in every value that occurs only once in its column. Above 1e-9, it could be.
    The features may be a fixed grid, such as the hours of a day, so the targets in their order must pass too.
    """

    def rows_of(columns: Mapping[str, Column]) -> Iterator[_Rows]:
        return (rows for file in files for rows in _used_rows(design, open_file(file), columns))

    targets = {name: design.columns[name] for target in design.targets for name in target.inputs}
    return _are_coarse(rows_of(design.modelled)) or _are_coarse(rows_of(targets), in_order=True)


def are_twins(design: Design, a: File, b: File, open_file: OpenFile) -> bool:
    """Whether two files whose digests agree are one table, stored twice.

    Every other column that both have must agree too, in the rows that are used. If all that they share could be
    chance, their paths must differ only in the suffixes of formats, as `a.csv.gz` and `a.parquet` do.
    """
    others = _other_columns(design, open_file(a), open_file(b))
    narrow = _stored_as_float32(open_file(a)) | _stored_as_float32(open_file(b))

    def rows_of(file: File, some: Mapping[str, Column]) -> Iterator[_Rows]:
        return _used_rows(design, open_file(file), {**design.modelled, **some}, narrow)

    def digests(some: Mapping[str, Column]) -> list[RowDigest]:
        return [reduce(RowDigest.plus, (rows.digest(some) for rows in rows_of(file, some)), NO_ROWS) for file in (a, b)]

    def is_readable(name: str) -> bool:
        with suppress(DataError):
            return bool(digests({name: others[name]}))
        return False

    try:
        mine, theirs = digests(others)
    except DataError:  # a column that the model never reads may hold anything
        others = {name: others[name] for name in filter(is_readable, others)}
        mine, theirs = digests(others)
    are_named_alike = _FORMAT_SUFFIXES.sub("", a.path) == _FORMAT_SUFFIXES.sub("", b.path)
    return mine.agrees(theirs) and (are_named_alike or not _are_coarse(rows_of(a, others)))


def share_rows(design: Design, a: File, b: File, open_file: OpenFile) -> bool:
    """Whether one file is evidently an edit of the other.

    A quarter of one file's different rows must occur equally often in the other, and be too distinctive for chance.
    Rows that repeat within a file also turn up in its neighbours, so the more do, the larger the share must be, up to
    two thirds. Unrelated files reach 1/e at most. The sample misses a file under a hundredth of the other's size.
    """
    samples = _Sample(), _Sample()
    for sample, file in zip(samples, (a, b), strict=True):
        for rows in _used_rows(design, open_file(file), design.modelled):
            sample.add(rows)
    limit = min(sample.limit for sample in samples)
    mine, theirs = ({key: row for key, row in sample.rows.items() if key <= limit} for sample in samples)
    if not (common := [row for key, row in mine.items() if key in theirs and theirs[key].times == row.times]):
        return False
    repeated = max(sum(row.times > 1 for row in rows.values()) / len(rows) for rows in (mine, theirs))
    needed = min(1 / 4 + 2 * repeated, 2 / 3) * min(len(mine), len(theirs))
    return len(common) >= needed and not _is_likely(common)


@dataclass
class _Row:
    """A row's values, and how often it occurs. Of a time only the seconds are here, since many batches share a date."""

    numbers: Array
    labels: list[str]
    times: int = 0


class _Rows(NamedTuple):
    """Some rows by column. A missing number is NaN, and a missing label is empty."""

    columns: Mapping[str, Column]
    slots: dict[str, slice]
    numbers: Array  # (numeric columns, rows)
    levels: dict[str, tuple[Indices, pa.Array]]

    def hashes(self) -> Hashes:
        hashes = np.zeros(self.numbers.shape[1], np.uint64)
        for column in self.numbers.view(np.uint64):
            hashes = mix(hashes + ((column + (1 << _UNSURE_BITS - 1)) >> _UNSURE_BITS) + 1)
        for name, (codes, labels) in self.levels.items():
            hashes += level_hashes(name, labels)[codes]
        return mix(hashes)

    def row(self, place: int) -> _Row:
        numbers = self.numbers[:, place].copy()
        for name, slot in self.slots.items():
            if self.columns[name].kind is Kind.TIME:
                numbers[slot] = np.round(numbers[slot] % 60, 6)
        return _Row(numbers, [str(labels[codes[place]].as_py()) for codes, labels in self.levels.values()])

    def digest(self, exact: Collection[str]) -> RowDigest:
        """The `exact` columns may be long IDs or times, so their whole parts count with no tolerance."""
        levels = dict(self.levels)
        for name in self.slots.keys() & exact:
            # The offset keeps the step away from round numbers, which a conversion may cross.
            wholes = np.floor(self.numbers[self.slots[name].start] + 1 / math.pi)
            levels[name] = np.arange(len(wholes)), buffers.from_numpy(wholes.view(np.int64))
        return Digester(self.slots).digest(self.numbers, levels)


class _Sample:
    """The different rows with the smallest hashes, so that two files' samples are of the same rows in any order."""

    def __init__(self) -> None:
        self.rows: dict[int, _Row] = {}
        self.limit = 2**64 - 1

    def add(self, rows: _Rows) -> None:
        found = np.unique(rows.hashes(), return_index=True, return_counts=True)
        keys, places, counts = (part[:_SAMPLE_ROWS].tolist() for part in found)
        if len(every := sorted({*self.rows, *keys})) >= _SAMPLE_ROWS:
            self.limit = every[_SAMPLE_ROWS - 1]
            self.rows = {key: row for key, row in self.rows.items() if key <= self.limit}
        for key, place, count in zip(keys, places, counts, strict=True):
            if key <= self.limit:
                if key not in self.rows:
                    self.rows[key] = rows.row(place)
                self.rows[key].times += count


def _are_coarse(pieces: Iterable[_Rows], *, in_order: bool = False) -> bool:
    sample = _Sample()
    for rows in pieces:
        sample.add(rows)
        if len(sample.rows) >= _SURELY_DISTINCTIVE:
            break
    return _is_likely(sample.rows.values(), in_order=in_order)


def _is_likely(rows: Collection[_Row], *, in_order: bool = False) -> bool:
    """The rule of `could_be_chance`. No distribution gives these counts a higher probability than their own."""
    if len(rows) >= _SURELY_DISTINCTIVE:
        return False
    total = sum(row.times for row in rows)
    log_chance = sum(row.times * math.log(row.times / total) for row in rows)
    if not in_order:
        log_chance += math.lgamma(total + 1) - sum(math.lgamma(row.times + 1) for row in rows)
    values: Counter[tuple[int, str]] = Counter()
    for row in rows:
        texts = [f"{number:.14e}".partition("e")[0] for number in row.numbers] + row.labels
        values.update(dict.fromkeys(enumerate(texts), row.times))
    digits = (set(re.sub(r"\D", "", text).strip("0")) for (_, text), times in values.items() if times == 1)
    log_chance -= math.log(10) * sum(len(own) - 1 for own in digits if own)
    return log_chance > math.log(_LEAST_CHANCE)


def _other_columns(design: Design, a: Table, b: Table) -> dict[str, Column]:
    """The columns outside the model that both tables have, with values of one kind."""
    found = {}
    for name in a.features():
        if name and matches(name, b.features()) and not matches(name, list(design.modelled)):
            with suppress(DataError):
                mine, theirs = (table.describe([name])[name] for table in (a, b))
                if mine and theirs and (mine.kind, mine.width) == (theirs.kind, theirs.width):
                    found[name] = Column(mine.kind, mine.width)
    return found


def _stored_as_float32(table: Table) -> set[str]:
    """As text, such a column has only the digits that tell float32 values apart."""
    return (
        {field.name for field in table.schema if field.type == pa.float32()} if isinstance(table, TypedTable) else set()
    )


def _used_rows(
    design: Design, table: Table, columns: Mapping[str, Column], narrow: Collection[str] = ()
) -> Iterator[_Rows]:
    """These columns of the rows that the model would use. The `narrow` ones are rounded to float32."""
    wanted, slots, height = {**columns, **design.columns}, {}, 0
    columns = {name: wanted[name] for name in columns}
    for name, column in columns.items():
        if column.kind is not Kind.CATEGORY:
            slots[name] = slice(height, height := height + (column.width or 1))
    missing = MissingValues(table.missing_values)
    for unit in table.units(wanted, max(1, _CHUNK_CELLS // (height + len(wanted)))):
        for chunk in () if unit.tail is Tail.CUT else unit.chunks():
            used = _used_places(design, chunk)
            if not len(used):
                continue
            numbers, levels = np.empty((height, chunk.table.num_rows)), {}
            for name, column in columns.items():
                if name in slots:
                    _read_numbers(chunk, name, column, missing, name in narrow, numbers[slots[name]])
                else:
                    codes, labels = _levels(chunk, name, None if name in design.modelled else missing)
                    levels[name] = codes[used], labels
            yield _Rows(columns, slots, numbers.take(used, axis=1), levels)


def _used_places(design: Design, chunk: Chunk) -> Indices:
    kept = encode(design, chunk, keyed=design.settings.by is None and bool(design.sparse)).kept
    return np.arange(chunk.table.num_rows) if kept is None else kept


@np.errstate(over="ignore", invalid="ignore")
def _read_numbers(chunk: Chunk, name: str, column: Column, missing: MissingValues, is_narrow: bool, out: Array) -> None:
    stored = chunk.table.column(name)
    if (nulls := read_column(chunk, name, stored, column, missing, out, None)) is not None:
        out[:, nulls] = np.nan
    if column.kind is Kind.NUMBER:
        blank_codes(out, stored.type, missing.numbers)
    out[:] = np.where(np.isnan(out), np.nan, (out.astype(np.float32) if is_narrow else out) + 0.0)


def _levels(chunk: Chunk, name: str, missing: MissingValues | None) -> tuple[Indices, pa.Array]:
    """Whatever spells a `missing` value is empty too, since one converter keeps such text and another makes it null."""
    try:
        found = KeyColumn.of(chunk.table.column(name), None)
    except Unfit as error:
        raise error.of(name, chunk.source) from None
    labels = ["" if missing and missing.is_value(text) else text for text in map(str, found.labels.to_pylist())]
    return found.codes, buffers.strings([*labels, ""]).cast(pa.large_string())
