"""Clients for any fsspec or PyArrow filesystem.

These clients have no deadlines of their own and do not say which version they read. So each read
runs under a timeout, and the file's version is looked up again after it.
"""

import posixpath
import secrets
import shutil
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any, BinaryIO, TypeVar

from rowfeed._runtime.parallel import FOREVER, Cancelled, in_background
from rowfeed._storage.client import Cause, Failure, FileInfo, secrets_in, without_secrets
from rowfeed._storage.headers import seconds_to_wait
from rowfeed._storage.local import NO_ROOM, unfinished_name

Result = TypeVar("Result")

_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "sha",
    "blob_id",
    "CRC",
    "mtime",
    "LastModified",
    "Last-Modified",
    "created",
)
# These read all files through one connection or file object.
_ONE_AT_A_TIME = {"tar", "zip", "libarchive", "ftp", "sftp", "ssh"}
_serial_lock = threading.Lock()
_MISTAKES = (TypeError, ValueError, AttributeError, NotImplementedError, ImportError, IsADirectoryError)


class _FilesystemClient(ABC):
    """Takes the filesystem's own paths, with `prefix` before each."""

    def __init__(self, filesystem: Any, timeout: float, prefix: str = "") -> None:
        self._filesystem, self._timeout, self._prefix = filesystem, timeout, prefix
        self._is_serial, self._secrets = False, list[str]()

    def stat(self, path: str) -> FileInfo | None:
        found = self._attempt(lambda: self._stat(self._inner(path)), 2 * self._timeout)
        return FileInfo(path, *found) if found else None

    def has_files(self, folder: str) -> bool:
        return self._attempt(lambda: self._is_folder(self._inner(folder)), FOREVER)

    def walk(self, folder: str) -> list[FileInfo]:
        """List the files without sizes or versions, which a listing may give in another form than `stat` does."""
        return [
            FileInfo(self._prefix + path, -1, "")
            for path in self._attempt(lambda: self._walk(self._inner(folder)), FOREVER)
        ]

    def read(self, entry: FileInfo, start: int, stop: int, failures: int) -> Iterator[Any]:
        path = self._inner(entry.path)

        def read_and_check() -> Any:
            try:
                return self._read(path, start, stop)
            finally:
                # A read that failed may have done so because the file has changed.
                if (now := self._stat(path)) != (entry.size, entry.version):
                    raise Failure(Cause.CHANGED if now else Cause.MISSING)

        # Progress cannot be seen, so a slow link gets more time at each attempt.
        yield self._attempt(read_and_check, self._timeout * min(2**failures, 8))

    def upload(self, path: str, content: BinaryIO) -> None:
        def write_and_rename() -> None:
            final = self._inner(path)
            folder, name = posixpath.split(final)
            temporary = posixpath.join(folder, unfinished_name(name))
            try:
                with self._create(temporary) as file:
                    shutil.copyfileobj(content, file, 1 << 20)
                self._move(temporary, final)
            except BaseException:
                with suppress(OSError):
                    self._delete(temporary)
                raise

        content.seek(0)
        self._attempt(write_and_rename, FOREVER)

    def delete(self, path: str) -> None:
        self._attempt(lambda: self._delete(self._inner(path)), 2 * self._timeout)

    def _inner(self, path: str) -> str:
        return path.removeprefix(self._prefix)

    def _attempt(self, call: Callable[[], Result], timeout: float) -> Result:
        try:
            with _serial_lock if self._is_serial else nullcontext():
                return in_background(call, FOREVER if self._is_serial else timeout)
        except (Failure, Cancelled):
            raise
        except Exception as error:
            raise failure_of(error, self._secrets) from None

    @abstractmethod
    def _stat(self, path: str) -> tuple[int, str] | None:
        """Return the size and version of a file, or None if there is none."""

    @abstractmethod
    def _is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def _walk(self, folder: str) -> list[str]: ...

    @abstractmethod
    def _read(self, path: str, start: int, stop: int) -> Any: ...

    @abstractmethod
    def _create(self, path: str) -> Any: ...

    @abstractmethod
    def _move(self, source: str, target: str) -> None: ...

    @abstractmethod
    def _delete(self, path: str) -> None: ...


