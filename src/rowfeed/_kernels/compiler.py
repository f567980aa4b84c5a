"""The decorators that turn Python functions into compiled code.

They use Numba's private classes to compile sooner (`pipeline.py`) and to cache safely (`cache.py`).
If those classes have changed, they use Numba's public decorators, which compile in every run.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_ROUTINE_SIGNATURE = "i8(i8, i8, i8, i8)"
# Why functions were compiled with Numba's public decorators, if any were.
fallback_reasons: list[str] = []


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL."""
    return cast(Function, _compiled(function, "kernel", numba.njit, nogil=True))


def brief_kernel(function: Function) -> Function:
    """Compile a function that Python calls, and that takes less time than the wait to get the GIL back."""
    return cast(Function, _compiled(function, "kernel", numba.njit))


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, _compiled(function, "helper", numba.njit))


def routine(function: Callable[[int, int, int, int], int], name: str | None = None) -> Any:
    """Compile a C function of four integers, which kernels call through its `.address`.

    Each variant of a closure needs a `name`, after which its code and its cache file are called.
    """
    function.__qualname__ = name or function.__qualname__
    return _compiled(function, "routine", functools.partial(numba.cfunc, _ROUTINE_SIGNATURE))


def _compiled(function: Callable[..., Any], kind: str, plain: Callable[..., Any], **options: Any) -> Any:
    options["error_model"] = "numpy"
    try:
        return _tuned(function, kind, options)
    except Exception as error:
        # A fault in the function itself is raised again here.
        compiled = plain(**options)(function)
        _report_fallback(f"{type(error).__name__}: {error}")
        return compiled


def _tuned(function: Callable[..., Any], kind: str, options: dict[str, Any]) -> Any:
    from numba.core.ccallback import CFunc
    from numba.core.cpu import CPUTargetOptions
    from numba.core.sigutils import normalize_signature
    from numba.core.types.misc import unliteral

    from rowfeed._kernels.cache import KernelCache
    from rowfeed._kernels.pipeline import KernelCompiler

    # Without Numba's runtime, arrays are not reference-counted, which halves the time to compile.
    options = options | {"_nrt": False}
    if kind != "routine":
        options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": kind == "helper"}
    # Numba would refuse an option only at the first call.
    for option in options:
        getattr(CPUTargetOptions, option)

    compiled: Any
    if kind == "routine":
        compiled = CFunc(function, normalize_signature(_ROUTINE_SIGNATURE), {}, options, KernelCompiler)
        compiled._cache = cache = KernelCache(function)
        cache.compile_once(compiled.compile)
        return compiled
    compiled = numba.njit(pipeline_class=KernelCompiler, **options)(function)
    if kind == "kernel":
        compiled._cache = cache = KernelCache(function)
        compiled.compile = functools.partial(cache.compile_once, compiled.compile)
        # Even to load from the cache, Numba would import every package that extends it.
        compiled._compilation_chain_init_hook = lambda: None
    else:
        template = compiled.get_call_template
        # Numba would compile the function anew for each constant that is passed to it.
        compiled.get_call_template = lambda args, named: template(tuple(map(unliteral, args)), named)
    return compiled


def _report_fallback(reason: str) -> None:
    fallback_reasons.append(reason)
    if len(fallback_reasons) == 1:
        print(
            f"rowfeed: compiling kernels in every run, since Numba {numba.__version__} has changed classes that "
            f"rowfeed uses ({reason}). `pip check` names the versions that are tested.",
            file=sys.stderr,
        )
