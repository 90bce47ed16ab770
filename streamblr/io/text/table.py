"""A text file as named columns, whatever its format."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamblr.design import cells as convert
from streamblr.design.columns import Kind
from streamblr.design.kinds import infer, values
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle, may_hold_symbols, shown_mark, split_symbol
from streamblr.design.times import TimeStyle, to_durations, to_times
from streamblr.errors import DataError
from streamblr.io.text.delimited import Delimited
from streamblr.io.text.options import Position, TextOptions
from streamblr.io.text.piece import Piece, Plan
from streamblr.io.text.stream import Bytes, Cut, TextStream, as_utf8, decode, is_utf8, last_line_end, line_ends

if TYPE_CHECKING:
    from streamblr.io.text.jsonl import JsonLines

# Also an array, or objects below a line or two of something else, so that the error speaks of JSON.
_JSON = re.compile(r'\ufeff?(?:\s*(?:\[\s*)?\{\s*(?:["}]|\Z)|(?:.*\n){1,3}\{ *"[^"]+" *:)')
_TOTALS = re.compile(rb'[\s",;|]*(?:grand )?(?:totals?|sum)\b', re.IGNORECASE)
_START_OF_A_VALUE = re.compile(r"(?i)[-+\d.,:/ $(][-+\d.,:/ eTAP]*|n|nu|nul|no|non|n/|t|tr|tru|f|fa|fal|fals")
# A kind rests on at least this many cells where the file has them, and at most this many different ones.
_FEWEST, _MOST = 20, 500
_MOST_COLUMNS = 20_000
# Enough of the head to hold the first value of most columns.
_GLANCE_BYTES = 8 << 10


class TextTable:
    """`open_stream` gives decompressed bytes. The `wanted` names find the delimiter and the header."""

    def __init__(
        self,
        open_stream: Callable[[], Any],
        name: str,
        options: TextOptions,
        wanted: Sequence[str],
        *,
        reopenable: bool = True,
    ) -> None:
        self._name, self._options = name, options
        self._missing = MissingValues(options.missing_values)
        self._stream = TextStream(open_stream, name, options, reopenable)
        head = self._stream.head
        text = decode(as_utf8(head) if options.skip_bad_rows and not is_utf8(head) else head, name, 1)
        start = text[:100].partition("\n")[0] if options.skip_bad_rows else text[:100]  # a later line may be only bad
        if start.count("\0") > 1:
            raise DataError(f"{name} is not a text table. If it is UTF-16, give `encoding='utf-16'`.")
        self._format: Delimited | JsonLines
        if _JSON.match(text):
            from streamblr.io.text import jsonl

            self._format = jsonl.JsonLines(self._stream, options)
        else:
            self._format = Delimited(self._stream, text, options, wanted, self._missing)
        self.names: list[str] = self._format.names
        self.header: list[str] = self._format.header  # also the columns that have no name
        self._widths: dict[str, int] = {}
        self.start = self._format.start
        self.boundary_past_runaway = self._format.boundary_past_runaway
        self._boundary = self.boundary_past_runaway if options.skip_bad_rows else self._format.boundary

    def kinds(self, names: Sequence[str]) -> dict[str, Kind | None]:
        """None for a column with no value in the whole file."""
        self._check_count(names)
        return {
            name: Kind.NUMBER if self.width(name) else infer(seen, self._options.date_format)
            for name, seen in self._survey(names, _FEWEST).items()
        }

    def width(self, name: str) -> int:
        """The length of a JSON array of numbers, or 0 for a scalar."""
        if isinstance(self._format, Delimited) or self._format.is_scalar(name):
            return 0
        if name not in self._widths:
            from streamblr.io.text.jsonl import vector_width

            first = next(iter(self._survey([name], 1)[name]), "")
            self._widths[name] = vector_width(first)
            if first.startswith(("[", "{")) and not self._widths[name]:
                raise DataError(
                    f"{self._name}, column {name!r}: {first[:80]!r} is nested, and only arrays of numbers "
                    "can be used. Flatten it, or leave it out by giving `features=`."
                )
        return self._widths[name]

    def pieces(
        self, columns: Mapping[str, Kind | None], start: Position | None = None, stop: int | None = None
    ) -> Iterator[Piece]:
        """From `start`, an earlier piece's end, to offset `stop`. A kind of None keeps the text as it is."""
        plan = self.plan(columns)
        if start is None or start.offset < self.start.offset:
            start = self.start
        for cut in self._stream.cuts(self._boundary, start, stop):
            yield self.piece(plan, cut)

    def plan(self, columns: Mapping[str, Kind | None]) -> Plan:
        self._check_count(list(columns))
        given = self._options.decimal
        numeric = [name for name, kind in columns.items() if kind is Kind.NUMBER]
        style = NumberStyle(
            lambda: given or self._decimal_mark(numeric),
            may_hold_commas=bool(given) or self._format.may_hold_commas,
            semicolons=self._format.delimiter == ";",
        )
        symbols = self._symbols(numeric)
        converters = [self._converter(name, kind, style, symbols.get(name, "")) for name, kind in columns.items()]
        self._refuse_totals({name: each for name, each in zip(columns, converters, strict=True) if name in numeric})
        # Read as text, so that a bare 5 among percentages is noticed.
        read_as = {name: None if symbols.get(name) else kind for name, kind in columns.items()}
        return Plan(self._name, self._format, read_as, style, converters, self._options.skip_bad_rows)

    def piece(self, plan: Plan, cut: Cut) -> Piece:
        data, line, end, terminated = cut
        whole = terminated or (self._format.is_whole(data, line) and not self._ends_in_half_a_value(plan, data))
        return Piece(end, terminated, whole, plan, data, line)

    def _ends_in_half_a_value(self, plan: Plan, data: Bytes) -> bool:
        """Whether a last record's last cell is no value, and could be the start of one, as `1e` or `2024-0` could."""
        if not isinstance(self._format, Delimited) or (name := self.header[-1]) not in plan.read_as:
            return False
        cells = self._format.sample(data, [name])[0]
        if len(cells) != 1 or not _START_OF_A_VALUE.fullmatch(cells[0].as_py() or "-"):
            return False
        try:
            plan.converters[list(plan.read_as).index(name)](cells)
        except convert.BadCell:
            return True
        return False

    def _check_count(self, names: Sequence[str]) -> None:
        if len(names) > _MOST_COLUMNS:
            raise DataError(
                f"{self._name} has {len(names):,} columns to read, and the limit for text is {_MOST_COLUMNS:,}. "
                "Choose some with `features=`."
            )

    def _refuse_totals(self, converters: Mapping[str, Callable[[pa.Array], pa.Array]]) -> None:
        """A spreadsheet's last row of totals would dominate a fit. Only a file that is all in the head can show it."""
        head = self._stream.head
        if not self._stream.head_is_all:
            return
        last_line = last_line_end(head, len(head.rstrip(b" \t\r\n,;|")))
        if not _TOTALS.match(head, last_line):
            return
        for (name, converter), cells in zip(converters.items(), self._head(list(converters)), strict=True):
            with suppress(convert.BadCell):  # Reading reports that, with its line.
                numbers = converter(cells).to_pylist()
                above = [number for number in numbers[:-1] if number]
                if len(above) > 2 and numbers[-1] and math.isclose(sum(above), numbers[-1], rel_tol=1e-4):
                    raise DataError(
                        f"{self._name}, line {1 + line_ends(head[:last_line])} is a row of totals: its {name!r} is "
                        "the sum of the rows above. Remove it."
                    )

    def _symbols(self, numeric: Sequence[str]) -> dict[str, str]:
        """The currency or per cent sign, or "", on each column's first value in the head."""
        symbols: dict[str, str] = {}
        if may_hold_symbols(self._stream.head):
            for size in (_GLANCE_BYTES, None):
                unknown = [name for name in numeric if name not in symbols]
                for name, cells in zip(unknown, self._head(unknown, size), strict=True):
                    for text in values(cells, _MOST, self._missing):
                        symbols[name] = split_symbol(text)[1]
                        break
        return symbols

    def _converter(
        self, name: str, kind: Kind | None, style: NumberStyle, symbol: str
    ) -> Callable[[pa.Array], pa.Array]:
        match kind:
            case Kind.NUMBER if width := self.width(name):
                from streamblr.io.text.jsonl import to_vectors

                return partial(to_vectors, width=width, missing=self._missing)
            case Kind.NUMBER:
                return partial(convert.to_numbers, style=style, missing=self._missing, symbol=symbol)
            case Kind.TIME:
                codes = self._options.date_format
                dates = cache(lambda: TimeStyle(list(values(self._head([name])[0])), codes))
                return partial(to_times, codes=codes, style=dates, missing=self._missing)
            case Kind.DURATION:
                return partial(to_durations, missing=self._missing)
            case Kind.CATEGORY:
                return partial(convert.to_levels, missing=self._missing)
        return lambda cells: cells

    def _head(self, names: Sequence[str], size: int | None = None) -> list[pa.Array]:
        """Conventions come from here alone, so that they are the same wherever reading starts."""
        data = self._stream.head[self._format.start.offset :]
        if size is not None or not self._stream.head_is_all:
            data = data[: self._format.boundary(data, min(size or len(data), len(data)))]
        return self._format.sample(data, names) if names else []

    def _decimal_mark(self, numeric: Sequence[str]) -> str | None:
        def marks(names: Sequence[str]) -> Iterator[str]:
            return filter(None, (shown_mark(values(cells, _MOST, self._missing)) for cells in self._head(names)))

        if mark := next(marks(numeric), None):
            return mark
        counts = Counter(self.names)
        others = set(marks([name for name in self.names if counts[name] == 1 and name not in numeric]))
        # Beside commas as delimiters, "1,2" in some other column is more likely a list.
        if others == {"."} or (others == {","} and self._format.delimiter in (";", "\t", "|")):
            return others.pop()
        return None

    def _survey(self, names: Sequence[str], enough: int) -> dict[str, Counter[str]]:
        """Each column's first values, reading on until it has `enough`."""
        seen: dict[str, Counter[str]] = {name: Counter() for name in names}
        short = list(seen)
        cuts = self._stream.cuts(self._boundary, self.start, look_ahead=True)
        while short and (cut := next(cuts, None)):
            for name, cells in zip(short, self._format.sample(cut[0], short), strict=True):
                seen[name].update(values(cells, _MOST, self._missing))
            short = [name for name in short if seen[name].total() < enough]
        return seen
