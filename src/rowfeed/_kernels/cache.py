"""Keeps compiled kernels on disk, for many processes at once.

Numba's own cache knows only one source file of a function, and numbers its files in an index that
processes overwrite for each other. Here the folder is named after all the kernels' source, and each
file after its key: the function, its signature and the CPU. A file starts with a checksum of that
key and of its content, so one that is damaged or misplaced counts as missing.

A process locks a key while it compiles it, and the others wait for the result. The lock only saves
work: files appear whole, so nothing goes wrong without it.
"""

import functools
import hashlib
import os
import pickle
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

# A process that holds a lock for longer has probably been stopped.
_PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.05
_CHECKSUM_BYTES = 32
_X86_64_V3 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse3,+sse4.1,+sse4.2,+ssse3"

# The operating system and architecture, the CPU's name, and its features, as LLVM writes them.
Target = tuple[str, str, str]


def portable_features() -> list[str]:
    """The sets of CPU features that portable code is compiled for, the fastest first."""
    return [_X86_64_V3, ""] if llvmlite.binding.get_process_triple().startswith("x86_64") else [""]


@contextmanager
def ahead_of_time() -> Iterator[None]:
    """Fill the cache on purpose: portable code does not count as this CPU's, and a failure to save is raised."""
    KernelCache.ahead_of_time = True
    try:
        yield
    finally:
        KernelCache.ahead_of_time = False


class KernelCache:
    """Stands in for Numba's cache of one function. Numba calls `load_overload`, and `save_overload` after a miss."""

    ahead_of_time = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._until_saved = ExitStack()

    @property
    def cache_path(self) -> Path | None:
        return writable_folder()

    def compile_once(self, compile: Callable[..., Any], *signature: Any) -> Any:
        """Call Numba's `compile`, and then release the lock that a miss has taken."""
        with global_compiler_lock, self._until_saved:
            return compile(*signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's cache would first set up the whole compiler, which takes half a second and only compiling needs.
        found = self._load(signature, context)
        if found is None and (folder := writable_folder()):
            with suppress(Exception):
                name = self._file_name(signature, context.codegen().magic_tuple())
                self._until_saved.enter_context(_locked((folder / name).with_suffix(".lock")))
                found = self._load(signature, context)
        if found is None:
            _announce()
        return found

    def save_overload(self, signature: Any, result: Any) -> None:
        # A full disk, or a Numba whose results have changed, costs only the next run's time.
        with nullcontext() if self.ahead_of_time else suppress(Exception):
            # Dynamic globals are addresses, which mean nothing in another process.
            if (folder := writable_folder()) and not result.library.has_dynamic_globals:
                name = self._file_name(signature, result.codegen.magic_tuple())
                _write(folder / name, dumps(result._reduce()))

    def _load(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            for target in self._targets(context.codegen().magic_tuple()):
                name = self._file_name(signature, target)
                for folder in _folders()[0]:
                    if content := _read(folder / name):
                        return CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def _targets(self, own: Target) -> Iterator[Target]:
        yield own
        triple, _, features = own
        for needed in () if self.ahead_of_time else portable_features():
            if not needed or set(needed.split(",")) <= set(features.split(",")):
                yield triple, "generic", needed

    def _file_name(self, signature: Any, target: Target) -> str:
        argument_types = list(map(str, normalize_signature(signature)[0]))
        key = hashlib.sha256(repr((_identity(self._function), argument_types, target)).encode())
        readable = re.sub(r"\W", "_", self._function.__qualname__)[-60:]
        return f"{readable}-{key.hexdigest()[:32]}.nbc"


def _identity(value: Any) -> Any:
    """What tells a function from all others, with the values that it closes over, the same in every process."""
    value = getattr(value, "py_func", value)
    if not hasattr(value, "__code__"):
        return value
    cells = [_identity(cell.cell_contents) for cell in value.__closure__ or ()]
    return value.__module__, value.__qualname__, value.__code__.co_firstlineno, cells


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + content).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, content := stored[_CHECKSUM_BYTES:]):
            return content
    return None


def _write(path: Path, content: bytes) -> None:
    # Unlike a file from `tempfile`, this one can be read by the user that a container later runs as.
    partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(_checksum(path, content) + content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises where there are no locks, as on Windows and some network file systems."""
    import fcntl

    with path.open("ab") as file:
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                # Unlike flock's, this lock is not inherited by a forked child, which might outlive its parent.
                with suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def writable_folder() -> Path | None:
    """The folder that newly compiled kernels go to."""
    return _folders()[1]


@functools.cache
def _folders() -> tuple[list[Path], Path | None]:
    """The folders to read, and the last of them if it can be written. An image's own cache is often read-only."""
    config: Any = numba.config
    settings = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, config.BOUNDSCHECK, config.OPT
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    folders = []
    for root in _roots():
        folders.append(folder := root / f"rowfeed-kernels-{digest.hexdigest()[:16]}")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folders, folder
    return folders, None


def _roots() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen).absolute()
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


@functools.cache
def _announce() -> None:
    later = "later runs reuse them" if writable_folder() else "set NUMBA_CACHE_DIR to keep them"
    print(f"rowfeed: compiling kernels, which takes some seconds; {later}.", file=sys.stderr)
