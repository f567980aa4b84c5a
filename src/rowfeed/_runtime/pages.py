"""Takes memory from the system, and keeps some between passes: a virtual machine faults in fresh pages slowly."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20

# As many as a lane has windows. Finalizers add to it on any thread, at any allocation, so it has no lock.
_spares: deque[mmap.mmap] = deque(maxlen=2)


def reserve(size: int) -> Bytes:
    """Aligned bytes that cost nothing until they are written, and go back to the system when freed."""
    if size < 1 << 18 or not hasattr(mmap, "MAP_PRIVATE"):
        return _aligned(np.empty(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(mapping, np.uint8), size, alignment)


def reuse(size: int) -> Bytes:
    """Like `reserve`, but on spare pages if they suit. Those that do not are freed, so that they add to no peak."""
    with suppress(IndexError, OSError):
        while True:
            mapping = _spares.popleft()
            if _HUGE_PAGE <= size <= len(mapping) - _HUGE_PAGE:
                if (surplus := size + _HUGE_PAGE + -size % mmap.PAGESIZE) < len(mapping):
                    mapping.madvise(mmap.MADV_DONTNEED, surplus)
                return _aligned(np.frombuffer(mapping, np.uint8), size, _HUGE_PAGE)
    return reserve(size)


def spare(block: Bytes) -> None:
    """Keep the pages of a block from `reuse`, once the last view of it is gone."""
    if len(block) >= _HUGE_PAGE and isinstance(whole := block.base, np.ndarray) and isinstance(whole.base, memoryview):
        weakref.finalize(whole, _keep, whole.base.obj).atexit = False


def _keep(mapping: mmap.mmap) -> None:
    # Only where the system can take the pages back whenever it needs them.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_FREE)
        _spares.append(mapping)


def _aligned(whole: Bytes, size: int, alignment: int) -> Bytes:
    start = -whole.ctypes.data % alignment
    return whole[start : start + size]
