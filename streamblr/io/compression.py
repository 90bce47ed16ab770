"""Compressed text, known by its first bytes."""

import bz2
import io
import lzma
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from streamblr.io.files import File
from streamblr.io.pipes import Pipe

_CODECS = {b"\x1f\x8b": "gzip", b"(\xb5/\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"\xfd7zXZ": "xz"}
# After its level, bzip2 has the mark of a block or, in an empty member, of the end.
_CODECS |= {b"BZh%d%b" % (level, mark): "bz2" for level in range(1, 10) for mark in (b"1AY", b"\x17rE")}
_MOST_SKIPPED_BYTES, _MOST_SKIPPED_FRAMES = 16 << 20, 16
_BLOCK_BYTES = 1 << 16


def codec_of(source: File | Pipe) -> str | None:
    start, magic = 0, source.peek(8)
    # zstd and lz4 share the skippable frame, so the frame after it tells them apart.
    for _ in range(_MOST_SKIPPED_FRAMES):
        if magic[1:4] != b"\x2a\x4d\x18" or magic[0] >> 4 != 5:
            break
        start += 8 + int.from_bytes(magic[4:], "little")
        magic = source.peek(start + 8)[start:] if start <= _MOST_SKIPPED_BYTES else b""
    return next((codec for mark, codec in _CODECS.items() if magic.startswith(mark)), "zstd" if start else None)


def unpacked(source: File | Pipe, codec: str | None) -> Any:
    """A stream of the text. For a file, that of the bytes that were stamped and no later ones."""
    raw: Any = source if isinstance(source, Pipe) else source.open(sequential=True).get_stream(0, source.size)
    if codec in ("xz", "bz2"):
        new_decoder = bz2.BZ2Decompressor if codec == "bz2" else partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
        return io.BufferedReader(_Streams(raw, new_decoder))
    return raw if codec is None else pa.CompressedInputStream(raw, codec)


class _Streams(io.RawIOBase):
    """Every stream of an xz or bzip2 file.

    `lzma.open` and `bz2.open` stop in silence at padding or at a damaged later stream, and Arrow refuses an empty one.
    """

    def __init__(self, packed: Any, new_decoder: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> None:
        self._packed, self._new_decoder = packed, new_decoder
        self._decoder = self._new_decoder()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text and len(buffer):
            data = b""
            if self._decoder.eof:
                if not (data := self._after_padding()):
                    break
                self._decoder = self._new_decoder()
            elif self._decoder.needs_input and not (data := self._packed.read(_BLOCK_BYTES)):
                raise EOFError("it ends in the middle of a compressed stream")
            text = self._decoder.decompress(data, len(buffer))
        buffer[: len(text)] = text
        return len(text)

    def _after_padding(self) -> bytes:
        """The first bytes of the next stream, or none at the end of the file."""
        data = self._decoder.unused_data.lstrip(b"\0")
        while not data and (block := self._packed.read(_BLOCK_BYTES)):
            data = block.lstrip(b"\0")
        return data
