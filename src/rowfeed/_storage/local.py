"""Files on this machine's file systems."""

import errno
import os
import re
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from rowfeed._errors import DataError, printable
from rowfeed._storage.files import ByteRange, StoredFile

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNFINISHED = re.compile(r"(^|/)\.[^/]*\.[0-9a-f]{16}\.rowfeed\.tmp$")


@dataclass(frozen=True)
class LocalStore:
    is_local = True

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def find(self, path: str) -> StoredFile | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return self._file(path, status) if stat.S_ISREG(status.st_mode) else None

    def walk(self, folder: str) -> Iterator[StoredFile]:
        # Links are followed, as the Hugging Face cache needs, but not in circles.
        to_visit = [(folder, frozenset[str]())]
        while to_visit:
            path, ancestors = to_visit.pop()
            if (real := os.path.realpath(path)) in ancestors:
                continue
            with os.scandir(path) as entries:
                for entry in entries:
                    inner = f"{path.rstrip('/')}/{entry.name}"
                    if entry.is_dir():
                        to_visit.append((inner, ancestors | {real}))
                    elif found := self.find(inner):
                        yield found
                    elif entry.is_symlink() and not os.path.exists(inner):
                        # A broken link is listed, so that it is not left out in silence.
                        yield StoredFile(self, inner, 0, "")

    def open(self, file: StoredFile, expected: Sequence[ByteRange] = ()) -> "LocalHandle":
        handle = LocalHandle(file.path)
        if self._file(file.path, os.fstat(handle.fileno)) != file:
            handle.close()
            raise DataError(f"{file} has changed since the dataset was opened. Open the dataset again.")
        return handle

    @contextmanager
    def write(self, path: str) -> Iterator[BinaryIO]:
        folder = os.path.dirname(path)
        with room_for(path):
            self.make_folder(folder)
            with replacing(path, durable=True) as file:
                yield file
            _sync_folder(folder)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)
            _sync_folder(os.path.dirname(path))

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            os.makedirs(path, exist_ok=True)
            _sync_folder(os.path.dirname(path))

    def native_options(self) -> dict[str, str]:
        return {}

    def _file(self, path: str, status: os.stat_result) -> StoredFile:
        return StoredFile(self, path, status.st_size, str(status.st_mtime_ns), status.st_mtime)


class LocalHandle:
    def __init__(self, path: str) -> None:
        self.fileno = os.open(path, os.O_RDONLY)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = 0
        while done < len(buffer) and (count := os.preadv(self.fileno, [buffer[done:]], offset + done)):
            done += count
        return done

    def close(self) -> None:
        if self.fileno >= 0:
            os.close(self.fileno)
        self.fileno = -1


@contextmanager
def replacing(path: str, durable: bool) -> Iterator[BinaryIO]:
    """Open a hidden file beside `path`, which takes its name if the block ends without an error."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, unfinished_name(name))
    try:
        with open(temporary, "xb") as file:
            # The caller gets a file of its own, since some writers close what they are given.
            with open(file.fileno(), "wb", closefd=False) as lent:
                yield lent
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def unfinished_name(name: str) -> str:
    return f".{name[:40]}.{secrets.token_hex(8)}.rowfeed.tmp"


def is_unfinished(path: str) -> bool:
    """Return whether this is the temporary file of a writer that is still at work, or was killed."""
    return bool(_UNFINISHED.search(path))


@contextmanager
def room_for(path: str) -> Iterator[None]:
    """Name the file and the repair when a disk is full: the system's error has neither."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        problem = f"Cannot write {printable(path)}: {os.strerror(error.errno)}. Make room, and run it again."
        raise OSError(error.errno, problem) from None


def _sync_folder(path: str) -> None:
    """Make a change of names outlast a power cut. Some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
