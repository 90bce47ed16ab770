"""How the files among the sources stand to a ledger: which need a look, and which counted ones have left."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.sources import Found
from streamblr.io.unreadable import Unreadable
from streamblr.ledger import likeness
from streamblr.ledger.entries import Ledger
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Classifier, Finding, Status
from streamblr.ledger.rereading import Reader

# Up to so many files that have left are each compared with every new text, however short they were.
_MOST_SOUGHT = 64


class Survey:
    """It notes in the ledger where counted files have moved to, and changes nothing else.

    `waiting` paths hold files that cannot be looked at yet.
    """

    def __init__(
        self,
        ledger: Ledger,
        reader: Reader,
        found: Found,
        files: Sequence[File],
        *,
        count_duplicates: bool = False,
        waiting: Collection[str] = (),
    ) -> None:
        self.ledger, self._found, self._files, self._waiting = ledger, found, files, waiting
        self._listed = {file.path: file for file in files}
        self.classifier = Classifier(ledger, reader, count_duplicates, self._listed)
        self._fingerprints: dict[str, Fingerprint] = {}
        self.findings: dict[str, Finding] = {}  # by path, for the files whose bytes had to be looked at
        self.moved: list[tuple[str, str]] = []
        touched = self.due()
        self.unchanged = len(files) - len(touched)
        self._former = {file.path: number for file in touched if (number := ledger.number_at(file.path)) is not None}
        # The untouched files that were skipped for holding only an entry's rows.
        self.copies = {path: number for path, number in ledger.copies() if path not in self._former}
        # By number: entries that have left the sources, and others that have left the folders of named files.
        self.vanished, self.beside = self._missing()
        self._follow()
        self._refuse_edits()

    def due(self) -> list[File]:
        """The files that need a look."""
        ledger = self.ledger

        def is_twin(file: File) -> bool:  # an earlier run skipped it as a copy
            entry = ledger.numbered[ledger.paths[file.path][1]]
            return self.classifier.count_duplicates and entry.path != file.path and entry.path in self._listed

        return [file for file in self._files if not ledger.has_unchanged(file) or is_twin(file)]

    def fingerprint(self, file: File) -> Fingerprint:
        if file.path not in self._fingerprints:
            self._fingerprints[file.path] = Fingerprint(file)
        return self._fingerprints[file.path]

    def _missing(self) -> tuple[dict[int, None], dict[int, None]]:
        ledger, found, copies = self.ledger, self._found, list(self.ledger.copies())
        copied = {number for path, number in copies if found.covers(path)}
        folders = {os.path.dirname(path) for path in self._listed}
        dropping = ledger.options.get("deleted") == "drop"
        vanished, beside = dict[int, None](), dict[int, None]()
        for number, entry in ledger.numbered.items():
            if entry.path in self._listed and self.classifier.own_file(number, entry.path):
                continue
            if entry.piped or entry.path in self._waiting or (entry.kept and not dropping):
                continue
            if found.mirrors(entry.path):
                vanished[number] = None
            elif entry.path in self._listed or found.covers(entry.path) or number in copied:
                vanished |= {number: None} if self._has_left(number) else {}
            elif os.path.dirname(entry.path) in folders and not entry.kept and self._has_left(number):
                beside[number] = None
        for path, number in copies:
            if path in self._listed and (number in vanished or number in beside):
                ledger.paths[path] = "", number  # it may have to stand in for the entry's own file
            elif path not in self._listed and path not in self._waiting and found.covers(path):
                del ledger.paths[path]
        return vanished, beside

    def _has_left(self, number: int) -> bool:
        """A file that is there, and only was not listed this time, has not."""
        entry = self.ledger.numbered[number]
        is_held = entry.path not in self._listed and self.ledger.number_at(entry.path) == number
        return not (is_held and (file := self.classifier.reader.file_of(entry)) and file.size)

    def _follow(self) -> None:
        """Find the missing entries among the files, those at known paths first."""
        ledger, missing = self.ledger, self.vanished | self.beside
        self.classifier.missing = missing if len(missing) <= _MOST_SOUGHT else ()
        due = self.due()
        known = {file.path for file in due if file.path in ledger.paths}
        for file in sorted(due, key=lambda file: file.path not in known):
            if file.path not in known and not missing:
                break
            try:
                status, number = self.findings[file.path] = self.classifier.classify(self.fingerprint(file))
            except Unreadable:  # reading it will say so
                continue
            if status in (Status.COUNTED, Status.GROWN) and number in missing:
                for waiting in missing, self.vanished, self.beside:
                    waiting.pop(number, None)
                self._move(number, file)

    def _move(self, number: int, file: File) -> None:
        """Without a stamp, the file is looked at again even if this run ends before its turn."""
        entry = self.ledger.numbered[number]
        if entry.path != file.path:
            self.ledger.release(entry.path, number)
            self.moved.append((entry.path, file.path))
        self.ledger.record(replace(entry, path=file.path, target=file.target, kept=False), "", number)

    def _refuse_edits(self) -> None:
        """A path whose old content lives on elsewhere holds the next log, unless it was copied and then edited."""
        reader = self.classifier.reader
        for path, number in self._former.items():
            entry, file = self.ledger.numbered[number], self._listed[path]
            is_other = self.status_of(file) in (Status.NEW, Status.CHANGED)
            if entry.path == path or file.target or not is_other:
                continue
            with suppress(Unreadable):
                original = self._listed.get(entry.path)
                if original and likeness.share_rows(reader.design, original, file, reader.open):
                    digests = [reader.row_digest(one) for one in (original, file)]
                    if not (digests[0] and digests[1] and digests[0].agrees(digests[1])):
                        raise DataError(
                            f"{path} has changed, and still shares rows with its earlier content, which is also in "
                            f"{entry.path}. Counting both would count those twice, so keep only one among the sources."
                        )

    def status_of(self, file: File) -> Status | None:
        """By its bytes, if those had to be looked at."""
        return self.findings[file.path].status if file.path in self.findings else None

    def has_status(self, file: File, status: Status) -> bool:
        return self.status_of(file) is status

    def is_mirrored(self, number: int) -> bool:
        """Whether an entry has vanished from sources that the model mirrors, so that its rows are to leave."""
        is_mirror = self.ledger.options.get("deleted") == "drop"
        return number in self.vanished and (is_mirror or self.ledger.numbered[number].in_table)

    def is_known_by_bytes(self, file: File) -> bool:
        """Whether it needs no reading from its start."""
        return self.status_of(file) in (Status.COUNTED, Status.OLDER, Status.GROWN)
