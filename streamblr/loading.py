"""From a checkpoint to whatever was saved there."""

from __future__ import annotations

import os

from streamblr import checkpoint
from streamblr.model import Model
from streamblr.sequential import SequentialPosterior


def load_model(path: str | os.PathLike[str]) -> Model:
    """Any checkpoint as a Model. That of a SequentialPosterior has the columns x0, x1, ... and y."""
    return Model.from_checkpoint(checkpoint.read(path))


def load(path: str | os.PathLike[str]) -> Model | SequentialPosterior:
    """The Model or SequentialPosterior that was saved at a path or URI, ready to go on learning."""
    model = load_model(path)
    return model.as_arrays() or model
