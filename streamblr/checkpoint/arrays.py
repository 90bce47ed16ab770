"""The checkpoint of a SequentialPosterior. It reads as that of a Model, so every command works on it."""

from dataclasses import replace
from typing import Any

from streamblr.checkpoint.container import Checkpoint
from streamblr.design.columns import columns_to_state
from streamblr.design.settings import MAX_COEFFICIENTS, Settings
from streamblr.design.terms import Design
from streamblr.inference.posterior import Posterior
from streamblr.results.columns import coefficient_columns
from streamblr.summaries.forgetting import Forgetting


def of_arrays(
    posterior: Posterior, forgetting: Forgetting, learned: dict[str, Any], ledger: dict[str, Any]
) -> Checkpoint:
    """The features keep their names, and the targets are called y, or y0, y1 and so on."""
    layout = posterior.penalty.layout
    targets = ["y"] if layout.targets == 1 else [f"y{i}" for i in range(layout.targets)]
    limit = max(MAX_COEFFICIENTS, len(layout.names))
    settings = Settings.of(targets, layout.names[1:], intercept=layout.intercept, max_coefficients=limit)
    time = "time" if forgetting.timed else None
    settings = replace(settings, prior=posterior.penalty.prior, forgetting=forgetting, time=time)
    state = {
        "settings": settings.to_state(),
        "columns": columns_to_state(Design.resolve(settings, [], dict.fromkeys).columns),
        "groups": {"stacks": [{"levels": [], "posterior": learned}], "keys": [""], "places": [[0, 0]]},
        "ledger": ledger,
        "arrays": True,
    }
    return Checkpoint(state, coefficient_columns([([None], posterior)], targets, with_cov=True))
