"""A model whose updates are durable: group commit to the journal, and folds into the checkpoint."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import json
import logging
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from streamblr.checkpoint import Writer, missing
from streamblr.checkpoint.journal import AcceptedRequest, Journal
from streamblr.checkpoint.reader import journal_of, journal_path
from streamblr.design.columns import find_column
from streamblr.design.events import has_column, passes
from streamblr.errors import CheckpointError, DataError
from streamblr.ledger.entries import JournalPosition
from streamblr.model import Model
from streamblr.server.bodies import Refusal, Rows, compact

log = logging.getLogger("streamblr")

_MOST_WAITING = 4_096  # bounds the requests held in memory while the disk is slow
_FOLD_BYTES = 8 << 20  # bounds what a reader or a restart has to replay
_MOST_GROUPS_COPIED = 250
_RETRY_SECONDS = 1.0


@dataclass
class _Commit:
    """Requests that become durable, or fail, together."""

    records: list[AcceptedRequest] = field(default_factory=list)
    rows: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)
    durable: bool = False


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _used(model: Model, rows: Rows) -> Rows:
    """The rows without the columns that the model ignores, which have no business on the disk.

    Of a row that fails the filter, that is all but the filter's own columns. The filter may not need all of those.
    """
    if (design := model.design) is None:
        return rows

    def loosely(row: dict[str, Any], name: str) -> Any:
        return list(row.values())[find_column(name, list(row), "The row")]

    def needed(row: dict[str, Any]) -> Iterable[str]:
        if (where := design.filter) is None:
            return design.columns
        return [name for name in (design if passes(where, row) else where).columns if has_column(row, name)]

    return [{name: row[name] if name in row else loosely(row, name) for name in needed(row)} for row in rows]


class Store:
    """Used from one event loop, on which `run` does the committing.

    Rows enter the model first, because only learning them proves that they can be replayed. If their commit
    then fails, the model is rebuilt from the disk before anyone is answered.
    """

    def __init__(self, writer: Writer, checkpoint_every: float) -> None:
        self._writer, self._every = writer, checkpoint_every
        self.model = self._load()
        self.model.contents.start_run()
        journal, self._last, _ = self.model.ledger.journal or ("", 0, False)
        contents = journal_of(writer.place)
        known = contents is not None and contents.id == journal
        self._journal = Journal(journal_path(writer.place), new_for=None if known else writer.place.path)
        self._last = self._last if known else 0
        self._journal.trim(self._write(self._placed(self.model), serving=True))
        # Numbers start from the clock, so that two copies that were served apart never pass for each other.
        self._number = max(self._last, time.time_ns() // 1000)
        self._disk = ThreadPoolExecutor(1)
        self._next = _Commit()
        self._keys: dict[bytes, tuple[AcceptedRequest, _Commit]] = {}  # those whose records are not trimmed yet
        self._wake, self._sound = asyncio.Event(), asyncio.Event()
        self._sound.set()
        self._stopping = False
        self._failure, self._refuse_until = "", 0.0
        self._folding: asyncio.Task[None] | None = None
        self._fold_at, self._unfolded_bytes = time.monotonic() + checkpoint_every, 0
        self.rows_committed = self.rows_folded = self.commits = self.folds = self.failures = self.repeats = 0

    def _load(self) -> Model:
        if (stored := self._writer.load()) is None:
            raise missing(self._writer.name)
        return Model.from_checkpoint(stored)

    def _placed(self, model: Model) -> Model:
        model.ledger.journal = JournalPosition(self._journal.id, self._last)
        return model

    def _write(self, model: Model | None, *, serving: bool) -> int:
        """Save a model, by default the one on the disk with its journal, and return its last record."""
        model = model or self._load()
        assert model.ledger.journal is not None
        self._writer.write(replace(model.to_checkpoint(), journal=model.ledger.journal._replace(serving=serving)))
        return model.ledger.journal.last

    async def update(self, rows: Rows, key: str | None, max_new_levels: int) -> bool:
        """Return once the rows are durable, and say whether an earlier request had brought them."""
        while not self._sound.is_set():
            await self._sound.wait()
        hashed = digest = None
        if key is not None:
            hashed, digest = _hash(key), _hash(json.dumps(rows, sort_keys=True))
            record, commit = self._keys.get(hashed) or (None, None)
            if (earlier := record.digest if record else self._journal.digest_of(hashed)) is not None:
                if earlier != digest:
                    raise Refusal(409, "This Idempotency-Key came with other rows before. Use a new key for new rows.")
                if commit is not None:
                    await self._durable(commit)
                self.repeats += 1
                return True
        if time.monotonic() < self._refuse_until:
            raise Refusal(503, self._failure)
        if len(self._next.records) >= _MOST_WAITING:
            raise Refusal(503, "Too many updates are waiting for the disk. Try again.")
        try:
            self.model.update_many(rows, max_new_levels=max_new_levels)
            text = compact(_used(self.model, rows))
        except DataError:
            raise
        except Exception:  # only a DataError promises that the model is as it was
            self._sound.clear()
            self._wake.set()
            raise
        self._number += 1
        self._last, commit = self._number, self._next
        commit.records.append(record := AcceptedRequest(self._last, text, hashed, digest, int(time.time())))
        commit.rows += len(rows)
        self._unfolded_bytes += len(text)
        if hashed is not None:
            self._keys[hashed] = record, commit
        self._wake.set()
        await self._durable(commit)
        return False

    async def _durable(self, commit: _Commit) -> None:
        await commit.done.wait()
        if not commit.durable:
            raise Refusal(503, self._failure)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        """Commit until `stop`, and then leave a checkpoint that needs no journal."""
        ticking = asyncio.create_task(self._tick())
        with closing(self._journal), self._disk:
            try:
                while not self._stopping or self._next.records or not self._sound.is_set():
                    await self._step()
            finally:
                ticking.cancel()
                if self._folding is not None:
                    await self._folding
            self._journal.trim(self._write(self._placed(self.model), serving=False))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(min(max(self._every, 0.01), 1.0) / 2)
            self._wake.set()

    async def _step(self) -> None:
        if not self._stopping:
            await self._wake.wait()
        self._wake.clear()
        commit, self._next = self._next, _Commit()
        due = time.monotonic() >= self._fold_at or self._unfolded_bytes >= _FOLD_BYTES
        unfolded = self.rows_committed + commit.rows > self.rows_folded
        fold = due and unfolded and self._folding is None and self._sound.is_set()
        # Copying many groups would hold up every request, so such a model is rebuilt from the disk in a thread.
        small = fold and (self.model.settings.by is None or len(self.model.groups) <= _MOST_GROUPS_COPIED)
        frozen = self._placed(copy.copy(self.model)) if small else None
        if commit.records and not await self._commit(commit):
            return
        if fold:
            self._folding = asyncio.create_task(self._fold(frozen, self.rows_committed))
        if not self._sound.is_set() and not self._next.records:
            await self._rebuild()

    async def _commit(self, commit: _Commit) -> bool:
        try:
            await asyncio.get_running_loop().run_in_executor(self._disk, self._journal.append, commit.records)
        except CheckpointError as error:
            self._report(error)
            self._failure = f"The rows were not learned. {error}"
            self._sound.clear()
            # Later requests were learned on top of these, so they fall too.
            later, self._next = self._next, _Commit()
            self._keys = {key: entry for key, entry in self._keys.items() if entry[1].durable}
            try:
                await self._rebuild()
            finally:
                self._refuse_until = time.monotonic() + _RETRY_SECONDS
                commit.done.set()
                later.done.set()
            return False
        self.commits += 1
        self.rows_committed += commit.rows
        commit.records, commit.durable = [], True
        commit.done.set()
        return True

    async def _rebuild(self) -> None:
        self.model = await asyncio.to_thread(self._load)
        self.model.contents.resume_run()
        assert self.model.ledger.journal is not None
        self._last = self.model.ledger.journal.last
        self._sound.set()

    async def _fold(self, model: Model | None, rows: int) -> None:
        self._unfolded_bytes = 0
        try:
            last = await asyncio.to_thread(self._write, model, serving=True)
            await asyncio.get_running_loop().run_in_executor(self._disk, self._journal.trim, last)
            self._keys = {key: entry for key, entry in self._keys.items() if entry[0].number > last}
            self.rows_folded, self.folds = rows, self.folds + 1
            pause = self._every
        except Exception as error:  # the journal still has the rows, so serving can go on
            self._report(error)
            pause = max(self._every, _RETRY_SECONDS)
        self._fold_at, self._folding = time.monotonic() + pause, None

    def _report(self, error: Exception) -> None:
        self.failures += 1
        log.error(f"Error: {error}")
