"""How numbers are spelled."""

import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal

from streamblr.design.columns import Unclear
from streamblr.runtime.lazy import cached_property

_BOOLEANS = {"true": 1.0, "false": 0.0}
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

_CURRENCY = r"(?:[A-Z]{1,2})?\$|[\u00a2-\u00a5\u20a0-\u20bf]"
_SYMBOL_BEFORE = re.compile(rf"([-+\u2212]?)({_CURRENCY})\s*(.+)")
_SYMBOL_AFTER = re.compile(rf"(.*[\d.,])\s*(%|{_CURRENCY})")


def split_symbol(text: str) -> tuple[str, str]:
    """A cell without its currency or per cent sign, and that symbol or "". So -$5 gives -5 and $."""
    if found := _SYMBOL_BEFORE.fullmatch(text):
        return found[1] + found[3], found[2]
    if found := _SYMBOL_AFTER.fullmatch(text):
        return found[1], found[2]
    return text, ""


def may_hold_symbols(data: bytes) -> bool:
    """A quick look at UTF-8 text. A search for one byte is much the fastest, so that comes first."""
    pound_or_yen = b"\xc2" in data and re.search(rb"\xc2[\xa2-\xa5]", data) is not None
    euro_or_other = b"\x82" in data and b"\xe2\x82" in data
    return b"$" in data or b"%" in data or pound_or_yen or euro_or_other


def _reading(text: str, mark: str) -> float | None:
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else None


def looks_numeric(text: str) -> bool:
    """Whether a person would call it a number, even one that we refuse such as (3.5) or 12 kg."""
    return (
        text.lower() in _BOOLEANS
        or any(pattern.fullmatch(split_symbol(text)[0]) for pattern in _PATTERNS.values())
        or (len(text) < 50 and bool(_DRESSED.fullmatch(text)))
    )


def shown_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that can be read with one mark only."""
    for text in cells:
        if "." in text or "," in text:
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(split_symbol(text)[0])]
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

    def doubts(self, data: bytes | bytearray) -> bool:
        """Whether a plain float parser might take a number in `data` that `parse` refuses."""
        return self._semicolons and not self._known and b"." in data

    def parse(self, text: str, symbol: str = "") -> float:
        """`symbol` is the currency or per cent sign that every cell of the column has."""
        if text.lower() in ("nan", "-nan", "+nan"):
            return math.nan
        number, found = split_symbol(text)
        if found != symbol and looks_numeric(text):
            has, first = (repr(sign) if sign else "no symbol" for sign in (found, symbol))
            raise ValueError(f"has {has}, and the column starts with {first}. Write all of its cells in one way.")
        # Where money is written as $1,200, a comma marks thousands.
        value = self._parse_bare(number, is_money=bool(_SYMBOL_BEFORE.fullmatch(text)))
        # Moving the point is exact, where 1.1 / 100 is not 0.011.
        return float(Decimal(repr(value)).scaleb(-2)) if symbol == "%" else value

    def _parse_bare(self, text: str, is_money: bool) -> float:
        mark = self.decimal
        value = _reading(text, mark)
        if value is not None and self._known:
            return value
        other = _reading(text, _OTHER[mark])
        if value is not None:
            in_doubt = self._semicolons or ("," in text and not is_money)
            if other is None or other == value or not in_doubt:
                return value
            raise Unclear(f"could be {value:.15g} or {other:.15g}. Give `decimal='.'` or `decimal=','`.")
        if other is not None:
            raise ValueError(
                f"is not a number when the decimal mark is {mark!r}. Correct it, or give "
                f"`decimal={_OTHER[mark]!r}` if the whole file is written that way."
            )
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        fix = "Write it with no unit, symbol or brackets" if looks_numeric(text) else "Correct it or leave it empty"
        raise ValueError(f"is not a number. {fix}, or name the column in `categorical=`.")
