"""What buckets and web servers share: obstore's timeouts, its ranged reads, and the reading of its errors."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rowfeed._storage.client import Cause, Entry, Failure, without_secrets

# Each chunk costs a return to Python. After a failure they are small, to keep what a slow link delivers.
_CHUNK, _CHUNK_AFTER_FAILURE = 1 << 20, 1 << 15
_STATUS = re.compile(r"status code: ((\d{3})[ A-Za-z']*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_PASSING_CODES = ("RequestTimeout", "ExpiredToken")
_CAUSES = {401: Cause.DENIED, 403: Cause.DENIED, 404: Cause.MISSING, 410: Cause.MISSING, 416: Cause.CHANGED}
_WITHOUT_STATUS = {
    "kind: Timeout": (Cause.PASSING, "the request timed out"),
    "InvalidCertificate": (Cause.REJECTED, "the server's TLS certificate is not trusted"),
    "kind: Connect": (Cause.NO_CONNECTION, "no connection could be made"),
    "kind: Interrupted": (Cause.PASSING, "the connection was cut"),
    "BareRedirect": (Cause.REJECTED, "the bucket lies in another region. Give 'region' in storage_options"),
    "BadScheme": (Cause.REJECTED, "it needs plain HTTP. Give 'allow_http' in storage_options"),
    "NotPartial": (Cause.REJECTED, "the server does not send ranges"),
    "RangeNotSupported": (Cause.REJECTED, "the server does not send ranges"),
    "UnexpectedRange": (Cause.PASSING, "the server sent another range"),
}

_first_user: list[int] = []


class NoRanges(Failure):
    """The server answered a request for a range with the whole file."""


def was_forked() -> bool:
    """Whether obstore's threads were started in a parent process. A request would then never return."""
    if not _first_user:
        _first_user.append(os.getpid())
    return _first_user[0] != os.getpid()


def refuse_fork() -> None:
    if was_forked():
        raise Failure(Cause.REJECTED, "its client does not work in a forked process. Use the start method 'spawn'")


def connection(client: Mapping[str, Any], timeout: float, retries: int = 0, whole_file: bool = False) -> dict[str, Any]:
    """Arguments for a store. The limit on a whole request ends an answer that only trickles."""
    silence = timedelta(seconds=timeout)
    limits = {"connect_timeout": silence, "read_timeout": silence, "timeout": silence * (10_000 if whole_file else 2)}
    return {
        "client_options": limits | dict(client),
        "retry_config": {"max_retries": retries, "retry_timeout": silence * 3},
    }


def version_of(meta: Mapping[str, Any]) -> str:
    if meta["e_tag"]:
        return str(meta["e_tag"]).removeprefix("W/").strip('"')
    return str(int(meta["last_modified"].timestamp()) or "")


def read_range(store: Any, key: str, entry: Entry, start: int, stop: int, failures: int) -> Iterator[Any]:
    answer = store.get(key, options={"range": (start, stop)})
    check_version(entry, answer.meta)
    yield from answer.stream(_CHUNK_AFTER_FAILURE if failures else _CHUNK)


def check_version(entry: Entry, meta: Mapping[str, Any]) -> None:
    if meta["size"] != entry.size or (entry.version and version_of(meta) != entry.version):
        raise Failure(Cause.CHANGED)


@contextmanager
def translated(secrets: Callable[[], Iterable[str]]) -> Iterator[None]:
    """Turn obstore's errors into failures. Of a server's answer only the code is kept: the rest may echo keys."""
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, FileNotFoundError, ValueError) as error:
        raise _failure(error, secrets()) from None


def _failure(error: Exception, secrets: Iterable[str]) -> Failure:
    text = str(error)
    if status := _STATUS.search(text):
        number, code = int(status[2]), match[1] if (match := _CODE.search(text)) else ""
        cause = Cause.NO_ROOT if code == "NoSuchBucket" else _CAUSES.get(number, Cause.REJECTED)
        if number >= 500 or number in (408, 409, 429) or code in _PASSING_CODES:
            cause = Cause.PASSING
        return Failure(cause, f"the server answered {status[1].strip()}" + (f" ({code})" if code else ""))
    for mark, (cause, meaning) in _WITHOUT_STATUS.items():
        if mark in text:
            return (NoRanges if "send ranges" in meaning else Failure)(cause, meaning)
    cause = {FileNotFoundError: Cause.MISSING, ValueError: Cause.REJECTED}.get(type(error), Cause.PASSING)
    return Failure(cause, without_secrets(text.partition("\n")[0], secrets))
