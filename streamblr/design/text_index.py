"""A hash table over an Arrow array of texts.

A dict would hold a Python object for each, and building or freeing a million of those stops every other thread.
"""

from __future__ import annotations

import secrets

import numpy as np
import pyarrow as pa

from streamblr.design.key_labels import equal, taken, text_bytes
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.linalg.arrays import Indices

# A text's hash is its bytes as one number, modulo this. It is random so that nobody can choose texts that collide.
_MODULUS = 1 << 35 | secrets.randbits(35) | 1
_TEXTS_AT_A_TIME = 1 << 15


def _hashes(texts: pa.Array) -> Indices:
    hashes = np.empty(len(texts), np.intp)
    for start in range(0, len(texts), _TEXTS_AT_A_TIME):
        offsets, data = text_bytes(texts[start : start + _TEXTS_AT_A_TIME])
        lengths, sums = np.diff(offsets), np.zeros(offsets[-1] + 1, np.intp)
        powers = np.array([pow(256, place, _MODULUS) for place in range(lengths.max())], np.intp)
        places = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        np.cumsum(powers.take(places) * data[:-1], out=sums[1:])  # it may wrap around, which differences undo
        hashes[start : start + len(lengths)] = np.diff(sums.take(offsets)) % _MODULUS
    return hashes


class TextIndex:
    """Over distinct texts, as large binary."""

    def __init__(self, texts: pa.Array) -> None:
        self._texts, self._size = texts, 2 * len(texts) + 1
        hashes = _hashes(texts) % self._size
        # The texts' places in order of their hashes, and where those of each hash start.
        self._places = np.sort(hashes << 31 | np.arange(len(texts))) & (1 << 31) - 1
        self._starts = np.append(0, np.cumsum(np.bincount(hashes, minlength=self._size)))
        # One at a time, a memory view gives its items far quicker than an array does.
        self._views = self._starts.data, self._places.data, *(part.data for part in text_bytes(texts))

    def find(self, text: bytes) -> int:
        starts, places, offsets, data = self._views
        at = int.from_bytes(text, "little") % _MODULUS % self._size
        for place in places[starts[at] : starts[at + 1]]:
            if data[offsets[place] : offsets[place + 1]] == text:
                return place
        return UNSEEN

    def find_all(self, texts: pa.Array) -> Indices:
        hashes, found = _hashes(texts) % self._size, np.full(len(texts), UNSEEN)
        tries, ends, sought = self._starts[hashes], self._starts[hashes + 1], np.arange(len(texts))
        while len(sought := sought[tries[sought] < ends[sought]]):
            places = self._places[tries[sought]]
            same = equal(taken(texts, sought), taken(self._texts, places))
            found[sought[same]], sought = places[same], sought[~same]
            tries[sought] += 1
        return found
