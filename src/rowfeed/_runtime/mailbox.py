"""Shared memory through which a pool and a worker exchange one message at a time.

The memory is a file with no name, so the system frees it with the last process that holds it,
however that ends. The reader copies each array out. That costs little beside the work that is worth
a process, and what a user keeps is then ordinary memory: nothing can overwrite it, and it holds no
descriptor.
"""

import io
import mmap
import os
import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rowfeed._core import BufferPool
from rowfeed._runtime.pages import Bytes

# What goes through a pipe to announce a message: its size in bytes, and its number of parts.
NOTICE = struct.Struct("qq")

# Smaller parts are copied with the GIL held, since getting it back can take longer than the copy.
_LARGE_PART = 1 << 18
# The pages of a larger message go back to the system once it is read.
_KEPT_BYTES = 256 << 20
_BYTE = np.dtype(np.uint8)


def nameless_file() -> int:
    # A memfd is not subject to the size of /dev/shm.
    with suppress(AttributeError, OSError):
        return os.memfd_create("rowfeed")
    with tempfile.TemporaryFile(prefix="rowfeed-") as file:
        return os.dup(file.fileno())


class Mailbox:
    """A message is a table of its parts' sizes, then the parts."""

    def __init__(self, descriptor: int, buffers: BufferPool) -> None:
        self.file, self._buffers = io.FileIO(descriptor, "r+"), buffers
        self._mapping: mmap.mmap | None = None

    def write(self, parts: Sequence[memoryview]) -> bytes:
        """Write a message, and return the notice for the reader."""
        table = memoryview(struct.pack(f"{len(parts)}q", *map(len, parts)))
        size = len(table) + sum(map(len, parts))
        mapping, start = self._mapped(size), 0
        for part in (table, *parts):
            if len(part) < _LARGE_PART:
                mapping[start : start + len(part)] = part
            else:
                np.frombuffer(mapping, _BYTE, len(part), start)[:] = np.frombuffer(part, _BYTE)
            start += len(part)
        return NOTICE.pack(size, len(parts))

    def read(self, notice: bytes) -> list[bytearray | Bytes]:
        size, count = NOTICE.unpack(notice)
        mapping, start = self._mapped(size), 8 * count
        parts: list[bytearray | Bytes] = []
        for length in struct.unpack_from(f"{count}q", mapping):
            if length < _LARGE_PART:
                parts.append(bytearray(memoryview(mapping)[start : start + length]))
            else:
                parts.append(np.frombuffer(self._buffers.lend(length), _BYTE))
                parts[-1][:] = np.frombuffer(mapping, _BYTE, length, start)
            start += length
        if size > _KEPT_BYTES:
            with suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_REMOVE)
        return parts

    def close(self) -> None:
        self._mapping = None
        self.file.close()

    def _mapped(self, size: int) -> mmap.mmap:
        if self._mapping is None or len(self._mapping) < size:
            # Pages cost nothing until they are written.
            self._mapping, capacity = None, max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
            if os.fstat(self.file.fileno()).st_size < capacity:
                self.file.truncate(capacity)
            self._mapping = mmap.mmap(self.file.fileno(), capacity)
        return self._mapping
