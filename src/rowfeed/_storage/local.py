"""Files on this machine's file systems."""

import os
import stat
import threading
from collections.abc import Iterator, Sequence

from rowfeed._errors import DataError
from rowfeed._storage.files import ByteRange, StoredFile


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

    def _file(self, path: str, status: os.stat_result) -> StoredFile:
        return StoredFile(self, path, status.st_size, str(status.st_mtime_ns))


class LocalHandle:
    def __init__(self, path: str) -> None:
        self.fileno = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self.descriptor = self.fileno if hasattr(os, "preadv") else None
        self._seeking = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        done = 0
        while done < len(buffer) and (count := self._read_some(buffer[done:], offset + done)):
            done += count
        return done

    def close(self) -> None:
        if self.fileno >= 0:
            os.close(self.fileno)
        self.fileno = -1

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if self.descriptor is not None:
            return os.preadv(self.fileno, [buffer], offset)
        with self._seeking:
            os.lseek(self.fileno, offset, os.SEEK_SET)
            data = os.read(self.fileno, len(buffer))
        buffer[: len(data)] = data
        return len(data)
