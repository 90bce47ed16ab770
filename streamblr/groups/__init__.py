"""A model's regressions by key. A model without groups has the one key ''."""
