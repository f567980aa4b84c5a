"""A stored file, as the file object that other libraries want."""

import io
from collections.abc import Sequence
from typing import Any

from rowfeed._storage.files import ByteRange, StoredFile


class FileObject(io.RawIOBase):
    def __init__(self, file: StoredFile, expected: Sequence[ByteRange] = ()) -> None:
        self._handle = None
        self._handle, self._size, self._at = file.store.open(file, expected), file.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        assert self._handle
        count = self._handle.read_into(memoryview(buffer).cast("B"), self._at)
        self._at += count
        return count

    def close(self) -> None:
        if self._handle and not self.closed:
            self._handle.close()
        super().close()
