"""A key's labels as Arrow arrays, so that millions of levels never become Python objects.

The rules are those of `design.labels`. Nearly every label passes them unchanged, which a scan of the array shows,
and only the rest are put to them one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamblr.design import buffers, values
from streamblr.design.columns import Unfit
from streamblr.design.kinds import BYTES, STRINGS
from streamblr.design.labels import LONGEST_LABEL, Apart, by_value, identity, label, name_of
from streamblr.design.missing import MissingValues
from streamblr.linalg.arrays import Indices, Mask
from streamblr.runtime.lazy import LazyModule
from streamblr.summaries.pairs import distinct

if TYPE_CHECKING:
    import pyarrow.compute as pc
else:
    pc = LazyModule("pyarrow.compute")

# An array for each of a key's factors, of int64 or of text. Together they name each level once.
Labels = tuple[pa.Array, ...]
INTEGER, TEXT = pa.int64(), pa.large_string()
BETWEEN_LABELS = b"\xff"  # which UTF-8 never holds
_MANY_LABELS = 100_000
_STARTS_A_VALUE = np.isin(np.arange(256), list(b"0123456789+-.tf"))


def integers(column: pa.Array) -> Indices:
    return buffers.view(column, np.int64)


def taken(column: pa.Array, places: Indices) -> pa.Array:
    return column.take(buffers.from_numpy(places))


def of_texts(texts: Sequence[str | None]) -> pa.Array:
    return _narrowed(buffers.strings(texts).cast(TEXT))


def _narrowed(column: pa.Array) -> pa.Array:
    """As integers, if that changes no label."""
    if len(column) and not column.null_count and column[0].as_py().removeprefix("-").isdecimal():
        with suppress(pa.ArrowInvalid):
            if (numbers := column.cast(INTEGER)).cast(TEXT).equals(column):
                return numbers
    return column


def text_bytes(column: pa.Array) -> tuple[Indices, Any]:
    """Where each text starts, and all their bytes with a zero after them."""
    offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
    data = np.frombuffer(column.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0], np.append(data, np.uint8(0))


def _holds(mask: pa.Array) -> Mask:
    return buffers.bits(mask, 1) if len(mask) else np.zeros(0, bool)


def equal(a: pa.Array, b: pa.Array) -> Mask:
    return _holds(pc.equal(a, b))


def _rewritten(column: pa.Array, places: Indices, new: pa.Array) -> pa.Array:
    sources = np.arange(len(column))
    sources[places] = len(column) + np.arange(len(places))
    return taken(pa.concat_arrays([column, new]), sources)


def _each(column: pa.Array, places: Indices, rule: Callable[[Any], str | None]) -> pa.Array:
    """With the rule applied at these places. The column itself, if that changes nothing."""
    before = taken(column, places).to_pylist()
    after = list(map(rule, before))
    return column if after == before else _rewritten(column, places, buffers.strings(after).cast(TEXT))


def _normalised(column: pa.Array) -> pa.Array:
    offsets, data = text_bytes(column)
    lengths, first, last = np.diff(offsets), data[offsets[:-1]], data[offsets[1:] - 1]
    unusual = (first <= ord(" ")) | (last <= ord(" ")) | (lengths > LONGEST_LABEL)
    unusual |= ((first == ord("T")) & (lengths == len("True"))) | ((first == ord("F")) & (lengths == len("False")))
    if data.max() > 127:
        unusual |= ~_holds(pc.string_is_ascii(column))
    return _each(column, np.flatnonzero(unusual), label) if unusual.any() else column


def encoded(columns: Sequence[pa.Array]) -> tuple[Indices, Labels]:
    """A code for each row of some columns of labels, and the distinct rows."""
    return crossed([_encoded(column) for column in columns])


def _encoded(column: pa.Array) -> tuple[Indices, pa.Array]:
    if column.type == INTEGER and len(column):
        numbers = integers(column)
        if (span := int(numbers.max()) - (least := int(numbers.min())) + 1) < 1 << 40:
            used, codes = distinct(numbers - least, span)
            return codes, buffers.from_numpy(used + least)
    found = column.dictionary_encode()
    return buffers.view(found, np.int32).astype(np.intp), found.dictionary


def crossed(factors: Sequence[tuple[Indices, pa.Array]]) -> tuple[Indices, Labels]:
    """From each factor's codes and distinct labels: codes for the combinations that occur, and their labels."""
    codes, labels = factors[0][0], (factors[0][1],)
    for own, column in factors[1:]:
        used, codes = distinct(codes * len(column) + own, len(labels[0]) * len(column))
        labels = (*(taken(earlier, used // len(column)) for earlier in labels), taken(column, used % len(column)))
    return codes, labels


def united(parts: Sequence[Labels]) -> tuple[list[Indices], Labels]:
    """For each part, its levels' places among those of them all."""
    columns = []
    for own in zip(*parts, strict=True):
        mixed = any(column.type == TEXT for column in own)
        columns.append(pa.concat_arrays([column.cast(TEXT) for column in own] if mixed else own))
    codes, labels = encoded(columns)
    if len(codes) > _MANY_LABELS and labels[0].type == TEXT:
        pa.default_memory_pool().release_unused()  # its hash table
    return np.split(codes, np.cumsum([len(part[0]) for part in parts])[:-1]), labels


class KeyColumn(NamedTuple):
    """A column of a chunk as codes into distinct labels, some of which may be unused."""

    codes: Indices
    labels: pa.Array
    missing: Mask | None = None  # the rows without a level, whose codes mean nothing
    all_used: bool = False

    @classmethod
    def of(cls, column: pa.ChunkedArray | values.Coded, missing: MissingValues | None) -> KeyColumn:
        """Raises Unfit."""
        if isinstance(column, pa.ChunkedArray) and column.type in (INTEGER, pa.int32()) and not column.null_count:
            codes, labels = _encoded(buffers.whole(column).cast(INTEGER))
            if missing is None:
                return cls(codes, labels, all_used=True)
        else:
            coded = column if isinstance(column, values.Coded) else values.Coded(column)
            codes, (labels, repeats) = coded.codes, _labels_of(coded)
            if repeats:
                places, labels = _with_nulls_last(labels) if labels.null_count else _encoded(labels)
                codes = np.append(places, len(labels))[codes]
        absent = np.arange(len(labels) + 1) == len(labels)
        if missing is not None:
            absent[:-1] = [values.is_missing_level(str(text), missing) for text in labels.to_pylist()]
        rows = absent[codes] if absent[:-1].any() or codes.max() == len(labels) else None
        return cls(codes, labels, rows if rows is not None and rows.any() else None)

    def used(self) -> tuple[Indices, pa.Array]:
        """For rows that all have a level: their codes into only the labels that occur."""
        if self.all_used:
            return self.codes, self.labels
        used, codes = distinct(self.codes, len(self.labels))
        return codes, self.labels if len(used) == len(self.labels) else taken(self.labels, used)


def _with_nulls_last(column: pa.Array) -> tuple[Indices, pa.Array]:
    present, labels = _encoded(column.drop_null())
    codes = np.full(len(column), len(labels))
    codes[buffers.bits(column, 0)] = present
    return codes, labels


def _labels_of(coded: values.Coded) -> tuple[pa.Array, bool]:
    """A label for each distinct value, and whether some may be alike or null."""
    found = coded.values
    if found.type in (*STRINGS, *BYTES) and not found.null_count:
        try:
            labels = _normalised(text := found.cast(TEXT))
        except pa.ArrowInvalid:  # bytes that are no text, which the rule itself names
            return of_texts(coded.labels(np.arange(len(found)))), True
        except ValueError as error:
            raise Unfit(f"{error}. Leave it out of `features=`, or correct it.") from None
        return _narrowed(labels), labels is not text or not coded.is_distinct
    if not found.null_count and (pa.types.is_integer(found.type) or pa.types.is_float64(found.type)):
        with suppress(pa.ArrowInvalid):
            return found.cast(INTEGER), True
    return of_texts(coded.labels(np.arange(len(found)))), True


def _spell_values(column: pa.Array) -> Indices:
    """The places of the texts that may spell a number, a truth value or a time."""
    offsets, data = text_bytes(column)
    maybe = np.flatnonzero(_STARTS_A_VALUE[data[offsets[:-1]]])
    if not len(maybe):
        return maybe
    pattern = r"^([-+.0-9eE]+|true|false|[0-9]{4}-[0-9]{2}-[0-9]{2}[T ].*)$"
    return maybe[_holds(pc.match_substring_regex(taken(column, maybe), pattern))]


def identities(column: pa.Array) -> pa.Array:
    """Each label's identity. The column itself, if they are all their own."""
    if column.type == INTEGER or not len(places := _spell_values(column)):
        return column
    places = places[~_holds(pc.match_substring_regex(taken(column, places), "^(0|-?[1-9][0-9]*)$"))]
    padded = _holds(pc.match_substring_regex(taken(column, places), "^0+[1-9][0-9]*$"))
    if padded.any():
        column = _rewritten(column, places[padded], pc.ascii_ltrim(taken(column, places[padded]), "0"))
    return _each(column, places[~padded], identity)


def _spellings(column: pa.Array) -> tuple[Indices, pa.Array, pa.Array]:
    codes, texts = _encoded(column)
    return codes, texts, identities(texts)


def _repeated(column: pa.Array) -> Mask:
    codes = _encoded(column)[0]
    return np.asarray(np.bincount(codes)[codes] > 1)


def kept_apart(factor: str, column: pa.Array) -> Apart:
    """The identities that one source's labels spell in more than one way."""
    if identities(column) is column:
        return frozenset()
    shared = _spellings(column)[2]
    return frozenset((factor, text) for text in taken(shared, np.flatnonzero(_repeated(shared))).to_pylist())


def resolved(factor: str, column: pa.Array, apart: Apart) -> tuple[pa.Array, pa.Array]:
    """For each label: what all the labels of its level have in common, and that level's name."""
    if identities(column) is column:
        return column, column
    codes, texts, shared = _spellings(column)
    if own := [text for name, text in apart if name == factor]:
        places = np.flatnonzero(_holds(pc.is_in(shared, buffers.strings(own).cast(TEXT))))
        shared = _rewritten(shared, places, taken(texts, places))
    several = np.flatnonzero(_repeated(shared))
    names = _rewritten(texts, several, taken(shared, several))
    notations = np.flatnonzero(~equal(names, shared) & ~_holds(pc.ascii_is_decimal(names)))
    names = _each(names, notations, lambda text: name_of(identity(text), [text]))
    return taken(shared, codes), taken(names, codes)


def in_order(labels: Labels) -> Indices:
    """The places that sort the levels as `by_value` does."""
    if len(labels) == 1 and labels[0].type == INTEGER:
        return np.argsort(integers(labels[0]), kind="stable")
    keys = []
    for column in labels:
        if column.type == TEXT and len(places := _spell_values(column)):
            numbers = np.full(len(column), np.inf)
            whole = _holds(pc.ascii_is_decimal(taken(column, places)))
            numbers[places[whole]] = buffers.floats(taken(column, places[whole]).cast(pa.float64()))
            numbers[places[~whole]] = [by_value(text)[0] for text in taken(column, places[~whole]).to_pylist()]
            keys.append(buffers.from_numpy(numbers))
        keys.append(column)
    batch = pa.RecordBatch.from_arrays(keys, list(map(str, range(len(keys)))))
    return integers(pc.sort_indices(batch, [(name, "ascending") for name in batch.schema.names]))


def joined(pieces: Sequence[str | pa.Array]) -> pa.Array:
    """Each level's text, from some columns of labels and the fixed text between them."""
    match pieces:
        case [str(prefix), pa.Array() as column]:  # the usual name, for which this is three times as quick
            return pc.binary_replace_slice(column.cast(TEXT), 0, 0, prefix)
    texts = [buffers.strings([one]).cast(TEXT)[0] if isinstance(one, str) else one.cast(TEXT) for one in (*pieces, "")]
    return pc.binary_join_element_wise(*texts)


def as_bytes(labels: Labels) -> pa.Array:
    """Each level's labels in UTF-8, with BETWEEN_LABELS between them."""
    columns = [column.cast(TEXT).cast(pa.large_binary()) for column in labels]
    if len(columns) == 1:
        return columns[0]
    parts = [None, pa.py_buffer(np.array([0, 1], np.int64)), pa.py_buffer(BETWEEN_LABELS)]
    return pc.binary_join_element_wise(*columns, pa.Array.from_buffers(pa.large_binary(), 1, parts)[0])


def to_state(column: pa.Array) -> dict[str, Any]:
    if column.type == INTEGER:
        return {"integers": integers(column)}
    offsets, data = text_bytes(column)
    return {"offsets": offsets, "text": np.pad(data, (0, -len(data) % 8)).view("<i8")}


def from_state(state: dict[str, Any]) -> pa.Array:
    if "integers" in state:
        return buffers.from_numpy(state["integers"])
    parts = [None, pa.py_buffer(state["offsets"]), pa.py_buffer(state["text"])]
    column = pa.Array.from_buffers(TEXT, len(state["offsets"]) - 1, parts)
    column.validate(full=True)
    return column


def texts_from_state(state: dict[str, Any]) -> list[str]:
    return list(from_state(state).cast(TEXT).to_pylist())
