"""Starting over beside a checkpoint, which stays as it is until the new fit has succeeded."""

from __future__ import annotations

import json
import os
from typing import Any

import xxhash

from streamblr.checkpoint import Writer
from streamblr.errors import CheckpointError, UsageError
from streamblr.io.files import File
from streamblr.io.sources import Input
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.rereading import starts_with
from streamblr.model import Model

_KEY = "restart"


def restarted(writer: Writer, options: dict[str, Any], reading: dict[str, Any]) -> Model:
    """The unfinished restart under the same options, if there is one, and else a new model."""
    if not options.keys() & {"target", "formula"}:
        raise UsageError(
            "`restart=True` discards the checkpoint with its settings, so give `target=` or `formula=` again."
        )
    writer.discard()
    fresh = Model(**options)
    request = json.dumps([fresh.settings.to_state(), reading], default=lambda array: array.tolist(), sort_keys=True)
    fresh.ledger.options[_KEY] = xxhash.xxh3_128_hexdigest(os.fsencode(request))
    try:
        staged = None if (stored := writer.load_staged()) is None else Model.from_checkpoint(stored)
    except CheckpointError:
        staged = None
    return staged if staged and staged.ledger.options.get(_KEY) == fresh.ledger.options[_KEY] else fresh


def still_holds(model: Model, sources: list[Input]) -> bool:
    """Whether every file that an unfinished restart has counted is among the sources, as it was or grown."""
    ledger, files = model.ledger, {source.path: source for source in sources if isinstance(source, File)}
    return all(
        (file := files.get(entry.path))
        and (ledger.has_unchanged(file) or (entry.end and starts_with(Fingerprint(file), entry)))
        for entry in ledger.entries
    )


def anew(model: Model, options: dict[str, Any]) -> Model:
    fresh = Model(**options)
    fresh.ledger.options = model.ledger.options
    return fresh


def is_staged(model: Model) -> bool:
    return _KEY in model.ledger.options


def finish(model: Model) -> None:
    model.ledger.options.pop(_KEY, None)
