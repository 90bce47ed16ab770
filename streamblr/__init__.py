"""Exact Bayesian linear regression for data that never stops or never fits in memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamblr.errors import CheckpointError, DataError, StreamblrError, UndeterminedError, UsageError

if TYPE_CHECKING:
    from streamblr.inference.prediction import Prediction
    from streamblr.inference.priors import Stated
    from streamblr.ingest import fit
    from streamblr.loading import load
    from streamblr.model import Model
    from streamblr.sequential import SequentialPosterior, warm_up

# Imported on first use, so that the command line starts without NumPy and a service without pyarrow's readers.
_HOMES = {
    "Model": "model",
    "Prediction": "inference.prediction",
    "SequentialPosterior": "sequential",
    "Stated": "inference.priors",
    "fit": "ingest",
    "load": "loading",
    "warm_up": "sequential",
}

__all__ = [
    "CheckpointError",
    "DataError",
    "Model",
    "Prediction",
    "SequentialPosterior",
    "Stated",
    "StreamblrError",
    "UndeterminedError",
    "UsageError",
    "fit",
    "load",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamblr' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"streamblr.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
