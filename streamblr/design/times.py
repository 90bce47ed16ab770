"""How dates, times and durations are spelled, and on which clock a time's hour is told.

If the model's column has a zone, every time is told there. Otherwise each time is told on its own clock, as written.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.cells import cast_cells, parse_distinct, parsed_floats
from streamblr.design.columns import Unclear, Unfit
from streamblr.design.missing import DEFAULT_MISSING, MissingValues
from streamblr.linalg.arrays import Array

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
_ISO = re.compile(r"(\d{4}-\d\d-\d\d|\d{8}|\d{4}-?W\d\d(-?\d)?)([T ]\d\d[\d:.,]*(Z|[-+][\d:]+)?)?")
_OFFSET = re.compile(r"([-+])(\d\d):?(\d\d)?$")

# Times from text with offsets. An Arrow timestamp has one zone for all rows, so the text stays beside it.
WITH_OFFSETS = pa.struct([("instant", pa.timestamp("us", "UTC")), ("written", pa.string())])
_DAY_SECONDS = 86_400
# A zone's changes of offset are looked up for this long a period at once.
_PERIOD = 366 * _DAY_SECONDS
# The seconds of the years 1 to 9999, which `datetime` can hold in any zone.
_EARLIEST, _LATEST = -62_135_000_000, 253_402_000_000

_DECIMAL = r"(\d+(?:\.\d+)?)"
_CLOCK_SPAN = re.compile(r"(?:(-?\d+) days?,? ?)?(?:([-+]?)(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?))?")
_ISO_SPAN = re.compile(rf"(-?)P(?=.*\d)(?:{_DECIMAL}D)?(?:T(?:{_DECIMAL}H)?(?:{_DECIMAL}M)?(?:{_DECIMAL}S)?)?")
_SHORT_CLOCK = re.compile(r"\d\d?:[0-5]\d(?:\.\d+|(?::\d\d)? ?[ap]m)?", re.IGNORECASE)


def looks_like_time(text: str) -> bool:
    return bool(_MOMENT.fullmatch(text))


def _iso_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _ISO.fullmatch(text) else None
    except ValueError:
        return None


def is_iso_time(text: str) -> bool:
    """Whether it is ISO 8601 beyond doubt. 20240131 and 2024-W05 could be codes."""
    return not text.isdigit() and "W" not in text and _iso_time(text) is not None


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
        if moment := _iso_time(text):
            return moment
        if found := _MOMENT.fullmatch(text):
            readings = _readings(found["date"])
            days = {day for order, day in readings.items() if order != self._ruled_out}
            if len(days) > 1:
                raise Unclear(
                    "could have the day or the month first. Give `date_format=`, such as '%d/%m/%Y' or '%m/%d/%Y'."
                )
            if readings and not days:
                raise ValueError(
                    "has day and month in another order than earlier rows. Correct it, or give `date_format=`."
                )
            with suppress(ValueError):
                if days and found["clock"]:
                    return _at(days.pop(), found["clock"])
                if days:
                    return days.pop()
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


def to_times(
    cells: pa.Array, codes: str | None, style: Callable[[], TimeStyle], missing: MissingValues = DEFAULT_MISSING
) -> pa.Array:
    """Timestamps without a zone or, if any cell has an offset, an array of the type `WITH_OFFSETS`."""
    naive, zoned = pa.timestamp("us"), pa.timestamp("us", "UTC")
    if (codes and style().codes) or (instants := cast_cells(cells, naive, zoned, missing=missing)) is None:
        moments, rows = parse_distinct(cells, style().parse, missing)
        kind = zoned if any(moment and moment.tzinfo for moment in moments) else naive
        instants = buffers.numbers([microseconds(moment) if moment else None for moment in moments], kind).take(rows)
        if kind == zoned:
            cells = buffers.strings([moment.strftime("%z")[:5] if moment else None for moment in moments]).take(rows)
    if instants.type == naive:
        return instants
    return pa.StructArray.from_arrays([instants, cells.cast(pa.string())], fields=list(WITH_OFFSETS))


def _written_offset(text: str) -> float:
    """The seconds in an offset such as +01:00 at the end of the text, or NaN if there is none."""
    found = _OFFSET.search(text)
    return int(f"{found[1]}1") * (3600 * int(found[2]) + 60 * int(found[3] or 0)) if found else np.nan


def _written_offsets(written: pa.Array) -> Array:
    import pyarrow.compute as pc

    ends = pc.binary_slice(pc.utf8_rtrim_whitespace(written).view(pa.binary()), -len("+00:00")).view(pa.string())
    ends = pc.if_else(pc.ends_with(ends, "Z"), buffers.strings(["+00"])[0], ends).dictionary_encode("encode")
    offsets = np.array([_written_offset(end or "") for end in ends.dictionary.to_pylist()], float)
    return np.asarray(offsets[buffers.view(ends.indices, np.int32)])


def named_zone(zone: str | tzinfo | None) -> str | None:
    """The name of Arrow's or Python's zone, such as Europe/Berlin or UTC. A plain offset has none."""
    if isinstance(zone, tzinfo):
        name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's name for it, or pytz's
        return name or ("UTC" if zone.tzname(None) == "UTC" else None)
    return None if zone is None or _OFFSET.fullmatch(zone) else "UTC" if zone.upper() in ("UTC", "Z") else zone


@lru_cache(maxsize=64)
def _zone(name: str) -> tzinfo:
    if _OFFSET.fullmatch(name):
        return timezone(timedelta(seconds=_written_offset(name)))
    try:
        return UTC if named_zone(name) == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Unfit(f"has the unknown time zone {name!r:.60}. Convert it to a zone such as Europe/Berlin.") from None


def _offset_at(instant: float, zone: str) -> float:
    moment = _EPOCH.replace(tzinfo=UTC) + timedelta(seconds=min(max(instant, _EARLIEST), _LATEST))
    return (moment.astimezone(_zone(zone)).utcoffset() or timedelta()).total_seconds()


@lru_cache(maxsize=4096)
def _stretches(zone: str, period: int) -> list[tuple[int, float]]:
    """The start and the offset of each stretch of one period. No zone changes its offset twice in a day."""
    start = period * _PERIOD
    stretches = [(start, _offset_at(start, zone))]
    for day in range(start, start + _PERIOD, _DAY_SECONDS):
        if (offset := _offset_at(day + _DAY_SECONDS, zone)) != stretches[-1][1]:
            instants = range(day, day + _DAY_SECONDS + 1)
            stretches.append((day + bisect_left(instants, True, key=lambda at: _offset_at(at, zone) == offset), offset))
    return stretches


def _offsets_in(zone: str, instants: Array) -> Array | float:
    """Arrow's own conversion knows no summer time after 2037, so this asks `zoneinfo`."""
    if isinstance(_zone(zone), timezone) or not len(instants):
        return _offset_at(0, zone)
    instants = np.clip(instants, _EARLIEST, _LATEST)
    first, last = int(instants.min() // _PERIOD), int(instants.max() // _PERIOD)
    periods = range(first, last + 1) if last - first < 100 else np.unique(instants // _PERIOD).astype(int).tolist()
    starts, offsets = np.array([stretch for period in periods for stretch in _stretches(zone, period)]).T
    return np.asarray(offsets[np.searchsorted(starts, instants, "right") - 1])


def takes_naive_times(zone: str | None) -> bool:
    """A time without a zone counts as UTC, which would be the wrong hour anywhere else."""
    return zone in (None, "UTC", "+00:00")


def _check_naive(zone: str | None) -> None:
    if not takes_naive_times(zone):
        raise Unfit(f"has no time zone, and the model tells its hours in {zone}. Give the times a zone or an offset.")


def wall_clock(instant: float, zone: str | None, own_offset: timedelta | None) -> float:
    """Seconds since 1970 as the clock for a column in `zone` shows them. `own_offset` is None for a naive time."""
    if own_offset is None:
        _check_naive(zone)
        return instant
    return instant + (own_offset.total_seconds() if zone is None else _offset_at(instant, zone))


def wall_clocks(instants: Array, zone: str | None, own: str | pa.Array | None) -> Array:
    """`wall_clock` for a column. Its `own` clock is its zone, or its text with offsets, or None if it is naive."""
    if own is None:
        _check_naive(zone)
        return instants
    if isinstance(own, str):
        return instants + _offsets_in(zone or own, instants)
    if np.isnan(offsets := _written_offsets(own)).any():
        _check_naive(zone)
    return instants + (np.nan_to_num(offsets) if zone is None else _offsets_in(zone, instants))
