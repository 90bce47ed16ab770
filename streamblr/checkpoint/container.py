"""The checkpoint as bytes: one Parquet table that anyone can read, with a version and a SHA-256 of every byte."""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamblr.design import buffers
from streamblr.errors import CheckpointError
from streamblr.io.parquet import CHECKPOINT_KEY
from streamblr.ledger.entries import JournalPosition

VERSION = 2
MARK = b"streamblr-sha256:"
_BLANK = b"0" * 64
_ARRAY = "$array"
_CELL_BYTES = 1 << 16
_REPEATING = ["group", "target", "name", "rows", "noise_sd", "dof", "log_evidence"]
_WAY_OUT = "Restore it from a copy, or fit again with `restart=True`."


@dataclass(frozen=True)
class Checkpoint:
    """What is saved."""

    state: dict[str, Any]  # what learning resumes from
    table: dict[str, pa.Array]  # the coefficients, for any reader of Parquet
    journal: JournalPosition | None = None


def _packed(state: dict[str, Any]) -> list[memoryview]:
    """The state as compressed JSON, followed by the arrays that it points at, which are not copied."""
    arrays: list[Any] = []
    count = 0

    def point_at(array: Any) -> dict[str, Any]:
        nonlocal count
        kind = "<f8" if array.dtype.kind == "f" else "<i8"
        arrays.append(np.ascontiguousarray(array, kind).ravel().view(np.uint8).data)
        count += array.size
        return {_ARRAY: [kind, count - array.size, *array.shape]}

    text = zlib.compress(json.dumps(state, default=point_at).encode(), 1)
    text += bytes(-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *arrays]


def _state_column(pieces: list[memoryview], rows: int) -> pa.ChunkedArray:
    """The bytes, spread over the rows in large cells with nulls between them, so that pages stay small."""
    runs: list[memoryview] = []
    for is_small, run in groupby(pieces, lambda piece: len(piece) < _CELL_BYTES):
        runs += [memoryview(b"".join(run))] if is_small else run
    if len(runs) > rows:
        runs = [memoryview(b"".join(runs))]
    total, chunks, spare = sum(map(len, runs)), [], rows - len(runs)
    counts = 1 + np.diff(np.cumsum([0, *map(len, runs)]) * spare // total)
    for run, count in zip(runs, counts.tolist(), strict=True):
        cuts = np.arange(count + 1) * -(-len(run) // _CELL_BYTES) // count * _CELL_BYTES
        cuts = np.minimum(cuts, len(run))
        parts = [
            pa.py_buffer(np.packbits(cuts[1:] > cuts[:-1], bitorder="little")),
            pa.py_buffer(cuts),
            pa.py_buffer(run),
        ]
        chunks.append(pa.Array.from_buffers(pa.large_binary(), count, parts))
    return pa.chunked_array(chunks)


def _unpacked(blob: memoryview, version: int) -> dict[str, Any]:
    length = int.from_bytes(blob[:8], "little")
    text, values = zlib.decompress(blob[8 : 8 + length]), np.frombuffer(blob, "<f8", offset=8 + length)
    if version == 1:
        from streamblr.checkpoint.migrations import Version1

        return Version1(values).migrated(json.loads(text))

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


def encode(checkpoint: Checkpoint) -> memoryview:
    pieces, columns = _packed(checkpoint.state | {"journal": checkpoint.journal}), dict(checkpoint.table)
    if not (rows := len(columns["name"])):  # a model with no group yet still needs a row for its state
        columns, rows = {name: pa.nulls(1, column.type) for name, column in columns.items()}, 1
    table = pa.Table.from_arrays([*columns.values(), _state_column(pieces, rows)], [*columns, "state"])
    # A buffer that grows would be copied as it did. Memory that is never written costs nothing.
    memory = np.empty(2 * table.get_total_buffer_size() + 256 * rows + (1 << 20), np.uint8)
    sink = pa.FixedSizeBufferWriter(pa.py_buffer(memory))
    plain = {"compression": "none", "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(sink, table.schema, use_dictionary=_REPEATING, **plain) as writer:
        writer.write_table(table, row_group_size=1 << 26)
        writer.add_key_value_metadata({CHECKPOINT_KEY: str(VERSION), "streamblr.checksum": MARK + _BLANK})
    data = memory[: sink.tell()].data
    at = _digest_place(data)
    assert at is not None
    data[at : at + len(_BLANK)] = _digest(data, at)
    return data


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


def decode(buffer: pa.Buffer, name: str) -> tuple[dict[str, Any], JournalPosition | None]:
    """The state, in the present format, and its place in a server's journal."""
    version, data = _version(buffer, name), memoryview(buffer).cast("B")
    if (at := _digest_place(data)) is None:
        raise CheckpointError(f"{name} is not a streamblr checkpoint, or is damaged or cut short. {_WAY_OUT}")
    if data[at : at + len(_BLANK)] != _digest(data, at):
        raise CheckpointError(f"{name} is damaged: its checksum does not match. {_WAY_OUT}")
    with interpreting(name):
        column = pq.ParquetFile(pa.BufferReader(buffer)).read(["state"], use_threads=False).column(0)
        column = buffers.whole(column.cast(pa.large_binary()))
        blob = memoryview(column.buffers()[2])[: np.frombuffer(column.buffers()[1], np.int64)[len(column)]]
        state = _unpacked(blob, version)
        return state, (journal := state.pop("journal")) and JournalPosition(*journal)
