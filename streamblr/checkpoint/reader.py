"""Reading a checkpoint together with whatever its server's journal holds beyond it. Readers need no lock."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamblr.checkpoint import container
from streamblr.checkpoint.places import InStorage, OnDisk, place_of
from streamblr.errors import CheckpointError, StreamblrError
from streamblr.ledger.entries import JournalPosition

if TYPE_CHECKING:
    from streamblr.checkpoint.journal import Contents

log = logging.getLogger("streamblr")


@dataclass(frozen=True)
class Stored:
    """What was loaded."""

    name: str
    size: int  # of the checkpoint, in bytes
    state: dict[str, Any]
    journal: JournalPosition | None  # once the requests have been replayed
    requests: Sequence[str] = ()  # the rows that a server acknowledged after the save, as JSON

    @classmethod
    def of(cls, data: pa.Buffer, name: str) -> Stored:
        """From a checkpoint's bytes alone."""
        return cls(name, data.size, *container.decode(data, name))

    @contextmanager
    def interpreting(self) -> Iterator[dict[str, Any]]:
        with container.interpreting(self.name):
            yield self.state

    def replay(self, learn: Callable[[list[Any]], None]) -> None:
        try:
            for rows in self.requests:
                learn(json.loads(rows))
        except (StreamblrError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The journal of {self.name} is damaged ({error!s:.200}). Restore it from a copy."
            ) from None


def missing(name: str) -> CheckpointError:
    return CheckpointError(f"There is no checkpoint at {name}. Check the path, or create one with `fit()`.")


@contextmanager
def failing(verb: str, name: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {verb} {name}: {error.strerror or error}. {way_out}") from None


def journal_path(place: OnDisk | InStorage) -> str:
    """Visible, so that whoever copies the checkpoint sees that it belongs with it."""
    return f"{place.path}.journal"


def has_journal(place: OnDisk | InStorage) -> bool:
    return isinstance(place, OnDisk) and os.path.exists(journal_path(place))


def journal_of(place: OnDisk | InStorage) -> Contents | None:
    """What the checkpoint's journal holds. None if there is none, or it is blank."""
    if not has_journal(place):
        return None
    from streamblr.checkpoint import journal

    return journal.read(journal_path(place))


def _caught_up(place: OnDisk | InStorage, stored: Stored, contents: Contents | None) -> Stored:
    """Add the acknowledged rows that the checkpoint lacks, or refuse if any may be out of reach."""
    path = journal_path(place)
    journal, last, serving = stored.journal or ("", 0, False)
    way_out = f"To go on without those rows, {f'make {path} an empty file' if serving else f'delete {path}'}."
    if contents is not None and contents.whole and contents.continues(journal, last):
        requests = [rows for number, rows in contents.records.items() if number > last]
        return replace(stored, journal=JournalPosition(journal, contents.end), requests=requests)
    if contents is not None and not contents.whole and (serving or contents.end):
        raise CheckpointError(f"{path}-wal is missing, and may hold acknowledged rows. Put it back. {way_out}")
    if contents is not None and (serving or contents.end):
        raise CheckpointError(
            f"{place.name} does not match {path}: one of them is older, or from another model, so acknowledged "
            f"rows would be missed. Put back the two that belong together. {way_out}"
        )
    if serving:
        if not has_journal(place):
            raise CheckpointError(
                f"{place.name} was saved by a running server, and later rows are in its journal, but {path} is "
                f"missing. Put the journal there, with its -wal file. {way_out}"
            )
        log.warning(f"{path} is empty, so {place.name} lacks any rows that its server took after saving it.")
        return replace(stored, journal=None)
    return stored


def _bytes_of(place: OnDisk | InStorage) -> pa.Buffer | None:
    with failing("read", place.name, "Check the path and its permissions."):
        return place.read()


def read_if_there(place: OnDisk | InStorage) -> Stored | None:
    refused = None
    while True:
        if (data := _bytes_of(place)) is None:
            return None
        try:
            contents = journal_of(place)
            return _caught_up(place, Stored.of(data, place.name), contents)
        except CheckpointError:
            # A writer may have folded between the two reads. The refusal stands once the same bytes earn it twice.
            if not has_journal(place) or (refused is not None and refused.equals(data)):
                raise
            refused = data
            time.sleep(0.02)


def read_for_replica(place: OnDisk | InStorage) -> tuple[Stored, str | None]:
    """With its journal's rows if those are within reach, and otherwise alone, with a warning to give.

    A replica never saves, so it loses nothing by going without them.
    """
    if (data := _bytes_of(place)) is None:
        raise missing(place.name)
    stored = Stored.of(data, place.name)
    try:
        return _caught_up(place, stored, journal_of(place)), None
    except CheckpointError:
        return stored, f"{place.name} does not go with a journal that can be read here, so it is served without one."


def read(path: str | os.PathLike[str]) -> Stored:
    place = place_of(path)
    if (stored := read_if_there(place)) is None:
        raise missing(place.name)
    return stored
