"""A digest of rows that their order, their split into files and their format do not change.

A parser that is not correctly rounded, such as that of pandas 2, moves the last digits of a float, and its output must
still be recognised. So a row's hash takes in only the first four or five digits of each number, and a second sum, which
is compared within a tolerance, holds the rest.

Checkpoints store digests, so no constant here may change. All the arithmetic is on integers, and wraps around.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamblr.design import buffers, key_labels
from streamblr.design.labels import identity
from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.runtime.lazy import LazyModule

if TYPE_CHECKING:
    import pyarrow.compute as pc
else:
    pc = LazyModule("pyarrow.compute")

Hashes = NDArray[np.uint64]
# A column of levels: a code for each row, and the label of each code.
Coded = tuple[Indices, Sequence[str | None] | pa.Array]

MODULUS = 1 << 64
_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_START = 0x9E3779B97F4A7C15
# This many neighbouring float32 values hash alike. Dividing by a number that is no power of two also carries the sign
# and the exponent into the low bits, without which two changed signs in a row would cancel.
_STEP = 251
# A row's weight in `fine` is (hash & mask) - centre: within an eighth of 2**14 in size, and of either sign, so that a
# parser's bias cancels. It is even, so that the sign bit drops out and -0.0 is 0.0.
_WEIGHT_MASK, _WEIGHT_CENTRE, _WEIGHT_SIZE = 0x8FFE, 0x4800, 1 << 14
# How far a row's numbers may move in all, in units of their last place. pandas 2 moves 0.0001 by up to 7,400.
_ULPS_A_ROW = 1 << 14
_INTEGER = "^(0|-?[1-9][0-9]{0,37})$"
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
# Tiles that fit in a core's cache are slower, since threads then queue for the GIL between calls.
_TILE_CELLS, _TILE_ROWS = 1 << 20, 1 << 16
_MOST_SINGLE_LABELS = 1 << 14


class RowDigest(NamedTuple):
    """`hashed` and `fine` are sums over the rows, modulo 2**64."""

    rows: int = 0
    hashed: int = 0
    fine: int = 0

    def plus(self, other: RowDigest) -> RowDigest:
        return RowDigest(
            self.rows + other.rows, (self.hashed + other.hashed) % MODULUS, (self.fine + other.fine) % MODULUS
        )

    def agrees(self, other: RowDigest) -> bool:
        """Whether both are of the same rows, but for the last digits of floats.

        Among n rows, a single number that moves by more than 5e-12 sqrt(n) of its size is noticed.
        """
        if self.rows != other.rows or self.hashed != other.hashed:
            return False
        apart = (self.fine - other.fine) % MODULUS
        return min(apart, MODULUS - apart) <= _WEIGHT_SIZE * _ULPS_A_ROW * math.sqrt(self.rows)


NO_ROWS = RowDigest()


def mix(words: Hashes) -> Hashes:
    """Scramble each word, in place."""
    for multiplier in _MULTIPLIERS:
        words *= multiplier
        words ^= words >> 32
    return words


def _mix_one(word: int) -> int:
    for multiplier in _MULTIPLIERS:
        word = word * multiplier % MODULUS
        word ^= word >> 32
    return word


@lru_cache(maxsize=_MOST_SINGLE_LABELS)
def _text_hash(text: str) -> int:
    data = text.encode(errors="replace")
    state = _START + len(data)
    for start in range(0, len(data), 8):
        state = _mix_one(state ^ int.from_bytes(data[start : start + 8], "little"))
    return state


def _text_hashes(offsets: Indices, data: NDArray[np.uint8]) -> Hashes:
    """`_text_hash` of many texts, eight bytes of them all at a time."""
    words = np.ndarray(len(data), "<u8", np.append(data, np.zeros(7, np.uint8)), strides=1)
    starts, left = offsets[:-1], np.diff(offsets)
    states = left.astype(np.uint64) + _START
    places = np.arange(len(states))
    while len(places):
        if left.min() <= 0:
            unfinished = np.flatnonzero(left > 0)
            places, starts, left = places[unfinished], starts[unfinished], left[unfinished]
        states[places] = mix(states[places] ^ (words[starts] & _FIRST_BYTES.take(left, mode="clip")))
        starts, left = starts + 8, left - 8
    return states


@lru_cache(maxsize=_MOST_SINGLE_LABELS)
def _level_word(label: str | None) -> int:
    """An integer stands for itself, however it is spelled. Any other level has the hash of its text."""
    text = identity(label or "")
    return int(text) % MODULUS if re.fullmatch(_INTEGER, text) else _text_hash(text)


def _level_words(labels: pa.Array) -> Hashes:
    """`_level_word` of each of a key's labels."""
    if labels.type == key_labels.INTEGER:
        return buffers.view(labels, np.uint64)
    texts = key_labels.identities(labels)
    offsets, data = key_labels.text_bytes(texts)
    words, first = _text_hashes(offsets, data), data[offsets[:-1]]
    if len(maybe := np.flatnonzero((first >= ord("-")) & (first <= ord("9")))):
        whole = maybe[buffers.bits(pc.match_substring_regex(key_labels.taken(texts, maybe), _INTEGER), 1)]
        if len(whole):
            words[whole] = buffers.view(key_labels.taken(texts, whole).cast(pa.decimal128(38, 0)), "2u8")[:, 0]
    return words


