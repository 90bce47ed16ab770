"""The automatic prior, which docs/model.md derives. `rule.tune` is the entry.

Everything works on a stack of b regressions at once. A strength is a prior precision over the noise precision, and a
column's unit is the strength that says as much as one row.
"""
