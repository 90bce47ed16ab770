"""One ingestion: tasks go out to threads or a cluster, and their results fold into the model in order."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from streamblr.design.named_summary import NamedSummary
from streamblr.errors import DataError
from streamblr.ingest.checkpointer import Checkpointer
from streamblr.ingest.recorder import Recorder
from streamblr.ingest.tasks import SMALL_FILE, FileEnd, FileProgress, FileTask, TaskPlanner, TaskResult
from streamblr.io.files import File
from streamblr.io.opening import first_design, open_table, text_options
from streamblr.io.pipes import Pipe
from streamblr.io.sources import Input
from streamblr.io.table import Table
from streamblr.io.unreadable import NotData
from streamblr.ledger import fingerprint
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.threads import in_order, thread_map

# FileProgress such a file is mostly Python, so threads would only fight over the GIL.
_TINY_FILE = 256 << 10


class _FileStart(NamedTuple):
    """The mark before a file's results. A file to `revisit` has none."""

    file: File
    revisit: bool


def _perform(task: Callable[[], Any]) -> Any:
    return task()


class Pipeline:
    def __init__(
        self, checkpointer: Checkpointer, threads: int | None, client: Any, count_duplicates: bool, watch: bool
    ) -> None:
        self.checkpointer, self._threads, self._client = checkpointer, threads, client
        self._count_duplicates, self._watch = count_duplicates, watch
        self._model = checkpointer.model
        self._text_options = text_options(self._model.ledger.options, {}, self._model.settings.missing_values)
        self.current: File | None = None  # the file that an error belongs to
        self._opened: dict[int, tuple[Table, fingerprint.Running]] = {}

    def _open(self, source: Input, hints: list[str]) -> Table:
        """Pipes and streams open only once, and so does the first file, whose footer may be large."""
        if id(source) in self._opened:
            return self._opened[id(source)][0]
        running = fingerprint.Running()
        if isinstance(source, Pipe):
            source.observe = running.update
        table = open_table(source, self._text_options, hints)
        if not isinstance(source, File) or not self._opened:
            self._opened[id(source)] = table, running
        return table

    def _reader(self, sources: Sequence[Input]) -> TaskPlanner | None:
        def open_one(source: Input, hints: list[str]) -> Table:
            self.current = source if isinstance(source, File) else None
            return self._open(source, hints)

        model = self._model
        if (design := model.design) is None:
            if (design := first_design(model.settings, sources, open_one)) is None:
                return None
            if model.columns != design.columns:
                model.ledger.unfinished = None
            model.absorb(design, NamedSummary.empty(design), "")
        return TaskPlanner(design, self._text_options)

    def _on_threads(self, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """Each task's result in order. A mark among the tasks is its own result."""
        return thread_map(lambda task: task(self.checkpointer.check), tasks, self._threads, is_work=callable)

    def _on_cluster(self, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        window = 2 * max(sum(self._client.nthreads().values()), 1) + 2
        return in_order(partial(self._client.submit, _perform, pure=False), tasks, window, is_work=callable)

    def _fold(self, reader: TaskPlanner, table: Table, file: File | None, reading: FileProgress) -> None:
        with closing(self._on_threads(reader.tasks(table, file, replace(reading.progress), True))) as parts:
            for part in parts:
                reading.add(reader.design, part)
                self.checkpointer.tick()

    def _read_on(self, reader: TaskPlanner, file: File, reading: FileProgress) -> FileEnd:
        table = reader.open(file)
        self._fold(reader, table, file, reading)
        return FileEnd.of(table, file)

    def _plan(self, reader: TaskPlanner, starts: list[_FileStart]) -> Iterator[Any]:
        for start in starts:
            yield start
            if start.revisit:
                continue
            file = start.file
            try:
                table = None if file.size <= SMALL_FILE else self._open(file, list(reader.design.columns))
            except NotData:
                continue
            if table is None or (self._client is not None and not table.random_access):
                task = FileTask(reader, file, self._watch)
                yield task() if file.size < _TINY_FILE and self._client is None and not file.remote else task
                continue
            reading = self.checkpointer.resumed(FileProgress.of(reader.design, file.path, file.stamp))
            beginning = replace(reading.progress)  # the reading moves on while its tasks are still being planned
            yield reading
            for piece in reader.tasks(table, file, beginning, self._watch):
                lone = len(starts) == 1 and piece.unit is not None and piece.unit.rows == table.rows > 0
                yield replace(piece, threads=self._threads) if lone and self._client is None else piece
            yield FileEnd.of(table, file)

    @serial_blas
    def _read_files(self, reader: TaskPlanner, recorder: Recorder, files: list[File]) -> list[File]:
        """Returns the files that must wait until the others are in."""
        checkpointer, present, later = self.checkpointer, {file.path for file in files}, []
        starts = [_FileStart(file, bool(due)) for file in files if (due := recorder.is_due(file, present)) is not False]
        checkpointer.counts.unchanged += 0 if self._watch else len(files) - len(starts)
        checkpointer.bytes_done, checkpointer.bytes_due = 0, sum(start.file.size for start in starts)
        unread = {start.file.inode for start in starts if not start.revisit} - {0}
        run = self._on_threads if self._client is None else self._on_cluster
        with closing(run(self._plan(reader, starts))) as results:
            for result in results:
                match result:
                    case _FileStart(file, revisit):
                        self.current = file
                        if not revisit:
                            continue
                        later += [file] * (not recorder.revisit(file, unread))
                    case FileProgress():
                        checkpointer.reading = result
                    case TaskResult() if checkpointer.reading:
                        checkpointer.reading.add(reader.design, result)
                    case FileEnd() if checkpointer.reading:
                        recorder.enter(file, checkpointer.reading, result)
                    case (FileProgress() as reading, FileEnd() as finish):
                        recorder.enter(file, reading, finish)
                checkpointer.bytes_done += 0 if checkpointer.reading else file.size
                checkpointer.tick()
        return later

    def _read_stream(self, reader: TaskPlanner, recorder: Recorder, source: Input) -> None:
        self.current, self.checkpointer.bytes_due = None, 0
        table = self._open(source, list(reader.design.columns))
        self.checkpointer.reading = reading = FileProgress.of(reader.design, table.name, "")
        self._fold(reader, table, None, reading)
        digest, size = (self._opened[id(source)][1].total, source.position) if isinstance(source, Pipe) else (None, 0)
        recorder.enter_stream(table.name, reading.progress.summary, digest, size)

    def read(self, sources: Sequence[Input]) -> None:
        """The files, then the streams. On an error, the input being read contributes nothing."""
        try:
            if not sources or (reader := self._reader(sources)) is None:
                return
            recorder = Recorder(self.checkpointer, reader, self._count_duplicates, partial(self._read_on, reader))
            files = [source for source in sources if isinstance(source, File)]
            while files:
                files = self._read_files(reader, recorder, files)
            for source in sources:
                if not isinstance(source, File):
                    self._read_stream(reader, recorder, source)
        except DataError:
            if self.checkpointer.reading is not None:
                self.checkpointer.drop_unfinished()
            raise
        finally:
            self._opened.clear()
