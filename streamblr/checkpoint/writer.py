"""Reading a checkpoint, and holding the sole right to replace it."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import filelock

from streamblr.checkpoint import container
from streamblr.checkpoint.places import InStorage, OnDisk, place_of
from streamblr.errors import CheckpointError
from streamblr.model import Model

if TYPE_CHECKING:
    from streamblr.checkpoint.journal import Contents

log = logging.getLogger("streamblr")


@contextmanager
def _failing(verb: str, name: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {verb} {name}: {error.strerror or error}. {way_out}") from None


def journal_path(place: OnDisk | InStorage) -> str:
    """Visible, so that whoever copies the checkpoint sees that it belongs with it."""
    return f"{place.path}.journal"


def _has_journal(place: OnDisk | InStorage) -> bool:
    return isinstance(place, OnDisk) and os.path.exists(journal_path(place))


def journal_of(place: OnDisk | InStorage) -> Contents | None:
    """What the checkpoint's journal holds. None if there is none, or it is blank."""
    if not _has_journal(place):
        return None
    from streamblr.checkpoint import journal

    return journal.read(journal_path(place))


def _catch_up(model: Model, contents: Contents | None, place: OnDisk | InStorage) -> None:
    """Add the acknowledged rows that the checkpoint lacks, or refuse if any may be out of reach."""
    path = journal_path(place)
    journal, last, serving = model.ledger.journal or ("", 0, False)
    way_out = f"To go on without those rows, {f'make {path} an empty file' if serving else f'delete {path}'}."
    if contents is not None and contents.whole and contents.continues(journal, last):
        contents.replay(model, last, path)
        model.ledger.journal = journal, contents.end, False
    elif contents is not None and not contents.whole and (serving or contents.end):
        raise CheckpointError(f"{path}-wal is missing, and may hold acknowledged rows. Put it back. {way_out}")
    elif contents is not None and (serving or contents.end):
        raise CheckpointError(
            f"{place.name} does not match {path}: one of them is older, or from another model, so acknowledged "
            f"rows would be missed. Put back the two that belong together. {way_out}"
        )
    elif serving:
        if not _has_journal(place):
            raise CheckpointError(
                f"{place.name} was saved by a running server, and later rows are in its journal, but {path} is "
                f"missing. Put the journal there, with its -wal file. {way_out}"
            )
        log.warning(f"{path} is empty, so {place.name} lacks any rows that its server took after saving it.")
        model.ledger.journal = None


def read(place: OnDisk | InStorage) -> tuple[Model, bool] | None:
    """The model with its journal's rows, and whether it stands for a SequentialPosterior. None if there is none."""
    refused = None
    while True:
        with _failing("read", place.name, "Check the path and its permissions."):
            data = place.read()
        if data is None:
            return None
        try:
            contents = journal_of(place)
            model, unnamed = container.decode(data, place.name)
            _catch_up(model, contents, place)
            return model, unnamed
        except CheckpointError:
            # A writer may have folded between the two reads. The refusal stands once the same bytes earn it twice.
            if not _has_journal(place) or (refused is not None and refused.equals(data)):
                raise
            refused = data
            time.sleep(0.02)


class Writer:
    """Holds a checkpoint's lock inside `with`. A second writer is refused at once, and readers need no lock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.place = place_of(path)
        self.name = self.place.name
        self.unnamed = self._discarding = False
        self._lock = filelock.FileLock(self.place.lock_path, timeout=0, thread_local=False)

    def __enter__(self) -> Writer:
        with _failing("write", self.name, "Choose a folder that can be written to."):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"Another process is writing {self.name}. Wait for it to finish, or use another checkpoint."
                ) from None
            try:
                self.place.prepare()
            except BaseException:
                self._lock.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def load(self) -> Model | None:
        if (found := read(self.place)) is None:
            self._continued_by(None)  # a journal without its checkpoint is refused now, and not after a long fit
            return None
        model, self.unnamed = found
        return model

    def require_replaceable(self) -> None:
        """Before a save that did not start from `load`: a slip of the hand must not overwrite data."""
        if not self.name.endswith(".blr"):
            with _failing("read", self.name, "Choose another path."):
                data = self.place.read()
            if data and container.MARK not in data[-min(4096, len(data)) :].to_pybytes():
                raise CheckpointError(f"{self.name} exists and is not a checkpoint. Remove it or choose another path.")

    def discard(self) -> None:
        """Let the next save replace the checkpoint and its journal, whatever they hold."""
        self.require_replaceable()
        self._discarding = True

    def _continued_by(self, model: Model | None) -> Contents | None:
        """The journal, if the model holds all of it. Refuses a model that would make its rows vanish."""
        if self._discarding or (contents := journal_of(self.place)) is None:
            return None
        journal, last, _ = (model and model.ledger.journal) or ("", 0, False)
        if contents.whole and (journal, last) == (contents.id, contents.end):
            return contents
        if contents.records or not contents.whole or journal == contents.id:
            raise CheckpointError(
                f"A server has acknowledged rows for {self.name} that this model lacks. Start from that checkpoint "
                f"as it is now, or choose another path. To discard those rows, delete {journal_path(self.place)}."
            )
        return None

    def write(self, model: Model) -> None:
        """Replace the checkpoint alone. For a server, which keeps the journal itself."""
        data = container.encode(model, unnamed=self.unnamed)
        with _failing("write", self.name, "Any earlier checkpoint is intact: make room or fix access, and run again."):
            self.place.write(data)

    def save(self, model: Model) -> None:
        """Replace the checkpoint, and then trim its journal or remove one that belonged to another model."""
        continued = self._continued_by(model)
        self.write(model)
        if _has_journal(self.place):
            from streamblr.checkpoint import journal

            path = journal_path(self.place)
            if continued is None:
                journal.remove(path)
                log.info(f"Removed {path}, the journal of the model that was replaced.")
            elif continued.records:
                with closing(journal.Journal(path)) as opened:
                    opened.trim(continued.end)