def level_hashes(name: str, labels: Sequence[str | None] | pa.Array) -> Hashes:
    """What each label of the column `name` adds to a row's key."""
    if isinstance(labels, pa.Array):
        words = _level_words(labels)
    elif len(labels) > _MOST_SINGLE_LABELS:
        words = _level_words(key_labels.of_texts([label or "" for label in labels]))
    else:
        words = np.fromiter(map(_level_word, labels), np.uint64, len(labels))
    return mix(words + _text_hash(name))


class Digester:
    """Digests buffers in which `slots` says where each numeric column lies. A vector has several rows of them."""

    def __init__(self, slots: Mapping[str, slice]) -> None:
        factors = {
            place: _mix_one(_text_hash(name) + index) >> 32 | 1
            for name, slot in slots.items()
            for index, place in enumerate(range(slot.start, slot.stop))
        }
        places = sorted(factors)
        self._factors = np.array([factors[place] for place in places], np.uint32)
        is_run = places and places[-1] - places[0] + 1 == len(places)
        self._places = slice(places[0], places[-1] + 1) if is_run else np.array(places, np.intp)

    def _reduced(self, numbers: Array) -> tuple[Hashes, Hashes]:
        """For each row of (columns, rows) numbers: its key, and the sum of its bit patterns."""
        rows = numbers.shape[1]
        height = max(1, min(len(numbers), _TILE_CELLS // rows))
        memory = scratch("digest", 1, (height * rows + 1) // 2)[0].view(np.float32)

        def of_columns(top: int) -> tuple[NDArray[np.uint32], Hashes]:
            tile = numbers[top : top + height]
            narrow = memory[: tile.size].reshape(tile.shape)
            narrow[:] = tile
            narrow += 0.0  # -0.0 becomes 0.0
            steps = narrow.view(np.uint32)
            steps //= _STEP
            return np.einsum("c,cr->r", self._factors[top : top + height], steps), np.add.reduce(tile.view(np.uint64))

        keys, sums = of_columns(0)
        for more_keys, more_sums in map(of_columns, range(height, len(numbers), height)):
            keys += more_keys
            sums += more_sums
        return keys.astype(np.uint64), sums

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def digest(self, buffer: Array, levels: Mapping[str, Coded], dropped: Indices | None = None) -> RowDigest:
        """Of the rows other than those at `dropped`, which is sorted."""
        rows, hashed, fine = buffer.shape[1], 0, 0
        tables = [(codes, level_hashes(name, labels)) for name, (codes, labels) in levels.items()]
        for start in range(0, rows, _TILE_ROWS):
            stop = start + _TILE_ROWS
            keys, sums = self._reduced(buffer[self._places, start:stop])
            keys += _START
            for codes, table in tables:
                keys += table.take(codes[start:stop], mode="clip")
            hashes = mix(keys)
            if dropped is not None:
                gone = dropped[slice(*dropped.searchsorted((start, stop)))] - start
                hashes[gone] = sums[gone] = 0
            hashed += int(np.add.reduce(hashes))
            hashes &= _WEIGHT_MASK
            hashes -= _WEIGHT_CENTRE
            fine += int(np.einsum("r,r", hashes, sums))
        return RowDigest(rows - (0 if dropped is None else len(dropped)), hashed % MODULUS, fine % MODULUS)
