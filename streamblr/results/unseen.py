"""Counting the rows that had a level or a group which the model has never seen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class UnseenLevels:
    """By column: how many rows, and the first such level."""

    rows: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, str]]) -> UnseenLevels:
        """From each row's unseen levels, by column."""
        found = cls()
        for row in rows:
            for column, level in row.items():
                found.rows[column] += 1
                found.examples.setdefault(column, level)
        return found

    def __add__(self, other: UnseenLevels) -> UnseenLevels:
        return UnseenLevels(self.rows + other.rows, other.examples | self.examples) if other else self

    def __bool__(self) -> bool:
        return bool(self.rows)

    def __str__(self) -> str:
        parts = [
            f"{count:,} in {column!r}, such as {self.examples[column]!r:.80}" for column, count in self.rows.items()
        ]
        return f"Rows with an unseen level: {'; '.join(parts)}."
