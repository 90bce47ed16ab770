"""Messages and the progress bar, on standard error."""

import json
import logging
import shutil
import sys
import time
from typing import Any

import click

from .flags import as_flags

_CLEAR = "\r\x1b[K"


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def say(message: str) -> None:
    """Control characters, which may come from file names or data, are spelled out."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in as_flags(message))
    click.echo(_CLEAR * sys.stderr.isatty() + safe, err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, allow_nan=False))


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _short(count: float) -> str:
    size, suffix = next((pair for pair in [(1e9, "G"), (1e6, "M"), (1e3, "k")] if count >= pair[0]), (1, ""))
    return f"{count / size:.1f}{suffix}" if suffix else f"{count:.0f}"


class ProgressBar:
    """Rows a second and the time left, inside `with`, and only on a terminal."""

    def __init__(self) -> None:
        self._shown = sys.stderr.isatty()
        self._start = time.monotonic()
        self._first: tuple[float, int, int] | None = None
        self._drawn = 0.0

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            click.echo(_CLEAR, err=True, nl=False)

    def __call__(self, rows: int, done: int = 0, total: int = 0) -> None:
        now = time.monotonic()
        if not self._shown or now - self._drawn < 0.1:
            return
        # Rates start at the first report, which after a resume already includes earlier work.
        self._first = self._first or (now, rows, done)
        since, rows_before, done_before = self._first if now > self._first[0] else (self._start, 0, 0)
        self._drawn, elapsed = now, max(now - since, 1e-6)
        line = f"{_short(rows)} rows  {_short((rows - rows_before) / elapsed)} rows/s"
        if total and done > done_before:
            share = min(done / total, 1.0)
            minutes, seconds = divmod(round(max(total - done, 0) * elapsed / (done - done_before)), 60)
            line = f"[{'#' * round(24 * share):-<24}] {share:4.0%}  {line}  {minutes}:{seconds:02} left"
        click.echo(_CLEAR + line[: shutil.get_terminal_size().columns - 1], err=True, nl=False)
