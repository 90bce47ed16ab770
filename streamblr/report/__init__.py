"""Seeing a model: a matplotlib figure, or a page that works offline."""

from streamblr.report.charts import plot
from streamblr.report.page import write

__all__ = ["plot", "write"]
