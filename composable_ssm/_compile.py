"""Numba compilation decorators, with shared options and disk caching."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

from ._jit.cache import KernelCache, hash_sources
from ._jit.pipeline import KernelCompiler, UnrollingKernelCompiler

# Numba specializes on literal arguments, recompiling the kernel; NumPy scalars avoid that.
TRUE: Any = np.True_
FALSE: Any = np.False_
ZERO: Any = np.intp(0)

# No "nnan" or "ninf": NaN marks a missing observation.
_OPTIONS: dict[str, Any] = {
    "pipeline_class": KernelCompiler,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
    "no_cfunc_wrapper": True,
    # Callers allocate, which spares the loops all reference counting.
    "_nrt": False,
}
_CALLEE_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


def kernel[Function: Callable[..., Any]](
    function: Function, signature: Any = None, **options: Any
) -> Function:
    """Compile a function that Python calls, and cache it on disk."""
    # Numba invalidates its cache only on changes to the kernel's own file, so hash the whole
    # directory.
    function.__qualname__ += f"_{hash_sources(Path(function.__code__.co_filename).parent):x}"
    compiled = numba.njit(**(_OPTIONS | options))(function)
    with suppress(RuntimeError):  # no writable cache directory: compile in each process
        compiled._cache = KernelCache(function)
    if signature is not None:
        compiled.compile(signature)
        compiled.disable_compile()
    return cast(Function, compiled)


def unrolled_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `kernel` with unrolling, for long loops and loops of constant length."""
    return kernel(function, pipeline_class=UnrollingKernelCompiler)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a short function that is callable from Python and inlined into kernels."""
    return kernel(function, forceinline=True)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, and inline it at every call."""
    return cast(Function, numba.njit(forceinline=True, **_CALLEE_OPTIONS)(function))


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a long function that only kernels call. LLVM decides whether to inline it."""
    return cast(Function, numba.njit(**_CALLEE_OPTIONS)(function))
