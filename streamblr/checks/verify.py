"""Checking a model against its sources: the ledger's rows, their moments, and the batch formula's digits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from streamblr.checks.agreement import Agreement, agreement, differing_rows, is_collinear
from streamblr.checks.batch import Batch
from streamblr.checks.keyed_agreement import KeyedCheck
from streamblr.design.chunks import Chunk, Encoded, encode
from streamblr.design.labels import printable
from streamblr.design.settings import MissingWords
from streamblr.design.steps import steps_of_rows
from streamblr.design.terms import Design
from streamblr.errors import UsageError, names_unknown_arguments
from streamblr.io.files import File
from streamblr.io.opening import text_options
from streamblr.io.scan import Scan
from streamblr.io.sources import Input, Sources, discover
from streamblr.io.tail import Tail
from streamblr.io.unreadable import NotData
from streamblr.ledger.entries import Ledger
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Classifier, Status
from streamblr.ledger.rereading import Reader
from streamblr.linalg.arrays import Indices
from streamblr.results.keyed import AnySnapshot, KeyedSnapshot
from streamblr.results.snapshot import Fit, Snapshot
from streamblr.runtime.blas import serial_blas
from streamblr.summaries.blocks import members_of
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import FADED

# However well rounding could explain it, less agreement than this confirms nothing.
LEAST_DIGITS = 3
_SLICE_CELLS = 1 << 17
_FINDINGS_SHOWN = 20
_BEYOND_ROUNDING = "the posterior differs from the batch formula's by more than rounding can explain"


class Verifiable(Protocol):
    """A Model."""

    def sealed_ledger(self) -> Ledger: ...

    def snapshot(self, *, summaries: bool = False, missing_values: MissingWords = None) -> AnySnapshot: ...


def _listed(findings: list[str]) -> list[str]:
    lines = [f"  {printable(finding)}" for finding in findings[:_FINDINGS_SHOWN]]
    return lines if len(lines) == len(findings) else [*lines, f"  and {len(findings) - len(lines):,} more"]


@dataclass
class Verdict:
    rows: int = 0
    model_rows: int = 0
    files: int = 0
    mean_digits: float = 0.0
    se_digits: float = 0.0
    problems: list[str] = field(default_factory=list)  # with the ledger and the rows' counts
    differences: list[str] = field(default_factory=list)  # between the model's numbers and the batch's
    undetermined: int = 0  # groups that have no coefficients to compare
    unknown_noise: int = 0  # groups, or the one model, whose standard errors are infinite
    se_sample: int | None = None  # how many of a keyed model's standard errors were compared, unless all were

    @property
    def agrees(self) -> bool:
        return not self.differences and min(self.mean_digits, self.se_digits) >= LEAST_DIGITS

    @property
    def ok(self) -> bool:
        return self.agrees and not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "agrees": self.agrees, **vars(self)}

    def __str__(self) -> str:
        rows = "match the ledger" if not self.problems else f"do not match the model's {self.model_rows:,}:"
        digits = f"{self.mean_digits:.1f} in the means, {self.se_digits:.1f} in the standard errors"
        lines = [f"{self.rows:,} rows in {self.files:,} files {rows}", *_listed(self.problems)]
        lines += [f"Digits that agree with the batch formula: {digits}", *_listed(self.differences)]
        if self.se_sample:
            lines.append(f"Every mean was compared, and a sample of {self.se_sample:,} standard errors")
        if self.undetermined:
            lines.append(f"Undetermined groups, of which only the rows' moments were compared: {self.undetermined:,}")
        if self.unknown_noise:
            lines.append(f"Fits whose noise is unknown, and so their standard errors infinite: {self.unknown_noise:,}")
        if self.problems or self.differences:
            return "\n".join([*lines, "MISMATCH"])
        return "\n".join([*lines, "OK" if self.ok else f"NOT CONFIRMED: that takes at least {LEAST_DIGITS} digits"])


def _counted(ledger: Ledger, reader: Reader, sources: list[Input], verdict: Verdict) -> list[tuple[Input, int | None]]:
    """Each source to read, with its ledger entry, in the order in which the model read them. Copies are left out."""
    found: list[tuple[Input, int | None]] = []
    classifier, taken = Classifier(ledger.copy(), reader), set[int]()
    for source in sources:
        if not isinstance(source, File):
            found.append((source, None))
            continue
        status, number = classifier.classify(fingerprint := Fingerprint(source))
        if status in (Status.NEW, Status.CHANGED):
            try:
                fingerprint.row_digest = reader.row_digest(source)
            except NotData:
                continue
            status, number = classifier.classify(fingerprint)
        if status not in (Status.COUNTED, Status.REWRITTEN, Status.OLDER):
            fault = "is not in the ledger" if status is Status.NEW else "has changed since it was read"
            verdict.problems.append(f"{source.path} {fault}")
            found.append((source, None))
        elif status is not Status.OLDER and number not in taken:
            taken.add(number)
            found.append((source, number))
    if all(isinstance(source, File) for source in sources):
        absent = ledger.holding_rows(reader.design, [number for number in ledger.numbered if number not in taken])
        verdict.problems += [
            f"{ledger.numbered[number].path} is in the ledger, but its content is not among the sources"
            for number in absent
        ]
    return sorted(found, key=lambda pair: math.inf if pair[1] is None else pair[1])


def _in_window(design: Design, chunk: Chunk, first_step: float) -> Chunk:
    encoded = encode(design, chunk)
    return chunk.taken(np.flatnonzero(steps_of_rows(design, chunk, encoded) >= first_step)) if encoded.keys else chunk


class _Batches:
    """For each group, a batch for each view of its summary, over the levels that the model has for it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.by_place: dict[tuple[int, int], list[Batch]] = {}
        self.unknown_keys: set[str] = set()
        self.unknown_levels: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> int:
        encoded = encode(self.snapshot.design, chunk)
        block = encoded.block
        groups = [np.arange(len(block))] if encoded.groups is None else members_of(encoded.groups, len(encoded.keys))
        for key, rows in zip(encoded.keys, groups, strict=False):
            if (place := self.snapshot.place(key))[0] < 0:
                self.unknown_keys.add(key)
            else:
                self._add_rows(place, encoded, rows)
        return len(block)

    def _add_rows(self, place: tuple[int, int], encoded: Encoded, rows: Indices) -> None:
        fit, design, block = self.snapshot.fits[place[0]], self.snapshot.design, encoded.block
        features, shown = fit.features, fit.posterior.shown[fit.members(place[1]).start, 1:]
        width = features.count + len(design.targets)
        if place not in self.by_place:
            forgetting = design.settings.forgetting
            self.by_place[place] = [Batch(width, view) for view in (forgetting, Forgetting())[: forgetting.views]]
        spans = zip(design.terms, design.spans(features.levels), strict=True)
        dense = [*(i for term, span in spans if not term.categorical for i in span), *range(features.count, width)]
        columns = []  # for each term and level of the chunk, with -1 for a level that the group lacks
        for i, own in enumerate(encoded.levels):
            codes, start = [features.code(i, level) for level in own], features.starts[i]
            columns.append(np.array([start + code if code >= 0 and shown[start + code] else -1 for code in codes]))
        step = max(_SLICE_CELLS // width, 8 * width)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            values = np.zeros((len(some), width + 1))  # the last column takes the levels that are lacking
            values[:, dense] = block.values[1:, some].T
            for term, indicators, column in zip(design.sparse, block.sparse, columns, strict=True):
                at = column[indicators.codes[some]]
                values[np.arange(len(some)), at] = 1.0 if indicators.values is None else indicators.values[some]
                self.unknown_levels[term.name] += int(np.count_nonzero(values[:, -1]))
                values[:, -1] = 0.0
            weights = np.ones(len(some)) if block.weights is None else block.weights[some]
            for batch in self.by_place[place]:
                batch.add(values[:, :-1], weights, None if block.times is None else block.times[some])


def _compare_rows(fit: Fit, group: int, batches: list[Batch]) -> str | None:
    """How the sources differ from a group's summary, if they do."""
    assert fit.summary is not None
    layout, settings = fit.features.layout, fit.features.design.settings
    names = [*layout.terms[1:], *settings.target_names]
    for view, batch in enumerate(batches):
        if fault := differing_rows(fit.summary[group, view], batch, layout, names):
            return fault
    return None


def _compare_posteriors(fit: Fit, group: int, batch: Batch, found: list[Agreement]) -> str | None:
    """Add the agreement of each of a group's determined regressions to `found`, and say what is wrong, if anything."""
    posterior, members, fault = fit.posterior, fit.members(group), None
    for member in range(members.start, members.stop):
        if posterior.determined[member]:
            found.append(agreement(posterior, member, batch))
            if not found[-1].within_rounding:
                fault = _BEYOND_ROUNDING
        elif not is_collinear(posterior, member, batch):
            fault = "the model is undetermined, and the batch formula is not"
    return fault


def _compare(batches: _Batches, verdict: Verdict) -> list[Agreement]:
    snapshot = batches.snapshot
    verdict.problems += [f"the model has no group {key!r}" for key in sorted(batches.unknown_keys)]
    found: list[Agreement] = []
    for number, fit in enumerate(snapshot.fits):
        for group, key in enumerate(fit.keys):
            members = fit.members(group)
            if own := batches.by_place.get((number, group)):
                faults = [_compare_rows(fit, group, own), _compare_posteriors(fit, group, own[FADED], found)]
            elif fit.posterior.rows[members.start]:
                faults = ["the sources have none of the model's rows"]
            else:
                continue
            if fault := next(filter(None, faults), None):
                verdict.differences.append(fault if snapshot.design.settings.by is None else f"group {key!r}: {fault}")
            if not fit.posterior.determined[members].all():
                verdict.undetermined += 1
            elif np.isinf(fit.posterior.noise_sd[members]).any():
                verdict.unknown_noise += 1
    return found


def _compare_keyed(check: KeyedCheck, verdict: Verdict) -> list[Agreement]:
    verdict.differences += check.differences()
    found, posterior = check.agreements(), check.posterior
    if not verdict.differences and not all(one.within_rounding for one in found):
        verdict.differences.append(_BEYOND_ROUNDING)
    verdict.unknown_noise = int(np.isinf(posterior.noise_sd).any())
    if found and len(check.sampled) < posterior.shown[0].sum():
        verdict.se_sample = len(check.sampled) * len(found)
    return found


@names_unknown_arguments
def verify(
    model: Verifiable,
    sources: Sources,
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    missing_values: MissingWords = None,
) -> Verdict:
    """Read the sources again, in flat memory. The keyword arguments are those of `fit`."""
    snapshot, ledger = model.snapshot(summaries=True, missing_values=missing_values), model.sealed_ledger()
    if not snapshot.rows:
        raise UsageError("The model has no rows yet, so there is nothing to verify. Fit it first.")
    text = {"encoding": encoding, "delimiter": delimiter, "decimal": decimal, "date_format": date_format}
    options = text_options(ledger.options, text, snapshot.design.settings.missing_values)
    scan = Scan(discover(sources, known=ledger.paths).sources, options).filtered(snapshot.design)
    return _verify(snapshot.require_determined(), ledger, scan)


@serial_blas
def _verify(snapshot: AnySnapshot, ledger: Ledger, scan: Scan) -> Verdict:
    design, verdict = snapshot.design, Verdict(model_rows=snapshot.rows)
    batches = KeyedCheck(snapshot) if isinstance(snapshot, KeyedSnapshot) else _Batches(snapshot)
    window, first_step = design.settings.window, ledger.first_step(design)
    for source, number in _counted(ledger, Reader(design, scan.options), scan.inputs, verdict):
        entry = None if number is None else ledger.numbered[number]
        units = replace(scan, inputs=[source]).units(design.columns, design.chunk_rows)
        counted = (unit for unit in units if not isinstance(source, File) or unit.tail is not Tail.CUT)
        chunks: Iterator[Chunk] = (chunk for unit in counted for chunk in unit.chunks())
        if window:
            chunks = filter(lambda chunk: chunk.table.num_rows, (_in_window(design, c, first_step) for c in chunks))
        rows = sum(map(batches.add, chunks))
        verdict.rows, verdict.files = verdict.rows + rows, verdict.files + 1
        if entry is not None and rows != entry.rows and not window:
            verdict.problems.append(f"{entry.path} has {rows:,} usable rows, and the ledger says {entry.rows:,}")
    if verdict.rows != snapshot.rows and not verdict.problems:
        verdict.problems.append("rows that came from events, pipes or tables in memory must be among the sources too")
    for name, count in (+batches.unknown_levels).items():
        verdict.problems.append(f"{count:,} rows have a level of {name!r} that the model lacks")
    found = _compare_keyed(batches, verdict) if isinstance(batches, KeyedCheck) else _compare(batches, verdict)
    verdict.mean_digits = min((one.mean_digits for one in found), default=0.0)
    verdict.se_digits = min((one.se_digits for one in found), default=0.0)
    return verdict
