"""Tries a request again, with growing pauses and a deadline, and words the error if it keeps failing."""

import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rowfeed._errors import DataError
from rowfeed._runtime.parallel import pause
from rowfeed._storage.client import Cause, Failure, shown

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
# An endpoint that has never answered is more likely misspelt than down.
_FIRST_CONNECTION_RETRIES = 5
# The global generator is the user's, and may be seeded.
_jitter = random.SystemRandom()


class StoreError(DataError, OSError):
    """A store failed for longer than it is waited for."""


class AccessDenied(StoreError, PermissionError):
    """A store did not accept the credentials."""


@dataclass
class Patience:
    timeout: float = 10.0  # for an answer, or for more of it
    retry_timeout: float = 40.0  # no attempt starts later than this after the first
    max_retries: int | None = None
    connected: bool = False

    def persist(self, action: str, path: str, attempt: Callable[[int], Result]) -> Result:
        """Call `attempt` with the number of failures so far, until it succeeds."""
        started = time.monotonic()
        for failures in itertools.count():
            pause(0)
            try:
                result = attempt(failures)
            except Failure as failure:
                cause, text = failure.cause, str(failure)
            else:
                self.connected = True
                return result
            waited = time.monotonic() - started
            if not self._may_retry(cause, failures) or waited >= self.retry_timeout:
                break
            backoff = min(_FIRST_PAUSE * 2 ** min(failures, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            pause(min(backoff, self.retry_timeout - waited))
        path = shown(path)
        problem = f"Cannot {action} {path}: {text.rstrip('.')}."
        if cause in (Cause.CHANGED, Cause.MISSING) and action == "read":
            event = "changed" if cause is Cause.CHANGED else "been removed"
            raise DataError(f"{path} has {event} since the dataset was opened. Open the dataset again.")
        if cause in (Cause.MISSING, Cause.NO_ROOT):
            raise FileNotFoundError(problem)
        if cause is Cause.DENIED:
            raise AccessDenied(f"{problem} Check the credentials, and that they have not expired.")
        if cause is Cause.REJECTED:
            raise StoreError(problem)
        raise StoreError(
            f"{problem} Gave up after {failures + 1} attempt(s) in {waited:.1f} s. Check the endpoint and the "
            "network, or raise 'timeout' and 'retry_timeout' in storage_options."
        )

    def _may_retry(self, cause: Cause, retries: int) -> bool:
        if cause is Cause.NO_CONNECTION and not self.connected and retries >= _FIRST_CONNECTION_RETRIES:
            return False
        within_count = self.max_retries is None or retries < self.max_retries
        return within_count and cause in (Cause.PASSING, Cause.NO_CONNECTION)
