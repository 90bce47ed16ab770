"""What is known of a file's bytes and rows, each fact worked out when it is first asked for."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import replace

import xxhash

from streamblr.design.row_digest import RowDigest
from streamblr.io.compression import codec_of, unpacked
from streamblr.io.digests import LEAF, Running, finished, partial_digest
from streamblr.io.files import File
from streamblr.io.sources import TYPED_MAGIC
from streamblr.io.unreadable import reading
from streamblr.ledger.entries import Entry
from streamblr.runtime.lazy import cached_property

_FIRST_PROBE, _LAST_PROBE = 256, 1 << 20
# Rows that still take so many bytes when compressed do not start two unrelated files by chance.
_DISTINCTIVE_BYTES, _SAMPLE_BYTES = 40, 1 << 16


def _short_hash(data: memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:12]


class Fingerprint:
    """Of a file, or of what a ledger's entry was when it was read. Its text is its bytes, unpacked."""

    def __init__(self, file: File) -> None:
        self.path, self.size, self.partition, self.in_table = file.path, file.size, file.partition, file.in_table
        self.row_digest: RowDigest | None = None  # once its rows have been read
        self.earlier: tuple[str, ...] = ()
        self._locate: Callable[[], File | None] = lambda: file
        self._of_bytes: dict[int, str] = {}
        self._leaves = 0, 0  # so many bytes from the start, and their share of any digest

    @classmethod
    def of_entry(cls, entry: Entry, file: File | Callable[[], File | None] | None) -> Fingerprint:
        """`file` has the entry's bytes, or finds a file that has, if there still is one."""
        found = cls(File(entry.path, entry.size, "", partition=entry.partition, in_table=entry.in_table))
        found._locate = file if callable(file) else lambda: file
        found.row_digest, found.earlier = entry.row_digest, entry.earlier
        vars(found).update(digest=entry.digest, is_text=bool(entry.end), probes=entry.probes, opening=entry.opening)
        vars(found).update(text=entry.text or (entry.digest, entry.size))
        return found

    @cached_property
    def file(self) -> File | None:
        return self._locate()

    @property
    def _file(self) -> File:
        assert self.file is not None
        return self.file

    @property
    def is_hashed(self) -> bool:
        return "digest" in vars(self)

    def digest_of_bytes(self, size: int) -> str:
        """Of the first `size`. Asking in ascending order takes one pass."""
        if size not in self._of_bytes:
            (start, total), whole = self._leaves if self._leaves[0] <= size else (0, 0), size // LEAF * LEAF
            self._leaves = whole, total + (partial_digest(self._file, start, whole) if start < whole else 0)
            self._of_bytes[size] = finished(self._leaves[1] + partial_digest(self._file, whole, size))
        return self._of_bytes[size]

    @cached_property
    def digest(self) -> str:
        return self.digest_of_bytes(self.size)

    @cached_property
    def is_text(self) -> bool:
        with reading(self.path):
            return not self._file.peek(8).startswith(TYPED_MAGIC)

    @cached_property
    def codec(self) -> str | None:
        with reading(self.path):
            return codec_of(self._file)

    def _head(self, size: int) -> bytes:
        with reading(self.path), unpacked(self._file, self.codec) as stream:
            return bytes(stream.read(size))

    @cached_property
    def _starts(self) -> tuple[tuple[str, ...], str]:
        head = self._head(_LAST_PROBE)
        lengths = [_FIRST_PROBE << i for i in range((len(head) // _FIRST_PROBE).bit_length())]
        two_lines = head.find(b"\n", head.find(b"\n") + 1)
        view = memoryview(head)
        return tuple(_short_hash(view[:n]) for n in lengths), _short_hash(view[:two_lines]) if two_lines > 0 else ""

    @cached_property
    def probes(self) -> tuple[str, ...]:
        """Short hashes of the text's first 256, 512, ... bytes, to find files that start alike."""
        return self._starts[0]

    @cached_property
    def opening(self) -> str:
        """The same of its first two lines, for a shorter text."""
        return self._starts[1]

    def text_up_to(self, size: int) -> tuple[str, int]:
        """The digest and the size of the text's first `size` bytes, or of all of a shorter one."""
        if self.codec is None:
            return self.digest_of_bytes(size := min(size, self.size)), size
        running = Running()
        with reading(self.path), unpacked(self._file, self.codec) as stream:
            while running.size < size and (data := stream.read(min(size - running.size, LEAF))):
                running.update(data)
        return finished(running.total), running.size

    @cached_property
    def text(self) -> tuple[str, int]:
        return (self.digest, self.size) if self.codec is None else self.text_up_to(1 << 62)

    def in_place_of(self, entry: Entry) -> Entry:
        """The entry for this file, which has the same text."""
        text = self.text if entry.end and self.codec else None
        moved = replace(entry, path=self.path, partition=self.partition, target=self._file.target, kept=False)
        return replace(moved, digest=self.digest, size=self.size, text=text)

    def is_distinctive(self, size: int) -> bool:
        """Whether the rows in the text's first `size` bytes say more than chance could."""
        rows = self._head(min(size, _SAMPLE_BYTES)).partition(b"\n")[2]
        return len(zlib.compress(rows)) >= _DISTINCTIVE_BYTES
