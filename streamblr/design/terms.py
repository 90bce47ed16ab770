"""A model's terms once the types of its columns are known, and where each one's coefficients lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass

import numpy as np

from streamblr.design.columns import Column, Kind, matches
from streamblr.design.expressions import Factor
from streamblr.design.filters import Describe, Filter, compared_column, filter_columns, kind_by_text, require_words
from streamblr.design.labels import by_value, name_identity
from streamblr.design.settings import Settings
from streamblr.design.times import takes_naive_times
from streamblr.errors import DataError, UsageError
from streamblr.inference.layout import INTERCEPT
from streamblr.linalg.arrays import Indices
from streamblr.linalg.thresholds import block_rows
from streamblr.runtime.lazy import cached_property

# One label for each of a term's categorical factors.
Level = tuple[str, ...]
# For each categorical term, its levels in order.
Levels = list[list[Level]]


# A category with more levels than this takes the keyed form.
MOST_DENSE_LEVELS = 1_000


def in_order(levels: set[Level]) -> list[Level]:
    return sorted(levels, key=lambda level: tuple(map(by_value, level)))


def united(mine: Levels, theirs: Levels) -> Levels:
    """`mine` itself if it holds them all."""
    if all(set(b) <= set(a) for a, b in zip(mine, theirs, strict=True)):
        return mine
    return [in_order({*a, *b}) for a, b in zip(mine, theirs, strict=True)]


@dataclass(frozen=True)
class Term:
    """A product of factors. With any categorical one it has a coefficient for each level."""

    factors: tuple[Factor, ...]
    numeric: tuple[Factor, ...]
    categorical: tuple[Factor, ...]
    width: int  # of a vector column, else 0
    bar: int | None = None  # the number of the formula's bar that it is in

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)

    @property
    def column(self) -> str | None:
        """The column that this term is, unless it is computed."""
        return self.factors[0].column if len(self.factors) == 1 else None

    @property
    def key(self) -> str:
        """The categories that it varies with."""
        return ":".join(factor.name for factor in self.categorical)

    @property
    def effect(self) -> str:
        """What varies with its key: the intercept, or the slope of its numeric part."""
        return ":".join(factor.name for factor in self.numeric) or INTERCEPT

    @property
    def fixed(self) -> bool:
        """Whether its levels have no prior. An interaction with a plain category is pooled."""
        return bool(self.categorical) and all(factor.fixed for factor in self.categorical)

    def level_name(self, level: Level) -> str:
        labels = iter(level)
        return ":".join(f"{f.name}={next(labels)}" if f in self.categorical else f.name for f in self.factors)


def _columns(settings: Settings, describe: Describe) -> dict[str, Column]:
    """Each column's kind follows from its role where that settles it, and otherwise from the data."""
    targets = [Factor(*target) for target in settings.targets]
    factors = [Factor(*factor) for term, _ in settings.all_terms for factor in term]
    computed = [factor for factor in factors if factor.column is None] + targets
    numeric = {name for factor in computed for name in factor.numbers} | {settings.weight, settings.time}
    clocks = {name for factor in computed for name in factor.clocks}
    names = [name for factor in factors + targets for name in factor.inputs]
    names = list(dict.fromkeys(names + [name for name in (settings.weight, settings.by, settings.time) if name]))
    forced = set()
    for name in settings.categorical:
        if not (found := matches(name, names)):
            raise UsageError(f"`categorical=` names {name!r}, which is not among the features.")
        forced.add(names[found[0]])
    plain = {factor.column for factor in factors if not factor.categorical} - forced
    categories = {factor.column for factor in factors if factor.categorical} | forced | {settings.by}
    compared = {name for factor in computed for name in factor.inputs} - numeric - plain - categories
    condition = settings.condition
    expressions = [*computed, *(test.expression for test in condition.tests)] if condition else [*computed]
    require_words(computed, describe)
    described = describe([name for name in names if name in numeric or name in plain or name in compared])
    columns = {}
    for name in names:
        column = described.get(name, Column(Kind.CATEGORY))
        if name in clocks and not (column and column.kind is Kind.TIME):
            column = Column(Kind.TIME)
        elif name in compared:
            column = compared_column(name, column, expressions)
        elif column is None and name not in numeric and (kind := kind_by_text(name, expressions)):
            column = Column(kind)
        elif column is None and name not in numeric and settings.prior.names_level_of(name):
            column = Column(Kind.CATEGORY)
        elif column is None or (name in numeric and column.kind is Kind.CATEGORY):
            is_time = name == settings.time or kind_by_text(name, expressions) is Kind.TIME
            column = Column(Kind.TIME if is_time else Kind.NUMBER)
        is_input = name in numeric or any(name in factor.inputs for factor in computed)
        if column.width and (is_input or any(len(t) > 1 and (name, True) in t for t, _ in settings.all_terms)):
            raise DataError(f"Column {name!r} holds vectors, which can only be plain features.")
        columns[name] = column
    return columns | filter_columns(condition, columns, describe) if condition else columns


