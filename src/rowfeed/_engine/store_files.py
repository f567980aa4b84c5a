"""Stores in a local folder, which processes share and later runs use again.

A store's name is a digest of all that its bytes depend on, so other files or columns never find it. It is
built under a name of its builder's own, and renamed when it is whole and on the disk. Its lock only saves work:
some shared disks grant one lock to every host, and then each host builds the same bytes.

The core trusts the offsets in a store, so a damaged one must never be mapped. Reading all of it at each start
would be slow. The lock file therefore notes the times and the inode that the store had when its checksum
last held, and the checksum is worked out again only if those have changed.

docs/reference/formats.md describes the format.
"""

import errno
import fcntl
import hashlib
import json
import mmap
import os
import secrets
import socket
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rowfeed._core import ARENA_HEADER
from rowfeed._errors import printable, warn
from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.pages import Bytes, physical_memory

VERSION = 1
_MAGIC = b"rowfeed.store"
# The magic, the version, the digest, the file's size, and the CRC-32 of all that follows the header.
_HEADER = struct.Struct("<16sQ16sQQ8x")
_READ_BYTES = 1 << 20
_LOCK_POLL_SECONDS = 0.05
_ABANDONED_SECONDS = 24 * 3600

# Fills the memory that its argument gives, and returns the size of the store.
Build = Callable[[Callable[[int], Bytes]], int]


class StoreFile:
    """The store in `folder` for rows with this description. `check` is called often, and raises to end a wait."""

    def __init__(self, folder: Path, description: Any, check: Callable[[], None]) -> None:
        self._digest = hashlib.sha256(json.dumps([VERSION, description], sort_keys=True).encode()).digest()[:16]
        self._path, self._check = folder / f"rowfeed-{self._digest.hex()}.rows", check
        self._lock = self._path.with_suffix(".lock")

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def open(self, build: Build, expected_size: int) -> BinaryIO:
        """Return the whole and undamaged store, which is built first if need be."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if file := self._if_sound():
                return file
            with self._locked():
                return self._if_sound() or self._build(build)
        except OSError as error:
            if error.errno is None:  # from reading the source
                raise
            repair = "Give store= a local folder that can be written."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                repair = f"They take about {size_text(expected_size)}. Make room, or give store= another folder."
            folder = printable(str(self._path.parent))
            raise OSError(error.errno, f"The rows cannot be kept in {folder}: {error.strerror}. {repair}") from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system frees the lock if its holder dies. A wait inside `flock` could not be ended."""
        with self._lock.open("ab") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                self._check()
                time.sleep(_LOCK_POLL_SECONDS)
            try:
                yield
            finally:
                # Closing would not free it, if a child was forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _if_sound(self) -> BinaryIO | None:
        """Open the store, unless it is missing or damaged. This works in a folder that cannot be written."""
        with suppress(FileNotFoundError), ExitStack() as closing:
            file = closing.enter_context(self._path.open("rb"))
            if self._was_sound(file) or file.read(ARENA_HEADER) == self._header(file):
                self._note_sound(file)
                closing.pop_all()
                return file
        return None

    def _was_sound(self, file: BinaryIO) -> bool:
        with suppress(OSError), self._lock.open("rb") as lock:
            return lock.read(256) == _stamp(file)
        return False

    def _note_sound(self, file: BinaryIO) -> None:
        if not self._was_sound(file):
            with suppress(OSError):
                self._lock.write_bytes(_stamp(file))

    def _build(self, build: Build) -> BinaryIO:
        if self.exists():
            warn(f"{printable(str(self._path))} is damaged, so its rows are decoded again.")
            self._path.unlink(missing_ok=True)
        # The lock shows that this host's earlier builders are dead. Another host's may be at work.
        prefix = f"{self._path.stem}.{zlib.crc32(socket.gethostname().encode()):08x}"
        for abandoned in self._path.parent.glob(f"{prefix}.*.unfinished"):
            abandoned.unlink(missing_ok=True)
        unfinished = self._path.with_name(f"{prefix}.{secrets.token_hex(8)}.unfinished")
        try:
            with unfinished.open("x+b") as file:
                size = build(partial(_room, file))
                _grow(file, size)
                file.truncate(size)
                os.pwrite(file.fileno(), self._header(file), 0)
                os.fsync(file.fileno())
                # Another builder may have removed the name. The open file is still whole.
                with suppress(FileNotFoundError):
                    if not self.exists():  # NFS would take a replaced store away from its readers
                        unfinished.replace(self._path)
                        self._note_sound(file)
                self._remove_leftovers()
                return os.fdopen(os.dup(file.fileno()), "rb")
        finally:
            unfinished.unlink(missing_ok=True)

    def _remove_leftovers(self) -> None:
        """Remove what builders that were killed on other hosts have left."""
        for path in self._path.parent.glob(f"{self._path.stem}*.unfinished"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()

    def _header(self, file: BinaryIO) -> bytes:
        """Return the header that belongs to a file's contents."""
        checksum, size = 0, ARENA_HEADER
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


def _stamp(file: BinaryIO) -> bytes:
    status = os.fstat(file.fileno())
    return b"%d %d %d %d\n" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
