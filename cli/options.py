"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """Column names, separated by commas. One that holds a comma goes in double quotes."""
    import csv

    rows = csv.reader([value.replace("\n", " ") for value in values], skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()] if values else None


def columns_option(flag: str, text: str) -> Callable[[F], F]:
    return click.option(flag, multiple=True, callback=names, metavar="A,B", help=text)


def _numbers(_: click.Context, __: click.Parameter, value: str | None) -> float | list[float] | None:
    try:
        return None if value is None else [float(part) for part in value.split(",")] if "," in value else float(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a number, or numbers separated by commas.") from None


checkpoint_argument = click.argument("checkpoint")
sources_argument = click.argument("sources", nargs=-1, required=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, with floats at full precision.")
threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    help="Threads to use. Changes no bit of the result.  [default: the cores, up to 8]",
)
level_option = click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    show_default=True,
    help="Probability in each interval.",
)
text_options = together(
    click.option("--encoding", help="Encoding of text files.  [default: utf-8]"),
    click.option("--delimiter", help="Field separator, such as ';' or 'tab'.  [default: from the file]"),
    click.option("--decimal", type=click.Choice([".", ","]), help="Decimal mark.  [default: from the file]"),
    click.option("--date-format", metavar="CODES", help="How dates are written, such as '%d/%m/%Y'."),
    click.option(
        "--missing-values",
        metavar="A,B",
        help="Words and numbers that mean missing, in any format, such as '-999,***'.  "
        "[default: NA, null and the like, in text files]",
    ),
)
prior_options = together(
    click.option(
        "--prior-precision",
        metavar="A",
        callback=_numbers,
        help="State the prior N(0, 1/A) for every coefficient, the intercept too.",
    ),
    click.option(
        "--noise-precision",
        metavar="B",
        callback=_numbers,
        help="State the noise variance 1/B.  [default: learned]",
    ),
    click.option(
        "--ridge",
        metavar="R",
        callback=_numbers,
        help="State the prior N(0, sigma^2/R), with a flat intercept. 0 is least squares.",
    ),
    click.option(
        "--prior",
        metavar="FILE",
        help="State means and SDs by column name, in JSON, TOML or CSV.",
    ),
    click.option("--ard", is_flag=True, default=None, help="Learn a prior strength for each numeric column."),
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user typed."""
    return {name: value for name, value in options.items() if value is not None}
