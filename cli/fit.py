from contextlib import ExitStack
from typing import Any

import click

from streamblr.runtime.lazy import needing_extra

from . import options
from .tables import print_summary
from .terminal import Interrupted, ProgressBar, say


@click.command()
@options.sources_argument
@click.option(
    "--checkpoint",
    required=True,
    metavar="PATH",
    help="The model's file or URI. If it exists, the fit goes on from it.",
)
@options.columns_option("--target", "The column to predict, or several.")
@options.columns_option("--features", "The columns to predict from.  [default: every other column]")
@click.option("--formula", help="Target and terms in one, such as 'log(y) ~ a + I(a**2) + city:a'.")
@options.columns_option("--categorical", "Numeric columns to treat as categories. Text always is.")
@click.option("--weight", metavar="COLUMN", help="Precision weights, as in weighted least squares.")
@click.option("--by", metavar="COLUMN", help="Keep one model for each value of this column.")
@click.option("--where", metavar="CONDITION", help="""Learn only from rows such as 'price > 0 and country == "NO"'.""")
@click.option("--no-intercept", is_flag=True, help="Fit a line through the origin.")
@options.prior_options
@click.option(
    "--half-life",
    metavar="ROWS|DURATION",
    help="Forget: a row's weight halves after this many rows, or after a time such as 7d.",
)
@click.option("--window", metavar="DURATION", help="Keep only the rows this near to the latest time, such as 90d.")
@click.option("--time", metavar="COLUMN", help="The clock for a --window, or a --half-life that is a duration.")
@click.option(
    "--allow-future", is_flag=True, default=None, help="Accept a time so far ahead that it erases all earlier rows."
)
@options.threads_option
@click.option(
    "--checkpoint-every",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Time between saves.  [default: 10]",
)
@click.option("--scheduler", metavar="ADDRESS|local", help="Have a Dask cluster read the files.")
@click.option("--watch", is_flag=True, help="Keep reading files as they land, or a pipe that never ends.")
@click.option("--restart", is_flag=True, help="Start over. The checkpoint is replaced once the new fit succeeds.")
@click.option(
    "--deleted",
    type=click.Choice(["keep", "drop"]),
    help="Keep the rows of counted files that are deleted, as for an inbox, or drop them, as for a mirror. "
    "The answer is remembered.",
)
@click.option("--count-duplicates", is_flag=True, help="Count a file even if its content has been read before.")
@click.option("--allow-missing", is_flag=True, help="Go on even if missing values cost most of the rows.")
@click.option("--skip-bad-rows", is_flag=True, help="Leave out and count rows that would be errors. It is remembered.")
@click.option("--max-coefficients", type=click.IntRange(1), metavar="N", help="Refuse a larger model.  [default: 4096]")
@click.option("--max-levels", type=click.IntRange(1), metavar="N", help="Refuse a larger key.  [default: 20000000]")
@click.option("--max-groups", type=click.IntRange(1), metavar="N", help="Refuse more groups.  [default: 100000]")
@options.text_options
def fit(sources: tuple[str, ...], no_intercept: bool, scheduler: str | None, **rest: Any) -> None:
    """Learn from files, and save the posterior.

    A source is a Parquet, Arrow, CSV, TSV or JSON Lines file, a folder, a glob, an s3:// URI, or - for
    standard input. Kill the command at any moment and run it again: every row counts exactly once. Once the
    checkpoint exists, it needs only the sources and --checkpoint.

    \b
    Example:
      streamblr fit data/flights --target arr_delay --features dep_delay,carrier --checkpoint m.blr
    """
    import streamblr

    arguments = options.given(rest | {"intercept": False if no_intercept else None})
    try:
        with ExitStack() as stack:
            if scheduler:
                with needing_extra("dask"):
                    from streamblr.integrations.dask import connected
                from streamblr.runtime.threads import default_threads

                arguments["client"] = stack.enter_context(connected(scheduler, rest["threads"] or default_threads()))
            model = streamblr.fit(sources, on_progress=stack.enter_context(ProgressBar()), **arguments)
    except Interrupted:
        if "-" in sources and not rest["watch"]:
            say("Stopped. Nothing from the pipe was counted. To save as it goes, it needs `watch=True`.")
        else:
            say("Stopped. Run the same command to go on.")
        if rest["watch"]:
            return
        raise
    print_summary(model.summary(), rest["checkpoint"])
