"""Compressed text, known by its first bytes."""

import lzma
from typing import Any

import pyarrow as pa

from streamblr.io.files import File
from streamblr.io.pipes import Pipe

_CODECS = {b"\x1f\x8b": "gzip", b"(\xb5/\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"\xfd7zXZ": "xz"}
_CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}


def codec_of(source: File | Pipe) -> str | None:
    magic = source.peek(8)
    return next((codec for start, codec in _CODECS.items() if magic.startswith(start)), None)


def unpacked(source: File | Pipe, codec: str | None) -> Any:
    """A stream of the text. For a file, that of the bytes that were stamped and no later ones."""
    raw: Any = source if isinstance(source, Pipe) else source.open(sequential=True).get_stream(0, source.size)
    return raw if codec is None else lzma.open(raw) if codec == "xz" else pa.CompressedInputStream(raw, codec)
