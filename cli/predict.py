from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from . import options
from .terminal import ProgressBar, say


@click.command()
@options.checkpoint_argument
@options.sources_argument
@click.option(
    "--output",
    "-o",
    default="-",
    metavar="PATH",
    help="A .parquet, .arrow, .csv or .tsv file.  [default: CSV on standard output]",
)
@options.level_option
@options.columns_option("--keep", "Input columns to copy into the output, such as an ID.")
@options.threads_option
@options.text_options
def predict(
    checkpoint: str,
    sources: tuple[str, ...],
    output: str,
    level: float,
    keep: list[str] | None,
    threads: int | None,
    missing_values: str | None,
    **text: str | None,
) -> None:
    """Predict every row, with an interval.

    Writes prediction, se, lower and upper for a new observation, in the order of the input. They are null
    where a feature is missing.

    \b
    Example:
      streamblr predict m.blr new.parquet --keep id --output predictions.parquet
    """
    from streamblr.io.overwriting import is_standard_output, require_replaceable
    from streamblr.io.scan import Scan
    from streamblr.io.writers import format_of, write_tables
    from streamblr.loading import load_model
    from streamblr.results.predictions import prediction_tables

    format_of(output)
    model = load_model(checkpoint)
    snapshot = model.snapshot(missing_values=missing_values)
    scan = Scan.of(sources, snapshot.design, model.ledger.options, text, threads)
    require_replaceable(output, model.ledger.paths, scan.inputs, [*(keep or []), *snapshot.design.inputs])
    if output == "-":
        scan = replace(scan, inputs=[one for one in scan.inputs if not is_standard_output(one)])
    rows = nulls = 0

    def counted(bar: ProgressBar) -> Iterator[Any]:
        nonlocal rows, nulls
        for table in prediction_tables(snapshot, scan, level, keep or []):
            rows, nulls = rows + table.num_rows, nulls + table.columns[-4].null_count
            bar(rows)
            yield table

    with ProgressBar() as bar:
        write_tables(counted(bar), output)
    cause = "a feature is missing"
    if model.settings.by is not None:
        cause += f", or no fit for that {model.settings.by} exists and the prior alone cannot predict"
    message = f"Predicted {rows - nulls:,} rows"
    if any(target.column is None for target in snapshot.design.targets):
        message += f", on the scale of {', '.join(model.settings.target_names)}"
    say(f"{message}. {nulls:,} more are null, because {cause}." if nulls else f"{message}.")
