"""A compressed file gives all of its text, or is refused."""

import bz2
import gzip
import io
import lzma

import pyarrow as pa
import pytest

import streamblr
from streamblr.errors import DataError
from streamblr.io.compression import codec_of, unpacked
from streamblr.io.pipes import Pipe

FIRST = b"x,y\n" + b"".join(b"%d,%d\n" % (i, 2 * i + i % 3) for i in range(100))
SECOND = b"".join(b"%d,%d\n" % (i, 2 * i + i % 3) for i in range(100, 200))
SKIPPABLE = b"\x50\x2a\x4d\x18\x04\x00\x00\x00note"
PACKED = {
    "xz": lzma.compress(FIRST) + lzma.compress(b"") + lzma.compress(SECOND),
    "padded xz": lzma.compress(FIRST) + bytes(100_000) + lzma.compress(SECOND) + bytes(4),
    "zstd": SKIPPABLE * 2 + pa.compress(FIRST, "zstd", True) + SKIPPABLE + pa.compress(SECOND, "zstd", True),
    "lz4": SKIPPABLE + pa.compress(FIRST + SECOND, "lz4", True),
    "bzip2": b"".join(map(bz2.compress, [b"", FIRST, b"", SECOND, b""])),
    "gzip": b"".join(map(gzip.compress, [b"", FIRST, b"", SECOND])),
}


@pytest.mark.parametrize("packed", PACKED.values(), ids=PACKED)
def test_every_member_is_read(tmp_path, packed):
    pipe = Pipe("-", io.BytesIO(packed))
    assert unpacked(pipe, codec_of(pipe)).read(1 << 20) == FIRST + SECOND
    (tmp_path / "a.csv").write_bytes(packed)
    assert streamblr.fit(tmp_path / "a.csv", target="y").n_rows == 200


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("damaged", [0, 8, 60, -1, None])
def test_a_damaged_second_xz_stream_is_refused(tmp_path, padding, damaged):
    second = bytearray(lzma.compress(SECOND))
    if damaged is None:
        del second[-20:]
    else:
        second[damaged] ^= 0x55
    (tmp_path / "a.csv.xz").write_bytes(lzma.compress(FIRST) + bytes(padding) + second)
    with pytest.raises(DataError, match=r"a\.csv\.xz cannot be read"):
        streamblr.fit(tmp_path / "a.csv.xz", target="y")
