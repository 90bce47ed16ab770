"""The posterior of a keyed summary: a mixed model, whose variances are learned by REML."""
