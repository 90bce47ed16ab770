"""What becomes of counted files that have left the sources. It is settled before any row enters the model.

Each has been rewritten as other files, which take its place, or else its rows are dropped or kept as `deleted=` says.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace

from streamblr.contents import files
from streamblr.contents.files import Read, Renaming
from streamblr.design.columns import listing
from streamblr.errors import DataError
from streamblr.ingest import compactions
from streamblr.ingest.checkpointer import Checkpointer, counted
from streamblr.ingest.reading import Readers
from streamblr.io.files import File
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Status
from streamblr.ledger.survey import Survey

# The summaries of files that are read ahead are held up to this size. Beyond it the files are read twice.
_MOST_HELD_BYTES = 64 << 20
_RENAMINGS_NAMED = 20


class Vanished:
    """Entries go by their numbers in the ledger. `held` has the files that had to be read ahead, by path."""

    def __init__(self, survey: Survey, checkpointer: Checkpointer, readers: Readers) -> None:
        self._survey, self._checkpointer, self._readers = survey, checkpointer, readers
        self._contents = checkpointer.model.contents
        self._ledger, self._reader = survey.ledger, survey.classifier.reader
        self._answer = self._ledger.options.get("deleted")
        self._is_ordered = self._reader.design.settings.forgetting.counts_rows
        self.held: dict[str, Read] = {}

    def settle(self) -> None:
        survey, entries = self._survey, self._ledger.numbered
        files.remove(self._contents, self._reader, [number for number in survey.vanished if entries[number].is_blank])
        if not (gone := [number for number in (*survey.vanished, *survey.beside) if number in entries]):
            return
        due = [file for file in survey.due() if survey.status_of(file) not in (Status.COUNTED, Status.OLDER)]
        if self._is_cheaper_to_drop(gone, due):
            self._drop(gone)
            return

        arrivals, grown = self._read_ahead(due)
        renamings = compactions.among_arrivals(survey, [*gone, *grown], arrivals)
        renamed = {number for renaming in renamings for number in renaming.numbers}
        rewritten = {read.entry.path for renaming in renamings for read in renaming.reads}
        new = {path for path, read in arrivals.items() if read.entry.rows} - rewritten
        twice = compactions.counted_twice(survey, [number for number in gone if number not in renamed])
        explained = renamed.union(twice)
        deleted = [number for number in gone if number not in explained]

        holding = self._ledger.holding_rows(self._reader.design, [n for n in deleted if n in survey.vanished])
        self._refuse_changes_in_place(holding, new)
        self._require_an_answer(holding, new)
        # Renaming comes first, since dropping may have to read the renamed files again.
        self._rename(renamings)
        self._drop([*twice, *filter(survey.is_mirrored, deleted)])
        self._checkpointer.changed |= bool(renamings)
        self._keep([number for number in deleted if number in entries], has_new=bool(new))

    def _paths(self, numbers: Sequence[int]) -> str:
        return listing([self._ledger.numbered[number].path for number in numbers], 3)

    def _is_cheaper_to_drop(self, gone: list[int], due: list[File]) -> bool:
        """Dropping gives a mirror the right rows whatever the new files hold, but may take others to be read again."""
        if self._is_ordered or not all(map(self._survey.is_mirrored, gone)):
            return False
        return files.bytes_to_reread(self._contents, gone) <= sum(file.size for file in due)

    def _read_ahead(self, due: list[File]) -> tuple[dict[str, Read], list[int]]:
        """The files that may hold the rows of those that are gone, by path, and the entries that have grown.

        A file may have grown by the rows of another, so it is read whole.
        """
        survey, arrivals, grown, nbytes = self._survey, dict[str, Read](), dict[int, None](), 0
        with self._checkpointer.unsaved(), closing(self._readers.read(due)) as results:
            for file, read in results:
                assert read is not None
                status, number = survey.classifier.classify(Fingerprint.of_entry(read.entry, file))
                if (nbytes := nbytes + read.rows.nbytes) <= _MOST_HELD_BYTES:
                    self.held[file.path] = read
                else:
                    read.rows.steps.clear()
                is_gone = number in survey.vanished or number in survey.beside
                if status is Status.GROWN and read.entry.rows > self._ledger.numbered[number].rows:
                    grown[number], arrivals[file.path] = None, read
                elif status in (Status.NEW, Status.CHANGED) or (status is Status.REWRITTEN and is_gone):
                    arrivals[file.path] = read
        return arrivals, list(grown)

    def _has_changed_in_place(self, number: int, new: Collection[str]) -> bool:
        """Not so if a run has seen its path empty since, or if it is a link that now points elsewhere."""
        entry = self._ledger.numbered[number]
        if entry.path not in new or self._ledger.number_at(entry.path) != number:
            return False
        return not entry.target or self._survey.classifier.listed[entry.path].target == entry.target

    def _refuse_changes_in_place(self, gone: list[int], new: Collection[str]) -> None:
        for number in (number for number in gone if self._has_changed_in_place(number, new)):
            entry = self._ledger.numbered[number]
            changed = f"{entry.path} has changed since its {counted(entry.rows, 'row')} were counted"
            if self._is_ordered:
                raise DataError(
                    f"{changed}, and under a `half_life=` in rows the new ones cannot take their place in the order. "
                    f"Fit again with `restart=True`, or take it out with `remove()` to count it as the latest. If it "
                    f"holds only new rows, rename it."
                )
            if not self._survey.is_mirrored(number):
                raise DataError(
                    f"{changed}. To replace them, take it out with `remove()` and run again, or pass `deleted='drop'` "
                    f"for a model that always mirrors its sources. If it holds only new rows, rename it."
                )

    def _require_an_answer(self, gone: list[int], new: Collection[str]) -> None:
        unsettled = [number for number in gone if not self._survey.is_mirrored(number)]
        if self._answer is not None or not (new and unsettled):
            return
        doubt = ""
        if any(self._ledger.numbered[number].row_digest is None for number in unsettled):
            doubt = " An earlier release counted the files, so a compaction of them looks new. After one, choose drop."
        raise DataError(
            f"Counted files are gone ({self._paths(unsettled)}), and other rows have come "
            f"({listing(sorted(new), 3)}), so nothing was changed. Should the rows of deleted files stay, as in an "
            f"inbox? Then pass `deleted='keep'`. If the model should mirror its sources, pass `deleted='drop'`. The "
            f"checkpoint remembers the answer.{doubt}"
        )

    def _drop(self, numbers: list[int]) -> None:
        if not numbers:
            return
        entries = [self._ledger.numbered[number] for number in numbers]
        with self._checkpointer.removing(sum(entry.size for entry in entries)):
            files.remove(self._contents, self._reader, numbers)
        self._checkpointer.counts.dropped_files += len(entries)
        self._checkpointer.counts.dropped_rows += sum(entry.rows for entry in entries)

    def _rename(self, renamings: list[Renaming]) -> None:
        for numbers, reads in renamings[:_RENAMINGS_NAMED]:
            now = listing([read.entry.path for read in reads], 3)
            self._checkpointer.say_once(f"The rows of {self._paths(numbers)} are now in {now}.")
        files.rename(self._contents, self._reader, renamings, summarised=self.held)
        for read in (read for renaming in renamings for read in renaming.reads):
            self.held.pop(read.entry.path, None)
            self._checkpointer.counts.duplicates += 1

    def _keep(self, gone: list[int], *, has_new: bool) -> None:
        """An entry is `kept` only once new rows come. Until then its file may turn up, or its rows in others."""
        ledger, entries = self._ledger, self._ledger.numbered
        within = [number for number in gone if number in self._survey.vanished and not entries[number].kept]
        if holding := ledger.holding_rows(self._reader.design, within):
            rows = sum(entries[number].rows for number in holding)
            self._checkpointer.say_once(
                f"Counted files are gone ({self._paths(holding)}), and their {counted(rows, 'row')} stay in the model."
                + ("" if self._answer else " To take them out, pass `deleted='drop'`.")
            )
        for number in gone:
            entry = entries[number]
            is_empty = entry.path not in self._survey.classifier.listed and ledger.number_at(entry.path) == number
            if has_new or (is_empty and self._answer == "keep"):  # an inbox may use a name again
                ledger.release(entry.path, number)
                ledger.put(replace(entry, kept=has_new), number)
                self._checkpointer.changed = True
