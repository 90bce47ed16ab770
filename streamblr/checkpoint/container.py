"""The checkpoint as bytes: one Parquet table that anyone can read, with a version and a SHA-256 of every byte."""

from __future__ import annotations

import hashlib
import io
import json
import math
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamblr.design import buffers
from streamblr.errors import CheckpointError
from streamblr.io.parquet import CHECKPOINT_KEY
from streamblr.ledger.entries import JournalPosition
from streamblr.ledger.history import History
from streamblr.linalg.cholesky import packed_count
from streamblr.linalg.packed import PackedFactors
from streamblr.runtime.threads import one_ahead

VERSION = 2
MARK = b"streamblr-sha256:"
_BLANK = b"0" * 64
_ARRAY = "$array"
_HISTORY_KEY = b"streamblr.history"
_CELL_BYTES, _SMALL_PIECE = 1 << 16, 1 << 13
# About so many bytes go in a row group, and so are in memory a second time while saving.
_GROUP_BYTES = 8 << 20
_REPEATING = ["group", "target", "name", "rows", "noise_sd", "dof", "log_evidence"]
_WAY_OUT = "Restore it from a copy, or fit again with `restart=True`."


@dataclass(frozen=True)
class Checkpoint:
    """What is saved."""

    state: dict[str, Any]  # what learning resumes from
    table: dict[str, pa.Array]  # the coefficients, for any reader of Parquet
    journal: JournalPosition | None = None

    @property
    def history(self) -> History:
        return dict(self.state["ledger"]["history"])


def _packed(state: dict[str, Any]) -> list[memoryview]:
    """The state as compressed JSON, followed by the arrays that it points at, which are not copied."""
    arrays: list[Any] = []
    count = 0

    def point_at(array: Any) -> dict[str, Any]:
        nonlocal count
        parts, shape = [array], array.shape
        if isinstance(array, PackedFactors):
            parts, shape = list(array), (*shape, packed_count(array.width))
        kind = "<f8" if parts[0].dtype.kind == "f" else "<i8"
        arrays.extend(np.ascontiguousarray(part, kind).ravel().view(np.uint8).data for part in parts)
        start, count = count, count + math.prod(shape)
        return {_ARRAY: [kind, start, *shape]}

    text = zlib.compress(json.dumps(state, default=point_at).encode(), 1)
    text += bytes(-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *arrays]


