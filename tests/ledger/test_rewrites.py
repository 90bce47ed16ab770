import random
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamblr.design.row_digest import RowDigest
from streamblr.ledger.rewrites import rewrites

seeded = settings(max_examples=40, derandomize=True, deadline=None)
shapes = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=4)


def total(digests):
    return reduce(RowDigest.plus, digests, RowDigest())


def files(source, count):
    return [RowDigest(source.randint(10, 12), source.getrandbits(64), source.getrandbits(64)) for _ in range(count)]


def rewritten(source, old, count):
    """Some files with the same rows in all, whose `fine` sum a conversion has moved."""
    others = [one._replace(rows=1) for one in files(source, count - 1)]
    rows, hashed, fine = (whole - part for whole, part in zip(total(old), total(others), strict=True))
    return [*others, RowDigest(rows, hashed % 2**64, (fine + source.randint(-9999, 9999)) % 2**64)]


def planted(source, sizes, strangers):
    """Each group is a run on both sides. The runs and the strangers lie in any order."""
    old = [files(source, count) for count, _ in sizes]
    new = [rewritten(source, own, count) for own, (_, count) in zip(old, sizes, strict=True)]
    sides = [runs + [[one] for one in files(source, count)] for runs, count in zip((old, new), strangers, strict=True)]
    groups = {(frozenset(mine), frozenset(theirs)) for mine, theirs in zip(old, new, strict=True)}
    return *([one for run in source.sample(side, len(side)) for one in run] for side in sides), groups


def found(old, new):
    return {(frozenset(old[i] for i in a), frozenset(new[i] for i in b)) for a, b in rewrites(old, new)}


@seeded
@given(st.integers(0, 2**32), shapes, st.tuples(st.integers(0, 3), st.integers(0, 3)))
def test_any_subsets_of_a_few_files_are_found(seed, sizes, strangers):
    source = random.Random(seed)
    old, new, groups = planted(source, sizes, strangers)
    source.shuffle(old)
    source.shuffle(new)
    assert found(old, new) == groups


@seeded
@given(st.integers(0, 2**32), st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), max_size=8))
def test_runs_are_found_among_strangers(seed, sizes):
    old, new, groups = planted(random.Random(seed), sizes, (30, 30))
    assert found(old, new) == groups
    assert found(new, old) == {group[::-1] for group in groups}


@pytest.mark.parametrize(
    ("size", "strangers"), [(3000, (0, 0)), (3000, (2, 0)), (3000, (0, 2)), (3000, (1, 1)), (150, (2, 2))]
)
def test_all_but_a_few_scattered_files_are_found(size, strangers):
    source = random.Random(0)
    old, new, groups = planted(source, [(size, size)], strangers)
    source.shuffle(old)
    source.shuffle(new)
    assert found(old, new) == groups


def test_a_large_compaction_is_followed_from_its_ends():
    source = random.Random(0)
    old = files(source, 20_000)
    new = [total(old[start : start + 20]) for start in range(100, 20_000, 20)] + files(source, 1)
    assert rewrites(old, new) == [(list(range(100 + 20 * i, 120 + 20 * i)), [i]) for i in range(len(new) - 1)]


@pytest.mark.parametrize("count", [3, 12, 2000])
def test_equal_files_are_each_used_once(count):
    [one] = files(random.Random(0), 1)
    groups = rewrites([one] * (2 * count + 1), [one.plus(one)] * count)
    assert sorted(i for _, new in groups for i in new) == list(range(count))
    assert len({i for old, _ in groups for i in old}) == 2 * count
    assert all(len(old) == 2 * len(new) for old, new in groups)


@pytest.mark.parametrize("count", [1, 5, 100])
def test_a_correction_in_the_late_digits_is_no_rewrite(count):
    old = files(random.Random(0), count)
    assert rewrites(old, [total([*old, RowDigest(fine=2**40)])]) == []


def test_files_without_rows_are_in_no_group():
    a, b = files(random.Random(0), 2)
    assert rewrites([a, RowDigest(), b], [RowDigest(), a.plus(b)]) == [([0, 2], [1])]
    assert rewrites([], [a]) == rewrites([RowDigest()], [RowDigest()]) == []