class Design:
    def __init__(self, settings: Settings, columns: dict[str, Column]) -> None:
        self.settings, self.columns = settings, columns
        condition = settings.condition
        self.filter = None if condition is None else Filter(condition, columns, settings.missing_values)
        self.targets = [Factor(*target) for target in settings.targets]
        self.terms = [self._term(tuple(Factor(*factor) for factor in term), bar) for term, bar in settings.all_terms]
        self.dense = [term for term in self.terms if not term.categorical]
        self.sparse = [term for term in self.terms if term.categorical]
        self.dense_width = sum(term.width or 1 for term in self.dense)
        self.require_room(self.no_levels(), "The model")
        for factor in self._factors():
            for comparison in factor.comparisons:
                if reason := comparison.misfit(columns[comparison.column], times_are_numbers=True):
                    raise factor.refusal(reason)
        if twice := {term.name for term in self.sparse if term.fixed} & {t.name for t in self.sparse if not t.fixed}:
            raise UsageError(f"The formula has {min(twice)!r} both pooled and in fixed(). Write it one way throughout.")
        for term in (term for term in self.sparse if term.bar is not None):
            if sum((other.key, other.effect) == (term.key, term.effect) for other in self.sparse) > 1:
                raise UsageError(
                    f"The formula has the term {term.name!r} twice. A bar brings its own intercept unless it starts "
                    f"with 0, as in (1 | key) + (0 + x | key)."
                )
        if settings.bars:
            self.require_keyable()

    def __reduce__(self) -> tuple[object, ...]:
        return Design, (self.settings, self.columns)

    @classmethod
    def resolve(cls, settings: Settings, available: Sequence[str], describe: Describe) -> Design:
        """From the first data: their column names, and a way to ask for some columns' kinds."""
        # Rows that the filter left out have no say in what every other column is.
        if settings.terms is None or (settings.every_other and settings.where):
            settings = settings.with_every_other(available)
        return cls(settings, _columns(settings, describe))

    def _term(self, factors: tuple[Factor, ...], bar: int | None) -> Term:
        def is_categorical(factor: Factor) -> bool:
            if factor.categorical or factor.column is None:
                return factor.categorical
            forced = any(matches(name, [factor.column]) for name in self.settings.categorical)
            return forced or self.columns[factor.column].kind is Kind.CATEGORY

        categorical = tuple(filter(is_categorical, factors))
        numeric = tuple(factor for factor in factors if factor not in categorical)
        if bar is not None and len(categorical) > (size := len(self.settings.bars[bar][0])):
            key, name = ":".join(factor.name for factor in factors[:size]), categorical[-1].name
            raise UsageError(
                f"Only numbers can stand before a bar, and {name!r} is a category. For its effects to vary by "
                f"{key!r}, write (1 | {key}) + (1 | {key}:{name})."
            )
        width = self.columns[factors[0].column].width if factors[0].column else 0
        return Term(factors, numeric, categorical, width, bar)

    def _factors(self) -> list[Factor]:
        return [factor for term in self.terms for factor in term.factors] + self.targets

    @cached_property
    def modelled(self) -> dict[str, Column]:
        """The columns without those that only the filter needs."""
        used = {name for factor in self._factors() for name in factor.inputs}
        used.update(filter(None, (self.settings.weight, self.settings.by, self.settings.time)))
        return {name: column for name, column in self.columns.items() if name in used}

    @cached_property
    def compared_texts(self) -> list[str]:
        """The categories that a computed term or target compares."""
        names = dict.fromkeys(one.column for factor in self._factors() for one in factor.comparisons)
        return [name for name in names if self.columns[name].kind is Kind.CATEGORY]

    @cached_property
    def inputs(self) -> dict[str, Column]:
        """The columns that a prediction needs."""
        used = {name for term in self.terms for factor in term.factors for name in factor.inputs}
        return {name: column for name, column in self.columns.items() if name in used or name == self.settings.by}

    @cached_property
    def has_plain_rows(self) -> bool:
        """Whether each term is a column of numbers or levels as it stands, for one target without a clock."""
        plain = (Column(Kind.NUMBER), Column(Kind.CATEGORY))
        columns = [term.column for term in self.terms] + [target.column for target in self.targets]
        as_stored = all(name is not None and self.columns[name] in plain for name in columns)
        return as_stored and len(self.targets) == 1 and self.settings.time is None and not self.settings.missing_values

    @cached_property
    def taken_for_text(self) -> set[str]:
        """The columns that are categories because of their type, and not because the user said so."""
        plain = {factor.column for term in self.sparse for factor in term.categorical if not factor.categorical}
        return {name for name in plain if name and not any(matches(c, [name]) for c in self.settings.categorical)}

    @cached_property
    def clocks(self) -> set[str]:
        names = {name for factor in self._factors() for name in factor.wall_clocks}
        return {name for name in names if self.columns[name].kind is Kind.TIME}

    @cached_property
    def zoned(self) -> set[str]:
        """The clocks for which a time without a zone, if taken as UTC, would tell the wrong hour."""
        return {name for name in self.clocks if not takes_naive_times(self.columns[name].zone)}

    @cached_property
    def chunk_rows(self) -> int:
        """Levels and groups cost the same for a chunk of any size, so their chunks are long."""
        width = self.dense_width + len(self.targets) + len(self.sparse)
        rows = block_rows(width)
        if self.settings.by is not None:
            return max(rows, min(1_000_000, 10_000_000 // width))
        return max(rows, min(500_000, 5_500_000 // width)) if self.sparse else rows

    def no_levels(self) -> Levels:
        return [[] for _ in self.sparse]

    def features(self, levels: Levels) -> int:
        return self.dense_width + sum(map(len, levels))

    @cached_property
    def dense_because(self) -> str | None:
        """The setting, if any, that the keyed form cannot hold."""
        settings = self.settings
        if settings.by is not None or settings.prior.ard:
            return "`by=`" if settings.by is not None else "`ard=True`"
        starts = tuple(name_identity(f"{term.name.split(':')[0]}=") for term in self.sparse)
        named = any(name_identity(name).startswith(starts) for name in settings.prior.names())
        return "a prior that names single levels" if named else None

    def require_keyable(self) -> None:
        if self.dense_because:
            raise UsageError(
                f"A model with a bar, or with a category of over {MOST_DENSE_LEVELS:,} levels, cannot have "
                f"{self.dense_because}. Choose another prior."
            )

    def needs_keys(self, counts: Sequence[int]) -> bool:
        """Whether rows take the keyed form, given the number of levels of each categorical term."""
        too_many = self.settings.intercept + self.dense_width + sum(counts) > self.settings.max_coefficients
        is_large = too_many or max(counts, default=0) > MOST_DENSE_LEVELS
        return bool(self.settings.bars) or (is_large and bool(counts) and not self.dense_because)

    def require_room(self, levels: Sequence[Sized], source: str) -> None:
        """The largest key has a limit of its own, unless the model has to be dense."""
        settings, sizes, counts = self.settings, Counter[str](), Counter[str]()
        for term, own in zip(self.sparse, levels, strict=True):
            sizes[term.key], counts[term.key] = sizes[term.key] + len(own), max(counts[term.key], len(own))
        keys, beside = [key for key, _ in sizes.most_common()], ""
        if keys and not self.dense_because:
            if counts[largest := keys.pop(0)] > settings.max_levels:
                raise DataError(
                    f"{source} exceeds the limit of {settings.max_levels:,} levels: {largest!r} has "
                    f"{counts[largest]:,} or more. If it is an ID, leave it out; otherwise raise `max_levels=`."
                )
            beside = f" beside its largest key, {largest!r}"
        if settings.intercept + self.dense_width + sum(sizes[key] for key in keys) <= settings.max_coefficients:
            return
        cause = f"it has {self.dense_width:,} numeric features. Use fewer"
        if keys and sizes[keys[0]] > self.dense_width:
            why = (
                f"no key can be large with {self.dense_because}" if self.dense_because else "only one key can be large"
            )
            cause = f"{keys[0]!r} has {counts[keys[0]]:,} levels or more, and {why}. Leave it out"
        raise DataError(
            f"{source} exceeds the limit of {settings.max_coefficients:,} coefficients{beside}: {cause}, "
            f"or raise `max_coefficients=`."
        )

    def spans(self, levels: Levels) -> list[range]:
        """Each term's features."""
        sizes, spans, start = iter(levels), [], 0
        for term in self.terms:
            spans.append(range(start, start := start + (len(next(sizes)) if term.categorical else term.width or 1)))
        return spans

    def order(self, levels: Levels, targets: int) -> Indices:
        """For each feature and target, its place in a block: the categorical terms first."""
        spans = list(zip(self.terms, self.spans(levels), strict=True))
        held = [i for sparse in (True, False) for term, span in spans if bool(term.categorical) == sparse for i in span]
        return np.argsort([*held, *range(len(held), len(held) + targets)])

    def positions(self, some: Levels, levels: Levels, targets: int = 0) -> Indices:
        """Where the features for `some` of the levels, and then the targets, lie among those for all."""
        positions: list[int] = []
        pairs = zip(some, levels, strict=True)
        for term, span in zip(self.terms, self.spans(levels), strict=True):
            if term.categorical:
                own, every = next(pairs)
                positions += map(dict(zip(every, span, strict=True)).__getitem__, own)
            else:
                positions += span
        return np.array([*positions, *range(self.features(levels), self.features(levels) + targets)], np.intp)
