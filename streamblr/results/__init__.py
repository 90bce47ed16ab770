"""A model at one moment: its posteriors, its table of coefficients, and its predictions for tables."""
