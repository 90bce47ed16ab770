"""A model whose updates are durable: group commit to the journal, and folds into the checkpoint."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from streamblr.checkpoint import container, read
from streamblr.checkpoint.journal import NO_ROWS, AcceptedRequest, Journal
from streamblr.checkpoint.places import OnDisk
from streamblr.checkpoint.reader import journal_of, journal_path
from streamblr.errors import CheckpointError, DataError
from streamblr.ledger.entries import JournalPosition
from streamblr.model import Model
from streamblr.server.bodies import Refusal, Rows, compact
from streamblr.server.child import Child, folded, is_large
from streamblr.server.columns import used, warmed
from streamblr.server.monitor import Monitor
from streamblr.server.owned import OwnedCheckpoint, ReplacedError
from streamblr.server.replica import Replica

log = logging.getLogger("streamblr")

_MOST_WAITING = 4_096  # bounds the requests held in memory while the disk is slow
_FOLD_BYTES = 8 << 20  # bounds what a reader or a restart has to replay
_RETRY_SECONDS = 1.0
_REPLACED = (
    "Another file has taken the place of the server's checkpoint, and it will not overwrite that. To go on learning, "
    "restart the server or send it a checkpoint with PUT /model."
)
_LOOK_SECONDS = 0.25  # between two looks at whether the checkpoint is still the server's own


@dataclass
class _Commit:
    """Requests that become durable, or fail, together."""

    records: list[AcceptedRequest] = field(default_factory=list)
    rows: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)
    durable: bool = False


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Store:
    """For the holder of the checkpoint's lock. Used from one event loop, on which `run` does all the writing.

    Rows enter the model first, because only learning them proves that they can be replayed. If their commit
    then fails, the model is spoiled, and is rebuilt from the disk before anyone is answered.

    If another file takes the checkpoint's place, the store saves its own model aside and follows that file as a
    replica would, until a `swap`.
    """

    def __init__(self, place: OnDisk, checkpoint_every: float) -> None:
        self.path, self._every = place.path, checkpoint_every
        self._checkpoint = OwnedCheckpoint(place)
        self._checkpoint.claim()
        self.model = warmed(self._load())
        self.model.contents.start_run()
        journal, self._last, _ = self.model.ledger.journal or ("", 0, False)
        contents = journal_of(place)
        # A journal that has had no rows belongs to no model yet, but may hold keys.
        known = contents is not None and (contents.id == journal or (contents.whole and not contents.end))
        self._journal = Journal(journal_path(place), new_for=None if known else place.path)
        self._last = self._last if self._journal.id == journal else 0
        self._journal.trim(self._write(self._placed(self.model), serving=True))
        # Numbers start from the clock, so that two copies that were served apart never pass for each other.
        self._number = max(self._last, time.time_ns() // 1000)
        self._disk = ThreadPoolExecutor(1)
        self._next = _Commit()
        self._keys: dict[bytes, tuple[AcceptedRequest, _Commit]] = {}  # those whose records are not trimmed yet
        self._wake, self._open = asyncio.Event(), asyncio.Event()  # updates wait while it is not open
        self._open.set()
        self._stopping = self._spoiled = self.replaced = False
        self._swaps: list[tuple[Model, asyncio.Future[None]]] = []
        self._replica: Replica | None = None  # once a store that was replaced has saved its model aside
        self._failure, self._refuse_until = "", 0.0
        self._folding: asyncio.Task[None] | None = None
        self._child: Child | None = None
        self._fold_failed = False
        self._fold_at, self._unfolded_bytes, self._look_at = time.monotonic() + checkpoint_every, 0, 0.0
        self.monitor = Monitor(self.model)
        self.rows_committed = self.rows_folded = self.commits = self.folds = self.failures = self.repeats = 0
        self.loads = 0

    def _load(self) -> Model:
        try:
            return Model.from_checkpoint(read(self._checkpoint.place.name))
        finally:
            self._checkpoint.require_own()

    def _placed(self, model: Model) -> Model:
        model.ledger.journal = JournalPosition(self._journal.id, self._last)
        return model

    def _write(self, source: Model | Child, *, serving: bool) -> int:
        """Save a model, or the fold that a child makes, and return its last record."""
        if isinstance(source, Child):
            with closing(source.output()) as output:
                last, pieces = folded(output)
                self._checkpoint.write(pieces)
            return last
        position = source.ledger.journal
        assert position is not None
        self._checkpoint.write(
            container.encode(replace(source.to_checkpoint(), journal=position._replace(serving=serving)))
        )
        return position.last

    @property
    def is_large(self) -> bool:
        return self._replica.is_large if self._replica else is_large(self.model, self._checkpoint.size)

    def is_on_disk(self) -> bool:
        """Whether loading the checkpoint would give the model that is being served."""
        return self._replica.is_on_disk() if self._replica else not self._checkpoint.is_replaced()

    # Requests

    async def update(self, rows: Rows, key: str | None, max_new_levels: int) -> bool:
        """Return once the rows are durable, and say whether an earlier request had brought them."""
        while not self._open.is_set():
            await self._open.wait()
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
        if self.replaced:
            raise Refusal(503, _REPLACED, "replaced")
        if time.monotonic() < self._refuse_until:
            raise Refusal(503, self._failure)
        if len(self._next.records) >= _MOST_WAITING:
            raise Refusal(503, "Too many updates are waiting for the disk. Try again.")
        model, monitor = self.model, self.monitor  # a swap may come before the answer does
        checks = monitor.check(model, rows)
        try:
            model.update_many(rows, max_new_levels=max_new_levels)
            text = compact(used(model, rows))
        except DataError:
            raise
        except Exception:  # only a DataError promises that the model is as it was
            self._spoiled = True
            self._open.clear()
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
        monitor.record(model, checks)
        return False

    async def _durable(self, commit: _Commit) -> None:
        await commit.done.wait()
        if not commit.durable:
            raise Refusal(503, self._failure)

    async def swap(self, model: Model) -> None:
        """Return once this model is durable and is being served. Updates from now on wait for it."""
        done = asyncio.get_running_loop().create_future()
        self._swaps.append((model, done))
        self._open.clear()
        self._wake.set()
        await asyncio.shield(done)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    # Writing

    async def run(self) -> None:
        """Commit until `stop`, and then leave a checkpoint that needs no journal."""
        ticking = asyncio.create_task(self._tick())
        with closing(self._journal), self._disk:
            try:
                while not self._stopping or self._next.records or not self._open.is_set():
                    await self._step()
            finally:
                ticking.cancel()
                await self._end_fold()
            if not self.replaced:
                with suppress(ReplacedError):
                    self._journal.trim(self._write(self._placed(self.model), serving=False))
                    log.info(f"Saved {self._checkpoint.place.name} with {self.model.n_rows:,} rows.")
                    return
            if self._replica is None:
                self._save_aside()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(min(max(self._every / 2, 0.005), _LOOK_SECONDS))
            self._wake.set()

    async def _step(self) -> None:
        if not self._stopping:
            await self._wake.wait()
        self._wake.clear()
        if looking := time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            with suppress(CheckpointError):  # a fold will report a file that stays unreadable
                self.replaced = self.replaced or self._checkpoint.is_replaced()
        commit, self._next = self._next, _Commit()
        source = self._due_fold(commit)
        if commit.records and not await self._commit(commit):
            source = None
        if source is not None:
            self._child = source if isinstance(source, Child) else None
            self._folding = asyncio.create_task(self._fold(source, self.rows_committed))
        if self._next.records:  # what follows needs every row of the model to be in the journal
            return
        if self._spoiled:
            await self._rebuild()
        if self.replaced and looking:
            await self._follow()
        while self._swaps:
            await self._answer_swap(*self._swaps.pop(0))
        self._open.set()

    async def _commit(self, commit: _Commit) -> bool:
        try:
            await asyncio.get_running_loop().run_in_executor(self._disk, self._journal.append, commit.records)
        except CheckpointError as error:
            self._report(error)
            self._failure = f"The rows were not learned. {error}"
            self._spoiled = True
            self._open.clear()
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
        try:
            self.model = await asyncio.to_thread(lambda: warmed(self._load()))
        except ReplacedError:
            log.warning("The model cannot be rebuilt from the disk, so it may hold rows that were refused.")
            self.replaced = True
        else:
            self.model.contents.resume_run()
            assert self.model.ledger.journal is not None
            self._last = self.model.ledger.journal.last
        self._spoiled = False

    async def _trim(self, last: int) -> None:
        await asyncio.get_running_loop().run_in_executor(self._disk, self._journal.trim, last)
        self._keys = {key: entry for key, entry in self._keys.items() if entry[0].number > last}

    def _report(self, error: Exception) -> None:
        self.failures += 1
        log.error(f"Error: {error}")

    # Folding

    def _due_fold(self, commit: _Commit) -> Model | Child | None:
        """What to save once this commit is durable, if it is time."""
        due = time.monotonic() >= self._fold_at or self._unfolded_bytes >= _FOLD_BYTES
        unfolded = self.rows_committed + commit.rows > self.rows_folded
        if not (due and unfolded and self._folding is None and self._open.is_set()) or self.replaced:
            return None
        # A child starts from the files. If those are what failed, only the model in memory can mend them.
        return (
            Child("fold", self.path) if self.is_large and not self._fold_failed else self._placed(copy.copy(self.model))
        )

    async def _fold(self, source: Model | Child, rows: int) -> None:
        self._unfolded_bytes = 0
        try:
            await self._trim(await asyncio.to_thread(self._write, source, serving=True))
            self.rows_folded, self.folds, self._fold_failed = rows, self.folds + 1, False
        except ReplacedError:
            self.replaced = True
        except Exception as error:  # the journal still has the rows, so serving can go on
            if not (isinstance(source, Child) and source.killed):
                self._report(error)
                self._fold_failed = True
        pause = max(self._every, _RETRY_SECONDS) if self._fold_failed else self._every
        self._fold_at, self._folding = time.monotonic() + pause, None

    async def _end_fold(self) -> None:
        if self._folding is not None:
            if self._child is not None:
                self._child.kill()
            await self._folding

    # Other models

    def _serve(self, model: Model) -> None:
        self.model, self.monitor, self.loads = model, Monitor(model), self.loads + 1
        self.rows_folded, self._unfolded_bytes = self.rows_committed, 0

    async def _answer_swap(self, model: Model, done: asyncio.Future[None]) -> None:
        try:
            await self._swap(model)
        except Exception as error:  # the request reports it
            self.failures += 1
            done.set_exception(error)
        else:
            done.set_result(None)

    async def _swap(self, model: Model) -> None:
        """A fold of another model: the new checkpoint says that it holds every record so far.

        So renaming it into place is the one step that decides which model a restart finds.
        """
        await self._end_fold()
        if self._replica is not None:
            self._checkpoint.claim()
        else:
            # The old checkpoint never names this record, so no reader can take the new model's rows for its own.
            self._number += 1
            boundary = AcceptedRequest(self._number, NO_ROWS, None, None, int(time.time()))
            await asyncio.get_running_loop().run_in_executor(self._disk, self._journal.append, [boundary])
            self._last = boundary.number
        model.contents.start_run()
        last = await asyncio.to_thread(self._write, self._placed(model), serving=True)
        self.replaced, self._replica = False, None
        self._serve(model)
        log.info(f"Serving the model that was sent, with {model.n_rows:,} rows.")
        try:
            await self._trim(last)
        except CheckpointError as error:
            self._report(error)

    def _save_aside(self) -> None:
        """Keep every acknowledged row, and leave the journal as one that any checkpoint may stand beside."""
        path = self._checkpoint.write_aside(self.model.to_checkpoint())
        log.warning(f"{_REPLACED} Its own model, with {self.model.n_rows:,} rows, is saved as {path}.")
        self._journal.start_over(self._last)
        self._last = 0

    async def _follow(self) -> None:
        if self._replica is None:
            await self._end_fold()
            try:
                await asyncio.get_running_loop().run_in_executor(self._disk, self._save_aside)
            except CheckpointError as error:
                self._report(error)
                self._look_at = time.monotonic() + max(self._every, _RETRY_SECONDS)
                return
            self._keys, self._replica = {}, Replica(self.path, self.model)
        await asyncio.to_thread(self._replica.refresh)
        if self._replica.model is not self.model:
            self._serve(self._replica.model)
