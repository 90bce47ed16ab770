"""The SQLite journal: rows that a server has acknowledged and not yet folded, and idempotency keys.

A checkpoint names the last record that it holds. It is always saved before the journal is trimmed, so at
every moment that record is either in the journal or the last one trimmed. Anything else is a mismatch.
"""

from __future__ import annotations

import os
import secrets
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from streamblr.errors import CheckpointError

VERSION = 1
KEY_SECONDS = 24 * 3600
NO_ROWS = "[]"  # in the record at which a server took another model
_COMMITS_BEFORE_SETTLING = 1_000
_MOST_VARIABLES = 999  # in one statement, before SQLite 3.32
_SCHEMA = """
    CREATE TABLE head (version INTEGER, id TEXT, folded INTEGER);
    CREATE TABLE records (number INTEGER PRIMARY KEY, rows TEXT, key BLOB, digest BLOB, time INTEGER);
    CREATE TABLE keys (key BLOB PRIMARY KEY, digest BLOB, time INTEGER) WITHOUT ROWID;
    CREATE INDEX keys_by_time ON keys (time);
"""


class AcceptedRequest(NamedTuple):
    """A record: one request's rows as JSON, and hashes of its idempotency key and body if it had a key."""

    number: int
    rows: str
    key: bytes | None
    digest: bytes | None
    time: int


@dataclass(frozen=True)
class Contents:
    id: str
    folded: int  # the last record that was trimmed
    records: dict[int, str]
    whole: bool  # False if the file has lost its write-ahead log

    @property
    def end(self) -> int:
        return max(self.records, default=self.folded)

    def continues(self, journal: str, last: int) -> bool:
        return journal == self.id and (last == self.folded or last in self.records)