class FsspecClient(_FilesystemClient):
    def __init__(self, filesystem: Any, timeout: float) -> None:
        super().__init__(filesystem, timeout)
        protocol = filesystem.protocol
        self._is_serial = bool(_ONE_AT_A_TIME.intersection([protocol] if isinstance(protocol, str) else protocol))
        self._secrets = secrets_in(filesystem.storage_options)

    @property
    def identity(self) -> str:
        given = [*self._filesystem.storage_args, *self._filesystem.storage_options.values()]
        return str([self._filesystem.protocol, *(value for value in given if isinstance(value, str | int | dict))])

    def _stat(self, path: str) -> tuple[int, str] | None:
        self._filesystem.invalidate_cache(path)
        try:
            info = self._filesystem.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            # The HTTP filesystem calls a file missing whatever the server answered.
            if _http_answer(error)[0] == 429:
                raise
            return None
        if info["type"] == "directory":
            return None
        return int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")

    def _is_folder(self, path: str) -> bool:
        return bool(self._filesystem.isdir(path))

    def _walk(self, folder: str) -> list[str]:
        self._filesystem.invalidate_cache()
        return list(self._filesystem.find(folder))

    def _read(self, path: str, start: int, stop: int) -> Any:
        data = self._filesystem.cat_file(path, start=start, end=stop)
        if len(data) > stop - start:
            raise Failure(Cause.REJECTED, "the filesystem does not read ranges")
        return data

    def _create(self, path: str) -> Any:
        self._filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        return self._filesystem.open(path, "wb")

    def _move(self, source: str, target: str) -> None:
        self._filesystem.mv(source, target)

    def _delete(self, path: str) -> None:
        self._filesystem.rm_file(path)


class ArrowClient(_FilesystemClient):
    @property
    def identity(self) -> str:
        return f"{self._filesystem.type_name} {getattr(self._filesystem, 'base_path', '')}"

    def _stat(self, path: str) -> tuple[int, str] | None:
        if self._filesystem.type_name == "s3" and "/" in path.strip("/"):
            # Its times are whole seconds. Only an open file shows the ETag.
            try:
                with self._filesystem.open_input_file(path) as file:
                    return file.size(), file.metadata().get("ETag", b"").decode().strip('"')
            except FileNotFoundError:
                return None
        info = self._filesystem.get_file_info(path)
        return (info.size, str(info.mtime_ns or "")) if info.is_file else None

    def _is_folder(self, path: str) -> bool:
        return bool(self._filesystem.get_file_info(path).type.name == "Directory")

    def _walk(self, folder: str) -> list[str]:
        from pyarrow.fs import FileSelector

        found = self._filesystem.get_file_info(FileSelector(folder, recursive=True, allow_not_found=True))
        return [info.path for info in found if info.is_file]

    def _read(self, path: str, start: int, stop: int) -> Any:
        # PyArrow's S3 client reports a full read of a body that came short. The mark is then still there.
        data, mark = bytearray(stop - start), secrets.token_bytes(min(16, stop - start))
        data[-len(mark) :] = mark
        with self._filesystem.open_input_file(path) as file:
            file.seek(start)
            count = file.readinto(data)
        if count == len(data) and data.endswith(mark):
            raise Failure(Cause.TRANSIENT, "the answer was cut short")
        return memoryview(data)[:count]

    def _create(self, path: str) -> Any:
        if self._filesystem.type_name not in ("s3", "gcs") and (folder := posixpath.dirname(path)):
            self._filesystem.create_dir(folder)
        return self._filesystem.open_output_stream(path, compression=None)

    def _move(self, source: str, target: str) -> None:
        self._filesystem.move(source, target)

    def _delete(self, path: str) -> None:
        self._filesystem.delete_file(path)


def failure_of(error: Exception, secrets: Iterable[str] = ()) -> Failure:
    """Translate the error of a client library other than obstore."""
    text = without_secrets(f"{type(error).__name__}: {error}".strip().replace("\n", " "), secrets)
    status, headers = _http_answer(error)
    if status == 429:
        return Failure(Cause.TRANSIENT, "the server answered 429 Too Many Requests", seconds_to_wait(headers))
    if isinstance(error, FileNotFoundError):
        return Failure(Cause.MISSING, text)
    if isinstance(error, PermissionError) or status in (401, 403) or "ACCESS_DENIED" in str(error):
        return Failure(Cause.DENIED, text)
    if isinstance(error, _MISTAKES) or getattr(error, "errno", None) in NO_ROOM:
        return Failure(Cause.REJECTED, text)
    is_refused = any(isinstance(link, ConnectionRefusedError | socket.gaierror) for link in _chain(error))
    return Failure(Cause.NO_CONNECTION if is_refused else Cause.TRANSIENT, text)


def _http_answer(error: BaseException) -> tuple[Any, Mapping[str, str]]:
    """Return the status and headers behind an error of aiohttp, urllib, requests, HTTPX or botocore."""
    for link in _chain(error):
        answer = getattr(link, "response", None)
        if isinstance(answer, dict) and (metadata := answer.get("ResponseMetadata")):
            return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
        for holder in (answer, link):
            if status := getattr(holder, "status_code", None) or getattr(holder, "status", None):
                return status, getattr(holder, "headers", None) or {}
    return None, {}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
