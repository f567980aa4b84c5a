"""The store for every remote place. It adds retries and the cache to a client, and lets Ctrl-C end each wait."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar

from rowfeed._runtime.parallel import in_background, ordered_map, pause
from rowfeed._storage import obstore_calls
from rowfeed._storage.buckets import BucketClient
from rowfeed._storage.cache import Cache
from rowfeed._storage.client import Cause, Client, Failure, FileInfo
from rowfeed._storage.files import ByteRange, StoredFile
from rowfeed._storage.local import room_for
from rowfeed._storage.prefetch import RemoteHandle
from rowfeed._storage.retries import RetryPolicy

Result = TypeVar("Result")

# An attempt that brings this much before it fails is progress, and the deadline starts anew.
_PROGRESS_BYTES = 1 << 15


class RemoteStore:
    is_local = False

    def __init__(self, client: Client, retries: RetryPolicy, cache: Cache | None = None) -> None:
        self._own_client, self._retries, self._cache = client, retries, cache
        self._forked_clients: dict[int, Client] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self._own_client, self._retries, self._cache)

    def is_folder(self, path: str) -> bool:
        return bool(in_background(partial(self._ask, "list", path, lambda client: client.has_files(path))))

    def find(self, path: str) -> StoredFile | None:
        entry = in_background(partial(self._stat, path))
        return StoredFile(self, *entry) if entry else None

    def walk(self, folder: str) -> Iterator[StoredFile]:
        listed = in_background(partial(self._ask, "list", folder, lambda client: client.walk(folder))) or []
        looked_up = list(ordered_map(self._stat, [entry.path for entry in listed if entry.size < 0]))
        return (StoredFile(self, *entry) for entry in [*listed, *looked_up] if entry and entry.size >= 0)

    def open(self, file: StoredFile, expected: Sequence[ByteRange] = ()) -> RemoteHandle:
        return RemoteHandle(file, expected)

    def fetch(self, file: StoredFile, start: int, buffer: memoryview) -> None:
        """Fill the buffer from `start` on. Ctrl-C cannot interrupt this, so do not call it on the main thread."""
        entry = FileInfo(file.path, file.size, file.version)
        # Without a version, a stale copy could not be told from a good one.
        if not self._cache or not file.version:
            self._download(entry, start, buffer)
            return
        key = repr((self._own_client.identity, file.path, file.size, file.version))
        for low, high in self._cache.read(key, start, buffer):
            self._download(entry, low, buffer[low - start : high - start])
            self._cache.add(key, low, buffer[low - start : high - start])

    @contextmanager
    def write(self, path: str) -> Iterator[BinaryIO]:
        # Spooled to disk, the file can be sought in, and sent again if an upload fails.
        with room_for(f"{path} by way of {tempfile.gettempdir()}"), tempfile.TemporaryFile() as spool:
            with open(spool.fileno(), "wb", closefd=False) as lent:
                yield lent
            in_background(partial(self._upload, path, os.dup(spool.fileno())))

    def delete(self, path: str) -> None:
        in_background(partial(self._ask, "delete", path, lambda client: client.delete(path)))

    def make_folder(self, path: str) -> None:
        """Do nothing, since a remote folder comes into being with its first file."""

    def native_options(self) -> dict[str, str] | None:
        return in_background(self._own_client.native_options) if isinstance(self._own_client, BucketClient) else None

    @property
    def _client(self) -> Client:
        if not isinstance(self._own_client, BucketClient) or not obstore_calls.was_forked():
            return self._own_client
        if os.getpid() not in self._forked_clients:
            self._forked_clients[os.getpid()] = self._own_client.after_fork()
        return self._forked_clients[os.getpid()]

    def _stat(self, path: str) -> FileInfo | None:
        return self._ask("open", path, lambda client: client.stat(path))

    def _ask(self, action: str, path: str, request: Callable[[Client], Result]) -> Result | None:
        """Make a request with retries. Return its answer, or None if there is nothing at the path."""

        def attempt(failures: int) -> Result | None:
            try:
                return request(self._client)
            except Failure as failure:
                if failure.cause is not Cause.MISSING:
                    raise
                return None

        return self._retries.run(action, path, attempt)

    def _upload(self, path: str, descriptor: int) -> None:
        # The descriptor is this thread's own. Were an abandoned upload to lose it, it might send a part.
        with open(descriptor, "rb") as content:
            self._retries.run("write", path, lambda _: self._client.upload(path, content))

    def _download(self, entry: FileInfo, start: int, buffer: memoryview) -> None:
        done = 0

        def attempt(failures: int) -> None:
            """Read on from where the last attempt stopped."""
            nonlocal done
            before = done
            try:
                for chunk in self._client.read(entry, start + done, start + len(buffer), failures):
                    pause(0)
                    if done + len(chunk) > len(buffer):
                        done = before
                        raise Failure(Cause.TRANSIENT, "the answer was longer than the range that was asked for")
                    buffer[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if done < len(buffer):
                    raise Failure(Cause.TRANSIENT, "the answer was cut short")
            except Failure as failure:
                if failure.cause is not Cause.TRANSIENT or done - before < _PROGRESS_BYTES:
                    raise

        while done < len(buffer):
            self._retries.run("read", entry.path, attempt)
