from typing import Any

import click

from streamblr.runtime.lazy import needing_extra

from . import options
from .terminal import say


@click.command()
@options.checkpoint_argument
@click.argument("sources", nargs=-1)
@click.option(
    "--output", "-o", default="report.html", show_default=True, metavar="PATH", help="The page, or '-' to print it."
)
@options.level_option
@options.threads_option
@options.text_options
def report(checkpoint: str, sources: tuple[str, ...], output: str, **rest: Any) -> None:
    """Write one HTML page that works offline.

    It shows the coefficients, their correlations and what was read. Given sources, it adds scores,
    calibration and residual plots.

    \b
    Example:
      streamblr report m.blr data/flights --output report.html
    """
    with needing_extra("report"):
        from streamblr.report import write

    write(checkpoint, sources, output, **rest)
    if output != "-":
        say(f"Wrote {output}.")
