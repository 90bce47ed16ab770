"""Thompson draws at dicts, of shape (targets, count, rows): joint within a key, and independent between keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from streamblr.design.events import Event, Row, key_of, parse_all
from streamblr.design.labels import name_identity
from streamblr.design.rows import NOT_PLAIN
from streamblr.groups import answers
from streamblr.groups.store import GroupStore
from streamblr.inference import first_draws
from streamblr.inference.penalty import Unseen
from streamblr.inference.prediction import NoScaleError, Prediction, student_scales
from streamblr.linalg.arrays import Array, Indices
from streamblr.summaries.summary import FADED, Summary


def draw(store: GroupStore, rows: list[Row], count: int, random: np.random.Generator) -> Array:
    settings = store.design.settings
    if settings.by is not None and rows and (not store.pools or store.stacks[0].posterior.population):
        return _of_keys(store, rows, count, random)
    events = parse_all(store.design, rows, learning=False)
    if store.pools or not rows:
        return _without_population(store, events, count, random)
    try:
        return _of_one_key(store, events, count, random)
    except NoScaleError:
        if not settings.prior.automatic:
            raise
        return _without_population(store, events, count, random)


def _of_one_key(store: GroupStore, events: Sequence[Event], count: int, random: np.random.Generator) -> Array:
    """The rows share each draw, also of a level that has only its prior."""
    stack, group = store.answering(events[0].key)
    features, unseen = np.empty((len(events), stack.features.count)), dict[str, Unseen]()
    for i, event in enumerate(events):
        features[i], columns = stack.encoder.encode(event)
        for column in columns:
            blank = column._replace(value=np.zeros(len(events)), present=np.zeros(len(events)))
            shared = unseen.setdefault(name_identity(column.name), blank)
            shared.value[i], shared.present[i] = column.value, 1.0
    posterior = stack.posterior.posterior(group).require_determined()
    return posterior.draw_lines(features, list(unseen.values()), count, random)


def _predictions(store: GroupStore, rows: list[Row]) -> tuple[list[str], list[Prediction]]:
    """Each row's key and prediction, by the quick route where it is plain."""
    design, by = store.design, store.design.settings.by or ""
    places, spellings, newcomer = store.places, store.spellings, store.newcomer()
    keys, predictions = [], []
    for row in rows:
        try:
            if type(key := row[by]) is int:
                key = str(key)
            if type(key) is not str or key not in places or key in spellings:
                key = store.key(key_of(design, row))
            if (place := places.get(key)) is not None:
                stack, group = store.stacks[place[0]], place[1]
            elif newcomer is not None:
                stack, group = newcomer, 0
            else:
                raise KeyError(key)
            prediction = stack.posterior.predict_plain(stack.encoder.plain(row), group)
        except NOT_PLAIN:
            break
        keys.append(key)
        predictions.append(prediction)
    for event in parse_all(design, rows, learning=False)[len(keys) :] if len(keys) < len(rows) else ():
        keys.append(store.key(event.key))
        predictions.append(answers.predict(store, event))
    return keys, predictions


def _moments(predictions: list[Prediction], targets: int) -> Array:
    """(4, targets, rows)."""
    if targets == 1:
        return np.fromiter(chain.from_iterable(predictions), float).reshape(-1, 1, 4).T
    return np.array([np.broadcast_arrays(*one) for one in predictions]).transpose(1, 2, 0)


def _numbered(values: Sequence[Hashable]) -> tuple[Indices, Indices]:
    """Each value's number among the distinct ones, and where each of those first stands."""
    numbers = {value: i for i, value in enumerate(dict.fromkeys(values))}
    if len(numbers) == len(values):
        return np.arange(len(values)), np.arange(len(values))
    codes = np.array([numbers[value] for value in values], np.intp)
    return codes, np.unique(codes, return_index=True)[1]


def _of_keys(store: GroupStore, rows: list[Row], count: int, random: np.random.Generator) -> Array:
    """A key with one row needs only its prediction, so those are drawn all at once."""
    keys, predictions = _predictions(store, rows)
    mean, se, se_mean, dof = _moments(predictions, len(store.design.targets))
    codes, firsts = _numbered(keys)
    is_alone = (np.bincount(codes)[codes] == 1) & np.isfinite(se).all(axis=0)
    scales = student_scales(np.where(is_alone, dof, np.inf), count, random)
    deviations = np.where(is_alone, se_mean, 0.0)[:, None] * scales * random.standard_normal(scales.shape)
    together = defaultdict(list)
    for i in np.flatnonzero(~is_alone).tolist():
        together[keys[i]].append(i)
    for own in together.values():
        events = parse_all(store.design, [rows[i] for i in own], learning=False)
        deviations[:, :, own] = _of_one_key(store, events, count, random) - mean[:, None, own]
    if store.pools and len(store.stacks) == 1:
        noise_sds = np.sqrt(np.maximum(se - se_mean, 0.0)[:, firsts] * (se + se_mean)[:, firsts])
        deviations *= _widenings(store, [keys[i] for i in firsts.tolist()], noise_sds, count, random)[:, :, codes]
    return np.asarray(mean[:, None] + deviations)


def _widenings(store: GroupStore, keys: list[str], noise_sds: Array, count: int, random: np.random.Generator) -> Array:
    """What each key's deviations are multiplied by. See `Population.widenings`."""
    posterior, places = store.stacks[0].posterior, store.places
    groups = np.array([places[key][1] if key in places else -1 for key in keys], np.intp)
    widenings, seen = np.ones((len(noise_sds), count, len(keys))), np.flatnonzero(groups >= 0)
    rows, is_constant = posterior.constant_targets(groups[seen])
    for target, population in enumerate(posterior.population):
        own = noise_sds[target, seen], rows, is_constant[target]
        widenings[target][:, seen] = population.widenings(*own, count, random)
    return widenings


def _without_population(store: GroupStore, events: Sequence[Event], count: int, random: np.random.Generator) -> Array:
    """About each key's mean, as if it had one more row at the mean of all. A key that has varied uses its own fit."""
    targets, stack, keys = len(store.design.targets), store.stacks[0], [store.key(event.key) for event in events]
    known = stack.posterior.summary(slice(stack.posterior.n_groups), tied=True)[:, FADED]
    mean, sd = first_draws.target_moments(known, targets)
    own, places = Summary.empty(known.width, len(events)), [store.places.get(key) for key in keys]
    if store.pools and (seen := [i for i, place in enumerate(places) if place and place.stack == 0]):
        own[seen] = known[[store.places[keys[i]].group for i in seen]]
    rows = [(key, *event.numbers, *event.levels) for key, event in zip(keys, events, strict=True)]
    centres = mean[:, None] + (own.mean[:, -targets:] - mean).T * (own.count / (own.count + 1))
    sds = sd[:, None] / np.sqrt(own.count + 1)
    draws = centres[:, None] + sds[:, None] * first_draws.standard_draws(rows, targets, count, random)
    varied = defaultdict(list)
    for i in np.flatnonzero(first_draws.have_varied(own, targets)).tolist():
        varied[keys[i]].append(i)
    for some in varied.values():
        with suppress(NoScaleError):
            draws[:, :, some] = _of_one_key(store, [events[i] for i in some], count, random)
    return np.asarray(draws)