@contextmanager
def _failing(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise CheckpointError(
            f"Cannot {verb} the journal {path}: {error}. Check the free space and the permissions of its folder, "
            f"or restore it from a copy if it is damaged."
        ) from None


def _connect(path: str, how: str) -> sqlite3.Connection:
    uri = f"{Path(path).as_uri()}?{how}"
    return sqlite3.connect(uri, uri=True, timeout=2, isolation_level=None, check_same_thread=False)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except FileNotFoundError:
        return None
    return stat.st_size, stat.st_mtime_ns


def _contents(path: str, how: str, *, logged: bool) -> Contents | None:
    with closing(_connect(path, how)) as db:
        db.execute("BEGIN")
        if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return None
        version, journal, folded = db.execute("SELECT version, id, folded FROM head").fetchone() or (0, "", 0)
        if version != VERSION:
            raise CheckpointError(f"{path} has journal version {version}, not {VERSION}. Upgrade streamblr.")
        records = dict(db.execute("SELECT number, rows FROM records ORDER BY number"))
        return Contents(journal, folded, records, logged or not db.execute("PRAGMA user_version").fetchone()[0])


def _contents_of_copy(path: str) -> Contents | None:
    """For a log without its -shm index. SQLite builds that again beside the log, where the folder may be read-only."""
    with tempfile.TemporaryDirectory(prefix="streamblr-") as folder:
        copy = os.path.join(folder, "journal")
        for suffix in "", "-wal":
            shutil.copyfile(path + suffix, copy + suffix)
        return _contents(copy, "mode=ro", logged=True)


def read(path: str) -> Contents | None:
    """The journal at one moment, without holding up its writer. None if it is absent or blank."""
    with _failing("read", path):
        while (before := _stamp(path)) and before[0]:
            log = _stamp(f"{path}-wal")
            logged = log is not None and log[0] > 0
            if logged and os.path.exists(f"{path}-shm"):
                return _contents(path, "mode=ro&readonly_shm=1", logged=True)  # it leaves even the index as it is
            # Nobody was writing, and these two readers take no lock, so they count only if nobody has begun.
            # `immutable` creates no file, so a read-only folder will do.
            contents = _contents_of_copy(path) if logged else _contents(path, "immutable=1", logged=False)
            if (_stamp(path), _stamp(f"{path}-wal")) == (before, log):
                return contents
        return None


def remove(path: str) -> None:
    with _failing("remove", path):
        for suffix in "", "-wal", "-shm", "-journal":
            Path(path + suffix).unlink(missing_ok=True)


class Journal:
    """For the holder of the checkpoint's lock. One thread may write while another looks up keys."""

    def __init__(self, path: str, *, new_for: str | None = None) -> None:
        """`new_for` names the checkpoint of a journal to be created, which gets the same permissions."""
        self.path, self._commits, self._marked = path, 0, False
        with _failing("write", path):
            if new_for is not None:
                remove(path)
                Path(path).touch()
                shutil.copymode(new_for, path)
                os.chmod(path, os.stat(path).st_mode | 0o600)
            self._db = db = _connect(path, "mode=rw")
            db.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "PRAGMA fullfsync = ON; PRAGMA secure_delete = ON; PRAGMA wal_autocheckpoint = 0;"
            )
            if new_for is not None:
                head = f"INSERT INTO head VALUES ({VERSION}, '{secrets.token_hex(16)}', 0);"
                db.executescript(f"BEGIN; {_SCHEMA} {head} COMMIT;")
            self.id: str = db.execute("SELECT id FROM head").fetchone()[0]
            self._settle()
            self._lookups = _connect(path, "mode=ro")

    def _mark(self, marked: bool) -> None:
        self._db.execute(f"PRAGMA user_version = {marked:d}")
        self._marked = marked

    def _settle(self, *, wipe: bool = False) -> None:
        """Move the write-ahead log into the file.

        The file takes a mark that only the log clears, so a copy made without the log shows as incomplete.
        """
        self._db.execute(f"PRAGMA journal_size_limit = {0 if wipe else -1}")
        self._mark(True)
        self._db.execute("PRAGMA wal_checkpoint(RESTART)")
        self._mark(False)
        self._commits = 0

    def append(self, records: Sequence[AcceptedRequest]) -> None:
        """All of them durably, or none."""
        with _failing("write", self.path):
            if self._marked:
                self._mark(False)
            if self._commits >= _COMMITS_BEFORE_SETTLING:
                self._settle()
            step = _MOST_VARIABLES // len(AcceptedRequest._fields)
            if len(records) <= step:
                self._insert(records)
            else:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    for start in range(0, len(records), step):
                        self._insert(records[start : start + step])
            self._commits += 1

    def _insert(self, records: Sequence[AcceptedRequest]) -> None:
        """One statement for all, since each call into SQLite has to win back the GIL."""
        values = ",".join(["(?,?,?,?,?)"] * len(records))
        self._db.execute(f"INSERT INTO records VALUES {values}", [field for one in records for field in one])

    def digest_of(self, key: bytes) -> bytes | None:
        """Of the body that came with a key whose record has been trimmed."""
        with _failing("read", self.path):
            found = self._lookups.execute("SELECT digest FROM keys WHERE key = ?", [key]).fetchall()
        return found[0][0] if found else None

    def trim(self, last: int) -> None:
        """Drop the rows that a saved checkpoint holds, and keep their keys."""
        with _failing("write", self.path):
            with self._db as db:
                db.execute("BEGIN IMMEDIATE")
                db.execute("DELETE FROM keys WHERE time < ?", [int(time.time()) - KEY_SECONDS])
                db.execute(
                    "REPLACE INTO keys SELECT key, digest, time FROM records WHERE number <= ? AND key NOT NULL", [last]
                )
                db.execute("DELETE FROM records WHERE number <= ?", [last])
                db.execute("UPDATE head SET folded = ?", [last])
            self._settle(wipe=True)

    def start_over(self, last: int) -> None:
        """Become a journal that has had no rows, but keep the keys. The records up to `last` are saved elsewhere."""
        self.trim(last)
        with _failing("write", self.path):
            self._db.execute("UPDATE head SET id = ?, folded = 0", [new := secrets.token_hex(16)])
            self.id = new

    def close(self) -> None:
        self._lookups.close()
        with suppress(sqlite3.Error):
            if self._marked:
                self._mark(False)
        self._db.close()
