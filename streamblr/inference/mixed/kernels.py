"""Loading what a mixed model's events need, which a fit on blocks does without."""

from functools import cache
from importlib import import_module


@cache
def load_kernels() -> None:
    """Not to be left to a tuning in the background: a child that was forked meanwhile would find the import locked."""
    for name in "streamblr.linalg.arrow_kernels", "streamblr.linalg.strip_kernels", "scipy.sparse", "pyarrow.compute":
        import_module(name)
