"""What a remote store needs of a client library: single attempts, which fail in a few known ways."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, BinaryIO, NamedTuple, Protocol

from rowfeed._errors import printable


class Entry(NamedTuple):
    path: str
    size: int
    version: str  # empty if the store gives none


class Cause(Enum):
    PASSING = auto()  # a timeout, a cut connection, a server that is busy
    NO_CONNECTION = auto()
    MISSING = auto()
    NO_ROOT = auto()  # the bucket or repository is missing
    DENIED = auto()
    CHANGED = auto()
    REJECTED = auto()  # in any other way that a retry will not mend


class Failure(Exception):
    """An attempt failed. The text is free of credentials."""

    def __init__(self, cause: Cause, text: str = "") -> None:
        super().__init__(text)
        self.cause = cause


class Client(Protocol):
    """Its methods raise only `Failure`, may run on any thread, and may block. It can be pickled."""

    # Tells this store from others that have the same paths. It may hold credentials.
    @property
    def identity(self) -> str: ...

    def stat(self, path: str) -> Entry | None: ...

    def has_files(self, folder: str) -> bool: ...

    def walk(self, folder: str) -> list[Entry]:
        """Every file at any depth. One with a negative size still needs its `stat`."""

    def read(self, entry: Entry, start: int, stop: int, failures: int) -> Iterator[Any]:
        """Buffers of this very version, in order. They may end early. `failures` came just before."""

    def upload(self, path: str, content: BinaryIO) -> None:
        """Replace the file, whole or not at all."""

    def delete(self, path: str) -> None: ...


_QUERY = re.compile(r"\?[^\s'\")]*=[^\s'\")]*")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|cookie|headers", re.IGNORECASE)


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """A library's message, fit to be shown: without the queries and passwords of URLs, or these values."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return printable(_USER.sub("", _QUERY.sub("", text)))


def shown(path: str) -> str:
    """Paths hold no credentials, but for those of fsspec's HTTP filesystem, which needs the query."""
    return without_secrets(path) if path.startswith(("http://", "https://")) else printable(path)


def secrets_in(options: Any, is_secret: bool = False) -> list[str]:
    """The values in nested options whose names suggest a credential."""
    if isinstance(options, dict):
        return [
            secret
            for name, value in options.items()
            for secret in secrets_in(value, is_secret or bool(_SECRET_NAME.search(str(name))))
        ]
    return [options] if is_secret and isinstance(options, str) and len(options) > 3 else []
