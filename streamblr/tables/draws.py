"""Thompson draws of the mean at named rows."""

from collections import defaultdict

import numpy as np

from streamblr.design.events import Event
from streamblr.design.terms import Level
from streamblr.errors import UndeterminedError
from streamblr.linalg.arrays import Array
from streamblr.tables.member import unseen_prior
from streamblr.tables.state import State


def thompson(state: State, events: list[Event], count: int, random: np.random.Generator) -> Array:
    """(targets, count, rows). Rows of one group share each draw, also of a level that has only its prior."""
    means = np.empty((len(state.design.targets), count, len(events)))
    rows_of = defaultdict(list)
    for row, event in enumerate(events):
        rows_of[event.key].append(row)
    for key, rows in rows_of.items():
        member = state.answering(key)
        posterior = member.live.snapshot().require_determined()
        noise = posterior.draw_noise(count, random)
        coefficients = posterior.draw(noise, random)
        effects: dict[tuple[int, Level], Array] = {}
        for row in rows:
            unseen = member.fill(events[row])
            means[:, :, row] = coefficients[:, 0] + member.x @ coefficients[:, 1:]
            for term, level, value in unseen:
                if (term, level) not in effects:
                    centre, relative = unseen_prior(state.design, posterior, term, level)
                    if not np.isfinite(relative).all():
                        name = state.design.sparse[term].level_name(level)
                        raise UndeterminedError(
                            f"No row has had {name!r}, and a flat prior gives nothing to draw from."
                        )
                    effects[term, level] = centre + relative[:, None] * noise * random.standard_normal(noise.shape)
                means[:, :, row] += value * effects[term, level]
    return means
