import os

import click

from . import options
from .tables import print_summary
from .terminal import say


@click.command()
@options.checkpoint_argument
@click.argument("paths", nargs=-1, required=True)
@options.threads_option
def remove(checkpoint: str, paths: tuple[str, ...], threads: int | None) -> None:
    """Take counted files out of a model, exactly.

    Name files, folders or globs, whether or not they still exist; `streamblr show --files` lists them. The
    result is the fit on the other rows. Some other files may be read again.

    \b
    Example:
      streamblr remove m.blr lake/day=2024-03-01
    """
    from streamblr.checkpoint import Writer, missing
    from streamblr.design.columns import listing
    from streamblr.errors import UndeterminedError
    from streamblr.model import Model

    with Writer(checkpoint) as writer:
        if (stored := writer.load()) is None:
            raise missing(writer.name)
        model = Model.from_checkpoint(stored)
        before = model.n_rows
        removed = model.remove(paths, threads=threads)
        writer.save(model.to_checkpoint())
    say(f"Took out {listing(removed, 3)}. The model had {before:,} rows, and has {model.n_rows:,}.")
    if there := [path for path in removed if os.path.exists(path)]:
        say(f"To keep a later fit from counting them again, move or correct {listing(there, 3)}.")
    try:
        print_summary(model.summary(), checkpoint)
    except UndeterminedError as error:
        say(str(error))
