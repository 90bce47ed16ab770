"""Checking a model against its sources: the ledger's rows, and the batch formula's digits."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamblr.checks.batch import Batch
from streamblr.design.chunks import Chunk, encode
from streamblr.design.labels import printable
from streamblr.errors import UsageError
from streamblr.io import scan
from streamblr.io.files import File
from streamblr.io.opening import text_options
from streamblr.io.sources import Input, discover
from streamblr.io.tail import Tail
from streamblr.ledger import fingerprint
from streamblr.ledger.entries import Ledger
from streamblr.model import Model
from streamblr.runtime.threads import serial_blas
from streamblr.summaries.blocks import members_of
from streamblr.tables.state import State

# Rounding errors' worth of difference that two sound routes may show.
_TOLERANCE = 1000 * np.finfo(float).eps
_SLICE_CELLS = 1 << 17
_PROBLEMS_SHOWN = 20


@dataclass
class Verdict:
    rows: int = 0
    model_rows: int = 0
    files: int = 0
    mean_digits: float = 16.0
    se_digits: float = 16.0
    agrees: bool = True
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.agrees and not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **vars(self)}

    def __str__(self) -> str:
        rows = "match the ledger" if not self.problems else f"do not match the model's {self.model_rows:,}:"
        hidden = len(self.problems) - _PROBLEMS_SHOWN
        lines = [f"{self.rows:,} rows in {self.files:,} files {rows}"]
        lines += [f"  {printable(problem)}" for problem in self.problems[:_PROBLEMS_SHOWN]]
        lines += [f"  and {hidden:,} more"] * (hidden > 0)
        digits = f"{self.mean_digits:.1f} in the means, {self.se_digits:.1f} in the standard errors"
        lines.append(f"Digits that agree with the batch formula: {digits}")
        return "\n".join([*lines, "OK" if self.ok else "MISMATCH"])


def _counted(ledger: Ledger, sources: list[Input], verdict: Verdict) -> list[tuple[Input, int | None]]:
    """Each source to read, with its ledger entry, in the order in which the model read them. Copies are left out."""
    found: list[tuple[Input, int | None]] = []
    taken: set[int] = set()
    for source in sources:
        number = None
        if isinstance(source, File):
            digest = fingerprint.digests(source, source.size)[0]
            number = ledger.paths[source.path][1] if source.path in ledger.paths else None
            if number is None or digest not in ledger.entries[number].digests:
                known, number = number is not None, next(iter(ledger.holding(digest)), None)
                if number is None:
                    verdict.problems.append(
                        f"{source.path} {'has changed since it was read' if known else 'is not in the ledger'}"
                    )
            if number is not None and (number in taken or ledger.entries[number].digest != digest):
                continue
            taken.add(-1 if number is None else number)
        found.append((source, number))
    if all(isinstance(source, File) for source in sources):
        absent = [entry for number, entry in enumerate(ledger.entries) if number not in taken and entry.rows]
        verdict.problems += [
            f"{entry.path} is in the ledger, but its content is not among the sources" for entry in absent
        ]
    return sorted(found, key=lambda pair: math.inf if pair[1] is None else pair[1])


class _Batches:
    """The batch solution for each group, over the levels that the model has for it."""

    def __init__(self, state: State) -> None:
        self._state, self.by_key = state, dict[str, Batch]()
        self.strangers: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> int:
        design = self._state.design
        encoded = encode(design, chunk)
        block = encoded.block
        groups = [np.arange(len(block))] if encoded.groups is None else members_of(encoded.groups, len(encoded.keys))
        for key, rows in zip(encoded.keys, groups, strict=False):
            levels = self._state.member(key).levels if design.sparse else []
            spans, width = design.spans(levels), design.features(levels) + len(design.targets)
            batch = self.by_key.get(key) or self.by_key.setdefault(key, Batch(width, design.settings.forgetting))
            dense = [i for term, span in zip(design.terms, spans, strict=True) if not term.categorical for i in span]
            dense += range(design.features(levels), width)
            sparse = [span for term, span in zip(design.terms, spans, strict=True) if term.categorical]
            places = [dict(zip(*pair, strict=True)) for pair in zip(levels, sparse, strict=True)]
            columns = [
                np.array([place.get(level, -1) for level in own])
                for place, own in zip(places, encoded.levels, strict=True)
            ]
            step = max(_SLICE_CELLS // width, 8 * width)
            for some in (rows[start : start + step] for start in range(0, len(rows), step)):
                values = np.zeros((len(some), width + 1))  # the last column takes levels that the model lacks
                values[:, dense] = block.values[1:, some].T
                for term, indicators, column in zip(design.sparse, block.sparse, columns, strict=True):
                    at = column[indicators.codes[some]]
                    values[np.arange(len(some)), at] = 1.0 if indicators.values is None else indicators.values[some]
                    self.strangers[term.name] += int((at < 0).sum())
                weights = np.ones(len(some)) if block.weights is None else block.weights[some]
                batch.add(values[:, :-1], weights, None if block.times is None else block.times[some])
        return len(block)


def _digits(error: Any, scale: Any) -> float:
    with np.errstate(all="ignore"):
        worst = np.max(np.where(error > 0, error / scale, 0.0), initial=1e-16)
    return max(0.0, -math.log10(worst)) if worst < 1 else 0.0


def _compare(state: State, key: str, batch: Batch, verdict: Verdict) -> None:
    posterior = state.member(key).live.snapshot()
    if state.design.settings.by is None:
        posterior.require_determined()
    if not posterior.determined.all() or not posterior.joint.rows[0]:
        return
    shown = posterior.penalty.layout.shown
    for target in range(len(state.design.targets)):
        try:
            expected = batch.solve(posterior, target)
        except np.linalg.LinAlgError:
            verdict.agrees, verdict.mean_digits, verdict.se_digits = False, 0.0, 0.0
            return
        se, finite = posterior.se[target, shown], np.isfinite(expected.se)
        mean_error, se_error = (
            np.abs(posterior.mean[target, shown] - expected.mean),
            np.abs(se[finite] - expected.se[finite]),
        )
        # A coefficient that is zero within its error has no digits of its own to get right.
        scale = np.maximum(np.abs(expected.mean), np.where(finite, expected.se, 1e-6 * expected.mean_slack))
        verdict.mean_digits = min(verdict.mean_digits, _digits(mean_error, scale))
        verdict.se_digits = min(verdict.se_digits, _digits(se_error, expected.se[finite]))
        verdict.agrees &= bool((mean_error <= _TOLERANCE * expected.mean_slack).all())
        with np.errstate(invalid="ignore"):
            verdict.agrees &= not (se_error > _TOLERANCE * expected.se_slack * expected.se[finite]).any()


@serial_blas
def verify(model: Model, sources: Any, **text: Any) -> Verdict:
    """Read the sources again, in flat memory. `text` takes the options of `fit` for text files."""
    _, state, ledger = model.__getstate__()
    if state is None or not state.rows:
        raise UsageError("The model has no rows yet, so there is nothing to verify. Fit it first.")
    design, options = state.design, text_options(ledger.options, text, state.design.settings.missing_values)
    verdict, batches = Verdict(model_rows=state.rows), _Batches(state)
    for source, number in _counted(ledger, discover(sources, known=ledger.paths).sources, verdict):
        entry = None if number is None else ledger.entries[number]
        held_back = entry is not None and entry.tail in (Tail.CUT, Tail.WAITING)
        units = (
            unit
            for unit in scan.units([source], design.columns, design.chunk_rows, options)
            if not held_back or unit.tail is Tail.NONE
        )
        rows = sum(batches.add(chunk) for unit in units for chunk in unit.chunks())
        verdict.rows, verdict.files = verdict.rows + rows, verdict.files + 1
        if entry is not None and rows != entry.rows:
            verdict.problems.append(f"{entry.path} has {rows:,} usable rows, and the ledger says {entry.rows:,}")
    if verdict.rows != state.rows and not verdict.problems:
        verdict.problems.append("rows that came from events, pipes or tables in memory must be among the sources too")
    verdict.problems += [
        f"{count:,} rows have a level of {name!r} that the model lacks" for name, count in (+batches.strangers).items()
    ]
    for key, batch in batches.by_key.items():
        if key in state:
            _compare(state, key, batch, verdict)
        else:
            verdict.problems.append(f"the model has no group {key!r}")
    return verdict
