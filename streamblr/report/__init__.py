"""A page about a model that works offline."""

from streamblr.report.page import write

__all__ = ["write"]
