"""Predictions at events."""

from streamblr.design.events import Event
from streamblr.groups.store import GroupStore
from streamblr.inference.prediction import Prediction


def predict(store: GroupStore, event: Event) -> Prediction:
    stack, group = store.answering(event.key)
    x, unseen = stack.encoder.encode(event)
    return stack.posterior.predict(x, unseen, group)


def unseen_levels(store: GroupStore, event: Event) -> dict[str, str]:
    """By column, the event's key or else those of its levels that its regression lacks."""
    by, key = store.design.settings.by, store.key(event.key)
    if by is not None and key not in store.places:
        return {by: event.key}
    (stack, group), found = store.find(key), dict[str, str]()
    for i, (term, (level, _)) in enumerate(zip(store.design.sparse, event.levels, strict=True)):
        code = stack.features.code(i, level)
        if code < 0 or (by is not None and stack.posterior.lacks(group, stack.features.starts[i] + code)):
            found[term.key] = ":".join(level)
    return found
