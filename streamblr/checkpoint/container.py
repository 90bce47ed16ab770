"""The checkpoint as bytes: one Parquet table that anyone can read, with a version and a SHA-256 of every byte."""

from __future__ import annotations

import hashlib
import json
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamblr.checkpoint.manifest import Packer, Unpacker
from streamblr.design import buffers
from streamblr.errors import CheckpointError
from streamblr.io.parquet import CHECKPOINT_KEY
from streamblr.model import Model
from streamblr.tables.flat import flat_columns

VERSION = 1
MARK = b"streamblr-sha256:"
_BLANK = b"0" * 64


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


def encode(model: Model, *, unnamed: bool = False) -> memoryview:
    """`unnamed` marks a model that stands for a SequentialPosterior."""
    settings, state, ledger, table = model.frozen()
    packer = Packer()
    manifest = zlib.compress(json.dumps(packer.model(settings, state, ledger) | {"unnamed": unnamed}).encode(), 1)
    manifest += bytes(-len(manifest) % 8)
    blob = b"".join([len(manifest).to_bytes(8, "little"), manifest, *(values.data for values in packer.values)])
    columns = flat_columns(table.design, table.fits, with_cov=True)
    if not (rows := len(columns["name"])):  # a model with no group yet still needs a row for its state
        columns, rows = {name: pa.nulls(1, column.type) for name, column in columns.items()}, 1
    cuts = np.arange(rows + 1, dtype=np.int64) * len(blob) // rows
    columns["state"] = pa.Array.from_buffers(pa.large_binary(), rows, [None, pa.py_buffer(cuts), pa.py_buffer(blob)])
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    sink = pa.BufferOutputStream()
    plain = {"compression": "none", "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(sink, batch.schema, use_dictionary=list(columns)[:3], **plain) as writer:
        writer.write_batch(batch, row_group_size=1 << 26)
        writer.add_key_value_metadata({CHECKPOINT_KEY: str(VERSION), "streamblr.checksum": MARK + _BLANK})
    data = memoryview(sink.getvalue()).cast("B")
    at = _digest_place(data)
    assert at is not None
    data[at : at + len(_BLANK)] = _digest(data, at)
    return data


def _refuse_newer(buffer: pa.Buffer, name: str) -> None:
    """Checked before the digest, which a later format may define otherwise."""
    try:
        version = int(pq.read_metadata(pa.BufferReader(buffer)).metadata[CHECKPOINT_KEY])
    except Exception:  # damage shows as almost any type, and the digest reports it
        return
    if version > VERSION:
        raise CheckpointError(
            f"{name} has checkpoint format version {version}, and this streamblr reads up to version "
            f"{VERSION}. Upgrade streamblr."
        )


def decode(buffer: pa.Buffer, name: str) -> tuple[Model, bool]:
    """The model, and whether it stands for a SequentialPosterior."""
    _refuse_newer(buffer, name)
    data = memoryview(buffer).cast("B")
    way_out = "Restore it from a copy, or fit again with `restart=True`."
    if (at := _digest_place(data)) is None:
        raise CheckpointError(f"{name} is not a streamblr checkpoint, or is damaged or cut short. {way_out}")
    if data[at : at + len(_BLANK)] != _digest(data, at):
        raise CheckpointError(f"{name} is damaged: its checksum does not match. {way_out}")
    try:
        column = pq.ParquetFile(pa.BufferReader(buffer)).read(["state"], use_threads=False).column(0)
        column = buffers.whole(column.cast(pa.large_binary()))
        blob = memoryview(column.buffers()[2])[: np.frombuffer(column.buffers()[1], np.int64)[len(column)]]
        length = int.from_bytes(blob[:8], "little")
        manifest = json.loads(zlib.decompress(blob[8 : 8 + length]))
        values = np.frombuffer(blob, "<f8", offset=8 + length)
        return Model.of(*Unpacker(values).model(manifest)), bool(manifest["unnamed"])
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        zlib.error,
        pa.ArrowException,
    ) as error:
        raise CheckpointError(f"{name} holds a state that cannot be used ({error!s:.200}). {way_out}") from None
