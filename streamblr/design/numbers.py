"""How numbers are spelled."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

from streamblr.design.missing import BOOLEANS
from streamblr.io.text.stream import Bytes

_SPACES = " '\u2019\u00a0\u2009\u202f"
_OTHER = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:[1-9]\d{{0,2}}(?:(?:[{other}]\d\d)*[{other}]\d{{3}}|(?:[{other}{_SPACES}]\d{{3}})+)"
        rf"|\d+|(?=[{mark}]\d))(?:[{mark}]\d*)?(?:e[-+]?\d+)?|inf|infinity)",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in _OTHER.items()
}
_TO_PYTHON = {mark: str.maketrans(mark + "\u2212", ".-", other + _SPACES) for mark, other in _OTHER.items()}
_DRESSING = rf"[-+\u2212()<>=~%$\u00a2-\u00a5\u20a0-\u20bf\u2264\u2265\u00b0*{_SPACES}]*"
_DRESSED = re.compile(
    rf"(?:[A-Z]{{3}} (?=.*[.,]\d)|R\$|US\$)?{_DRESSING}[.,]?\d(?:[\d.,{_SPACES}]*\d)?{_DRESSING}"
    r"|[-+]?\d[\d.,]*(?: [^\W\d][\w/]{0,3}|[.,]\d+ ?[^\W\d][\w/+-]*)"
)


def _reading(text: str, mark: str) -> float | None:
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else None


def looks_numeric(text: str) -> bool:
    """Whether a person would call it a number, even one that we refuse such as $12 or 5%."""
    return (
        any(pattern.fullmatch(text) for pattern in _PATTERNS.values())
        or text.lower() in BOOLEANS
        or (len(text) < 50 and bool(_DRESSED.fullmatch(text)))
    )


def shown_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that can be read with one mark only."""
    for text in cells:
        if "." in text or "," in text:
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
            if len(marks) == 1:
                return marks[0]
    return None


class NumberStyle:
    """One file's decimal mark. `evidence` is slow, so a clean file never calls it.

    With no evidence the mark is a point and 1,234 is refused. Semicolons come from places that write 1.234
    for a thousand and more, so `semicolons` refuses that too.
    """

    def __init__(self, evidence: Callable[[], str | None], may_hold_commas: bool, semicolons: bool) -> None:
        self._evidence, self._may_hold_commas, self._semicolons = evidence, may_hold_commas, semicolons

    @cached_property
    def _known(self) -> str | None:
        return self._evidence()

    @property
    def decimal(self) -> str:
        return (self._may_hold_commas and self._known) or "."

    def doubts(self, data: Bytes) -> bool:
        """Whether a plain float parser might take a number in `data` that `parse` refuses."""
        return self._semicolons and not self._known and b"." in data

    def parse(self, text: str) -> float:
        mark = self.decimal
        value = _reading(text, mark)
        if value is not None and self._known:
            return value
        other = _reading(text, _OTHER[mark])
        if value is not None:
            if other is None or other == value or not ("," in text or self._semicolons):
                return value
            raise ValueError(f"could be {value:.15g} or {other:.15g}. Give `decimal='.'` or `decimal=','`.")
        if other is not None:
            raise ValueError(
                f"is not a number when the decimal mark is {mark!r}. Correct it, or give "
                f"`decimal={_OTHER[mark]!r}` if the whole file is written that way."
            )
        if text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        fix = "Write it with no unit, symbol or brackets" if looks_numeric(text) else "Correct it or leave it empty"
        raise ValueError(f"is not a number. {fix}, or name the column in `categorical=`.")
