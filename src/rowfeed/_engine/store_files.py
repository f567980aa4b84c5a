"""Stores in a local folder, which processes share and later runs use again.

A store's name is a digest of all that its bytes depend on, so other files or columns never find it. It is
built under another name, by whoever holds its lock, and renamed when it is whole and on the disk.

Kernels trust the offsets in a store, so a damaged one must never be mapped. Reading all of it at each start
would be slow. The lock file therefore notes the times and the inode that the store had when its checksum
last held, and the checksum is worked out again only if those have changed.

docs/reference/formats.md describes the format.
"""

import errno
import hashlib
import json
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rowfeed._errors import printable, warn
from rowfeed._kernels.arena import HEADER_BYTES
from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.pages import Bytes, physical_memory

VERSION = 1
_MAGIC = b"rowfeed.store"
# The magic, the version, the digest, the file's size, and the CRC-32 of all that follows the header.
_HEADER = struct.Struct("<16sQ16sQQ8x")
_READ_BYTES = 1 << 20
_LOCK_POLL_SECONDS = 0.05

# Fills the memory that its argument gives, and returns the size of the store.
Build = Callable[[Callable[[int], Bytes]], int]


class StoreFile:
    """The store in `folder` for rows with this description. `check` is called often, and raises to end a wait."""

    def __init__(self, folder: Path, description: Any, check: Callable[[], None]) -> None:
        self._digest = hashlib.sha256(json.dumps([VERSION, description], sort_keys=True).encode()).digest()[:16]
        self._path, self._check = folder / f"rowfeed-{self._digest.hex()}.rows", check

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def open(self, build: Build, expected_size: int) -> BinaryIO:
        """Return the whole and undamaged store, which is built first if need be."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._locked() as lock:
                if not (self.exists() and self._is_sound(lock)):
                    self._build(build)
                file = self._path.open("rb")
                lock.truncate(0)
                lock.write(_stamp(os.fstat(file.fileno())))
                return file
        except OSError as error:
            if error.errno is None:  # from reading the source
                raise
            repair = "Give store= a local folder that can be written."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                repair = f"They take about {size_text(expected_size)}. Make room, or give store= another folder."
            folder = printable(str(self._path.parent))
            raise OSError(error.errno, f"The rows cannot be kept in {folder}: {error.strerror}. {repair}") from error

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The system frees the lock if its holder dies. A wait inside `flock` could not be ended."""
        import fcntl

        with self._path.with_suffix(".lock").open("a+b", buffering=0) as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                self._check()
                time.sleep(_LOCK_POLL_SECONDS)
            try:
                yield lock
            finally:
                # Closing would not free it, if a child was forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _is_sound(self, lock: BinaryIO) -> bool:
        with self._path.open("rb") as file:
            lock.seek(0)
            if lock.read(256) == _stamp(os.fstat(file.fileno())) or file.read(HEADER_BYTES) == self._header(file):
                return True
        warn(f"{printable(str(self._path))} is damaged, so its rows are decoded again.")
        self._path.unlink()
        return False

    def _build(self, build: Build) -> None:
        unfinished = self._path.with_suffix(".unfinished")
        # That of a killed build may still be mapped by its children, so it is not written again.
        unfinished.unlink(missing_ok=True)
        try:
            with unfinished.open("x+b") as file:
                _grow(file, size := build(partial(_room, file)))
                file.truncate(size)
                os.pwrite(file.fileno(), self._header(file), 0)
                os.fsync(file.fileno())
            unfinished.replace(self._path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _header(self, file: BinaryIO) -> bytes:
        """Return the header that belongs to a file's contents."""
        checksum, size = 0, HEADER_BYTES
        while data := os.pread(file.fileno(), _READ_BYTES, size):
            checksum, size = zlib.crc32(data, checksum), size + len(data)
            self._check()
        return _HEADER.pack(_MAGIC, VERSION, self._digest, size, checksum)


def map_for_reading(file: BinaryIO) -> Bytes:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(mapping) > physical_memory() // 2:
        # What the system would read ahead is pushed out of the page cache before it is wanted.
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8)


def map_for_writing(file: BinaryIO) -> Bytes:
    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _room(file: BinaryIO, size: int) -> Bytes:
    _grow(file, size)
    return map_for_writing(file)


def _grow(file: BinaryIO, size: int) -> None:
    """Take the disk's blocks now. A write to mapped memory could report a full disk only by killing the process."""
    end = file.seek(0, os.SEEK_END)
    if size > end and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), end, size - end)
    else:
        for at in range(end, size, _READ_BYTES):
            file.write(bytes(min(_READ_BYTES, size - at)))
        file.flush()


def _stamp(status: os.stat_result) -> bytes:
    return b"%d %d %d %d\n" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
