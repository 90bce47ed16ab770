"""What the user said about a model, checked for contradictions."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Real
from typing import Any

from streamblr.design.columns import folded
from streamblr.design.conditions import Condition, condition_of, same_meaning
from streamblr.design.expressions import Factor
from streamblr.design.formula import Bar, FactorText, TermText, parse
from streamblr.design.missing import MissingValues
from streamblr.errors import UsageError
from streamblr.inference.priors import Prior
from streamblr.summaries.forgetting import Forgetting, HalfLife
from streamblr.summaries.window import Duration, Window

MAX_COEFFICIENTS = 4_096
MAX_LEVELS = 20_000_000
MAX_GROUPS = 100_000
_LIMITS = ("max_coefficients", "max_levels", "max_groups")
# What a later run may change without starting over.
_CHANGEABLE = (*_LIMITS, "missing_values", "allow_future")
_PRIOR = tuple(field.name for field in fields(Prior))


Names = str | Iterable[str] | None
MissingWords = str | float | Iterable[str | float] | None


def as_tuples(value: Any) -> Any:
    """JSON has only lists."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _bar_text(bar: Bar) -> str:
    effects = sorted(":".join(text for text, _ in effect) or "1" for effect in bar[1])
    return f"({' + '.join(effects)} | {':'.join(Factor(*factor).name for factor in bar[0])})"


def flag(option: str) -> str:
    return f"`{option}=`"


def _names(option: str, value: Names) -> tuple[str, ...]:
    names = () if value is None else tuple(value) if isinstance(value, Iterable) else (value,)
    names = (value,) if isinstance(value, str) else names
    if not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{flag(option)} takes column names, not {value!r:.80}.")
    if len(set(names)) < len(names):
        raise UsageError(f"{flag(option)} names {max(names, key=names.count)!r} twice.")
    return names


def missing_words(given: MissingWords) -> tuple[str, ...] | None:
    """The argument `missing_values` as text. In a single string, a word that holds a comma goes in double quotes."""
    if given is None:
        return None
    if isinstance(given, str):
        given = next(csv.reader([" ".join(given.splitlines())], skipinitialspace=True))
    words = list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else [given]
    if not all(isinstance(word, str | Real) for word in words):
        raise UsageError(f"`missing_values=` takes words and numbers, such as '-999,***', not {given!r:.80}.")
    return tuple(dict.fromkeys(str(word).strip() for word in words))


@lru_cache(maxsize=16)
def stated_missing(missing_values: tuple[str, ...] | None) -> MissingValues:
    """For typed tables and dicts, which have a null of their own and so no default words."""
    return MissingValues(missing_values or ())


