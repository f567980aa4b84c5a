"""Keeps fetched ranges on disk, under a size cap, for all processes of a machine.

    <folder>/rowfeed-cache-1/<hash of the object and its version>/<start>-<stop>-<CRC-32>.range
    <folder>/rowfeed-cache-1/usage

A range appears by renaming and is checked against its name, so readers need no lock. Writers take
turns by locking `usage`, which holds the bytes in use. That number is raised before a file is
written, so a crash can only overstate it, and it is counted anew whenever it reaches the cap.
"""

import fcntl
import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from rowfeed._errors import printable, warn
from rowfeed._runtime.arguments import byte_size
from rowfeed._storage.files import ByteRange
from rowfeed._storage.local import is_unfinished, replacing

_LAYOUT = "rowfeed-cache-1"
_DEFAULT_SIZE = "10GiB"
_OBJECT = re.compile(r"[0-9a-f]{32}")
_RANGE = re.compile(r"([0-9]+)-([0-9]+)-([0-9a-f]{8})\.range")
_BLOCK = 4096
# Counting is slow, so each time room is made for many ranges.
_KEPT_SHARE = 0.85


@dataclass
class Cache:
    folder: str
    size: int
    has_warned: bool = False

    @classmethod
    def of(cls, argument: Any) -> "Cache | None":
        """Open the cache that a `cache=` argument names, which is a folder, or a folder and a size."""
        if argument is None or argument is False:
            return None
        is_pair = isinstance(argument, tuple | list) and len(argument) == 2
        folder, size = argument if is_pair else (argument, _DEFAULT_SIZE)
        if not isinstance(folder, str | os.PathLike) or not os.fsdecode(folder) or "://" in os.fsdecode(folder):
            raise TypeError("cache must be a local folder, or a folder and a size such as ('/scratch/cache', '50GiB').")
        cache = cls(os.path.join(os.path.abspath(os.path.expanduser(folder)), _LAYOUT), byte_size("cache's size", size))
        os.makedirs(cache.folder, exist_ok=True)
        return cache

    def read(self, key: str, start: int, buffer: memoryview) -> list[ByteRange]:
        """Fill the buffer with what is kept from `start` on, and return the ranges that are still missing."""
        folder, missing, at, stop = self._folder_of(key), list[ByteRange](), start, start + len(buffer)
        for low, high, checksum, name in sorted(_ranges_in(folder)):
            if max(low, at) < min(high, stop) and (data := _load(os.path.join(folder, name), high - low, checksum)):
                missing += [(at, low)] if at < low else []
                first, at = max(low, at), min(high, stop)
                buffer[first - start : at - start] = memoryview(data)[first - low : at - low]
        return [*missing, (at, stop)] if at < stop else missing

    def add(self, key: str, start: int, data: memoryview) -> None:
        """Keep a range if there is room. Reading goes on without the cache if there is none."""
        folder, cost = self._folder_of(key), _cost(len(data))
        path = os.path.join(folder, f"{start}-{start + len(data)}-{zlib.crc32(data):08x}.range")
        if cost > self.size:
            return
        try:
            with self._usage() as usage:
                if os.path.exists(path):
                    return
                stored = os.pread(usage, 20, 0)
                used = int(stored) if stored.isdigit() else self._make_room(self.size)
                if used + cost > self.size:
                    used = self._make_room(int(self.size * _KEPT_SHARE) - cost)
                os.pwrite(usage, b"%020d" % (used + cost), 0)
                os.makedirs(folder, exist_ok=True)
                with replacing(path, durable=False) as file:
                    file.write(data)
        except OSError as error:
            if not self.has_warned:
                self.has_warned = True
                warn(f"Nothing can be added to the cache in {printable(self.folder)}: {error.strerror}.")

    def _folder_of(self, key: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(key.encode()).hexdigest()[:32])

    @contextmanager
    def _usage(self) -> Iterator[int]:
        os.makedirs(self.folder, exist_ok=True)
        descriptor = os.open(os.path.join(self.folder, "usage"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            # Closing alone would leave the lock with a child that was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _make_room(self, most: int) -> int:
        """Delete the ranges that were used longest ago until `most` bytes are left, and return what is left."""
        kept = []
        for entry in self._own_files():
            with suppress(FileNotFoundError):
                status = entry.stat()
                if is_unfinished(entry.name):
                    os.unlink(entry.path)  # its writer held the lock, so it is dead
                else:
                    kept.append((status.st_mtime_ns, entry.path, _cost(status.st_size)))
        used = sum(cost for _, _, cost in kept)
        for _, path, cost in sorted(kept):
            if used <= most:
                break
            used -= cost
            with suppress(FileNotFoundError):
                os.unlink(path)
            with suppress(OSError):
                os.rmdir(os.path.dirname(path))
        return used

    def _own_files(self) -> Iterator[os.DirEntry[str]]:
        """Yield the files that this module has named. Links are not followed."""
        for folder in list(os.scandir(self.folder)):
            if _OBJECT.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                for entry in list(os.scandir(folder.path)):
                    if entry.is_file(follow_symlinks=False) and (
                        _RANGE.fullmatch(entry.name) or is_unfinished(entry.name)
                    ):
                        yield entry


def _cost(size: int) -> int:
    """Return the bytes that a file takes on disk: its own blocks, and one for its folder."""
    return size + -size % _BLOCK + _BLOCK


def _ranges_in(folder: str) -> Iterator[tuple[int, int, int, str]]:
    with suppress(OSError):
        for name in os.listdir(folder):
            if match := _RANGE.fullmatch(name):
                yield int(match[1]), int(match[2]), int(match[3], 16), name


def _load(path: str, size: int, checksum: int) -> bytes | None:
    """Return a range's bytes, or None if it was evicted meanwhile or is damaged."""
    try:
        with open(path, "rb") as file:
            data = file.read(size + 1)
    except OSError:
        return None
    is_whole = len(data) == size and zlib.crc32(data) == checksum
    with suppress(OSError):
        if is_whole:
            os.utime(path)
        else:
            os.unlink(path)
    return data if is_whole else None
