"""How well the model predicts the rows that it is about to learn."""

from __future__ import annotations

import json
import logging
import math
import random
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streamblr.design import events
from streamblr.errors import StreamblrError, UndeterminedError
from streamblr.groups import answers
from streamblr.inference.prediction import Prediction, quantile
from streamblr.keyed.forms import Store
from streamblr.keyed.store import KeyedStore
from streamblr.model import Model
from streamblr.server.bodies import Rows
from streamblr.server.columns import used

log = logging.getLogger("streamblr")

RECENT_ROWS = 1_000
_MOST_ROWS_CHECKED = 256  # of one request
# Checks may take this share of the time, and save up for a burst of so many seconds.
_SHARE_OF_TIME, _BURST_SECONDS = 0.03, 1.0
# A row is wild outside this central interval, which reaches 7.1 SDs, or further while the noise is uncertain.
_WILD_LEVEL, _LEAST_WILD_SDS = 1 - 1e-12, 7.0
_MOST_LINES_A_MINUTE = 5


class Check(NamedTuple):
    """One row, against the model as it was before the row's request."""

    row: dict[str, Any]
    event: events.Event
    prediction: Prediction | None
    unseen: dict[str, str]


class Scores(NamedTuple):
    coverage: float
    error_sds: float
    noise_sd: float


def _checked(store: Store, row: dict[str, Any]) -> Check | None:
    """None for a row that will not be learned."""
    parsed, _ = events.to_learn(store.design, [row])
    if not parsed or not (event := parsed[0]).weight > 0:
        return None
    asked = event._replace(targets=[])  # as for any prediction
    try:
        prediction = store.predict(asked) if isinstance(store, KeyedStore) else answers.predict(store, asked)
    except UndeterminedError:
        prediction = None
    unseen = store.unseen_levels(asked) if isinstance(store, KeyedStore) else answers.unseen_levels(store, asked)
    return Check(row, event, prediction, unseen)


def _by_target(prediction: Prediction, targets: int) -> list[tuple[float, ...]]:
    if targets == 1:
        return [prediction]
    return list(zip(*(np.broadcast_to(field, targets).tolist() for field in prediction), strict=True))


class Monitor:
    """For one model, on the event loop. It only predicts, which changes no later result."""

    def __init__(self, model: Model) -> None:
        self._targets, self._has_groups = model.settings.target_names, model.settings.by is not None
        # For each target and recent row: the error in predicted SDs, the degrees of freedom and the noise SD.
        self._recent = [deque[tuple[float, float, float]](maxlen=RECENT_ROWS) for _ in self._targets]
        self._allowance, self._allowed_at = _BURST_SECONDS, time.monotonic()
        self._logged_at = deque([-math.inf], maxlen=_MOST_LINES_A_MINUTE)
        self.checked_rows = self.surprises = 0
        self.unseen = Counter[str]()

    def check(self, model: Model, rows: Rows) -> list[Check]:
        """Before the rows are learned: a random sample of them, as large as the time allows."""
        now = time.monotonic()
        self._allowance = min(_BURST_SECONDS, self._allowance + (now - self._allowed_at) * _SHARE_OF_TIME)
        self._allowed_at = now
        if self._allowance <= 0 or (store := model.contents.learned) is None:
            return []
        start = time.thread_time()  # so that a busy machine does not make checks look dear
        checks = []
        for row in random.sample(rows, min(len(rows), _MOST_ROWS_CHECKED)) if len(rows) > 1 else rows:
            try:
                if check := _checked(store, row):
                    checks.append(check)
            except StreamblrError:  # learning will refuse it, and by its number
                break
            if time.thread_time() - start > self._allowance:
                break
        self._allowance -= time.thread_time() - start
        return checks

    def record(self, model: Model, checks: list[Check]) -> None:
        """Once their rows are durable."""
        for check in checks:
            self.checked_rows += 1
            for column in check.unseen:
                self.unseen[column] += 1
            each = [] if check.prediction is None else _by_target(check.prediction, len(self._targets))
            for target, (mean, se, se_mean, dof) in enumerate(each):
                if not 0 < se < math.inf:
                    continue
                noise_sd = math.sqrt(max(se - se_mean, 0.0) * (se + se_mean))
                sd = math.hypot(se_mean, noise_sd / math.sqrt(check.event.weight))
                error = (check.event.targets[target] - mean) / (sd or se)
                self._recent[target].append((error, dof, noise_sd))
                if abs(error) > _LEAST_WILD_SDS and abs(error) > quantile(_WILD_LEVEL, dof):
                    self._report(model, check, target, mean, error)

    def _report(self, model: Model, check: Check, target: int, mean: float, error: float) -> None:
        self.surprises += 1
        if len(self._logged_at) == _MOST_LINES_A_MINUTE and time.monotonic() - self._logged_at[0] < 60:
            return
        self._logged_at.append(time.monotonic())
        # JSON spells out control characters. Backticks are spelled out too, or they could pass for an argument's.
        row = json.dumps(used(model, [check.row])[0]).replace("`", r"\u0060")
        log.warning(
            f"A surprising row was learned: {self._targets[target]!r} is {check.event.targets[target]:.6g}, which is "
            f"{abs(error):.3g} SDs from the predicted {mean:.6g}. The row: {row:.500}"
        )

    def scores(self) -> Iterator[tuple[str, Scores]]:
        """For each target. The numbers are NaN until a row has had a prediction."""
        for target, rows in zip(self._targets, self._recent, strict=True):
            if not rows:
                yield target, Scores(math.nan, math.nan, math.nan)
                continue
            errors, dofs, noise_sds = np.array(rows).T
            coverage = np.mean(np.abs(errors) <= quantile(0.95, dofs))
            noise_sd = np.median(noise_sds) if self._has_groups else noise_sds[-1]
            yield target, Scores(float(coverage), math.hypot(*errors) / math.sqrt(len(errors)), float(noise_sd))
