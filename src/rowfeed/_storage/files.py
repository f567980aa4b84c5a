"""The interface through which the rest of rowfeed reaches files, wherever they are stored."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import BinaryIO, Protocol

from rowfeed._storage.client import shown

ByteRange = tuple[int, int]


class Handle(Protocol):
    """An open file. Any thread may read from it."""

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer`, or as much of it as the file has left, and return the count."""

    def close(self) -> None: ...


class Store(Protocol):
    """A place that holds files, such as the local disks, a bucket or a web server."""

    # Reads cost no round trip, so nothing is gained by making many at once.
    is_local: bool

    def is_folder(self, path: str) -> bool: ...

    def find(self, path: str) -> "StoredFile | None":
        """Return the file at exactly this path, or None if there is none."""

    def walk(self, folder: str) -> Iterator["StoredFile"]:
        """Yield every file at any depth, in any order."""

    def open(self, file: "StoredFile", expected: Sequence[ByteRange] = ()) -> Handle:
        """Open a file, which must not have changed. The `expected` ranges will soon be read."""

    def write(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Open a new, seekable file. When the block ends without an error, it replaces `path` whole and
        durably, also if others write there at the same time. Missing folders are made."""

    def delete(self, path: str) -> None:
        """Remove a file, if it is there."""

    def make_folder(self, path: str) -> None:
        """Make a folder and those above it, if the store has folders and they are missing."""

    def native_options(self) -> dict[str, str] | None:
        """Return the options with which a library built on Rust's object_store reaches this place, if it can."""


@dataclass(frozen=True)
class StoredFile:
    """One version of a file in a store."""

    store: Store
    path: str  # with "/" between its parts, and no credentials
    size: int
    version: str  # changes when the content does
    modified: float = field(default=0.0, compare=False)  # in seconds, or 0 if the store does not say

    def __str__(self) -> str:
        return shown(self.path)

    def __repr__(self) -> str:
        return f"StoredFile({self})"


def read_bytes(handle: Handle, offset: int, size: int) -> bytearray:
    buffer = bytearray(size)
    count = handle.read_into(memoryview(buffer), offset)
    return buffer if count == size else buffer[:count]


def read_file(file: StoredFile) -> bytes:
    with closing(file.store.open(file)) as handle:
        return bytes(read_bytes(handle, 0, file.size))
