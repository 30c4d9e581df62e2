"""numba, with the options that every hot loop shares and with signatures that mypy can see."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


def inlined(function: Function) -> Function:
    """Compiled into its callers, whose loops cannot vectorise around a call."""
    return cast(Function, numba.njit(function, cache=True, forceinline=True, error_model="numpy"))
