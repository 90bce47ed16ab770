"""The columns that `predict` writes, by which its output is told from data."""

from collections.abc import Sequence

RESULTS = ("prediction", "se", "lower", "upper")


def result_names(targets: Sequence[str]) -> list[str]:
    return [result if len(targets) == 1 else f"{target}_{result}" for target in targets for result in RESULTS]


def results_among(names: Sequence[str]) -> list[str]:
    """The results that some columns end with, as those of every prediction file do. For other files, none."""
    found: list[str] = []
    for end in range(len(names), len(RESULTS) - 1, -len(RESULTS)):
        group = list(names[end - len(RESULTS) : end])
        prefix = group[0].removesuffix(RESULTS[0])
        if group != [prefix + result for result in RESULTS]:
            break
        found += group
    return found
