"""Levels and group keys as text, so that the same value is the same level in every file format."""

import re
import unicodedata
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

LONGEST_LABEL = 1_000
_TRUTHS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


def label(value: Any) -> str | None:
    """The text for a value, or None if it is missing. Raises ValueError if it cannot be a level."""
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
        if value.isascii():
            return _TRUTHS.get(value, value)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("holds text that is not valid Unicode") from None
        return unicodedata.normalize("NFC", value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return label(str(value))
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


def by_value(text: str) -> tuple[float, str]:
    """A sort key that puts numbers first, in their own order."""
    return float(text) if _NUMBER.fullmatch(text) else np.inf, text


def printable(text: str) -> str:
    """Text for a terminal, with control characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
