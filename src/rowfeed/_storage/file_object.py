"""A stored file, as the file object that other libraries want."""

import io
from collections.abc import Sequence
from typing import Any

from rowfeed._storage.files import ByteRange, Handle, StoredFile


class FileObject(io.RawIOBase):
    """A seekable view of a stored file, which is opened at the first read."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._at = file, 0
        self._expected: Sequence[ByteRange] = ()
        self._handle: Handle | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._file.size}
        self._at = origins[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._handle = self._handle or self._file.store.open(self._file, self._expected)
        count = self._handle.read_into(memoryview(buffer).cast("B"), self._at)
        self._at += count
        return count

    def rest(self, expected: Sequence[ByteRange] | None = None) -> None:
        """Give up the descriptor or the read-ahead until the next read, which may expect other ranges."""
        handle, self._handle = self._handle, None
        self._expected = self._expected if expected is None else expected
        if handle:
            handle.close()

    def close(self) -> None:
        self.rest()
        super().close()