def _state_column(pieces: list[memoryview], rows: int) -> pa.ChunkedArray:
    """The bytes, spread over the rows in large cells with empty ones between them, so that pages stay small."""
    runs: list[memoryview] = []
    for is_small, group in groupby(pieces, lambda piece: len(piece) < _SMALL_PIECE):
        alike = list(group)
        runs += [memoryview(b"".join(alike))] if is_small else alike
    if len(runs) > rows:
        runs = [memoryview(b"".join(runs))]
    total, chunks, spare = sum(map(len, runs)), [], rows - len(runs)
    counts = 1 + np.diff(np.cumsum([0, *map(len, runs)]) * spare // total)
    for run, count in zip(runs, counts.tolist(), strict=True):
        cuts = np.arange(count + 1) * -(-len(run) // _CELL_BYTES) // count * _CELL_BYTES
        cuts = np.minimum(cuts, len(run))
        parts = [None, pa.py_buffer(cuts), pa.py_buffer(run)]
        chunks.append(pa.Array.from_buffers(pa.large_binary(), count, parts))
    return pa.chunked_array(chunks)


def _unpacked(blob: memoryview, version: int) -> dict[str, Any]:
    length = int.from_bytes(blob[:8], "little")
    text, values = zlib.decompress(blob[8 : 8 + length]), np.frombuffer(blob, "<f8", offset=8 + length)
    if version == 1:
        from streamblr.checkpoint.migrations import Version1

        return Version1(values).migrated(json.loads(text), hashlib.sha256(blob).hexdigest()[:16])

    def follow(found: dict[str, Any]) -> Any:
        if not isinstance(found.get(_ARRAY), list):
            return found
        kind, start, *shape = found[_ARRAY]
        return values[start : start + math.prod(shape)].view({"<f8": "<f8", "<i8": "<i8"}[kind]).reshape(shape)

    return dict(json.loads(text, object_hook=follow))


def _digest(data: memoryview, at: int) -> bytes:
    """Of the whole file, with zeros where the digest itself stands."""
    digest = hashlib.sha256(data[:at])
    digest.update(_BLANK)
    digest.update(data[at + len(_BLANK) :])
    return digest.hexdigest().encode()


def _digest_place(data: memoryview) -> int | None:
    """The digest is the last metadata in the footer."""
    start = max(0, len(data) - 4096)
    found = bytes(data[start:]).rfind(MARK)
    return None if found < 0 else start + found + len(MARK)


class _Sink(io.RawIOBase):
    """Keeps what the Parquet writer has written until it is asked for."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._written.append(bytes(data))
        return len(data)

    def drained(self) -> list[bytes]:
        written, self._written = self._written, []
        return written


def encode(checkpoint: Checkpoint) -> Iterator[bytes]:
    """The file, in pieces. The last is its footer."""
    pieces, columns = _packed(checkpoint.state | {"journal": checkpoint.journal}), dict(checkpoint.table)
    if not (rows := len(columns["name"])):  # a model with no group yet still needs rows for its state
        rows = len(pieces) if sum(map(len, pieces)) > _GROUP_BYTES else 1
        columns = {name: pa.nulls(rows, column.type) for name, column in columns.items()}
    table = pa.Table.from_arrays([*columns.values(), _state_column(pieces, rows)], [*columns, "state"])
    step = math.ceil(rows / math.ceil(table.get_total_buffer_size() / _GROUP_BYTES))
    sink, digest = _Sink(), hashlib.sha256()
    plain = {"compression": "none", "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(sink, table.schema, use_dictionary=_REPEATING, **plain) as writer:

        def row_group(start: int) -> list[bytes]:
            writer.write_table(table.slice(start, step), row_group_size=step)
            return list(sink.drained())

        with closing(one_ahead(row_group, range(0, rows, step))) as groups:
            for piece in chain.from_iterable(groups):
                digest.update(piece)
                yield piece
        labels = {_HISTORY_KEY: json.dumps(checkpoint.history), CHECKPOINT_KEY: str(VERSION)}
        writer.add_key_value_metadata(labels | {"streamblr.checksum": MARK + _BLANK})
    digest.update(footer := b"".join(sink.drained()))
    before, _, after = footer.rpartition(MARK + _BLANK)
    yield before + MARK + digest.hexdigest().encode() + after


def history_in(stream: pa.NativeFile) -> History | None:
    """From the footer alone, and so unchecked. None if it has none, or is damaged."""
    try:
        return dict(json.loads(pq.read_metadata(stream).metadata[_HISTORY_KEY]))
    except Exception:  # damage shows as almost any type
        return None


def _version(buffer: pa.Buffer, name: str) -> int:
    """Read before the digest, which a later format may define otherwise."""
    try:
        version = int(pq.read_metadata(pa.BufferReader(buffer)).metadata[CHECKPOINT_KEY])
    except Exception:  # damage shows as almost any type, and the digest reports it
        return VERSION
    if version > VERSION:
        raise CheckpointError(
            f"{name} has checkpoint format version {version}, and this streamblr reads up to version "
            f"{VERSION}. Upgrade streamblr."
        )
    return version


@contextmanager
def interpreting(name: str) -> Iterator[None]:
    """A checksum does not say who wrote a file, so a state that makes no sense still gets one clear message."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        zlib.error,
        pa.ArrowException,
    ) as error:
        raise CheckpointError(f"{name} holds a state that cannot be used ({error!s:.200}). {_WAY_OUT}") from None


def _state_bytes(buffer: pa.Buffer) -> memoryview:
    """A row group at a time, because Arrow keeps the memory that it has once used."""
    file, blob = pq.ParquetFile(pa.BufferReader(buffer)), bytearray()
    for group in range(file.num_row_groups):
        column = file.read_row_group(group, ["state"], use_threads=False).column(0)
        column = buffers.whole(column.cast(pa.large_binary()))
        if size := np.frombuffer(column.buffers()[1], np.int64)[len(column)]:
            blob += memoryview(column.buffers()[2])[:size]
    return memoryview(blob).toreadonly()


def decode(buffer: pa.Buffer, name: str) -> tuple[dict[str, Any], JournalPosition | None]:
    """The state, in the present format, and its place in a server's journal."""
    version, data = _version(buffer, name), memoryview(buffer).cast("B")
    if (at := _digest_place(data)) is None:
        raise CheckpointError(f"{name} is not a streamblr checkpoint, or is damaged or cut short. {_WAY_OUT}")
    if data[at : at + len(_BLANK)] != _digest(data, at):
        raise CheckpointError(f"{name} is damaged: its checksum does not match. {_WAY_OUT}")
    with interpreting(name):
        state = _unpacked(_state_bytes(buffer), version)
        return state, (journal := state.pop("journal")) and JournalPosition(*journal)
