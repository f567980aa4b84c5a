"""Memory that is used again. Faulting in fresh pages is many times slower than copying to them."""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64


def reserve(size: int) -> Bytes:
    """Aligned bytes that cost nothing until they are written, and go back to the system when freed."""
    if size < 1 << 18 or not hasattr(mmap, "MAP_PRIVATE"):
        block, alignment = np.empty(size + _ALIGNMENT, np.uint8), _ALIGNMENT
    else:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _ALIGNMENT
        mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size >= _HUGE_PAGE:
            with suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


class Full(Exception):
    """An arena has no room left."""


class Arena:
    """One window's memory: threads claim parts of it, and all are freed at once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Kernels read whole words at the end.
        self.bytes = reserve(capacity + _ALIGNMENT)
        self.used = self.touched = self._elsewhere = 0
        self._lock = threading.Lock()

    @property
    def held(self) -> int:
        return self.touched + self._elsewhere

    def claim(self, size: int) -> int:
        """The offset of `size` bytes, on a cache line of their own."""
        with self._lock:
            start, stop = self.used, self.used + size + -size % _ALIGNMENT
            if stop + self._elsewhere > self.capacity:
                raise Full
            self.used, self.touched = stop, max(self.touched, stop)
            return start

    def count(self, size: int) -> None:
        """Charge bytes that the window holds outside the arena."""
        with self._lock:
            self._elsewhere += size
            if self.used + self._elsewhere > self.capacity:
                raise Full

    def reset(self) -> None:
        self.used = self._elsewhere = 0


class BufferPool:
    """Lends batch buffers, and takes one back when the last array or tensor that views it is gone.

    The most recently returned goes out first, since it is the likeliest to be in a cache.
    """

    def __init__(self, idle_limit: int, allocate: Callable[[int], Bytes] = reserve) -> None:
        self._idle_limit, self._allocate = idle_limit, allocate
        self._idle: dict[int, deque[Bytes]] = {}
        self._loans: dict[int, tuple[weakref.ref[Any], Bytes]] = {}

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self._idle.items()))

    def lend(self, size: int) -> Bytes:
        if size < 1 << 14 and self._allocate is reserve:
            return reserve(size)
        step = 1 << max(size.bit_length() - 2, 12)
        rounded = size + -size % step or step
        try:
            block = self._idle[rounded].pop()
        except (KeyError, IndexError):
            block = self._allocate(rounded)
        # NumPy points views at the array that wraps foreign memory, so all of them keep this alive.
        loan = np.frombuffer(block.data, np.uint8, size)
        watcher = weakref.ref(loan, self._take_back)
        self._loans[id(watcher)] = watcher, block
        return loan

    def close(self) -> None:
        self._loans.clear()
        self._idle.clear()

    def _take_back(self, watcher: weakref.ref[Any]) -> None:
        # This runs on any thread, at any allocation, so it takes no lock.
        loan = self._loans.pop(id(watcher), None)
        if loan and self.idle_bytes + len(loan[1]) <= self._idle_limit:
            self._idle.setdefault(len(loan[1]), deque()).append(loan[1])
