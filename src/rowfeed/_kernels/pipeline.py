"""Numba's compiler, without the work that it would repeat.

Numba optimizes each function and makes machine code for it, and does both again in every caller,
up to the kernel. Here LLVM does both once, in the kernel.
Numba also works out the type of each `a + b` by trying every definition of `+`, several times over.
Here the answers are remembered. Its passes for arrays that are allocated are left out.
"""

import functools
import gc
import inspect
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import entrypoints, ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import AnnotateTypes, IRLegalization, NopythonRewrites
from numba.core.types.functions import BaseFunction
from numba.core.untyped_passes import InlineClosureLikes

_call_types: dict[Any, Any] = {}


class KernelCompiler(Compiler):  # type: ignore[misc]
    """Compiles one function with the shortcuts, or as Numba does if they fail."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Setting up a compiler loads Numba's extensions, so that waits until the shortcuts have failed.
        self._arguments, self._options = arguments, options

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        try:
            with _few_collections(), _shortcuts():
                return _ShortcutCompiler(*self._arguments, **self._options).compile_extra(function)
        except Exception:
            pass
        # A fault in the function itself is raised again here.
        super().__init__(*self._arguments, **self._options)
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
        # Numba asks LLVM for the size of each variable, by parsing a module.
        state.targetctx.get_abi_sizeof = functools.cache(state.targetctx.get_abi_sizeof)
        # These are for array expressions, for the ends of counted references, and for `inspect_types`.
        needless = {NopythonRewrites, IRLegalization, AnnotateTypes}
        if not any(map(inspect.iscode, state.func_id.code.co_consts)):
            needless.add(InlineClosureLikes)
        (manager,) = super().define_pipelines()
        manager.passes = [entry for entry in manager.passes if entry[0] not in needless]
        return [manager]


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Only turn variables into registers, since the kernel's passes include all the others that Numba runs here."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())


class _HelperLibrary(_Library):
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


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        # Numba's first round of passes only helps it to drop reference counts, and kernels have none.
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


@contextmanager
def _shortcuts() -> Iterator[None]:
    """Replace some of Numba's functions. Its lock is held meanwhile, so no other code is compiled with them."""
    resolve = BaseFunction.get_call_type

    def get_call_type(function: Any, context: Any, args: Any, named: Any) -> Any:
        call = function, context, tuple(args), tuple(dict(named).items())
        if call not in _call_types:
            _call_types[call] = resolve(function, context, args, named)
        return _call_types[call]

    replacements = [
        (BaseFunction, "get_call_type", get_call_type),
        (ir.Inst, "_rec_list_vars", staticmethod(_variables_in)),
        # This imports every package that extends Numba, and kernels use none.
        (entrypoints, "init_all", lambda: None),
    ]
    with ExitStack() as restore:
        for owner, name, replacement in replacements:
            restore.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, replacement)
        yield


def _variables_in(value: Any) -> list[Any]:
    """List the variables in an instruction's fields, as Numba does with a call for each field."""
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, ir.Var):
            found.append(item)
        elif isinstance(item, ir.Inst):
            found += item.list_vars()
        elif isinstance(item, (list, tuple, dict)):
            found += _variables_in(item)
    return found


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
