"""Files at http:// and https:// URLs, presigned ones among them."""

import base64
import functools
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Any, BinaryIO
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from rowfeed._runtime.parallel import pause
from rowfeed._storage import obstore_calls as calls
from rowfeed._storage.client import Cause, Failure, FileInfo, secrets_in
from rowfeed._storage.headers import refusal_headers

_SIGNATURE = re.compile(r"(^|&)(x-amz-|x-goog-)?sig(nature)?=", re.IGNORECASE)


class WebClient:
    """Reads one URL, and others on its server. Its `path` has no password or query, and no escapes."""

    def __init__(self, url: str, options: dict[str, Any], timeout: float) -> None:
        self._given = url, options, timeout
        self._url, self._timeout = urlsplit(url), timeout
        self._host = self._url.netloc.rpartition("@")[2]
        if not self._host:
            raise ValueError("A URL has no host name.")
        self.origin = f"{self._url.scheme}://{self._host}"
        self.path = self.origin + unquote(self._url.path)
        self._options = {"allow_http": self._url.scheme == "http"} | options
        if self._url.username:
            login = base64.b64encode(f"{unquote(self._url.username)}:{unquote(self._url.password or '')}".encode())
            headers = {"Authorization": f"Basic {login.decode()}"} | dict(options.get("default_headers", {}))
            self._options["default_headers"] = headers
        self._copies: dict[FileInfo, IO[bytes]] = {}
        self._copying = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WebClient, self._given

    @property
    def identity(self) -> str:
        # A signature changes from day to day. Any other query may choose the file.
        return "" if _SIGNATURE.search(self._url.query) else self._url.query

    def stat(self, path: str) -> FileInfo | None:
        try:
            # A presigned URL allows no HEAD request.
            with self._translated():
                store, key = self._store(path)
                meta = store.get(key, options={"range": (0, 1)}).meta
        except Failure as failure:
            is_empty = failure.cause is Cause.CHANGED
            if not is_empty and not isinstance(failure, calls.NoRanges):
                raise
            with self._translated():
                meta = store.get(key).meta
        return calls.file_info(path, meta)

    def has_files(self, folder: str) -> bool:
        return False

    def walk(self, folder: str) -> list[FileInfo]:
        return []

    def read(self, entry: FileInfo, start: int, stop: int, failures: int) -> Iterator[Any]:
        if entry not in self._copies:
            try:
                with self._translated():
                    yield from calls.read_range(*self._store(entry.path), entry, start, stop, failures)
                return
            except calls.NoRanges:
                pass
        with self._copying:
            if entry not in self._copies:
                self._copies[entry] = self._download(entry)
            self._copies[entry].seek(start)
            data = self._copies[entry].read(stop - start)
        yield data

    def upload(self, path: str, content: BinaryIO) -> None:
        raise Failure(Cause.REJECTED, "a web server is only read from. Write to a folder or a bucket")

    def delete(self, path: str) -> None:
        raise Failure(Cause.REJECTED, "a web server is only read from")

    def _download(self, entry: FileInfo) -> IO[bytes]:
        """Copy the whole file to a temporary one, for a server that sends no ranges."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        close = weakref.finalize(self, copy.close)
        try:
            with self._translated():
                store, key = self._store(entry.path, whole_file=True)
                answer = store.get(key)
                calls.check_version(entry, answer.meta)
                for chunk in answer.stream(1 << 20):
                    pause(0)
                    copy.write(chunk)
        except BaseException:
            close()
            raise
        return copy

    def _translated(self) -> AbstractContextManager[None]:
        return calls.translated(
            lambda: secrets_in(self._options), lambda url: refusal_headers(url, self._options, self._timeout)
        )

    def _store(self, path: str, whole_file: bool = False) -> tuple[Any, str]:
        """Return a store, and the file's name in it. The files of a folder share connections where they can."""
        calls.refuse_fork()
        escaped = self._url.path if path == self.path else quote(path.removeprefix(self.origin))
        folder, _, name = escaped.rpartition("/")
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            folder, name = escaped, ""  # obstore would escape it again, in its own way
        url = urlunsplit((self._url.scheme, self._host, folder, self._url.query, ""))
        return _connect(
            url, _HashableArguments(calls.connection(self._options, self._timeout, whole_file=whole_file))
        ), name


class _HashableArguments(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


@functools.lru_cache(maxsize=256)
def _connect(url: str, arguments: _HashableArguments) -> Any:
    from obstore.store import HTTPStore

    return HTTPStore(url, **arguments)
