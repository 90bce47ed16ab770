"""The one place where models reach up to the layers above them, each imported on first use."""

from __future__ import annotations

import os
from typing import Any


def save(model: Any, path: str | os.PathLike[str]) -> None:
    from streamblr import checkpoint

    checkpoint.save(model, path)


def evaluate(model: Any, sources: Any, **options: Any) -> Any:
    from streamblr.checks.evaluate import evaluate

    return evaluate(model, sources, **options)


def plot(model: Any, **options: Any) -> Any:
    from streamblr.integrations.report import plot

    return plot(model, **options)
