"""The one rule for a level's identity, which group keys follow too.

A value's label is its text, whatever format it came in. Labels that spell one number, truth value or time share an
identity, and so a level: `01`, `1`, `1.0` and `true`. The exception is an identity that some source has spelled in
two ways, as a column of codes may hold both `250` and `250.0`. Then each spelling is a level of its own.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np

LONGEST_LABEL = 1_000
_TRUTHS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_TRUTH_VALUES = {"true": "1", "false": "0"}
_INTEGER = re.compile(r"([-+]?[0-9]+)(\.0*)?")
# An exponent needs a point or a sign beside it, since a code such as 12E3 has neither.
_FRACTION = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE][-+]))([eE][-+]?[0-9]{1,3})?")
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:.*")
_VALUE = re.compile("|".join(pattern.pattern for pattern in (_INTEGER, _FRACTION, _TIME)))

# The factors and identities whose spellings are levels of their own.
Apart = frozenset[tuple[str, str]]


class FromValue(str):
    """A label made from a typed value. Unlike text, it says nothing of how the source spells that value."""


def label(value: Any) -> str | None:
    """The text for a value, or None if it is missing. Raises ValueError if it cannot be a level."""
    text = _text(value)
    return text if text is None or isinstance(value, str | bytes) else FromValue(text)


def _text(value: Any) -> str | None:
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]")
    if isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.float32) else value.item()
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise ValueError("holds bytes that are not UTF-8 text") from None
    if isinstance(value, str):
        if len(value) > LONGEST_LABEL:
            raise ValueError(f"holds a level of more than {LONGEST_LABEL:,} characters")
        if (value := value.strip()).isascii():
            return _TRUTHS.get(value, value)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("holds text that is not valid Unicode") from None
        return unicodedata.normalize("NFC", value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return _text(str(value))
    if isinstance(value, float | Decimal):
        number = float(value)
        return None if number != number else str(int(value)) if number.is_integer() else repr(number)
    if value is None or (isinstance(value, date) and value != value):
        return None
    if isinstance(value, datetime) and value.time() == time() and not value.utcoffset():
        value = value.date()
    if isinstance(value, date | time):
        return str(value)
    raise ValueError(f"holds a {type(value).__name__}, which cannot be a level")


@lru_cache(maxsize=1 << 17)
def identity(text: str) -> str:
    """The label that the value which `text` spells would have had in a typed column. Other text is its own."""
    text = text.strip()
    if found := _INTEGER.fullmatch(text):
        return str(int(found[1]))
    if _FRACTION.fullmatch(text) and abs(number := float(text)) < np.inf:
        return str(_text(number))
    if _TIME.fullmatch(text):
        with suppress(ValueError):
            return str(_text(datetime.fromisoformat(text)))
    return _TRUTH_VALUES.get(text, text)


def is_value(text: str) -> bool:
    """Whether `text` spells a number, a truth value or a time, and so has other spellings."""
    return text in _TRUTH_VALUES or _VALUE.fullmatch(text) is not None


def name_identity(name: str) -> str:
    """The same for a coefficient's name, such as `month=01:price`."""
    return re.sub(r"(?<==)[^:]+", lambda found: identity(found[0]), unicodedata.normalize("NFC", name))


def level_of(factor: str, text: str, apart: Apart) -> str:
    """What all the labels of one level have in common."""
    shared = identity(text)
    return text if apart and (factor, shared) in apart else shared


def kept_apart(factor: str, labels: Iterable[str]) -> Apart:
    """The identities that one source's `labels` spell in more than one way."""
    labels = {text for text in labels if not isinstance(text, FromValue)}
    first: dict[str, str] = {}
    return frozenset((factor, shared) for text in labels if first.setdefault(shared := identity(text), text) != text)


def name_of(level: str, spellings: Collection[str]) -> str:
    """A level keeps its only spelling, such as `007`, but not the notation that a writer chose, such as `3.0`."""
    text, *others = spellings
    if others or text == level:
        return level
    is_notation = (
        text.rstrip("0") == f"{level}." or _TIME.fullmatch(text) or ("e" in text.lower() and text[-1].isdigit())
    )
    return level if is_notation else text


def by_value(text: str) -> tuple[float, str]:
    """A sort key that puts numbers first, in their own order."""
    return float(text) if _INTEGER.fullmatch(text) or _FRACTION.fullmatch(text) else np.inf, text


def printable(text: str) -> str:
    """Text for a terminal, with control characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
