"""What a column can hold, and how a requested name finds its column."""

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from streamblr.errors import DataError


class Kind(StrEnum):
    NUMBER = "number"
    TIME = "time"
    DURATION = "duration"
    CATEGORY = "category"


@dataclass(frozen=True)
class Column:
    """`width` is a vector's length, or 0 for a scalar. `zone` is where a time's hours are told.

    With no zone, each time is told on its own clock.
    """

    kind: Kind
    width: int = 0
    zone: str | None = None


class Unclear(ValueError):
    """A cell can be read in two ways. It is no bad row, since an option says which way is meant."""


class Unfit(ValueError):
    """A column cannot be used as asked. The message continues 'column x ...'."""

    def of(self, column: str, source: str) -> DataError:
        return DataError(f"{source}: column {column!r} {self}")


def columns_to_state(columns: dict[str, Column]) -> dict[str, Any]:
    return {name: vars(column) for name, column in columns.items()}


def columns_from_state(state: dict[str, Any]) -> dict[str, Column]:
    return {name: Column(Kind(column["kind"]), column["width"], column["zone"]) for name, column in state.items()}


def folded(name: str) -> str:
    """A name without the differences that people do not mean: case, padding and Unicode form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def matches(name: str, available: Sequence[str]) -> list[int]:
    """Positions of the columns called `name`: exactly if any is, else up to `folded`."""
    if name in available:
        return [i for i, other in enumerate(available) if other == name]
    return [i for i, other in enumerate(available) if folded(other) == folded(name)]


def find_column(name: str, available: Sequence[str], source: str) -> int:
    """Position of the one column called `name` in `source`."""
    found = matches(name, available)
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"{source} has {len(found)} columns called {name!r}. Rename all but one.")
    close = difflib.get_close_matches(name, available, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise DataError(f"{source} has no column {name!r}. {hint}Its columns are {listing(available)}.")


def listing(names: Sequence[str], most: int = 20) -> str:
    """Names for a message, quoted so that control characters cannot reach a terminal."""
    shown = ", ".join(repr(name) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
