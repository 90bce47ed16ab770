"""Seeing a model: a matplotlib figure, or a page that works offline."""

from streamblr.integrations.report.charts import plot
from streamblr.integrations.report.page import write

__all__ = ["plot", "write"]
