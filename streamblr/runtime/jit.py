"""Numba compilation, with a cache that can only ever save time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache raises at every start once one of its files is damaged, as after a power cut."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)


def compiled(*signatures: Any, nogil: bool = False, reorder: bool = False, allocates: bool = True) -> Callable[[F], F]:
    """Compile for `signatures` at once and for no others, or without them for the types of each call.

    `reorder` lets sums vectorise, and would undo a compensated sum. NaN always keeps its meaning. A kernel that
    `allocates` no array counts no references, which for a short row cost as much as the arithmetic.
    """
    fastmath = {"contract", "reassoc"} if reorder else {"contract"}

    def decorate(function: F) -> F:
        kernel = numba.njit(error_model="numpy", nogil=nogil, fastmath=fastmath, _nrt=allocates)(function)
        if kernel is function:  # NUMBA_DISABLE_JIT is set
            return function
        with suppress(RuntimeError, OSError):  # no cache folder is writable
            kernel._cache = _ForgivingCache(function)
        for signature in signatures:
            kernel.compile(signature)
        if signatures:
            kernel.disable_compile()
        return cast(F, kernel)

    return decorate


def unchecked(kernel: F) -> F:
    """A kernel of one signature, without the search for the signature that fits each call.

    Numbers are still converted, but the caller answers for each array's type and dimensions.
    """
    signatures = getattr(kernel, "overloads", None)  # a plain function has none
    return kernel if signatures is None else cast(F, next(iter(signatures.values())).entry_point)
