"""Numba's compiler, without the work that it would repeat.

Numba optimizes each function and makes machine code for it, and does both again in every caller,
up to the kernel. Here a helper is only simplified, and LLVM does the rest once, in the kernel.
Numba also works out the type of each `a + b` by trying every definition of `+`, several times over.
Here the answers are remembered.
"""

import functools
import gc
import inspect
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites
from numba.core.types.functions import BaseFunction
from numba.core.untyped_passes import InlineClosureLikes

_call_types: dict[Any, Any] = {}


class KernelCompiler(Compiler):  # type: ignore[misc]
    """Compiles one function with the shortcuts, or as Numba does if they fail."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._with_shortcuts = functools.partial(_ShortcutCompiler, *arguments, **options)

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        try:
            with _few_collections(), _remembered_call_types():
                return self._with_shortcuts().compile_extra(function)
        except Exception:
            pass
        # A fault in the function itself is raised again here.
        result = super().compile_extra(function)
        _report_slow_compiling()
        return result


class _ShortcutCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        # Numba tells symbols apart by counters, which other processes that fill the cache repeat for other code.
        state.func_id.unique_id = secrets.randbits(63)
        is_helper = state.flags.no_cpython_wrapper and state.flags.no_cfunc_wrapper
        library = _HelperLibrary if is_helper else _KernelLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        # The first is for array expressions, which allocate, and the second for inner functions.
        needless = {NopythonRewrites}
        if not any(map(inspect.iscode, state.func_id.code.co_consts)):
            needless.add(InlineClosureLikes)
        (manager,) = super().define_pipelines()
        manager.passes = [entry for entry in manager.passes if entry[0] not in needless]
        return [manager]


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Holds a function's LLVM code for its callers to link. It has no machine code, and so no addresses."""

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        # Numba's first round of passes only helps it to drop reference counts, and kernels have none.
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


@contextmanager
def _remembered_call_types() -> Iterator[None]:
    """Numba's lock is held meanwhile, so no other code is compiled with the replaced method."""
    functions: Any = BaseFunction
    resolve = functions.get_call_type

    def get_call_type(function: Any, context: Any, args: Any, named: Any) -> Any:
        call = function, context, tuple(args), tuple(dict(named).items())
        if call not in _call_types:
            _call_types[call] = resolve(function, context, args, named)
        return _call_types[call]

    functions.get_call_type = get_call_type
    try:
        yield
    finally:
        functions.get_call_type = resolve


@contextmanager
def _few_collections() -> Iterator[None]:
    """Numba makes so many objects that full garbage collections would take a fifth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@functools.cache
def _report_slow_compiling() -> None:
    print(f"rowfeed: Numba {numba.__version__} does not allow rowfeed's shortcuts in compiling.", file=sys.stderr)
