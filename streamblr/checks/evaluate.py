"""Streamed scores of a model's predictions, overall and for each level of a column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from streamblr.checks.residuals import residuals
from streamblr.checks.scores import Scores, joined_sums, no_sums, score_sums
from streamblr.design import values
from streamblr.design.chunks import Chunk, compacted
from streamblr.design.columns import Column, Kind, Unfit
from streamblr.design.filtered_chunks import passing
from streamblr.design.filters import Filter, no_row_passes
from streamblr.design.labels import by_value, kept_apart, level_of, name_of
from streamblr.design.row_digest import RowDigest
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError, UndeterminedError
from streamblr.io.files import File
from streamblr.io.scan import Scan
from streamblr.io.sources import Input
from streamblr.io.unreadable import NotData
from streamblr.ledger.entries import Ledger
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Classifier, Status
from streamblr.ledger.rereading import Reader
from streamblr.ledger.rewrites import rewrites
from streamblr.linalg.arrays import Array
from streamblr.results.keyed import AnySnapshot
from streamblr.results.predictor import Predictor
from streamblr.results.unseen import UnseenLevels

MOST_LEVELS = 100_000
_MISSING = "(missing)"


class Learner(Protocol):
    def snapshot(self) -> AnySnapshot: ...

    def absorb(self, design: Design, rows: SteppedSummary, source: str) -> None: ...


@dataclass
class _Totals:
    overall: Array
    by: dict[str, Array] = field(default_factory=dict)
    skipped: int = 0
    unscored: int = 0
    unseen: UnseenLevels = field(default_factory=UnseenLevels)
    filtered: int = 0

    @classmethod
    def empty(cls, design: Design) -> _Totals:
        return cls(no_sums(len(design.targets)))

    def add(self, other: _Totals, column: str | None) -> None:
        self.overall = joined_sums(self.overall, other.overall)
        if other.by:
            nothing = np.zeros(self.overall.shape)
            mine = np.array([self.by.get(key, nothing) for key in other.by])
            self.by.update(zip(other.by, joined_sums(mine, np.array(list(other.by.values()))), strict=True))
        self.skipped, self.unscored = self.skipped + other.skipped, self.unscored + other.unscored
        self.unseen += other.unseen
        self.filtered += other.filtered
        if len(self.by) > MOST_LEVELS:
            raise DataError(f"{column!r} has more than {MOST_LEVELS:,} levels to score. Choose another `by=`.")


def _score(predictor: Predictor, chunk: Chunk, by: str | None) -> _Totals:
    found = residuals(predictor, chunk)
    totals = _Totals(
        score_sums(found, np.zeros(len(found.rows), np.intp), 1)[0], {}, found.skipped, found.unscored, found.unseen
    )
    if by is not None and len(found.rows):
        try:
            coded = values.Coded(chunk.table.column(by))
            sets, keys = compacted(coded.codes[found.rows], coded.size, coded.labels)
        except Unfit as error:
            raise error.of(by, chunk.source) from None
        totals.by = dict(
            zip([_MISSING if key is None else key for key in keys], score_sums(found, sets, len(keys)), strict=True)
        )
    return totals


def _passing(design: Design, where: Filter | None, chunk: Chunk) -> tuple[Chunk, _Totals]:
    """The rows to score, and the count of the others."""
    if where is None:
        return chunk, _Totals.empty(design)
    passed = passing(where, chunk)
    return passed.chunk, replace(_Totals.empty(design), skipped=passed.undecided, filtered=passed.filtered)


def _wanted(design: Design, by: str | None) -> dict[str, Column]:
    return ({} if by is None else {by: Column(Kind.CATEGORY)}) | design.modelled


def _scores(design: Design, parts: Iterable[_Totals], by: str | None, where: Filter | None) -> Scores:
    totals = _Totals.empty(design)
    for part in parts:
        totals.add(part, by)
    if where and totals.filtered and not (totals.overall.any() or totals.skipped or totals.unscored):
        raise no_row_passes(where.condition.text, totals.filtered, {}, 0)
    if not totals.overall.any():
        filtered = f"{totals.filtered:,} fail the filter, " if totals.filtered else ""
        raise DataError(
            f"No row could be scored: {filtered}{totals.skipped:,} lack a value, and {totals.unscored:,} have no "
            f"finite interval."
        )
    apart = kept_apart("", totals.by)
    named = {name_of(level_of("", key, apart), [key]): sums for key, sums in totals.by.items()}
    return replace(
        Scores.of(totals.overall),
        targets=tuple(design.settings.target_names),
        column=by,
        by={key: Scores.of(named[key]) for key in sorted(named, key=by_value)},
        skipped=totals.skipped,
        unscored=totals.unscored,
        unseen=totals.unseen,
        filtered=totals.filtered,
    )


def score(snapshot: AnySnapshot, scan: Scan, by: str | None) -> Scores:
    """Of a model as it stands."""
    predictor, design = Predictor(snapshot), snapshot.design

    def of_chunk(whole: Chunk) -> _Totals:
        chunk, others = _passing(design, scan.filter, whole)
        if not chunk.table.num_rows:
            return others
        totals = _score(predictor, chunk, by)
        return replace(totals, skipped=totals.skipped + others.skipped, filtered=others.filtered)

    return _scores(design, scan.map(of_chunk, _wanted(design, by), predictor.chunk_rows), by, scan.filter)


def score_progressively(learner: Learner, design: Design, scan: Scan, by: str | None) -> Scores:
    """Of a model that learns from each step of rows after it has been scored on them.

    A step is a twentieth of the rows so far, or of the half-life, so the model is never far behind.
    """
    forgetting = design.settings.forgetting
    longest = 1_000 if forgetting.timed else min(64_000, forgetting.half_life / 20)

    def steps() -> Iterator[_Totals]:
        seen = 0
        for whole in scan.chunks(_wanted(design, by), design.chunk_rows):
            chunk, others = _passing(design, scan.filter, whole)
            yield others
            start = 0
            while start < chunk.table.num_rows:
                step = int(max(10, min(seen / 20, longest)))
                part = chunk.part(start, step)
                rows = SteppedSummary.of(design, [part])
                try:
                    yield _score(Predictor(learner.snapshot()), part, by)
                except UndeterminedError:
                    yield replace(_Totals.empty(design), skipped=rows.skipped.rows, unscored=rows.rows)
                learner.absorb(design, rows, part.source)
                start, seen = start + step, seen + part.table.num_rows

    return _scores(design, steps(), by, scan.filter)


def are_new(sources: list[Input], ledger: Ledger, reader: Reader) -> bool:
    """Whether the ledger proves that its model has learned from none of the sources."""
    from_files = all(part.of_files for part in ledger.parts)
    if not from_files or not all(isinstance(source, File) for source in sources):
        return False
    classifier, digests = Classifier(ledger.copy(), reader), list[RowDigest]()
    for file in sources:
        with suppress(NotData):
            (found := Fingerprint(file)).row_digest = reader.row_digest(file)
            if classifier.classify(found).status is not Status.NEW:
                return False
            digests += filter(None, [found.row_digest])
    counted = sorted(ledger.entries, key=lambda entry: entry.path)
    return not rewrites([entry.row_digest for entry in counted if entry.row_digest], digests)
