"""The uses of obstore that buckets and web servers share: timeouts, ranged reads, and translating errors."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rowfeed._storage.client import Cause, Failure, FileInfo, without_secrets
from rowfeed._storage.headers import seconds_to_wait

# Each chunk costs a return to Python. After a failure they are small, to keep what a slow link delivers.
_CHUNK, _CHUNK_AFTER_FAILURE = 1 << 20, 1 << 15
_STATUS = re.compile(r"status code: ((\d{3})[ A-Za-z']*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_URL = re.compile(r"Error performing [A-Z]+ (https?://\S+)")
_CODE_CAUSES = {
    "RequestTimeout": Cause.TRANSIENT,
    "ExpiredToken": Cause.EXPIRED,
    "PublicAccessNotPermitted": Cause.DENIED,
    "NoSuchBucket": Cause.NO_ROOT,
    "ContainerNotFound": Cause.NO_ROOT,
}
_CAUSES = {401: Cause.DENIED, 403: Cause.DENIED, 404: Cause.MISSING, 410: Cause.MISSING, 416: Cause.CHANGED}
_WITHOUT_STATUS = {
    "kind: Timeout": (Cause.TRANSIENT, "the request timed out"),
    "InvalidCertificate": (Cause.REJECTED, "the server's TLS certificate is not trusted"),
    "kind: Connect": (Cause.NO_CONNECTION, "no connection could be made"),
    "kind: Interrupted": (Cause.TRANSIENT, "the connection was cut"),
    "BareRedirect": (Cause.REJECTED, "the bucket lies in another region. Give 'region' in storage_options"),
    "BadScheme": (Cause.REJECTED, "it needs plain HTTP. Give 'allow_http' in storage_options"),
    "NotPartial": (Cause.REJECTED, "the server does not send ranges"),
    "RangeNotSupported": (Cause.REJECTED, "the server does not send ranges"),
    "UnexpectedRange": (Cause.TRANSIENT, "the server sent another range"),
}

_first_user: list[int] = []


class NoRanges(Failure):
    """The server answered a request for a range with the whole file."""


class RegionFailure(Failure):
    """S3 refused a request, and named the bucket's region. That is the cause if the request was for another."""

    def __init__(self, failure: Failure, region: str) -> None:
        super().__init__(failure.cause, str(failure))
        self.region = region


def was_forked() -> bool:
    """Return whether obstore's threads were started in a parent process. A request would then never return."""
    if not _first_user:
        _first_user.append(os.getpid())
    return _first_user[0] != os.getpid()


def refuse_fork() -> None:
    if was_forked():
        raise Failure(Cause.REJECTED, "its client does not work in a forked process. Use the start method 'spawn'")


def connection(client: Mapping[str, Any], timeout: float, retries: int = 0, whole_file: bool = False) -> dict[str, Any]:
    """Return a store's arguments for timeouts and retries. The limit on a whole request ends a trickle."""
    silence = timedelta(seconds=timeout)
    limits = {"connect_timeout": silence, "read_timeout": silence, "timeout": silence * (10_000 if whole_file else 2)}
    return {
        "client_options": limits | dict(client),
        "retry_config": {"max_retries": retries, "retry_timeout": silence * 3},
    }


def file_info(path: str, meta: Mapping[str, Any]) -> FileInfo:
    return FileInfo(path, meta["size"], _version_of(meta), meta["last_modified"].timestamp())


def _version_of(meta: Mapping[str, Any]) -> str:
    if meta["e_tag"]:
        return str(meta["e_tag"]).removeprefix("W/").strip('"')
    return str(int(meta["last_modified"].timestamp()) or "")


def read_range(store: Any, key: str, entry: FileInfo, start: int, stop: int, failures: int) -> Iterator[Any]:
    answer = store.get(key, options={"range": (start, stop)})
    check_version(entry, answer.meta)
    yield from answer.stream(_CHUNK_AFTER_FAILURE if failures else _CHUNK)


def check_version(entry: FileInfo, meta: Mapping[str, Any]) -> None:
    if meta["size"] != entry.size or (entry.version and _version_of(meta) != entry.version):
        raise Failure(Cause.CHANGED)


@contextmanager
def translated(secrets: Callable[[], Iterable[str]], headers_at: Callable[[str], Mapping[str, str]]) -> Iterator[None]:
    """Turn obstore's errors into failures. Of a server's answer only the code is kept: the rest may echo keys.

    `headers_at` asks for a URL again, to see the headers with which it is refused.
    """
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, FileNotFoundError, ValueError) as error:
        raise _failure(error, secrets(), headers_at) from None


def _failure(error: Exception, secrets: Iterable[str], headers_at: Callable[[str], Mapping[str, str]]) -> Failure:
    text = str(error)
    status, url, named_code = _STATUS.search(text), _URL.search(text), _CODE.search(text)
    number = int(status[2]) if status else 0
    code = named_code[1] if named_code else ""
    if type(error).__name__ == "UnauthenticatedError" and "credential provider" in text:
        reason = without_secrets(text.partition("\n")[0].partition("provider: ")[2], secrets)
        return Failure(Cause.EXPIRED, f"the credentials could not be renewed ({reason})")
    may_have_moved = "Generic S3" in text and (number == 400 or "BareRedirect" in text)
    headers = headers_at(url[1]) if url and (number == 429 or may_have_moved) else {}
    failure = _failure_with_status(status[1], number, code) if status else _failure_without_status(error, secrets)
    failure.retry_after = seconds_to_wait(headers) if number == 429 else 0.0
    if may_have_moved and re.fullmatch(r"[\w-]+", region := headers.get("x-amz-bucket-region", "")):
        return RegionFailure(failure, region)
    return failure


def _failure_with_status(status: str, number: int, code: str) -> Failure:
    is_transient = number >= 500 or number in (408, 409, 429)
    cause = _CODE_CAUSES.get(code) or (Cause.TRANSIENT if is_transient else _CAUSES.get(number, Cause.REJECTED))
    return Failure(cause, f"the server answered {status.strip()}" + (f" ({code})" if code else ""))


def _failure_without_status(error: Exception, secrets: Iterable[str]) -> Failure:
    for mark, (cause, meaning) in _WITHOUT_STATUS.items():
        if mark in str(error):
            return (NoRanges if "send ranges" in meaning else Failure)(cause, meaning)
    cause = {FileNotFoundError: Cause.MISSING, ValueError: Cause.REJECTED}.get(type(error), Cause.TRANSIENT)
    return Failure(cause, without_secrets(str(error).partition("\n")[0], secrets))
