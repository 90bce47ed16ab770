"""Numerics on unnamed columns: summaries, priors and posteriors."""
