"""The decorators that compile functions with numba."""

from collections.abc import Callable
from typing import Any, cast

import numba

from ksvd_denoise.kernels.cache import KernelCache, is_cacheable

# Kernels never allocate, so they need no reference counting (`_nrt`), which would cost two atomic
# operations for every array view.
_JIT_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and must not allocate.

    The machine code is cached on disk if `function` is defined in `cache.KERNEL_PACKAGES`.
    """
    dispatcher = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    # numba has no public way to key its cache on callees. If a later version ignores `_cache`,
    # kernels are compiled in every process, which is slow but correct.
    if is_cacheable(function):
        dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It is inlined into each caller."""
    dispatcher = numba.njit(no_cpython_wrapper=True, forceinline=True, **_JIT_OPTIONS)(function)
    return cast(Function, dispatcher)


def overload_subroutine(stub: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `stub` a subroutine with several implementations.

    The decorated function receives the numba types of the arguments, and returns the Python
    function to compile for them.
    """
    options = {**_JIT_OPTIONS, "forceinline": True}
    return cast(Callable[..., Any], numba.extending.overload(stub, options, strict=False))
