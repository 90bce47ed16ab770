"""Which spellings mean that a value is missing."""

import math
from collections.abc import Iterable
from contextlib import suppress

_SPREADSHEET_ERRORS = {"#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NULL!", "#NAME?"}
_NEVER_A_LEVEL = {"NA", "N/A", "N.A.", "NaN", "-NaN", "+NaN", "NaT", "<NA>", "null", "(null)", "\\N", "?"}
_NEVER_A_LEVEL |= _SPREADSHEET_ERRORS
# These can be real levels: no garage, the minus strand.
_NEVER_A_VALUE = _NEVER_A_LEVEL | {"None", "nil", "missing", "-", "--", "\u2013", "\u2014", ".", ".."}


class MissingValues:
    """The default spellings, or the user's `words` in their place.

    An empty cell is always missing. Case and padding do not matter.
    """

    def __init__(self, words: Iterable[str] | None = None) -> None:
        self.are_default = words is None
        values = {"", *(_NEVER_A_VALUE if words is None else map(str.strip, words))}
        levels = {"", *_NEVER_A_LEVEL} if words is None else values
        self._values = {word.lower() for word in values}
        self._levels = {word.lower() for word in levels}
        # For Arrow, which matches to the letter.
        self.spellings = sorted({form for word in values for form in (word, word.lower(), word.upper())})
        # Codes such as -999, which are missing however they are written or stored.
        self.numbers = _numbers_among(values)

    def is_value(self, text: str) -> bool:
        """Whether `text` is missing in a column of numbers, times or durations."""
        return text.strip().lower() in self._values or self._is_code(text)

    def is_level(self, text: str) -> bool:
        """Whether `text` is missing in a categorical column."""
        return text.strip().lower() in self._levels or self._is_code(text)

    def _is_code(self, text: str) -> bool:
        """A writer turns -999 into -999.0 in a column of floats."""
        return bool(self.numbers) and any(number in self.numbers for number in _numbers_among([text]))


def _numbers_among(words: Iterable[str]) -> tuple[float, ...]:
    numbers = set()
    for word in words:
        with suppress(ValueError):
            numbers.add(float(word))
    return tuple(sorted(number for number in numbers if not math.isnan(number)))


DEFAULT_MISSING = MissingValues()
