"""The one place where models reach up to the layers above them, each imported on first use."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from streamblr.errors import UsageError


def save(model: Any, path: str | os.PathLike[str]) -> None:
    from streamblr import checkpoint

    checkpoint.save(model, path)


def evaluate(model: Any, sources: Any, **options: Any) -> Any:
    from streamblr.checks.evaluate import evaluate

    return evaluate(model, sources, **options)


def plot(model: Any, **options: Any) -> Any:
    return integration("report", "report").plot(model, **options)


def integration(module: str, extra: str) -> Any:
    """One of the optional integrations, or a message that says how to install it."""
    try:
        return import_module(f"streamblr.{module}")
    except ModuleNotFoundError as error:
        raise UsageError(f"This needs {error.name}. In the streamblr folder, run: pip install '.[{extra}]'") from None
