"""One ingestion: tasks go out to threads or a cluster, and their results fold into the model in order."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from streamblr.checkpoint import Writer
from streamblr.core.threads import in_order, thread_map
from streamblr.errors import DataError
from streamblr.ingest import fingerprint
from streamblr.ingest.books import Books, recently_changed
from streamblr.ingest.tasks import SMALL_FILE, Finish, Part, Reader, Reading, WholeFile
from streamblr.tables.files import File, Pipe
from streamblr.tables.ledger import Tail
from streamblr.tables.model import Model
from streamblr.tables.readers.opening import TEXT_OPTIONS, first_design, open_table
from streamblr.tables.readers.parquet import IsCheckpoint
from streamblr.tables.readers.table import Table
from streamblr.tables.sources import Source
from streamblr.tables.tally import Tally

DEFAULT_INTERVAL = 10.0
# By default the interval stretches, so that saving takes at most this share of a run.
_SAVING_SHARE = 0.04
# Once this many rows are in, a run that skips most of them stops without reading on.
_ROWS_TO_JUDGE = 5_000_000

# Called with the rows so far, the bytes so far, and the bytes in all (0 where that is unknown).
OnProgress = Callable[[int, int, int], None]


class Stopped(Exception):
    """The run was asked to stop."""


@dataclass(frozen=True)
class Options:
    threads: int | None
    client: Any
    checkpoint_every: float | None
    count_duplicates: bool
    watch: bool
    on_progress: OnProgress | None


class _Ready:
    """A result that needs no worker, in the shape of a future."""

    def __init__(self, value: Any) -> None:
        self.result = lambda: value

    def cancel(self) -> None:
        pass


def _perform(task: Callable[[], Any]) -> Any:
    return task()


class Run:
    def __init__(self, model: Model, writer: Writer | None, options: Options, stop: threading.Event) -> None:
        self.model, self._writer, self._options, self._stop = model, writer, options, stop
        self.books: Books | None = None
        self.current: File | None = None  # the file that an error belongs to
        self._text_options = {name: value for name, value in model.ledger.options.items() if name in TEXT_OPTIONS}
        self._opened: dict[int, tuple[Table, fingerprint.Running]] = {}
        self._reading: Reading | None = None
        self._before = model.n_rows, model.n_skipped
        self._done = self._total = 0
        self.unsaved, self.saves = False, True
        self._next_save = time.monotonic() + self._interval(0.0)

    def _interval(self, cost: float) -> float:
        every = self._options.checkpoint_every
        return max(DEFAULT_INTERVAL, cost / _SAVING_SHARE) if every is None else every

    def check(self) -> None:
        if self._stop.is_set():
            raise Stopped

    def _mostly_missing(self) -> bool:
        rows, skipped = self._totals()
        return skipped > rows and not self.model.ledger.options.get("allow_missing")

    def _totals(self) -> tuple[int, int]:
        """The rows used and skipped by the model, and so far in the file being read."""
        rows, skipped = self._before
        if self.books:
            rows, skipped = rows + self.books.counts.rows, skipped + self.books.counts.skipped
        if self._reading:
            rows, skipped = (
                rows + self._reading.progress.tally.rows,
                skipped + self._reading.progress.tally.skipped,
            )
        return rows, skipped

    def refuse_mostly_missing(self) -> None:
        if self._mostly_missing():
            rows, skipped = self._totals()
            missing = Counter(self.model.missing) + (
                self._reading.progress.tally.missing if self._reading else Counter()
            )
            causes = [
                f"{name!r} in {count:,}"
                for name, count in missing.most_common(8)
                if 100 * count >= max(missing.values())
            ]
            self.saves = False
            raise DataError(
                f"{skipped:,} of {rows + skipped:,} rows lack a value: {', '.join(causes)}. Leave such columns "
                f"out with --features, or pass --allow-missing to fit on the other {rows:,} rows."
            )

    def save(self) -> None:
        """Write the checkpoint, if there is anything new that may be kept."""
        reading, ledger = self._reading, self.model.ledger
        if reading is not None:
            # After its last line, a file can only be finished.
            keep = reading.tail is Tail.NONE and bool(reading.progress.cursor)
            self.unsaved |= keep or ledger.unfinished is not None
            ledger.unfinished = reading.progress if keep else None
        changed = self.unsaved or (self.books is not None and self.books.changed)
        started = time.monotonic()
        if self._writer is not None and changed and self.saves and not self._mostly_missing():
            self._writer.save(self.model)
            self.unsaved = False
            if self.books:
                self.books.changed = False
        self._next_save = time.monotonic() + self._interval(time.monotonic() - started)

    def idle(self) -> None:
        """With nothing to read, a save delays nothing, so it need not wait for the default interval."""
        if self._options.checkpoint_every is None and self._next_save - time.monotonic() <= DEFAULT_INTERVAL:
            self.save()
        self.tick()

    def tick(self) -> None:
        """Between any two results, the model and the file being read are a state that can be saved."""
        rows, skipped = self._totals()
        if self._options.on_progress:
            hashed = self._reading.progress.hashed if self._reading else 0
            self._options.on_progress(rows + skipped - sum(self._before), self._done + hashed, self._total)
        if skipped > rows and rows + skipped - sum(self._before) > _ROWS_TO_JUDGE:
            self.refuse_mostly_missing()
        if self.saves and time.monotonic() >= self._next_save:
            self.save()
        self.check()

    def _open(self, source: Source, hints: list[str], keep: bool = False) -> Table:
        """Pipes and streams open only once."""
        if id(source) in self._opened:
            return self._opened[id(source)][0]
        running = fingerprint.Running()
        if isinstance(source, Pipe):
            source.observe = running.update
        self.current = source if isinstance(source, File) and keep else self.current
        table = open_table(source, self._text_options, hints)
        if not isinstance(source, File) or (keep and not self._opened):
            self._opened[id(source)] = table, running
        return table

    def _prepare(self, sources: Sequence[Source]) -> Reader | None:
        model = self.model
        if (design := model.design) is None:
            design = first_design(model.settings, sources, lambda source, hints: self._open(source, hints, keep=True))
            if design is None:
                return None
            stored = model.__getstate__()[1]
            if stored is None or stored.design.columns != design.columns:
                model.ledger.unfinished = None
            model.absorb(design, Tally.empty(design), "")
        reader = Reader(design, self._text_options)
        counts = self.books and self.books.counts
        self.unsaved |= self.books is not None and self.books.changed
        self.books = Books(model, reader, self._options.count_duplicates, partial(self._read_on, reader))
        self.books.counts = counts or self.books.counts
        return reader

    def _results(self, tasks: Iterable[Any], *, here: bool = False) -> Generator[Any, None, None]:
        """Each task's result in order. Anything else among the tasks is its own result."""
        client = self._options.client
        if client is None or here:
            return thread_map(lambda task: task(self.check) if callable(task) else task, tasks, self._options.threads)
        window = 2 * max(sum(client.nthreads().values()), 1) + 2
        return in_order(
            lambda task: client.submit(_perform, task, pure=False) if callable(task) else _Ready(task),
            tasks,
            window,
        )

    def _fold(self, reader: Reader, table: Table, file: File | None, reading: Reading, being_written: bool) -> None:
        with closing(self._results(reader.pieces(table, file, reading.progress, being_written), here=True)) as parts:
            for part in parts:
                reading.add(reader.design, part)
                self.tick()

    def _read_on(self, reader: Reader, file: File, reading: Reading) -> Finish:
        table = reader.open(file)
        self._fold(reader, table, file, reading, recently_changed(file))
        return Finish.of(table, file)

    def _plan(self, reader: Reader, files: list[tuple[File, bool | None]]) -> Iterator[Any]:
        """For each file: the file, then its tasks."""
        for file, due in files:
            being_written = self._options.watch and recently_changed(file)
            yield file, due
            if due:
                continue
            try:
                table = None if file.size <= SMALL_FILE else self._open(file, list(reader.design.columns))
            except IsCheckpoint:
                continue
            if table is None or (self._options.client is not None and not table.random_access):
                yield WholeFile(reader, file, being_written)
                continue
            unfinished = self.model.ledger.unfinished
            resumed = unfinished is not None and (unfinished.path, unfinished.stamp) == (
                file.path,
                file.stamp,
            )
            reading = (
                Reading(unfinished) if unfinished and resumed else Reading.of(reader.design, file.path, file.stamp)
            )
            start = replace(reading.progress)  # the reading moves on while these tasks are still being planned
            yield reading
            yield from reader.pieces(table, file, start, being_written)
            yield Finish.of(table, file)

    def _read_files(self, reader: Reader, books: Books, files: list[File]) -> None:
        present, ledger = {file.path for file in files}, self.model.ledger
        due = [(file, state) for file in files if (state := books.is_due(file, present)) is not False]
        books.counts.unchanged += 0 if self._options.watch else len(files) - len(due)
        self._done, self._total = 0, sum(file.size for file, _ in due)
        with closing(self._results(self._plan(reader, due))) as results:
            for result in results:
                match result:
                    case (File() as file, revisit):
                        self.current = file
                        if not revisit:
                            continue
                        books.revisit(file)
                    case Reading():
                        self._reading = result
                        continue
                    case Part() if self._reading:
                        self._reading.add(reader.design, result)
                    case Finish() | (Reading(), Finish()):
                        reading, finish = (self._reading, result) if isinstance(result, Finish) else result
                        self._reading = None
                        if ledger.unfinished is not None and ledger.unfinished.path == file.path:
                            ledger.unfinished, self.unsaved = None, True
                        books.enter(file, reading, finish)
                self._done += 0 if self._reading else file.size
                self.tick()

    def _read_stream(self, reader: Reader, books: Books, source: Source) -> None:
        table = self._open(source, list(reader.design.columns))
        self.current, self._total = None, 0
        self._reading = reading = Reading.of(reader.design, table.name, "")
        self._fold(reader, table, None, reading, False)
        self._reading, pipe = None, source if isinstance(source, Pipe) else None
        digest = self._opened[id(source)][1].total if pipe else None
        books.enter_stream(table.name, reading.progress.tally, digest, pipe.position if pipe else 0)

    def read(self, sources: Sequence[Source]) -> None:
        """On an error, the file being read contributes nothing."""
        try:
            if not sources or (reader := self._prepare(sources)) is None:
                return
            assert self.books is not None
            for are_files, some in groupby(sources, lambda source: isinstance(source, File)):
                if are_files:
                    self._read_files(reader, self.books, list(some))
                else:
                    for source in some:
                        self._read_stream(reader, self.books, source)
        except DataError:
            if self._reading is not None:
                self.unsaved |= self.model.ledger.unfinished is not None
                self._reading, self.model.ledger.unfinished = None, None
            raise
        finally:
            self._opened.clear()
