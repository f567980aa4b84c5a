"""A file whose bytes are held in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

from rowfeed._storage.files import ByteRange, Store, StoredFile


@dataclass(frozen=True)
class _HeldBytes:
    """The store of one file, which is also its handle. Nothing lists or writes it."""

    data: bytes
    is_local = True

    def open(self, file: StoredFile, expected: Sequence[ByteRange] = ()) -> Self:
        return self

    def read_into(self, buffer: memoryview, offset: int) -> int:
        data = self.data[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """There is nothing to release."""


def memory_file(name: str, data: bytes, version: str = "") -> StoredFile:
    return StoredFile(cast(Store, _HeldBytes(data)), name, len(data), version)
