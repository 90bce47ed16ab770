"""The live files of a Delta table. The deltalake package reads the log, and we read the files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pyarrow as pa

from streamblr.design.labels import printable
from streamblr.errors import DataError
from streamblr.io.files import File, stamped_file
from streamblr.io.filesystem import locate
from streamblr.io.managed import DELTA_LOG, PIPE_IT_IN
from streamblr.io.partitions import Partition
from streamblr.io.scope import Scope
from streamblr.io.unreadable import Unreadable, reading
from streamblr.io.uris import is_remote
from streamblr.runtime.lazy import needing_extra
from streamblr.runtime.threads import thread_map

if TYPE_CHECKING:
    from deltalake import DeltaTable

# With these, the rows are still those of the live files, read by name. The first two must also be unused.
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantType",
}
_MOST_TABLES_REMEMBERED = 64


class _Listed(NamedTuple):
    partition: Partition
    modified: float


@dataclass(frozen=True)
class Snapshot:
    """One version of a table."""

    root: str
    query: str
    version: int
    commit: File | None  # that version's file in the log, which tells a table that was made anew
    schema: pa.Schema
    partition_columns: list[str]
    live: dict[str, _Listed]  # by path
    stamped: dict[str, File]  # the remote files that were asked about. A table never rewrites a file.

    def is_latest(self) -> bool:
        this, following = (_commit(self.root, self.query, self.version + step) for step in (0, 1))
        return this is not None and this == self.commit and following is None

    def _file(self, path: str) -> File:
        if file := self.stamped.get(path) or stamped_file(path, self.query):
            if file.remote:
                self.stamped[path] = file
            return self.as_member(file)
        raise Unreadable(f"{path} is missing, though the log of its Delta table lists it. Restore it, and run again.")

    def files(self, paths: Iterable[str]) -> list[File]:
        """The files at some of the live paths."""
        return list(thread_map(self._file, paths, 16) if is_remote(self.root) else map(self._file, paths))

    def selected(self, folder: str, pattern: tuple[str, ...]) -> list[File]:
        """The live files in a folder, which may be above the table or inside it, that match a glob."""
        scope = Scope()
        scope.add(folder, pattern)
        return self.files(path for path in self.live if path.startswith(folder) and path in scope)

    def as_member(self, file: File) -> File:
        """A file in the table's folder, with what the log says of it. Of a dead one it knows no partition."""
        if listed := self.live.get(file.path):
            return replace(
                file, partition=listed.partition, modified=listed.modified, in_table=True, schema=self.schema
            )
        return replace(file, schema=pa.schema(one for one in self.schema if one.name not in self.partition_columns))


# Watching a table then costs two looks at its log, for as long as nothing is committed.
_remembered: dict[tuple[str, str], Snapshot] = {}


def latest_snapshot(root: str, query: str) -> Snapshot:
    before = _remembered.get((root, query))
    if before is not None and before.is_latest():
        return before
    snapshot = _load(root, query)
    if before is not None:
        snapshot.stamped.update((path, file) for path, file in before.stamped.items() if path in snapshot.live)
    if len(_remembered) >= _MOST_TABLES_REMEMBERED:
        _remembered.clear()
    _remembered[root, query] = snapshot
    return snapshot


def _within(root: str, relative: str) -> str:
    return f"{root}/{relative}" if is_remote(root) else os.path.normpath(os.path.join(root, relative))


def _commit(root: str, query: str, version: int) -> File | None:
    return stamped_file(_within(root, f"{DELTA_LOG}/{version:020}.json"), query)


def _storage_options(root: str, query: str) -> dict[str, str]:
    """deltalake has an S3 client of its own, which must go where pyarrow's does."""
    if not root.startswith("s3://"):
        return {}
    given = dict(parse_qsl(query.removeprefix("?")))
    with reading(root):
        options = {"aws_region": locate(root, query)[0].region or "us-east-1"}
    environment = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint := given.get("endpoint_override", environment):
        url = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint_url": url, "aws_allow_http": str(url.startswith("http://")).lower()}
    return options


def _refusal(root: str, feature: str) -> DataError:
    return DataError(f"{root} is a Delta table with {feature}, so its files alone do not give its rows. {PIPE_IT_IN}")


@contextmanager
def _reading_log(root: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # deltalake raises plain exceptions as well as its own
        reason = printable(" ".join(str(error).split())[:300]).rstrip(".")
        raise Unreadable(f"The log of the Delta table {root} cannot be read: {reason}. {PIPE_IT_IN}") from None


def _require_known_features(root: str, table: DeltaTable) -> None:
    protocol = table.protocol()
    if protocol.min_reader_version > 3:
        raise _refusal(root, f"reader version {protocol.min_reader_version}")
    for feature in protocol.reader_features or ():
        if feature.removesuffix("-preview") not in _READER_FEATURES:
            raise _refusal(root, f"the reader feature {feature!r}")
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise _refusal(root, "column mapping")


def _live_files(root: str, table: DeltaTable) -> dict[str, _Listed]:
    actions = pa.RecordBatchReader.from_stream(table.get_add_actions()).read_all()
    if not actions.num_rows:
        return {}
    may_have_vectors = "deletionVectors" in (table.protocol().reader_features or ())
    if may_have_vectors and actions["deletion_vector"].null_count < actions.num_rows:
        raise _refusal(root, "deletion vectors")
    paths = actions["path"].to_pylist()
    if any(urlsplit(path).scheme or path.startswith(("/", "../")) for path in paths):
        raise _refusal(root, "files elsewhere, as a shallow clone has")
    keys = table.metadata().partition_columns
    columns = actions.select(["partition"] if keys else []).flatten()
    values = {key: columns[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys}
    milliseconds = actions["modification_time"].to_pylist()
    return {
        _within(root, unquote(path)): _Listed(tuple((key, values[key][row]) for key in keys), milliseconds[row] / 1000)
        for row, path in enumerate(paths)
    }


def _load(root: str, query: str) -> Snapshot:
    with needing_extra("delta"):
        from deltalake import DeltaTable

    options = _storage_options(root, query)
    uri = quote(root, safe="/:@") if is_remote(root) else Path(root).as_uri()
    with _reading_log(root):
        table = DeltaTable(uri, storage_options=options)
        _require_known_features(root, table)
        version, live = table.version(), _live_files(root, table)
        schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    return Snapshot(root, query, version, _commit(root, query, version), schema, keys, live, {})
