"""Saving and loading: atomic, checksummed, versioned, and free of pickle."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from streamblr.checkpoint.places import place_of
from streamblr.checkpoint.writer import Writer, read
from streamblr.design.settings import MAX_COEFFICIENTS, Settings
from streamblr.design.terms import Design
from streamblr.errors import CheckpointError
from streamblr.ledger.entries import Ledger
from streamblr.model import Model
from streamblr.sequential import SequentialPosterior
from streamblr.tables.member import Member
from streamblr.tables.state import State

__all__ = ["Writer", "load", "load_model", "missing", "save"]


def _named(posterior: SequentialPosterior) -> Model:
    """The same state as a Model with the columns x0, x1, ... and y."""
    posterior.snapshot()  # so that the tuning is done once, and not again on the original
    live = posterior.__getstate__()
    layout = live.penalty.layout
    targets = ["y"] if layout.targets == 1 else [f"y{i}" for i in range(layout.targets)]
    limit = max(MAX_COEFFICIENTS, len(layout.names))
    settings = Settings.of(targets, layout.names[1:], intercept=layout.intercept, max_coefficients=limit)
    time = "time" if live.forgetting.timed else None
    settings = replace(settings, prior=live.penalty.prior, forgetting=live.forgetting, time=time)
    design = Design.resolve(settings, [], lambda names: dict.fromkeys(names))
    return Model.of(settings, State(design, members={"": Member(design, [], live)}), Ledger())


def save(model: Model | SequentialPosterior, path: str | os.PathLike[str]) -> None:
    with Writer(path) as writer:
        writer.require_replaceable()
        writer.unnamed = isinstance(model, SequentialPosterior)
        writer.save(_named(model) if isinstance(model, SequentialPosterior) else model)


def missing(name: str) -> CheckpointError:
    return CheckpointError(f"There is no checkpoint at {name}. Check the path, or create one with `fit()`.")


def _read(path: str | os.PathLike[str]) -> tuple[Model, bool]:
    place = place_of(path)
    if (found := read(place)) is None:
        raise missing(place.name)
    return found


def load_model(path: str | os.PathLike[str]) -> Model:
    """Any checkpoint as a Model."""
    return _read(path)[0]


def load(path: str | os.PathLike[str]) -> Any:
    """The Model or SequentialPosterior that was saved at a path or URI, ready to go on learning."""
    model, unnamed = _read(path)
    state = model.__getstate__()[1] if unnamed else None
    return model if state is None else SequentialPosterior.of(state.member("").live)