@dataclass(frozen=True)
class Settings:
    """`terms` is None until the first data say what 'every other column' is."""

    targets: tuple[FactorText, ...]
    terms: tuple[TermText, ...] | None
    formula: str | None
    categorical: tuple[str, ...]
    weight: str | None
    by: str | None
    time: str | None
    intercept: bool
    forgetting: Forgetting
    prior: Prior
    max_coefficients: int
    max_groups: int
    missing_values: tuple[str, ...] | None = None
    bars: tuple[Bar, ...] = ()
    max_levels: int = MAX_LEVELS
    every_other: bool = False  # whether the features are whatever other columns the first data had
    where: str | None = None
    window: Window | None = None
    allow_future: bool = False

    @classmethod
    def of(
        cls,
        target: Names = None,
        features: Names = None,
        *,
        formula: str | None = None,
        categorical: Names = None,
        weight: str | None = None,
        by: str | None = None,
        where: str | None = None,
        time: str | None = None,
        intercept: bool = True,
        half_life: HalfLife = None,
        window: Duration = None,
        allow_future: bool = False,
        max_coefficients: int = MAX_COEFFICIENTS,
        max_levels: int = MAX_LEVELS,
        max_groups: int = MAX_GROUPS,
        missing_values: MissingWords = None,
        **prior: Any,
    ) -> Settings:
        terms: tuple[TermText, ...] | None
        bars: tuple[Bar, ...] = ()
        if formula is not None:
            if target is not None or features is not None:
                raise UsageError("`formula=` names the target and the features, so drop `target=` and `features=`.")
            targets, terms, implied, bars = parse(formula)
            intercept = intercept and implied
        elif not (targets := tuple((name, True) for name in _names("target", target))):
            raise UsageError("A new model needs `target=` or `formula=`.")
        else:
            terms = None if features is None else tuple(((name, True),) for name in _names("features", features))
        for option, name in ("weight", weight), ("by", by), ("time", time):
            if name is not None and not (name and isinstance(name, str)):
                raise UsageError(f"{flag(option)} takes one column name, not {name!r:.80}.")
        levels = tuple(sorted(_names("categorical", categorical)))
        forgetting = Forgetting.parse(half_life)
        return cls(
            targets=targets,
            terms=terms,
            formula=formula,
            categorical=levels,
            weight=weight,
            by=by,
            where=where,
            time=time,
            intercept=bool(intercept),
            forgetting=forgetting,
            window=Window.parse(window),
            allow_future=bool(allow_future),
            prior=Prior(**prior),
            max_coefficients=max_coefficients,
            max_levels=max_levels,
            max_groups=max_groups,
            bars=bars,
            missing_values=missing_words(missing_values),
        )

    def to_state(self) -> dict[str, Any]:
        window = self.window and self.window.seconds
        return vars(self) | {"forgetting": vars(self.forgetting), "prior": self.prior.arguments(), "window": window}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Settings:
        values = {name: as_tuples(value) for name, value in state.items()}
        values.update(forgetting=Forgetting(**state["forgetting"]), prior=Prior(**state["prior"]))
        values["window"] = Window(state["window"]) if state.get("window") else None
        return cls(**values)

    def __post_init__(self) -> None:
        if self.window and self.forgetting.counts_rows:
            raise UsageError("`window=` cannot be combined with a `half_life=` in rows. Give a duration, such as 7d.")
        if (self.forgetting.timed or self.window is not None) != (self.time is not None):
            raise UsageError("`time=` goes with a `window=`, or a `half_life=` that is a duration such as 7d.")
        if self.where is not None:
            condition_of(self.where)
        for limit in _LIMITS:
            if not isinstance(value := getattr(self, limit), int) or value < 1:
                raise UsageError(f"{flag(limit)} must be a positive integer, not {value!r}.")
        if self.terms == () and not self.intercept and not self.bars:
            raise UsageError("The model has no coefficient. Name a feature or keep the intercept.")
        if self.bars and self.by is not None:
            raise UsageError("`by=` cannot be combined with a bar such as (1 | key). Write that key as a bar too.")
        keys = [Factor(*factor).name for key, _ in self.bars for factor in key]
        for target in self.targets:
            if any(target in term for term, _ in self.all_terms) or target[0] in (self.by, *self.categorical, *keys):
                raise UsageError(f"{target[0]!r} is the target, so it cannot be a feature, a category or `by=`.")

    @property
    def all_terms(self) -> list[tuple[TermText, int | None]]:
        """The plain terms and then one for each effect in a bar, each with its bar's number."""
        in_bars = [(key + effect, number) for number, (key, effects) in enumerate(self.bars) for effect in effects]
        return [*((term, None) for term in self.terms or ()), *in_bars]

    @property
    def condition(self) -> Condition | None:
        return None if self.where is None else condition_of(self.where)

    @property
    def target_names(self) -> list[str]:
        return [text for text, _ in self.targets]

    def with_every_other(self, available: Iterable[str]) -> Settings:
        """These settings with, as features, each available column that has no other role."""
        available = list(available)
        roles = [name for name in (*self.target_names, self.weight, self.by) if name is not None]
        loose = {folded(name) for name in roles if name not in available}
        features = [name for name in available if name not in roles and folded(name) not in loose]
        return replace(self, terms=tuple(((name, True),) for name in dict.fromkeys(features)), every_other=True)

    def options(self) -> dict[str, Any]:
        """The options as they stand, for comparing and for messages."""
        plain = self.formula is None
        options = {
            "target": self.target_names if plain else None,
            "features": [term[0][0] for term in self.terms] if plain and self.terms is not None else None,
            "half_life": str(self.forgetting) if self.forgetting else None,
            "window": self.window and str(self.window),
        }
        options |= {
            name: getattr(self, name)
            for name in ("formula", "weight", "by", "where", "time", "intercept", *_CHANGEABLE)
        }
        return options | {"categorical": list(self.categorical)} | {name: getattr(self.prior, name) for name in _PRIOR}

    def _means(self, formula: str, intercept: bool) -> bool:
        targets, terms, implied, bars = parse(formula)
        return (targets, terms, implied and intercept, bars) == (self.targets, self.terms, self.intercept, self.bars)

    def confirmed(self, given: Mapping[str, Any], where: str, categories: Iterable[str]) -> Settings:
        """These settings with any new limits or missing values, if no other option in `given` contradicts them."""
        stored = self.options()
        prior = {name: value for name, value in given.items() if name in _PRIOR}
        for option, value in given.items():
            if option in _CHANGEABLE:
                continue
            if option in prior:
                same = getattr(Prior(**prior), option) == stored[option]
            elif option == "formula" and self.formula is not None:
                same = value == self.formula or self._means(value, given.get("intercept", True))
            elif option == "where":
                same = same_meaning(value, self.where)
            elif option == "half_life":
                same = Forgetting.parse(value) == self.forgetting
            elif option == "window":
                same = Window.parse(value) == self.window
            elif option == "categorical":
                same = set(map(folded, _names(option, value))) <= set(map(folded, [*categories, *self.categorical]))
            elif option in ("target", "features"):
                same = list(_names(option, value)) == stored[option]
            else:
                same = value == stored[option]
            if not same:
                way_out = "Change a prior with `tune()`" if option in _PRIOR else "Start over with `restart=True`"
                had = "none" if stored[option] in (None, []) else f"{stored[option]!r:.200}"
                raise UsageError(
                    f"{flag(option)} {value!r:.200} contradicts {where}, which has {had}. {way_out}, "
                    f"or leave the option out."
                )
        limits = {limit: given[limit] for limit in _LIMITS if limit in given}
        limits["allow_future"] = bool(given.get("allow_future", self.allow_future))
        return replace(self, **limits, missing_values=missing_words(given.get("missing_values", self.missing_values)))

    def require_same_model(self, other: Settings) -> None:
        """For merging. The order of the terms and the limits may differ."""
        if not same_meaning(self.where, other.where):
            filters = " against ".join(
                "none" if text is None else f"{text!r:.300}" for text in (self.where, other.where)
            )
            raise UsageError(f"Cannot merge models that differ in `where=`: {filters}. Fit them alike.")
        for name in ("targets", "terms", "bars", "weight", "by", "time", "intercept", "forgetting", "window", "prior"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if name == "terms":
                if mine is None or theirs is None:
                    continue
                mine, theirs = (sorted(":".join(text for text, _ in term) for term in side) for side in (mine, theirs))
            elif name == "bars":
                mine, theirs = (sorted(map(_bar_text, side)) for side in (mine, theirs))
            elif name == "targets":
                mine, theirs = self.target_names, other.target_names
            if mine != theirs:
                what = {"terms": "features", "forgetting": "half-life"}.get(name, name)
                raise UsageError(
                    f"Cannot merge models that differ in their {what}: {mine!s:.300} against {theirs!s:.300}. "
                    + ("Give them one prior with `tune()`." if name == "prior" else "Fit them alike.")
                )
