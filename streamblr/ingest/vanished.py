"""What becomes of counted files that have left the sources. It is settled before any row enters the model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from streamblr.contents import files
from streamblr.contents.files import Read
from streamblr.design.columns import listing
from streamblr.errors import DataError
from streamblr.ingest.checkpointer import Checkpointer, counted
from streamblr.ingest.reading import Readers
from streamblr.io.files import File
from streamblr.ledger import likeness
from streamblr.ledger.entries import Entry
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Status
from streamblr.ledger.rewrites import rewrites
from streamblr.ledger.survey import Survey

# The summaries of files that are read ahead are held up to this size. Beyond it the files are read twice.
_MOST_HELD_BYTES = 64 << 20


def _rewrites(old: Sequence[Entry], new: Sequence[Entry]) -> list[tuple[list[int], list[int]]]:
    """The places of some old entries, and of the new ones that hold the same rows."""
    sides = [sorted((e.path, i, e.row_digest) for i, e in enumerate(side) if e.row_digest) for side in (old, new)]
    groups = rewrites(*([digest for *_, digest in side] for side in sides))
    return [([sides[0][i][1] for i in a], [sides[1][i][1] for i in b]) for a, b in groups]


class Vanished:
    """`held` has the files that had to be read ahead, by path."""

    def __init__(self, survey: Survey, checkpointer: Checkpointer, readers: Readers) -> None:
        self._survey, self._checkpointer, self._readers = survey, checkpointer, readers
        self._contents, self._ledger, self._reader = (
            checkpointer.model.contents,
            survey.ledger,
            survey.classifier.reader,
        )
        self._answer = self._ledger.options.get("deleted")
        self.held: dict[str, Read] = {}
        self._grown: dict[int, None] = {}

    def _is_dropped(self, number: int) -> bool:
        return number in self._survey.vanished and (self._answer == "drop" or self._ledger.numbered[number].in_table)

    def _paths(self, numbers: Sequence[int]) -> str:
        return listing([self._ledger.numbered[number].path for number in numbers], 3)

    def settle(self) -> None:
        survey, entries, design = self._survey, self._ledger.numbered, self._reader.design
        files.remove(self._contents, self._reader, [number for number in survey.vanished if entries[number].is_blank])
        if not (gone := [number for number in (*survey.vanished, *survey.beside) if number in entries]):
            return
        due = [file for file in survey.due() if self._may_bring_rows(file)]
        # Dropping gives the right rows whatever the new files hold, so they are read ahead only to spare reading more.
        is_plain = all(map(self._is_dropped, gone)) and not design.settings.forgetting.counts_rows
        if is_plain and files.bytes_to_reread(self._contents, gone) <= sum(file.size for file in due):
            self._drop(gone)
            return
        arrivals = self._read_ahead(due)
        renamings = self._renamings(gone, arrivals)
        renamed = {number for numbers, _ in renamings for number in numbers}
        matched = {read.entry.path for _, reads in renamings for read in reads}
        new = [path for path, read in arrivals.items() if path not in matched and read.entry.rows]
        repeated = self._counted_again([number for number in gone if number not in renamed])
        rest = [number for number in gone if number not in renamed and number not in repeated]
        self._require_an_answer(rest, new)
        self._drop([*repeated, *filter(self._is_dropped, rest)])
        for numbers, reads in renamings:
            self._rename(numbers, reads)
        self._keep([number for number in rest if number in entries], has_new=bool(new))

    def _may_bring_rows(self, file: File) -> bool:
        finding = self._survey.findings.get(file.path)
        return finding is None or finding.status not in (Status.COUNTED, Status.OLDER)

    def _read_ahead(self, due: list[File]) -> dict[str, Read]:
        """The files that hold more than the rows of one counted file that is still there. A grown one is read whole."""
        survey, arrivals, nbytes = self._survey, dict[str, Read](), 0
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
                    self._grown[number], arrivals[file.path] = None, read
                elif status in (Status.NEW, Status.CHANGED) or (status is Status.REWRITTEN and is_gone):
                    arrivals[file.path] = read
        return arrivals

    def _could_be_chance(self, paths: Sequence[str]) -> bool:
        listed = [self._survey.classifier.listed[path] for path in paths]
        return likeness.could_be_chance(self._reader.design, listed, self._reader.open)

    def _renamings(self, gone: list[int], arrivals: dict[str, Read]) -> list[tuple[list[int], list[Read]]]:
        """Entries, and the files that hold their rows. A file may have grown by the rows of others."""
        numbers, reads, found = [*gone, *self._grown], list(arrivals.values()), []
        for old, new in _rewrites([self._ledger.numbered[n] for n in numbers], [read.entry for read in reads]):
            same = [numbers[i] for i in old], [reads[i] for i in new]
            is_sure = all(map(self._is_dropped, same[0])) or self._is_conversion(*same)
            if is_sure or not self._could_be_chance([read.entry.path for read in same[1]]):
                found.append(same)
        return found

    def _is_conversion(self, numbers: list[int], reads: list[Read]) -> bool:
        """One file has become one that was there beside it already, and was then found to be its twin."""
        return len(numbers) == len(reads) == 1 and self._survey.copies.get(reads[0].entry.path) == numbers[0]

    def _counted_again(self, gone: list[int]) -> list[int]:
        """Those whose compaction or split was counted by a run that came before they were deleted."""
        entries, listed = self._ledger.numbered, self._survey.classifier.listed
        first, missing = min(gone, default=None), {*self._survey.vanished, *self._survey.beside}
        if first is None:
            return []
        later = [e for number, e in entries.items() if number > first and number not in missing and e.path in listed]
        return [
            gone[i]
            for old, new in _rewrites([entries[number] for number in gone], later)
            if len(old) + len(new) > 2 and not self._could_be_chance([later[i].path for i in new])
            for i in old
        ]

    def _require_an_answer(self, gone: list[int], new: list[str]) -> None:
        entries, listed, design = self._ledger.numbered, self._survey.classifier.listed, self._reader.design
        holding = self._ledger.holding_rows(design, [n for n in gone if n in self._survey.vanished])
        for number in holding:
            entry = entries[number]
            is_repointed = entry.target and entry.path in listed and listed[entry.path].target != entry.target
            if entry.path not in new or is_repointed or entry.kept:
                continue
            changed = f"{entry.path} has changed since its {counted(entry.rows, 'row')} were counted"
            if not self._is_dropped(number):
                raise DataError(
                    f"{changed}. To replace them, take it out with `remove()` and run again, or pass `deleted='drop'` "
                    f"for a model that always mirrors its sources. If it holds only new rows, rename it."
                )
            if design.settings.forgetting.counts_rows:
                raise DataError(
                    f"{changed}, and under a `half_life=` in rows the new ones cannot take their place in the order. "
                    f"Fit again with `restart=True`, or take it out with `remove()` to count it as the latest."
                )
        if new and self._answer is None and (unsettled := [n for n in holding if not self._is_dropped(n)]):
            raise DataError(
                f"Counted files are gone ({self._paths(unsettled)}), and other rows have come ({listing(new, 3)}), so "
                f"nothing was changed. Should the rows of deleted files stay, as in an inbox? Then pass "
                f"`deleted='keep'`. If the model should mirror its sources, pass `deleted='drop'`. The checkpoint "
                f"remembers the answer."
            )

    def _drop(self, numbers: list[int]) -> None:
        if not numbers:
            return
        entries = [self._ledger.numbered[number] for number in numbers]
        with self._checkpointer.removing(sum(entry.size for entry in entries)):
            files.remove(self._contents, self._reader, numbers)
        self._checkpointer.counts.dropped_files += len(entries)
        self._checkpointer.counts.dropped_rows += sum(entry.rows for entry in entries)

    def _rename(self, numbers: list[int], reads: list[Read]) -> None:
        paths = [read.entry.path for read in reads]
        self._checkpointer.say_once(f"The rows of {self._paths(numbers)} are now in {listing(paths, 3)}.")
        whole = all(path in self.held for path in paths)
        for path in paths:
            self.held.pop(path, None)
        files.rename(self._contents, self._reader.design, numbers, reads, whole=whole)
        self._checkpointer.counts.duplicates += len(reads)
        self._checkpointer.changed = True

    def _keep(self, gone: list[int], *, has_new: bool) -> None:
        """Until new rows come, the files may still turn up, or their rows in others."""
        entries = self._ledger.numbered
        within = [number for number in gone if number in self._survey.vanished and not entries[number].kept]
        if holding := self._ledger.holding_rows(self._reader.design, within):
            rows = sum(entries[number].rows for number in holding)
            self._checkpointer.say_once(
                f"Counted files are gone ({self._paths(holding)}), and their {counted(rows, 'row')} stay in the model."
                + ("" if self._answer else " To take them out, pass `deleted='drop'`.")
            )
        for number in gone if has_new else ():
            self._ledger.release(entries[number].path, number)
            self._ledger.put(replace(entries[number], kept=True), number)
            self._checkpointer.changed = True
