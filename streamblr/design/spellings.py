"""Which spellings of one number the events keep apart.

One call is a source, and so are all events together for the levels that they brought in.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from streamblr.design import key_labels
from streamblr.design.events import Event
from streamblr.design.labels import Apart, FromValue, identity, is_value, kept_apart
from streamblr.design.terms import Design

# For each factor and identity that an event brought in as text, that text.
EventSpellings = dict[tuple[str, str], str]
# Whether the model lacks an event's label for one factor of one categorical term, or of BY.
IsNew = Callable[[Event, int, int], bool]
BY = -1


def _spelled_values(design: Design, event: Event) -> Iterator[tuple[str, str, int, int]]:
    """Each number or time that an event gives as text: its factor's name, that text, its term and its factor."""
    if design.settings.by is not None and not isinstance(event.key, FromValue) and is_value(event.key):
        yield design.settings.by, event.key, BY, 0
    for term, (level, _) in enumerate(event.levels):
        for i, text in enumerate(level):
            if not isinstance(text, FromValue) and is_value(text):
                yield design.sparse[term].categorical[i].name, text, term, i


def respelled(
    design: Design, events: Sequence[Event], earlier: EventSpellings, is_new: IsNew
) -> tuple[Apart, EventSpellings]:
    """What the events keep apart, and the spellings that they add to the `earlier` ones."""
    texts, brought = defaultdict(set), {}
    for event in events:
        for factor, text, *place in _spelled_values(design, event):
            texts[factor].add(text)
            if (number := (factor, identity(text))) in earlier:
                texts[factor].add(earlier[number])
            elif is_new(event, *place):
                brought[number] = text
    apart = [kept_apart(factor, own) for factor, own in texts.items() if len(own) > 1]
    return frozenset().union(*apart), brought


def spellings_to_state(spellings: EventSpellings) -> list[dict[str, Any]]:
    """As arrays for each factor, since a large key may have millions."""
    columns: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for (factor, shared), text in spellings.items():
        columns[factor][0].append(shared)
        columns[factor][1].append(text)
    return [
        {"factor": factor, "labels": [key_labels.to_state(key_labels.of_texts(texts)) for texts in both]}
        for factor, both in columns.items()
    ]


def spellings_from_state(state: list[dict[str, Any]]) -> EventSpellings:
    return {
        (own["factor"], shared): text
        for own in state
        for shared, text in zip(*map(key_labels.texts_from_state, own["labels"]), strict=True)
    }
