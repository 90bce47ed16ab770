from typing import Any

import click

from . import options
from .tables import print_summary


@click.command()
@options.checkpoint_argument
@options.prior_options
def tune(checkpoint: str, **prior: Any) -> None:
    """Swap or relearn the prior, without reading any data.

    The options state the whole new prior. With none, it is the automatic one.

    \b
    Example:
      streamblr tune m.blr --ridge 0
    """
    from streamblr.checkpoint import Writer, missing
    from streamblr.model import Model

    arguments = options.given(prior)
    with Writer(checkpoint) as writer:
        if (stored := writer.load()) is None:
            raise missing(writer.name)
        model = Model.from_checkpoint(stored)
        model.tune(**arguments)
        table = model.summary()  # a prior that leaves the model undetermined is not saved
        writer.save(model.to_checkpoint())
    print_summary(table, checkpoint)
