from typing import Any

import click

from . import options
from .terminal import print_json


@click.command()
@options.checkpoint_argument
@options.sources_argument
@click.option("--by", metavar="COLUMN", help="Also score each level of this column.")
@click.option("--where", metavar="CONDITION", help="Score only these rows.  [default: the model's own filter]")
@click.option(
    "--progressive",
    is_flag=True,
    help="Score each chunk before learning from it. The checkpoint is not changed.",
)
@click.option("--warm", is_flag=True, help="Start --progressive from the model, which has seen none of these rows.")
@options.json_option
@options.threads_option
@options.text_options
def evaluate(checkpoint: str, sources: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Score predictions: RMSE, R^2, log density and interval coverage.

    \b
    Example:
      streamblr evaluate m.blr data/flights --by carrier
    """
    from streamblr.loading import load_model

    scores = load_model(checkpoint).evaluate(sources, **rest)
    print_json(scores.to_dict()) if as_json else click.echo(str(scores))
