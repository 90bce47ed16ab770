"""Which new files hold the rows of which vanished ones, judged by their digests alone.

Digests add up, so this is a search for subsets with equal sums. Each search proposes groups from one 64-bit key for
each file, and a group is taken only if its whole digests agree.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from streamblr.design.row_digest import MODULUS, Hashes, RowDigest
from streamblr.linalg.arrays import Indices

# The indexes of some old files, and of some new ones.
Group = tuple[list[int], list[int]]

_MOST_FOR_SUBSETS = 36
_MOST_FOR_FOUR_LEFT_OUT = 400
# The search for runs compares this many pairs of places between files, one on each side.
_MOST_PAIRS = 2_000_000
_MOST_ROUNDS = 3
# Proposals are refused only where files differ in nothing but the late digits of numbers.
_MOST_PROPOSALS = 200


def rewrites(old: Sequence[RowDigest], new: Sequence[RowDigest]) -> list[Group]:
    """Disjoint groups whose old files together hold the same rows as their new files, preferring small groups.

    Each side is sorted by path. A file without rows is in no group. Single files are paired first, at any size.
    Among the files that are left, it finds:

    - any subsets, if both sides together have up to 36 files;
    - a run of neighbours against another run or one file, if the product of the sides' sizes is up to about two
      million. Past that it tries only some files at the start, middle and end of the shorter side, and from each run
      that it finds there, the runs that adjoin it on both sides;
    - all against all but for any two files, or any four among up to 400.

    The largest search compares 2**41 sums of 64 bits, and the counts of rows and the `fine` sums must then agree too.
    """
    search = _Search(old, new)
    search.pair_single_files()
    for _ in range(_MOST_ROUNDS):
        if not search.is_open or search.is_small or not search.take_runs():
            break
    if search.is_open and not search.is_small:
        search.take_nearly_all()
    while search.is_open and search.is_small and search.take_subsets():
        pass
    return sorted(search.groups)


def _total(digests: Iterable[RowDigest]) -> RowDigest:
    rows, hashed, fine = map(sum, zip(RowDigest(), *digests, strict=True))
    return RowDigest(rows, hashed % MODULUS, fine % MODULUS)


class _Side:
    """One side's files. `free` are those with rows that are in no group yet, in order."""

    def __init__(self, digests: Sequence[RowDigest]) -> None:
        self.digests = digests
        self.free = dict.fromkeys(index for index, digest in enumerate(digests) if digest.rows)

    def keys(self) -> Hashes:
        return np.array([self.digests[index].hashed for index in self.free], np.uint64)

    def total(self, indexes: list[int]) -> RowDigest:
        return _total(self.digests[index] for index in indexes)


