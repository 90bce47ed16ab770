"""Words with a meaning of their own in a cell."""

import re

_SPREADSHEET_ERRORS = {"#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NULL!", "#NAME?"}
_NEVER_A_LEVEL = {"", "NA", "N/A", "N.A.", "NaN", "NaT", "<NA>", "null", "(null)", "\\N", "?"}
_NEVER_A_LEVEL |= _SPREADSHEET_ERRORS | {"-NaN", "+NaN"}
# These can be real levels: no garage, the minus strand.
_NEVER_A_VALUE = _NEVER_A_LEVEL | {"None", "nil", "missing", "-", "--", "\u2013", "\u2014", ".", ".."}

_MISSING_LEVEL = {word.lower() for word in _NEVER_A_LEVEL}
_MISSING = {word.lower() for word in _NEVER_A_VALUE}
MISSING_AS_WRITTEN = sorted({form for word in _NEVER_A_VALUE for form in (word, word.lower(), word.upper())})
BOOLEANS = {"true": 1.0, "false": 0.0}

_INTEGER_AS_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")


def is_missing(text: str) -> bool:
    """For a trimmed cell of numbers, times or durations."""
    return text.lower() in _MISSING


def level(cell: str) -> str | None:
    """A category's name. Writers turn 3 into 3.0 when its column has a gap."""
    text = cell.strip()
    if text.lower() in _MISSING_LEVEL:
        return None
    return found[1] if (found := _INTEGER_AS_FLOAT.fullmatch(text)) else text
