"""A model's resumable state as JSON and float64 values. docs/checkpoint-format.md describes both."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from streamblr.core.live import Carry, Live
from streamblr.design.columns import Column, Kind
from streamblr.design.settings import Settings
from streamblr.design.terms import Design, Levels
from streamblr.inference.penalty import Tuning
from streamblr.inference.priors import Prior
from streamblr.io.tail import Tail
from streamblr.ledger.entries import Entry, Ledger, Unfinished
from streamblr.linalg.arrays import Array, Mask
from streamblr.summaries.dense import HEAD, Summary
from streamblr.summaries.forgetting import Forgetting
from streamblr.tables.member import Member
from streamblr.tables.state import State
from streamblr.tables.tally import Tally

Json = dict[str, Any]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _fields(stored: Json, **rebuilt: Any) -> Json:
    return {name: _tuples(value) for name, value in stored.items()} | rebuilt


def _levels(stored: list[list[list[str]]]) -> Levels:
    return [list(map(tuple, own)) for own in stored]


@lru_cache(maxsize=4)
def _stored_cells(width: int) -> Mask:
    """All of a summary's cells but the zeros under the factor's diagonal."""
    return np.concatenate([np.ones(HEAD + 2 * width, bool), ~np.tri(width, k=-1, dtype=bool).ravel()])


class Packer:
    """Builds the JSON, and collects in `values` the floats that it refers to."""

    def __init__(self) -> None:
        self.values: list[Array] = []
        self._count = 0

    def _array(self, array: Array) -> Json:
        self.values.append(np.ascontiguousarray(array, "<f8").ravel())
        self._count += array.size
        return {"at": self._count - array.size, "shape": array.shape}

    def _summary(self, summary: Summary) -> Json:
        return self._array(summary.cells.compress(_stored_cells(summary.width), axis=-1)) | {"width": summary.width}

    def _tally(self, tally: Tally) -> Json:
        counts = {"skipped": tally.skipped, "missing": dict(sorted(tally.missing.items()))}
        return {"keys": tally.keys, "levels": tally.levels, "summary": self._summary(tally.summary), **counts}

    def _member(self, member: Member) -> Json:
        live = member.live
        carry, joint = live.carry()
        return {
            "levels": member.levels,
            "settled": self._summary(live.settled) if live.settled.rows.any() else None,
            "recent": self._summary(live.recent) if live.recent.rows.any() else None,
            "blocks": live.blocks,
            "widened_at": live.widened_at,
            "tuning": {name: self._array(array) for name, array in vars(carry.tuning).items()},
            "left": carry.left,
            "posterior": self._summary(joint),
        }

    def _ledger(self, ledger: Ledger) -> Json:
        unfinished = ledger.unfinished
        return {
            "entries": [vars(entry) for entry in ledger.entries],
            "paths": ledger.paths,
            "unfinished": unfinished and vars(unfinished) | {"tally": self._tally(unfinished.tally)},
            "options": ledger.options,
            "journal": ledger.journal,
        }

    def model(self, settings: Settings, state: State | None, ledger: Ledger) -> Json:
        stated = {field.name: getattr(settings, field.name) for field in fields(settings)}
        stated |= {"forgetting": vars(settings.forgetting), "prior": settings.prior.arguments()}
        manifest: Json = {"settings": stated, "ledger": self._ledger(ledger), "state": None}
        if state is not None:
            manifest["state"] = {
                "columns": {name: vars(column) for name, column in state.design.columns.items()},
                "stacked": self._tally(state.only_stacked()),
                "members": {key: self._member(member) for key, member in state.members.items()},
            }
        return manifest


class Unpacker:
    def __init__(self, values: Array) -> None:
        self._values = values

    def _view(self, stored: Json) -> Array:
        return self._values[stored["at"] : stored["at"] + math.prod(stored["shape"])].reshape(stored["shape"])

    def _summary(self, stored: Json) -> Summary:
        packed, width = self._view(stored), stored["width"]
        if packed.shape[-1] != HEAD + 2 * width + width * (width + 1) // 2:
            raise ValueError("a summary has the wrong size")
        summary = Summary.empty(width, *packed.shape[:-1])
        summary.cells[np.broadcast_to(_stored_cells(width), summary.cells.shape)] = packed.ravel()
        return summary

    def _tally(self, stored: Json) -> Tally:
        tally = Tally(stored["keys"], _levels(stored["levels"]), self._summary(stored["summary"]))
        tally.skipped, tally.missing = stored["skipped"], Counter(stored["missing"])
        return tally

    def _member(self, design: Design, stored: Json) -> Member:
        levels, forgetting = _levels(stored["levels"]), design.settings.forgetting
        settled, recent, joint = (
            stored[name] and self._summary(stored[name]) for name in ("settled", "recent", "posterior")
        )
        # The row kernels trust these shapes, and a checksum does not say who wrote the file.
        features, targets = design.features(levels), len(design.targets)
        expected = [(part, (features + targets, (forgetting.views,))) for part in (settled, recent) if part]
        if any((part.width, part.shape) != shape for part, shape in [*expected, (joint, (features + 1, (targets,)))]):
            raise ValueError("a summary does not fit the model's columns")
        tuning = Tuning(**{name: self._view(array).copy() for name, array in stored["tuning"].items()})
        carry = Carry(tuning, stored["left"], joint)
        live = Live(design.penalty(levels), forgetting, settled, recent, stored["blocks"], carry, stored["widened_at"])
        return Member(design, levels, live)

    def _ledger(self, stored: Json) -> Ledger:
        entries = [Entry(**_fields(entry, tail=Tail(entry["tail"]))) for entry in stored["entries"]]
        if unfinished := stored["unfinished"]:
            unfinished = Unfinished(**_fields(unfinished, tally=self._tally(unfinished["tally"])))
        paths = {path: (stamp, number) for path, (stamp, number) in stored["paths"].items()}
        return Ledger(entries, paths, unfinished, stored["options"], _tuples(stored["journal"]))

    def model(self, manifest: Json) -> tuple[Settings, State | None, Ledger]:
        stated = manifest["settings"]
        forgetting, prior = Forgetting(**stated["forgetting"]), Prior(**stated["prior"])
        settings = Settings(**_fields(stated, forgetting=forgetting, prior=prior))
        state = None
        if stored := manifest["state"]:
            columns = {name: Column(Kind(c["kind"]), c["width"], c["zone"]) for name, c in stored["columns"].items()}
            design = Design(settings, columns)
            members = {key: self._member(design, member) for key, member in stored["members"].items()}
            state = State(design, self._tally(stored["stacked"]), members)
        return settings, state, self._ledger(manifest["ledger"])
