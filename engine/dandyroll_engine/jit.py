"""numba, with the options that every hot loop shares and with signatures that mypy can see.

A gateway's first start waits for the compiler. Assigning an array to a slice costs it over a second, and each new
kind of `np.zeros` a fifth of one. The kernels that a gateway needs therefore use plain loops, and few kinds of array.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(function, nogil=True, **_OPTIONS))


def inlined(function: Function) -> Function:
    """Compile a function into its callers, whose loops cannot vectorise around a call."""
    return cast(Function, numba.njit(function, forceinline=True, **_OPTIONS))


def was_cached(function: Callable[..., Any]) -> bool:
    """Return whether every call of a compiled function so far found its machine code in numba's cache."""
    return not function.stats.cache_misses  # type: ignore[attr-defined]
