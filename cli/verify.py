from typing import Any

import click

from . import options
from .terminal import print_json


@click.command()
@options.checkpoint_argument
@options.sources_argument
@options.json_option
@options.text_options
def verify(checkpoint: str, sources: tuple[str, ...], as_json: bool, **text: Any) -> None:
    """Check a checkpoint against the batch formula.

    Reads the sources again, solves by a route that shares no update code, and prints how many digits agree
    and whether the rows match the ledger. Exits 1 on a mismatch, or if fewer than 3 digits agree.

    \b
    Example:
      streamblr verify m.blr data/flights
    """
    from streamblr.checks.verify import verify as check
    from streamblr.loading import load_model

    verdict = check(load_model(checkpoint), sources, **text)
    print_json(verdict.to_dict()) if as_json else click.echo(str(verdict))
    if not verdict.ok:
        raise click.exceptions.Exit(1)
