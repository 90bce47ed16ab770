"""How dates, times and durations are spelled."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.cells import cast_cells, parse_distinct, parsed_floats
from streamblr.design.missing import DEFAULT_MISSING, MissingValues

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_MOMENT = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d\d(?:\d\d)?"
    r"|\d{4}[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])/\d{4}|\d{8}(?=T)"
    rf"|(?:{_DAY}\.?[-/ ]?{_MONTH}|{_MONTH}(?:[-/ ]{_DAY})?),?[-/ ]?\d\d(?:\d\d)?"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?)"
    r"(?:(?:T|,? +)(?P<clock>\d.*))?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(\d\d?)((?::\d\d){0,2}(?:[.,]\d+)?) ?([ap]m)? ?(z|utc|gmt|[-+]\d\d(?::?\d\d)?)?", re.IGNORECASE)
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"
_PLAIN_ORDERS = ("%Y %m %d", "%Y %m", "%m %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y")
_EPOCH = datetime(1970, 1, 1)

_DECIMAL = r"(\d+(?:\.\d+)?)"
_CLOCK_SPAN = re.compile(r"(?:(-?\d+) days?,? ?)?(?:([-+]?)(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?))?")
_ISO_SPAN = re.compile(rf"(-?)P(?=.*\d)(?:{_DECIMAL}D)?(?:T(?:{_DECIMAL}H)?(?:{_DECIMAL}M)?(?:{_DECIMAL}S)?)?")
_SHORT_CLOCK = re.compile(r"\d\d?:[0-5]\d(?:\.\d+|(?::\d\d)? ?[ap]m)?", re.IGNORECASE)


def looks_like_time(text: str) -> bool:
    return bool(_MOMENT.fullmatch(text))


def formatted(text: str, codes: str) -> datetime | None:
    try:
        return datetime.strptime(text, codes)
    except ValueError:
        return None


@lru_cache(maxsize=4096)
def _readings(date: str) -> dict[str, datetime]:
    """The day that `date` names in each order of its parts that is possible."""
    parts = re.findall(r"\d+|[a-z]{3}", re.sub(r"(?<=[a-z]{3})[a-z]+", "", date.lower()))
    orders = (_DAY_FIRST, _MONTH_FIRST, *_PLAIN_ORDERS)
    return {order: day for order in orders if (day := formatted(" ".join(parts), order))}


def _at(day: datetime, clock: str) -> datetime:
    if not (found := _CLOCK.fullmatch(clock)):
        raise ValueError(clock)
    hour, rest, half, zone = (part.upper() for part in found.groups(""))
    if half and int(hour) > 12:
        raise ValueError(clock)
    hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
    return datetime.fromisoformat(f"{day.date()}T{hours:02}{rest}{'Z' if zone.isalpha() else zone}")


class TimeStyle:
    """One column's way of writing dates: by `codes` if it follows them, else as its `head` shows."""

    def __init__(self, head: Sequence[str], codes: str | None) -> None:
        # One format serves a whole file, which may hold ISO 8601 columns as well.
        iso = head and re.match(r"\d{4}-\d\d-\d\d", head[0])
        self.codes = None if codes and iso and not formatted(head[0], codes) else codes
        self._ruled_out = None
        for text in head:
            orders = list(_readings(found["date"])) if (found := _MOMENT.fullmatch(text)) else []
            if orders in ([_DAY_FIRST], [_MONTH_FIRST]):
                self._ruled_out = _MONTH_FIRST if orders == [_DAY_FIRST] else _DAY_FIRST
            if iso or self._ruled_out:
                break

    def parse(self, text: str) -> datetime:
        if self.codes:
            if moment := formatted(text, self.codes):
                return moment
            raise ValueError(f"does not follow `date_format=` {self.codes!r}. Correct one or the other.")
        if found := _MOMENT.fullmatch(text):
            readings = _readings(found["date"])
            days = {day for order, day in readings.items() if order != self._ruled_out}
            if len(days) > 1:
                raise ValueError(
                    "could have the day or the month first. Give `date_format=`, such as '%d/%m/%Y' or '%m/%d/%Y'."
                )
            if readings and not days:
                raise ValueError(
                    "has day and month in another order than earlier rows. Correct it, or give `date_format=`."
                )
            with suppress(ValueError):
                if days and found["clock"]:
                    return _at(days.pop(), found["clock"])
                return days.pop() if days else datetime.fromisoformat(text)
        raise ValueError(
            "is not a date in a known form with a four-digit year. Correct it, give `date_format=` "
            "(such as '%d/%m/%y %H:%M'), or name the column in `categorical=`."
        )


def microseconds(moment: datetime) -> int:
    """Since 1970. A time with no offset counts as UTC."""
    return (moment - _EPOCH.replace(tzinfo=UTC if moment.tzinfo else None)) // timedelta(microseconds=1)


def looks_like_duration(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in (_CLOCK_SPAN, _ISO_SPAN, _SHORT_CLOCK))


def seconds(text: str) -> float:
    """A duration as Python, pandas, a spreadsheet or ISO 8601 writes it."""
    if found := _CLOCK_SPAN.fullmatch(text):
        # In "-1 days +23:00:00" the sign belongs to the days alone.
        days, sign, *clock = found.groups("0")
        return _total(days, "0", "0", "0") + (-1 if sign == "-" else 1) * _total("0", *clock)
    if found := _ISO_SPAN.fullmatch(text):
        sign, *parts = found.groups("0")
        return (-1 if sign == "-" else 1) * _total(*parts)
    raise ValueError("is not a duration. Write it as h:mm:ss, or name the column in `categorical=`.")


def _total(*parts: str) -> float:
    return sum(float(part) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True))


def to_durations(cells: pa.Array, missing: MissingValues = DEFAULT_MISSING) -> pa.Array:
    return parsed_floats(cells, seconds, missing)


def to_times(cells: pa.Array, codes: str | None, style: Callable[[], TimeStyle]) -> pa.Array:
    naive, zoned = pa.timestamp("us"), pa.timestamp("us", "UTC")
    if not (codes and style().codes) and (cast := cast_cells(cells, naive, zoned)) is not None:
        return cast
    moments, rows = parse_distinct(cells, style().parse)
    kind = zoned if any(moment and moment.tzinfo for moment in moments) else naive
    return buffers.numbers([microseconds(moment) if moment else None for moment in moments], kind).take(rows)
