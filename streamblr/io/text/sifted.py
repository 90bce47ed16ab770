"""What a format makes of a run of records."""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

# For each record that gives no row, by its first line, a function that says why.
Faults = dict[int, Callable[[], str]]


class Sifted(NamedTuple):
    """The rows that could be read and, unless all was clean, the line that each starts on."""

    columns: list[pa.Array]
    lines: list[int] | None
    faults: Faults
