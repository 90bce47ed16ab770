"""What a column of text holds."""

from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from streamblr.design.columns import Kind
from streamblr.design.missing import DEFAULT_MISSING, MissingValues
from streamblr.design.numbers import looks_numeric
from streamblr.design.times import formatted, looks_like_duration, looks_like_time


def values(cells: pa.Array, most: int | None = None, missing: MissingValues = DEFAULT_MISSING) -> Counter[str]:
    """The trimmed cells that are not missing, in order of appearance, up to `most` different ones."""
    tally = cells.drop_null().value_counts()[:most]
    found: Counter[str] = Counter()
    for cell, count in zip(tally.field(0).to_pylist(), tally.field(1).to_pylist(), strict=True):
        if not missing.is_value(text := cell.strip()):
            found[text] += count
    return found


def infer(seen: Mapping[str, int], date_format: str | None) -> Kind | None:
    """Text is a category only if most of it is nothing else, so that a stray word gets an error."""
    if not seen:
        return None
    cells: Counter[Kind] = Counter()
    different: Counter[Kind] = Counter()
    for text, count in seen.items():
        kind = _kind_of(text, date_format)
        cells[kind] += count
        different[kind] += 1
    if 2 * cells[Kind.CATEGORY] > cells.total() and 2 * different[Kind.CATEGORY] >= len(seen):
        return Kind.CATEGORY
    return max((Kind.NUMBER, Kind.TIME, Kind.DURATION), key=cells.__getitem__)


def _kind_of(text: str, date_format: str | None) -> Kind:
    moment = formatted(text, date_format) if date_format else None
    # strptime takes 201411 for %Y%m%d, so digits alone must match to the letter.
    if date_format and moment and (not text.isdigit() or moment.strftime(date_format) == text):
        return Kind.TIME
    if looks_like_time(text):
        return Kind.TIME
    if looks_numeric(text):
        return Kind.NUMBER
    return Kind.DURATION if looks_like_duration(text) else Kind.CATEGORY
