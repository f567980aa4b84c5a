"""Buffers that are used again, since faulting in fresh pages is many times slower than copying to them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowfeed._runtime.pages import Bytes, reserve


class BufferPool:
    """Lends batch buffers, and takes one back when the last array or tensor that views it is gone."""

    def __init__(self, idle_limit: int, allocate: Callable[[int], Bytes] = reserve) -> None:
        self._idle_limit, self._allocate = idle_limit, allocate
        # Blocks with their addresses, by size. Sizes are powers of two, and untouched pages are free.
        self._idle: dict[int, list[tuple[memoryview, int]]] = {}
        self._loans: dict[int, tuple[weakref.ref[Any], tuple[memoryview, int]]] = {}

    @property
    def idle_bytes(self) -> int:
        return sum([size * len(blocks) for size, blocks in self._idle.copy().items()])

    def lend(self, size: int, dtype: np.dtype[Any]) -> tuple[NDArray[Any], int]:
        """Return a flat array of `size` bytes, and its address."""
        rounded = 1 << max((size - 1).bit_length(), 6)
        try:
            block = self._idle[rounded].pop()
        except (KeyError, IndexError):
            fresh = self._allocate(rounded)
            block = fresh.data, fresh.ctypes.data
        # NumPy points views at the array that wraps foreign memory, so all of them keep this alive.
        loan = np.frombuffer(block[0], dtype, size // dtype.itemsize)
        watcher = weakref.ref(loan, self._take_back)
        self._loans[id(watcher)] = watcher, block
        return loan, block[1]

    def close(self) -> None:
        self._idle_limit = 0
        self._loans.clear()
        self._idle.clear()

    def _take_back(self, watcher: weakref.ref[Any]) -> None:
        # This runs on any thread, at any allocation, so it takes no lock.
        loan = self._loans.pop(id(watcher), None)
        if not loan or (size := len(loan[1][0])) > self._idle_limit:
            return
        self._idle.setdefault(size, []).append(loan[1])
        while self.idle_bytes > self._idle_limit:
            # Other sizes go first, or those of batches long past would fill the pool for good.
            others = [blocks for other, blocks in self._idle.copy().items() if blocks and other != size]
            with suppress(IndexError, KeyError):
                (others[0] if others else self._idle[size]).pop(0)
