"""Holding the sole right to replace a checkpoint."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

import filelock

from streamblr.checkpoint import container
from streamblr.checkpoint.container import Checkpoint
from streamblr.checkpoint.places import place_of
from streamblr.checkpoint.reader import Stored, failing, has_journal, journal_of, journal_path, read_if_there
from streamblr.errors import CheckpointError
from streamblr.ledger import history
from streamblr.ledger.entries import JournalPosition, Ledger
from streamblr.runtime.background import taking_turns

if TYPE_CHECKING:
    from streamblr.checkpoint.journal import Contents

log = logging.getLogger("streamblr")

# What a model lacks of one with this ledger, if anything.
Lacks = Callable[[Ledger], str | None]

# By path. The threads of one process wait for each other's saves, where another process would be refused.
_turns: dict[str, threading.Lock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)


class Writer:
    """Holds a checkpoint's lock inside `with`. A second writer is refused at once, and readers need no lock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.place = place_of(path)
        self.name = self.place.name
        self._discarding = False
        self._staged = self.place.beside("restart")
        self._lock = filelock.FileLock(self.place.lock_path, timeout=0, thread_local=False)

    def __enter__(self) -> Writer:
        with failing("write", self.name, "Choose a folder that can be written to."):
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

    def load(self) -> Stored | None:
        if (stored := read_if_there(self.place)) is None:
            self._continued_by(None)  # a journal without its checkpoint is refused now, and not after a long fit
        return stored

    def require_replaceable(self) -> None:
        """Before a save that did not start from `load`: a slip of the hand must not overwrite data."""
        if not self.name.endswith(".blr"):
            with failing("read", self.name, "Choose another path."):
                data = self.place.read()
            if data and container.MARK not in data[-min(4096, len(data)) :].to_pybytes():
                raise CheckpointError(f"{self.name} exists and is not a checkpoint. Remove it or choose another path.")

    def discard(self) -> None:
        """Let the next save replace the checkpoint and its journal, whatever they hold."""
        self.require_replaceable()
        self._discarding = True

    def _require_nothing_lost(self, checkpoint: Checkpoint, lacks: Lacks) -> None:
        """Before a save that did not start from `load`. A checkpoint that cannot be read holds nothing to lose."""
        with failing("read", self.name, "Choose another path."):
            if not self.place.exists():
                return
            with self.place.open() as stream:
                theirs = container.history_in(stream)
            if theirs is not None and history.has_seen(checkpoint.history, theirs):
                return
            data = self.place.read()
        try:
            state, journal = container.decode(data, self.name)
            with container.interpreting(self.name):
                saved = Ledger.from_state(state["ledger"], journal)
        except CheckpointError:
            return
        # A backup from before format 2 shares no history with its server's checkpoint, but the journal orders them.
        mine = checkpoint.journal
        is_earlier_backup = theirs is None and journal and mine and journal.id == mine.id and journal.last <= mine.last
        if not is_earlier_backup and (lost := lacks(saved)):
            raise CheckpointError(
                f"{self.name} holds {lost}, which this model lacks, so it was left as it is. To keep both, `merge()` "
                f"that checkpoint too. To replace it all the same, pass `force=True`."
            )

    def has_staged(self) -> bool:
        with failing("read", self._staged.name, "Check its permissions."):
            return self._staged.exists()

    def load_staged(self) -> Stored | None:
        with failing("write", self.name, "Choose a folder that can be written to."):
            self._staged.prepare()
        return read_if_there(self._staged)

    def stage(self, checkpoint: Checkpoint) -> None:
        """Save an unfinished restart beside the checkpoint."""
        with failing("write", self._staged.name, "The checkpoint is intact: make room or fix access, and run again."):
            self._staged.write(container.encode(checkpoint))

    def drop_staged(self) -> None:
        with failing("remove", self._staged.name, "The restart has succeeded, so delete it."):
            if self._staged.exists():
                self._staged.delete()

    def _continued_by(self, position: JournalPosition | None) -> Contents | None:
        """The journal, if a model at `position` holds all of it. Refuses a model that would make its rows vanish."""
        if self._discarding or (contents := journal_of(self.place)) is None:
            return None
        journal, last, _ = position or ("", 0, False)
        if contents.whole and (journal, last) == (contents.id, contents.end):
            return contents
        if contents.records or not contents.whole or journal == contents.id:
            raise CheckpointError(
                f"A server has acknowledged rows for {self.name} that this model lacks. Start from that checkpoint "
                f"as it is now, or choose another path. To discard those rows, delete {journal_path(self.place)}."
            )
        return None

    def write(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoint alone, and leave any journal as it is."""
        with failing("write", self.name, "Any earlier checkpoint is intact: make room or fix access, and run again."):
            self.place.write(container.encode(checkpoint))

    def replace_with(self, checkpoint: Checkpoint, lacks: Lacks | None) -> None:
        """`save` for a model that did not come from `load`. Without `lacks`, whatever is there may be lost."""
        if lacks is None:
            self.discard()
        else:
            self.require_replaceable()
            self._continued_by(checkpoint.journal)
            self._require_nothing_lost(checkpoint, lacks)
        self.save(checkpoint)

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoint, and then trim its journal or remove one that belonged to another model."""
        continued = self._continued_by(checkpoint.journal)
        self.write(checkpoint)
        if has_journal(self.place):
            from streamblr.checkpoint import journal

            path = journal_path(self.place)
            if continued is None:
                journal.remove(path)
                log.info(f"Removed {path}, the journal of the model that was replaced.")
            elif continued.records:
                with closing(journal.Journal(path)) as opened:
                    opened.trim(continued.end)


def save(path: str | os.PathLike[str], contents: Callable[[], Checkpoint], lacks: Lacks | None) -> None:
    """The `contents` are taken once it is this thread's turn, so a later save never holds an earlier state.

    Without `lacks`, they replace any checkpoint and its journal.
    """
    writer = Writer(path)
    # A thread of its own is how a service saves, and its events should not wait for the GIL meanwhile.
    manners = nullcontext() if threading.current_thread() is threading.main_thread() else taking_turns()
    with _turns.setdefault(writer.place.path, threading.Lock()), writer, manners:
        writer.replace_with(contents(), lacks)
