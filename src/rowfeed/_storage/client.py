"""The interface of a client library: each call is a single attempt, which fails in one of a few known ways."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, BinaryIO, NamedTuple, Protocol

from rowfeed._errors import printable


class FileInfo(NamedTuple):
    """A file as a client lists it."""

    path: str
    size: int
    version: str  # empty if the store gives none
    modified: float = 0.0


class Cause(Enum):
    TRANSIENT = auto()  # a timeout, a cut connection, a server that is busy
    EXPIRED = auto()  # temporary credentials have run out, and may be renewed
    NO_CONNECTION = auto()
    MISSING = auto()
    NO_ROOT = auto()  # the bucket or repository is missing
    DENIED = auto()
    CHANGED = auto()
    REJECTED = auto()  # in any other way that a retry will not mend


class Failure(Exception):
    """An attempt failed. The text is free of credentials."""

    def __init__(self, cause: Cause, text: str = "", retry_after: float = 0.0) -> None:
        super().__init__(text)
        self.cause = cause
        self.retry_after = retry_after  # the seconds that a rate limit asks to wait


class Client(Protocol):
    """A client can be pickled. Its methods raise only `Failure`, may run on any thread, and may block."""

    # Tells this store from others that have the same paths. It may hold credentials.
    @property
    def identity(self) -> str: ...

    def stat(self, path: str) -> FileInfo | None: ...

    def has_files(self, folder: str) -> bool: ...

    def walk(self, folder: str) -> list[FileInfo]:
        """List every file at any depth. A negative size means that the caller must `stat` that file."""

    def read(self, entry: FileInfo, start: int, stop: int, failures: int) -> Iterator[Any]:
        """Yield the range's bytes in order, from the entry's version of the file. They may end early.

        `failures` is the number of attempts at this range that have just failed.
        """

    def upload(self, path: str, content: BinaryIO) -> None:
        """Replace the file, whole or not at all."""

    def delete(self, path: str) -> None: ...


_QUERY = re.compile(r"\?[^\s'\")]*=[^\s'\")]*")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_NAME = re.compile("key|secret|token|pass|connection_string|credential|auth|cookie|headers", re.IGNORECASE)


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Make a library's message fit to be shown, by removing `secrets` and the queries and passwords of URLs."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return printable(_USER.sub("", _QUERY.sub("", text)))


def shown(path: str) -> str:
    """Make a path fit to be shown. Only the paths of fsspec's HTTP filesystem can hold credentials, in a query."""
    return without_secrets(path) if path.startswith(("http://", "https://")) else printable(path)


def secrets_in(options: Any, is_secret: bool = False) -> list[str]:
    """Return the values in nested options whose names suggest a credential."""
    if isinstance(options, dict):
        return [
            secret
            for name, value in options.items()
            for secret in secrets_in(value, is_secret or bool(_SECRET_NAME.search(str(name))))
        ]
    return [options] if is_secret and isinstance(options, str) and len(options) > 3 else []
