"""A model's tables, on standard output."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from streamblr.results.coefficients import Coefficients

# Commands that change a model print this many coefficients, and `show` prints them all.
_COEFFICIENTS_SHOWN = 200


def print_summary(table: Coefficients, checkpoint: str, most: int | None = _COEFFICIENTS_SHOWN) -> None:
    """A person at a terminal sees the extremes of a long category, and a program gets every level."""
    from streamblr.checkpoint.places import place_of

    def command(column: str) -> str:
        return shlex.join(["streamblr", "show", place_of(checkpoint).name, "--effects", column])

    click.echo(table.text(most, see_all=command if sys.stdout.isatty() else None))
