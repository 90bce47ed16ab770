"""The population that a model's groups come from, which docs/model.md describes. `learning.learn` is the entry.

Each group's coefficients are drawn from N(mean, spread), and its noise variance from a scaled inverse chi-square.
Both are learned from the groups' summaries, for one target at a time, in the coordinates of a `Basis`.
"""
