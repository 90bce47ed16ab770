import click

from .tables import print_summary
from .terminal import say


@click.command()
@click.argument("checkpoints", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    required=True,
    metavar="PATH",
    help="The merged checkpoint. It may be one of the inputs.",
)
@click.option("--force", is_flag=True, help="Replace the output even if it holds rows that the result lacks.")
def merge(checkpoints: tuple[str, ...], output: str, force: bool) -> None:
    """Combine models that were fitted on different rows.

    The result is the fit on all of the rows, and `fit` can go on from it. Rows that copies of one
    model share count once.

    \b
    Example:
      streamblr merge east.blr west.blr --output all.blr
    """
    from streamblr.checkpoint import Writer
    from streamblr.checkpoint.places import place_of
    from streamblr.errors import DataError, UsageError
    from streamblr.loading import load_model

    places = [place_of(checkpoint) for checkpoint in checkpoints]
    with Writer(output) as writer:
        writer.require_replaceable()
        total = None
        # An input that is also the output goes first, so that the result continues its journal.
        for checkpoint, place in sorted(
            zip(checkpoints, places, strict=True), key=lambda pair: pair[1].path != writer.place.path
        ):
            model = load_model(checkpoint)
            if unfinished := model.ledger.unfinished:
                say(f"{place.name} had not finished {unfinished.path}. Its rows count once `fit` has read it.")
            if total is None:
                total = model
                continue
            try:
                total.merge(model)
            except (DataError, UsageError) as error:
                raise DataError(f"{place.name}: {error}") from None
        assert total is not None
        writer.replace_with(total.to_checkpoint(), None if force else total.lacks)
    print_summary(total.summary(), output)
