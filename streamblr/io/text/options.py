"""What a user can say about a text file, and a place in one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

from streamblr.errors import UsageError


@dataclass(frozen=True)
class TextOptions:
    """`None` leaves a convention to the evidence in each file's head."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing_values: tuple[str, ...] | None = None
    skip_bad_rows: bool = False

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> TextOptions:
        return cls(**{one.name: options[one.name] for one in fields(cls) if one.name in options})

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise UsageError(
                f"`encoding=` {self.encoding!r} is not a text encoding. Try utf-8, utf-16 or cp1252."
            ) from None
        if self.delimiter in ("\\t", "tab"):  # A real tab is hard to type in a shell.
            object.__setattr__(self, "delimiter", "\t")
        if (mark := self.delimiter) is not None and (
            len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0'
        ):
            raise UsageError(f"`delimiter=` takes one ASCII mark such as ';', or 'tab', not {mark!r}.")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"`decimal=` takes '.' or ',', not {self.decimal!r}.")
        if self.date_format is not None and not _is_date_format(self.date_format):
            raise UsageError(f"`date_format=` takes strptime codes such as '%d/%m/%Y', not {self.date_format!r}.")


def _is_date_format(codes: str) -> bool:
    try:
        datetime.strptime(datetime(2001, 2, 3, tzinfo=UTC).strftime(codes), codes)
    except Exception:  # A repeated code surfaces as a regular expression error.
        return False
    return "%" in codes


@dataclass(frozen=True)
class Position:
    """An offset in the text as UTF-8, and the number of the physical line that it is on."""

    offset: int
    line: int