class _Search:
    def __init__(self, old: Sequence[RowDigest], new: Sequence[RowDigest]) -> None:
        self.old, self.new = _Side(old), _Side(new)
        self.groups: list[Group] = []

    @property
    def is_open(self) -> bool:
        return bool(self.old.free and self.new.free)

    @property
    def is_small(self) -> bool:
        return len(self.old.free) + len(self.new.free) <= _MOST_FOR_SUBSETS

    def _add(self, old: list[int], new: list[int]) -> None:
        self.groups.append((old, new))
        for index in old:
            del self.old.free[index]
        for index in new:
            del self.new.free[index]

    def _take(self, old: list[int], new: list[int]) -> bool:
        """Make these files a group, if they are free and agree."""
        are_free = all(index in self.old.free for index in old) and all(index in self.new.free for index in new)
        if not (old and are_free and self.old.total(old).agrees(self.new.total(new))):
            return False
        self._add(old, new)
        return True

    def _take_chosen(self, files: Group, chosen: Iterable[int]) -> bool:
        """`chosen` counts through the old `files` and then the new ones."""
        (old, new), places = files, sorted(chosen)
        count = len(old)
        return self._take([old[i] for i in places if i < count], [new[i - count] for i in places if i >= count])

    def _signed_keys(self) -> tuple[Group, Hashes]:
        """The free files, and their keys with those of the new ones negated, so that a group sums to zero."""
        return (list(self.old.free), list(self.new.free)), np.concatenate([self.old.keys(), -self.new.keys()])

    def pair_single_files(self) -> None:
        """Digests that agree sort next to each other."""
        shared = np.intersect1d(self.old.keys(), self.new.keys())
        old, new = (
            sorted(np.array(list(side.free))[np.isin(side.keys(), shared)].tolist(), key=side.digests.__getitem__)
            for side in (self.old, self.new)
        )
        i = j = 0
        while i < len(old) and j < len(new):
            mine, theirs = self.old.digests[old[i]], self.new.digests[new[j]]
            if mine.agrees(theirs):
                self._add([old[i]], [new[j]])
                i, j = i + 1, j + 1
            elif mine < theirs:
                i += 1
            else:
                j += 1

    def take_runs(self) -> bool:
        old, new = list(self.old.free), list(self.new.free)
        if len(old) >= len(new):
            old_runs, new_runs = _equal_runs(self.old.keys(), self.new.keys())
        else:
            new_runs, old_runs = _equal_runs(self.new.keys(), self.old.keys())
        runs = zip(old_runs.tolist(), new_runs.tolist(), strict=True)
        return sum(self._take(old[slice(*mine)], new[slice(*theirs)]) for mine, theirs in runs) > 0

    def take_nearly_all(self) -> None:
        files, keys = self._signed_keys()
        for left_out in islice(_few_with_the_total(keys), 1 + _MOST_PAIRS // 10 // len(keys)):
            if self._take_chosen(files, set(range(len(keys))) - left_out):
                return

    def take_subsets(self) -> bool:
        files, keys = self._signed_keys()
        masks, before = _zero_sums(keys), len(self.groups)
        for _ in range(_MOST_PROPOSALS):
            if not len(masks):
                break
            mask = int(masks[0])
            is_taken = self._take_chosen(files, (i for i in range(len(keys)) if mask >> i & 1))
            masks = masks[masks & mask == 0] if is_taken else masks[1:]
        return len(self.groups) > before


class _Lookup:
    """Finds many words at once among some others."""

    def __init__(self, words: Hashes) -> None:
        self._order = np.argsort(words, kind="stable")
        self._sorted = words[self._order]

    def find(self, wanted: Hashes) -> tuple[Indices, Indices]:
        """The places of the wanted words that are there, and the first place of each among the others."""
        places = np.minimum(self._sorted.searchsorted(wanted), len(self._sorted) - 1)
        found = np.flatnonzero(self._sorted[places] == wanted)
        return found, self._order[places[found]]


def _with_zero(words: Hashes) -> Hashes:
    return np.concatenate([np.zeros(1, np.uint64), words])


def _equal_runs(longer: Hashes, shorter: Hashes) -> tuple[Indices, Indices]:
    """The start and stop, on each side, of runs with equal sums. The smallest come first.

    With P and Q the running sums, longer[i:j] has the sum of shorter[k:l] if P[i] - Q[k] equals P[j] - Q[l]. So each
    difference that occurs twice is an offset at which the two sides line up.
    """
    long_sums, short_sums = _with_zero(np.cumsum(longer)), _with_zero(np.cumsum(shorter))
    tried = short_sums
    if len(short_sums) > (most := max(_MOST_PAIRS // len(long_sums), 12)):
        some, middle = most // 3, (len(short_sums) - most // 3) // 2
        tried = np.concatenate([short_sums[:some], short_sums[middle : middle + some], short_sums[-some:]])
    differences = (long_sums - tried[:, None]).ravel()
    differences.sort()
    offsets = np.unique(differences[1:][differences[1:] == differences[:-1]])[: max(_MOST_PAIRS // len(short_sums), 1)]
    found, long_cuts = _Lookup(long_sums).find((offsets[:, None] + short_sums).ravel())
    offset, short_cuts = np.divmod(found, len(short_sums))
    starts = np.flatnonzero((np.diff(offset) == 0) & (np.diff(long_cuts) > 0))
    sizes = np.diff(long_cuts)[starts] + np.diff(short_cuts)[starts]
    order = np.argsort(sizes, kind="stable")
    # Files that are all alike line up everywhere, and checking every such run would take too long.
    order = order[np.cumsum(sizes[order]) <= len(longer) + len(shorter) + _MOST_PAIRS // 20]
    ends = np.column_stack([starts[order], starts[order] + 1])
    return long_cuts[ends], short_cuts[ends]


def _few_with_the_total(keys: Hashes) -> Iterator[set[int]]:
    """Sets of up to two keys, or four if there are few, whose sum is that of them all."""
    padded, none = np.append(keys, np.uint64(0)), len(keys)
    first, second = np.arange(none + 1), np.full(none + 1, none)
    if len(keys) <= _MOST_FOR_FOUR_LEFT_OUT:
        first, second = (np.append(places, none) for places in np.triu_indices(none + 1, 1))
    sums = padded[first] + padded[second]
    for one, other in zip(*_Lookup(sums).find(keys.sum() - sums), strict=True):
        places = [int(place) for place in (first[one], second[one], first[other], second[other]) if place != none]
        if len(set(places)) == len(places):
            yield set(places)


def _subset_sums(keys: Hashes) -> Hashes:
    """At each index, the sum of the keys that its bits choose."""
    sums = np.zeros(1, np.uint64)
    for key in keys:
        sums = np.concatenate([sums, sums + key])
    return sums


def _zero_sums(keys: Hashes) -> Indices:
    """Bit masks of subsets that sum to zero, smallest first, by meeting in the middle."""
    half = len(keys) // 2
    low, high = _subset_sums(keys[:half]), -_subset_sums(keys[half:])
    highs = np.flatnonzero(np.isin(high, low))
    highs = highs[np.argsort(np.bitwise_count(highs), kind="stable")]
    lows, partners = _Lookup(high[highs]).find(low)
    masks = np.concatenate([lows | highs[partners] << half, highs[high[highs] == 0] << half])
    masks = masks[masks > 0]
    return masks[np.argsort(np.bitwise_count(masks), kind="stable")]
