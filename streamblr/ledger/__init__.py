"""The record of which files a model has counted."""
