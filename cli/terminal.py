"""Messages and the progress bar, on standard error."""

from __future__ import annotations

import json
import logging
import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click

from .flags import as_flags

if TYPE_CHECKING:
    from tqdm import tqdm

_CLEAR = "\r\x1b[K"


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def say(message: str) -> None:
    """Control characters, which may come from file names or data, are spelled out."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in as_flags(message))
    # On a terminal the message takes the progress bar's line, and the bar is drawn again below it.
    click.echo(_CLEAR + safe if sys.stderr.isatty() else safe, err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, allow_nan=False))


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class ProgressBar:
    """Rows a second and the time left, inside `with`, and only on a terminal."""

    def __init__(self) -> None:
        self._shown = sys.stderr.isatty()
        self._bar: tqdm[NoReturn] | None = None

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def __call__(self, rows: int, done: int = 0, total: int = 0) -> None:
        """`done` of `total` is in any unit, such as bytes. The rows in all are estimated from that share."""
        if not (self._shown and rows):
            return
        expected = max(rows, round(rows * total / done)) if done and total else None
        if self._bar is None:
            from tqdm import tqdm

            # A terminal that does not know its size reports 0, at which tqdm would draw nothing.
            columns, lines = os.get_terminal_size(sys.stderr.fileno())
            # Rates start at the first report, which after a resume already includes earlier work.
            self._bar = tqdm(
                initial=rows,
                total=expected,
                unit=" rows",
                unit_scale=True,
                miniters=1,
                leave=False,
                ncols=(columns or 80) - 1,
                nrows=lines or 24,
            )
        self._bar.total = expected
        self._bar.update(rows - self._bar.n)
