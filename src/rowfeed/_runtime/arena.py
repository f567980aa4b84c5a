"""A block of memory of which threads claim parts, from Python or from kernels, and which is freed all at once."""

from typing import Any

import numpy as np

from rowfeed._kernels.arena import HEADER_BYTES, claimer
from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.tables import Array, Full, address_of
from rowfeed._runtime.pages import Bytes, reserve


class Arena:
    def __init__(self, capacity: int, memory: Bytes | None = None) -> None:
        self.capacity = capacity
        self.bytes = reserve(HEADER_BYTES + capacity + SLACK) if memory is None else memory
        self.address = address_of(self.bytes)
        self._header = self.bytes[:16].view(np.int64)
        self._header[:], self._touched = (HEADER_BYTES, HEADER_BYTES + capacity), 0

    @classmethod
    def over(cls, memory: Bytes, used: int) -> "Arena":
        """Return an arena in given memory, of which the first `used` bytes are claimed."""
        arena = cls(len(memory) - HEADER_BYTES - SLACK, memory)
        arena._header[0] = used
        return arena

    @property
    def used(self) -> int:
        return min(self._header.item(0) - HEADER_BYTES, self.capacity)

    @property
    def held(self) -> int:
        """The bytes that have ever been claimed, which the system has therefore had to provide."""
        return max(self._touched, self.used)

    def claim(self, size: int) -> int:
        """Return the offset of `size` bytes that start a cache line, or raise `Full`."""
        start: int = claimer().ctypes(self.address, size, 0, 0)
        if not start:
            raise Full
        return start

    def array(self, offset: int, count: int, dtype: Any) -> Array:
        return np.frombuffer(self.bytes.data, dtype, count, offset)

    def new_array(self, count: int, dtype: Any) -> Array:
        return self.array(self.claim(count * np.dtype(dtype).itemsize), count, dtype)

    def reset(self) -> None:
        self._touched, self._header[0] = self.held, HEADER_BYTES
