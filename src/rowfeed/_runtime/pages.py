"""Takes memory from the system in a way that gives it back when it is freed."""

import mmap
import os
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.cgroups import memory_limit

Bytes = NDArray[np.uint8]

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def reserve(size: int) -> Bytes:
    """Return aligned bytes that cost nothing until they are written."""
    if size < 1 << 18 or not hasattr(mmap, "MAP_PRIVATE"):
        return _aligned(np.empty(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    try:
        mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"The system refuses a buffer of {size_text(size)}. Use smaller batches.") from None
    whole = np.frombuffer(mapping, np.uint8)
    if size >= _HUGE_PAGE:
        # Huge pages are faulted in far faster. One that reached beyond the buffer would waste memory.
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, -whole.ctypes.data % alignment, size - size % _HUGE_PAGE)
    return _aligned(whole, size, alignment)


def physical_memory() -> int:
    """Return the size of this machine's memory, or the container's limit if that is less."""
    size = 1 << 40  # where the system does not say
    with suppress(AttributeError, OSError, ValueError):
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(size, memory_limit() or size)


def _aligned(whole: Bytes, size: int, alignment: int) -> Bytes:
    start = -whole.ctypes.data % alignment
    return whole[start : start + size]
