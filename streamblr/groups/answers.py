"""Predictions and Thompson draws at events."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from streamblr.design.events import Event
from streamblr.design.labels import name_identity
from streamblr.groups.store import GroupStore
from streamblr.inference.penalty import Unseen
from streamblr.inference.prediction import Prediction
from streamblr.linalg.arrays import Array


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


def draw(store: GroupStore, events: Sequence[Event], count: int, random: np.random.Generator) -> Array:
    """(targets, count, rows). Rows of one group share each draw, also of a level that has only its prior."""
    means = np.empty((len(store.design.targets), count, len(events)))
    rows_of = defaultdict(list)
    for row, event in enumerate(events):
        rows_of[store.key(event.key)].append(row)
    for rows in rows_of.values():
        stack, group = store.answering(events[rows[0]].key)
        features, unseen = np.empty((len(rows), stack.features.count)), dict[str, Unseen]()
        for i, row in enumerate(rows):
            features[i], columns = stack.encoder.encode(events[row])
            for column in columns:
                blank = column._replace(value=np.zeros(len(rows)), present=np.zeros(len(rows)))
                shared = unseen.setdefault(name_identity(column.name), blank)
                shared.value[i], shared.present[i] = column.value, 1.0
        posterior = stack.posterior.posterior(group).require_determined()
        means[:, :, rows] = posterior.draw_lines(features, list(unseen.values()), count, random)
    return means
