"""Tasks go out to threads or a cluster, and their results fold in order into a summary of each input."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from streamblr.contents.files import Read
from streamblr.ingest.checkpointer import Checkpointer
from streamblr.ingest.tasks import SMALL_FILE, FileEnd, FileProgress, FileTask, TaskResult, tasks
from streamblr.io import digests
from streamblr.io.files import File
from streamblr.io.filesystem import is_unwritten_since
from streamblr.io.table import Cursor, Table
from streamblr.io.tail import Tail
from streamblr.io.unreadable import NotData, Unreadable, reading
from streamblr.ledger.entries import Entry
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.rereading import Reader
from streamblr.runtime.threads import in_order, thread_map

# Reading such a file is mostly Python, so threads would only fight over the GIL.
_TINY_FILE = 256 << 10


def _perform(task: Callable[[], Any]) -> Any:
    return task()


def _read_of(file: File, digest: str, result: FileProgress, end: FileEnd) -> Read:
    rows, last = result.progress.summary, result.last_line
    last_rows = last.summary if last else None
    count, skipped, row_digest = rows.rows, rows.skipped, rows.digest
    if last_rows:
        count, skipped = count + last_rows.rows, skipped + last_rows.skipped
        row_digest = row_digest and last_rows.digest and row_digest.plus(last_rows.digest)
    facts: dict[str, Any] = {"in_table": file.in_table, "target": file.target}
    if end.grows:
        cursor = result.progress.cursor or (0, 1)
        facts |= {"end": cursor, "length": cursor[0], "text": end.text, "probes": end.probes, "opening": end.opening}
        facts |= {"length": last.cursor[0], "tail": last.tail} if last and last.cursor else {}
    counts = count, skipped.rows, skipped.filtered, row_digest
    entry = Entry(file.path, digest, file.size, file.partition, *counts, **facts)
    return Read(entry, file.stamp, rows, last_rows if entry.tail is Tail.COUNTED else None)


class Readers:
    """`open_large` opens a file that is too large to fetch at once."""

    def __init__(
        self, reader: Reader, checkpointer: Checkpointer, client: Any, open_large: Callable[[File], Table]
    ) -> None:
        self._reader, self._checkpointer, self._client, self._open_large = reader, checkpointer, client, open_large

    def _on_threads(self, work: Iterable[Any]) -> Generator[Any, None, None]:
        """Each task's result in order. A mark among the tasks is its own result."""
        return thread_map(lambda task: task(self._checkpointer.check), work, self._reader.threads, is_work=callable)

    def _on_cluster(self, work: Iterable[Any]) -> Generator[Any, None, None]:
        window = 2 * max(sum(self._client.nthreads().values()), 1) + 2
        return in_order(partial(self._client.submit, _perform, pure=False), work, window, is_work=callable)

    def fold(self, table: Table, file: File | None, progress: FileProgress) -> None:
        """One input from where `progress` stands, on this machine."""
        self._checkpointer.reading = progress
        with closing(self._on_threads(tasks(self._reader, table, file, replace(progress.progress)))) as results:
            for result in results:
                progress.add(self._reader.design, result)
                self._checkpointer.tick()
        self._checkpointer.reading = None

    def read_on(self, file: File, digest: str, cursor: Cursor) -> Read:
        """What follows `cursor` in a text file whose digest is known."""
        # The mark keeps this reading apart from one of the same file from its start.
        progress = self._checkpointer.resumed(
            FileProgress.of(file.path, f"+{cursor[0]}+{file.stamp}", cursor, file.size)
        )
        self._checkpointer.current, table = file, self._reader.open(file)
        self.fold(table, file, progress)
        return self._closed(file, digest, progress, FileEnd.of(table, file))

    def _closed(self, file: File, digest: str, progress: FileProgress, end: FileEnd) -> Read:
        """The file is read, and must still be what was hashed."""
        checkpointer = self._checkpointer
        checkpointer.reading = None
        if (unfinished := checkpointer.model.ledger.unfinished) and unfinished.path == file.path:
            checkpointer.drop_unfinished()
        with reading(file.path):
            stamp, size = file.now()
        only_grew = end.plain and size >= file.size
        if not (is_unwritten_since(file.stamp, stamp) or (only_grew and Fingerprint(file).digest == digest)):
            raise Unreadable(
                f"{file.path} changed while it was read, so none of it was counted. Run again once it is complete."
            )
        return _read_of(file, digest, progress, end)

    def _plan(self, files: Sequence[File], is_wanted: Callable[[File], bool]) -> Iterator[Any]:
        reader, is_local = self._reader, self._client is None
        for file in files:
            yield file
            if not is_wanted(file):
                yield None
                continue
            try:
                table = None if file.size <= SMALL_FILE else self._open_large(file)
            except NotData as reason:
                yield reason
                continue
            if table is None or not (is_local or table.random_access):
                task = FileTask(reader, file)
                yield task() if file.size < _TINY_FILE and is_local and not file.remote else task
                continue
            progress = self._checkpointer.resumed(FileProgress.of(file.path, file.stamp))
            beginning = replace(progress.progress)  # the reading moves on while its tasks are still being planned
            yield progress
            for piece in tasks(reader, table, file, beginning):
                lone = len(files) == 1 and piece.unit is not None and piece.unit.rows == table.rows > 0
                yield replace(piece, threads=reader.threads) if lone and is_local else piece
            yield FileEnd.of(table, file)

    def read(
        self, files: Sequence[File], is_wanted: Callable[[File], bool] = lambda _: True
    ) -> Generator[tuple[File, Read | None], None, None]:
        """Each data file in turn, with its rows if they are wanted."""
        checkpointer, run = self._checkpointer, self._on_threads if self._client is None else self._on_cluster
        checkpointer.bytes_done, checkpointer.bytes_due = 0, sum(file.size for file in files)
        with closing(run(self._plan(files, is_wanted))) as results:
            for result in results:
                match result:
                    case File():
                        file = checkpointer.current = result
                        continue
                    case None:
                        yield file, None
                    case NotData():
                        checkpointer.say_once(str(result))
                    case FileProgress():
                        checkpointer.reading = result
                    case TaskResult() if checkpointer.reading:
                        checkpointer.reading.add(self._reader.design, result)
                    case FileEnd() if progress := checkpointer.reading:
                        yield file, self._closed(file, digests.finished(progress.progress.digest), progress, result)
                    case (FileProgress() as progress, FileEnd() as end):
                        yield file, self._closed(file, digests.finished(progress.progress.digest), progress, end)
                checkpointer.bytes_done += 0 if checkpointer.reading else file.size
                checkpointer.tick()
        checkpointer.current = None
