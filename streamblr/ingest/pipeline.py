"""One pass over the sources: what has left them is settled, and then what is new enters the model in order."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any

from streamblr.contents.files import Read
from streamblr.design.future import FutureTimeError
from streamblr.errors import DataError
from streamblr.ingest.checkpointer import Checkpointer
from streamblr.ingest.reading import Readers
from streamblr.ingest.recorder import Recorder
from streamblr.ingest.streams import before_time, summary_of
from streamblr.ingest.tasks import FileProgress, TaskResult
from streamblr.ingest.vanished import Vanished
from streamblr.io.digests import Running
from streamblr.io.files import File
from streamblr.io.opening import first_design, open_table, text_options
from streamblr.io.pipes import Pipe
from streamblr.io.sources import Found, Input
from streamblr.io.table import Table
from streamblr.ledger.matching import Status
from streamblr.ledger.rereading import Reader
from streamblr.ledger.survey import Survey
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.threads import thread_map

# A file must read alike for ever, so a time is left out of one only if the clock will not reach it for years.
_SECONDS_TO_A_LASTING_LIMIT = 10 * 365 * 86_400


class Pipeline:
    def __init__(self, checkpointer: Checkpointer, threads: int | None, client: Any, count_duplicates: bool) -> None:
        self.checkpointer, self._threads, self._client = checkpointer, threads, client
        self._count_duplicates, self._model = count_duplicates, checkpointer.model
        self._text_options = text_options(self._model.ledger.options, {}, self._model.settings.missing_values)
        self._opened: dict[int, tuple[Table, Running]] = {}

    def _open(self, source: Input, hints: list[str]) -> Table:
        """Pipes and streams open only once, and so does the first file, whose footer may be large."""
        if id(source) in self._opened:
            return self._opened[id(source)][0]
        running = Running()
        if isinstance(source, Pipe):
            source.observe = running.update
        table = open_table(source, self._text_options, hints)
        if not isinstance(source, File) or not self._opened:
            self._opened[id(source)] = table, running
        return table

    def _reader(self, sources: Sequence[Input]) -> Reader | None:
        def open_one(source: Input, hints: list[str]) -> Table:
            self.checkpointer.current = source if isinstance(source, File) else None
            return self._open(source, hints)

        model = self._model
        if model.design is None:
            if (design := first_design(model.settings, sources, open_one)) is not None:
                if model.columns != design.columns:
                    model.ledger.unfinished = None
                model.contents.go_on_with(model.contents.store_for(design))
            elif not model.columns:
                return None
        self.checkpointer.current = None
        query = next((source.query for source in sources if isinstance(source, File) and source.query), "")
        return model.contents.reader(self._threads, query)

    def _enter_files(self, survey: Survey, readers: Readers, recorder: Recorder, held: dict[str, Read]) -> None:
        def is_unread(file: File) -> bool:
            return file.path not in held and not survey.is_known_by_bytes(file)

        due = survey.due()
        if not self._model.settings.forgetting.counts_rows:  # a file may be a twin of another that has yet to grow
            due.sort(key=lambda file: not survey.has_status(file, Status.GROWN))
        while due:
            later = []
            with closing(readers.read(due, is_unread)) as results:
                for file, read in results:
                    if read := read or held.get(file.path):
                        recorder.enter(file, read)
                    elif not recorder.revisit(file, survey.fingerprint(file)):
                        later.append(file)
            due = later
            survey.findings.clear()

    def _read_stream(self, reader: Reader, recorder: Recorder, source: Input, hints: list[str]) -> None:
        checkpointer, design, table = self.checkpointer, reader.design, self._open(source, hints)
        checkpointer.bytes_due, checkpointer.reading = 0, (progress := FileProgress.of(table.name, ""))
        rows, contents = progress.progress.summary, self._model.contents
        results = thread_map(lambda unit: (unit, summary_of(design, unit)), reader.units(table), reader.threads)
        with closing(results):
            for unit, later in results:
                leap = table.skip_bad_rows and contents.first_leap(design, rows.stretches + later.stretches)
                progress.add(design, TaskResult(summary_of(design, before_time(unit, leap.first)) if leap else later))
                checkpointer.tick()
        checkpointer.reading = None
        if isinstance(source, Pipe):
            recorder.enter_pipe(table.name, rows, self._opened[id(source)][1])
        else:
            recorder.enter_table(table.name, rows)

    @serial_blas
    def _read_files(self, survey: Survey, readers: Readers, recorder: Recorder) -> None:
        (vanished := Vanished(survey, self.checkpointer, readers)).settle()
        for before, after in survey.moved:
            recorder.note_move(before, after)
        self._enter_files(survey, readers, recorder, vanished.held)

    def read(self, found: Found, sources: Sequence[Input], waiting: Collection[str] = ()) -> None:
        """The files, then the streams. On an error, the input being read contributes nothing.

        `sources` are those of `found` that are to be read. Files at the `waiting` paths are left for a later pass.
        """
        try:
            while True:
                try:
                    return self._read(found, sources, waiting)
                except FutureTimeError as error:
                    self._leave_out_times_from(error)
        finally:
            self._opened.clear()

    def _leave_out_times_from(self, error: FutureTimeError) -> None:
        """No counted row is as late, so every counted file still reads as it did."""
        ledger = self._model.ledger
        if not ledger.options.get("skip_bad_rows") or self.checkpointer.current is None:
            raise error
        if not time.time() + _SECONDS_TO_A_LASTING_LIMIT < error.time < ledger.options.get("time_limit", math.inf):
            raise FutureTimeError(f"{error} From a file, `skip_bad_rows=True` takes only times over ten years ahead.")
        ledger.options["time_limit"] = self._text_options["time_limit"] = error.time
        ledger.unfinished = None
        for table, _ in self._opened.values():
            table.time_limit = error.time

    def _read(self, found: Found, sources: Sequence[Input], waiting: Collection[str]) -> None:
        checkpointer = self.checkpointer
        try:
            if (reader := self._reader(sources)) is None:
                return
            hints, files = list(reader.design.columns), [source for source in sources if isinstance(source, File)]
            checkpointer.reader = reader
            readers = Readers(reader, checkpointer, self._client, lambda file: self._open(file, hints))
            survey = Survey(
                self._model.ledger, reader, found, files, count_duplicates=self._count_duplicates, waiting=waiting
            )
            checkpointer.counts.unchanged = max(0, survey.unchanged - checkpointer.counts.read)
            recorder = Recorder(checkpointer, survey.classifier, readers)
            self._read_files(survey, readers, recorder)
            for source in sources:
                if not isinstance(source, File):
                    self._read_stream(reader, recorder, source, hints)
            checkpointer.caught_up()
        except DataError:
            if checkpointer.reading is not None:
                checkpointer.drop_unfinished()
            raise
