"""How kernels are compiled and cached.

Numba keys its cache by one source file's timestamp. Our kernels call each other across files and
differ with bounds checks on, so they are cached in a folder that is named after all of that.
"""

import functools
import gc
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.sigutils import normalize_signature
from numba.core.types.misc import unliteral

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime, arrays are not reference-counted, which halves the time to compile.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL."""
    return _entry(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """Like `kernel`, for work that is shorter than the wait to get the GIL back."""
    return _entry(function, nogil=False)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    compiled: Any = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    template = compiled.get_call_template
    # Numba would compile the function anew for each constant that is passed to it.
    compiled.get_call_template = lambda args, named: template(tuple(map(unliteral, args)), named)
    return cast(Function, compiled)


def routine(function: Callable[[int, int, int, int], int], name: str | None = None) -> Any:
    """Compile a C function of four integers, which kernels call through its `.address`.

    Each variant of a closure needs a `name`, after which Numba calls its code and cache files.
    """
    function.__qualname__ = name or function.__qualname__
    compiled: Any = CFunc(function, normalize_signature("i8(i8, i8, i8, i8)"), locals={}, options=dict(_OPTIONS))
    _cached(compiled, function).compile()
    return compiled


def _entry(function: Function, nogil: bool) -> Function:
    return cast(Function, _cached(numba.njit(nogil=nogil, no_cfunc_wrapper=True, **_OPTIONS)(function), function))


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    config: Any = numba.config
    if folder := _cache_folder():
        # Numba reads its setting once, as a function's cache is made.
        with global_compiler_lock:
            before, config.CACHE_DIR = config.CACHE_DIR, folder
            try:
                compiled._cache = _QuickCache(function)
            finally:
                config.CACHE_DIR = before
    return compiled


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads without first setting up Numba's whole compiler, which takes half a second and only compiling needs."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        return super().load_overload(signature, _NoRefresh(context))

    def _load_overload(self, signature: Any, context: Any) -> Any:
        return super()._load_overload(signature, context.actual)


class _NoRefresh:
    def __init__(self, context: Any) -> None:
        self.actual = context

    def refresh(self) -> None:
        pass


@functools.cache
def _cache_folder() -> str | None:
    config: Any = numba.config
    digest = hashlib.sha256(f"{numba.__version__} {config.BOUNDSCHECK}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for root in _cache_roots():
        folder = root / f"rowfeed-kernels-{digest.hexdigest()[:16]}"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return str(folder)
    return None


def _cache_roots() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield Path(__file__).parent / "__pycache__"
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if home.is_absolute():
        yield home / "rowfeed"
    if hasattr(os, "getuid"):
        with suppress(OSError):
            private = Path(tempfile.gettempdir(), f"rowfeed-{os.getuid()}")
            private.mkdir(mode=0o700, exist_ok=True)
            # The cache holds code, so nobody else may be able to write to it.
            status = private.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                yield private


class _CompileWatcher(event.Listener):  # type: ignore[misc]
    """Says why the first run is slow, and shortens it: Numba makes so many objects that full
    garbage collections would take a fifth of its time. It compiles on one thread at a time."""

    def __init__(self) -> None:
        self._announced = False
        self._thresholds: list[tuple[int, int, int]] = []

    def on_start(self, started: Any) -> None:
        if _is_ours(started):
            if not self._announced:
                later = "later runs reuse them" if _cache_folder() else "set NUMBA_CACHE_DIR to keep them"
                print(f"rowfeed: compiling kernels, which takes some seconds; {later}.", file=sys.stderr)
            self._announced = True
            self._thresholds.append(gc.get_threshold())
            gc.set_threshold(50_000, 10, 1000)

    def on_end(self, ended: Any) -> None:
        if _is_ours(ended):
            gc.set_threshold(*self._thresholds.pop())


def _is_ours(compilation: Any) -> bool:
    return str(compilation.data["dispatcher"].py_func.__module__).startswith("rowfeed.")


event.register("numba:compile", _CompileWatcher())
