"""Tries a request again, with growing pauses and a deadline, and explains the error if it keeps failing."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rowfeed._errors import DataError, warn
from rowfeed._runtime.parallel import pause
from rowfeed._storage.client import Cause, Failure, shown

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
# An endpoint that has never answered is more likely misspelt than down.
_FIRST_CONNECTION_RETRIES = 5
# A request that is still rate limited after this long is given up.
_RATE_LIMIT_SECONDS = 3600.0
_FEWER_REQUESTS = "Logging in may raise the limit, and cache= saves requests"
# The global generator is the user's, and may be seeded.
_jitter = random.SystemRandom()


class StoreError(DataError, OSError):
    """A store failed for longer than it is waited for."""


class AccessDenied(StoreError, PermissionError):
    """A store did not accept the credentials."""


@dataclass
class RetryPolicy:
    """Decides how long to keep trying. One store's requests share a policy, and so wait out a rate limit together."""

    timeout: float = 10.0  # for an answer, or for more of it
    retry_timeout: float = 40.0  # no attempt starts later than this after the first
    max_retries: int | None = None
    connected: bool = False
    _limited_until: float = 0.0
    _rate_limits: Iterator[int] = field(default_factory=itertools.count)

    def __reduce__(self) -> tuple[Any, ...]:
        return RetryPolicy, (self.timeout, self.retry_timeout, self.max_retries, self.connected)

    def run(self, action: str, path: str, attempt: Callable[[int], Result]) -> Result:
        """Call `attempt` with the number of failures so far, until it succeeds or is given up."""
        started = time.monotonic()
        deadline = started + self.retry_timeout
        for failures in itertools.count():
            deadline += self._wait_for_rate_limit()
            try:
                result = attempt(failures)
            except Failure as failure:
                cause, text, retry_after = failure.cause, str(failure), failure.retry_after
            else:
                self.connected = True
                return result
            now = time.monotonic()
            is_over = now - started >= _RATE_LIMIT_SECONDS if retry_after else now >= deadline
            if is_over or not self._may_retry(cause, failures):
                break
            if retry_after:
                self._note_rate_limit(path, retry_after)
                deadline = now + self.retry_timeout
            else:
                backoff = min(_FIRST_PAUSE * 2 ** min(failures, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
                pause(min(backoff, deadline - now))
        advice = "Check the endpoint and the network, or raise 'timeout' and 'retry_timeout' in storage_options"
        if retry_after:
            advice = f"The server asks to wait {retry_after:g} s. {_FEWER_REQUESTS}"
        gave_up = f"Gave up after {failures + 1} attempt(s) in {now - started:.1f} s. {advice}."
        raise _error(action, shown(path), cause, text, gave_up)

    def _note_rate_limit(self, path: str, seconds: float) -> None:
        self.connected = True
        self._limited_until = max(self._limited_until, time.monotonic() + seconds)
        if next(self._rate_limits) == 0:
            warn(
                f"The server of {shown(path)} limits the rate of requests, so reading waits for {seconds:g} s, and "
                f"will do so again whenever it is asked. {_FEWER_REQUESTS}."
            )

    def _wait_for_rate_limit(self) -> float:
        """Sleep until the store accepts requests again, and return the seconds that this took."""
        before = time.monotonic()
        while (left := self._limited_until - time.monotonic()) > 0:
            pause(left)
        pause(0)
        return time.monotonic() - before

    def _may_retry(self, cause: Cause, retries: int) -> bool:
        if cause is Cause.NO_CONNECTION and not self.connected and retries >= _FIRST_CONNECTION_RETRIES:
            return False
        within_count = self.max_retries is None or retries < self.max_retries
        return within_count and cause in (Cause.TRANSIENT, Cause.EXPIRED, Cause.NO_CONNECTION)


def _error(action: str, path: str, cause: Cause, text: str, gave_up: str) -> Exception:
    problem = f"Cannot {action} {path}: {text.rstrip('.')}."
    if cause in (Cause.CHANGED, Cause.MISSING) and action == "read":
        event = "changed" if cause is Cause.CHANGED else "been removed"
        return DataError(f"{path} has {event} since the dataset was opened. Open the dataset again.")
    if cause in (Cause.MISSING, Cause.NO_ROOT):
        return FileNotFoundError(problem)
    if cause in (Cause.DENIED, Cause.EXPIRED):
        return AccessDenied(f"{problem} Check the credentials, and that they have not expired.")
    return StoreError(problem if cause is Cause.REJECTED else f"{problem} {gave_up}")
