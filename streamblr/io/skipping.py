"""Files that a filter rules out by their key=value folders, without opening them. In any doubt, a file is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from itertools import product

from streamblr.design import times
from streamblr.design.columns import Column, Kind, matches
from streamblr.design.conditions import TRUE, Condition, Test
from streamblr.design.events import truth_of
from streamblr.design.filters import misfit
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import split_symbol
from streamblr.design.settings import Settings
from streamblr.design.values import PLAIN_NUMBERS
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.partitions import Partition

# The readings of a test's folders multiply, so a test on more folders than this is left open.
_MOST_FOLDERS = 4


def _readings(text: str | None, missing: MissingValues, date_format: str | None) -> Iterator[tuple[Kind, object]]:
    """All that a folder's value might be read as. The model's kind for it may depend on files that are not open yet."""
    if text is None or missing.is_value(text):
        yield Kind.CATEGORY, None
    if text is None:
        return
    yield Kind.CATEGORY, (text := text.strip())
    with suppress(ValueError):
        yield Kind.NUMBER, PLAIN_NUMBERS.parse(text, split_symbol(text)[1])
    with suppress(ValueError):
        yield Kind.TIME, times.TimeStyle([text], date_format).parse(text)
    with suppress(ValueError, OverflowError):
        yield Kind.DURATION, timedelta(seconds=times.seconds(text))


@lru_cache(maxsize=4096)
def _highest(
    test: Test, written: tuple[str | None, ...], missing_values: tuple[str, ...] | None, date_format: str | None
) -> int:
    """A reading that would be refused lets no row through, so it does not count unless all would be."""
    missing, truths = MissingValues(missing_values), []
    for reading in product(*(_readings(text, missing, date_format) for text in written)):
        columns = {name: Column(kind) for name, (kind, _) in zip(test.inputs, reading, strict=True)}
        row = {name: value for name, (_, value) in zip(test.inputs, reading, strict=True)}
        if not misfit(test, columns):
            with suppress(DataError):
                truths.append(truth_of(test, row, columns, missing_values))
    return max(truths, default=TRUE)


def highest_in_folders(
    test: Test, partition: Partition, missing_values: tuple[str, ...] | None, date_format: str | None
) -> int:
    """The highest truth that the test can have for a row in these folders."""
    keys = [key for key, _ in partition]
    places = [matches(name, keys) for name in test.inputs]
    if len(places) > _MOST_FOLDERS or any(len(found) != 1 for found in places):
        return TRUE
    return _highest(test, tuple(partition[found[0]][1] for found in places), missing_values, date_format)


def may_pass(
    condition: Condition, source: object, missing_values: tuple[str, ...] | None, date_format: str | None
) -> bool:
    if not isinstance(source, File) or not (partition := source.partition):
        return True
    return bool(condition.truth(lambda test: highest_in_folders(test, partition, missing_values, date_format)) == TRUE)


def may_match(settings: Settings, source: object, date_format: str | None = None) -> bool:
    """False for a file whose key=value folders show that none of its rows can pass the model's filter."""
    condition = settings.condition
    return condition is None or may_pass(condition, source, settings.missing_values, date_format)
