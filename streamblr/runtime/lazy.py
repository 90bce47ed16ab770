"""Values and modules that cost nothing until their first use."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamblr.errors import UsageError

__all__ = ["LazyModule", "cached_property", "needing_extra"]


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around an import that needs an optional library: says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"This needs {error.name}. In the streamblr folder, run: pip install '.[{extra}]'") from None


class LazyModule:
    """Stands for a module, and imports it when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(import_module(self._name), name))
        return value


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's holds one lock for all instances, which a forked child can inherit locked."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
