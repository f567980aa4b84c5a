"""Runs calls that may stall on other threads, so that the caller can always stop waiting.

A request inside a client's native code cannot be interrupted. So it runs on a daemon thread, which
is left behind on Ctrl-C or close. That thread learns at its next `pause` that nobody waits for it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from rowfeed._errors import Error
from rowfeed._runtime.threads import FOREVER

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 32


class Abandoned(Error):
    """Nobody waits for this thread's work any more."""


class _Context(threading.local):
    # The thread's work is wanted until one of these is done.
    ends: tuple[Future[Any], ...] = ()


_context = _Context()


@contextmanager
def until(*ends: Future[Any]) -> Iterator[None]:
    """In this block, waiting raises `Abandoned` once one of `ends` is done."""
    before = _context.ends
    _context.ends = (*before, *ends)
    try:
        yield
    finally:
        _context.ends = before


def pause(seconds: float) -> None:
    if seconds and _context.ends:
        wait(_context.ends, seconds, FIRST_COMPLETED)
    elif seconds:
        time.sleep(seconds)
    if any(end.done() for end in _context.ends):
        raise Abandoned("The read was given up, since its loader was closed.")


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], timeout: float = FOREVER, threads: int = _THREADS
) -> list[Result]:
    """The results in order. The first error in that order abandons the other calls."""
    calls = [(item, Future[Result]()) for item in items]
    waiting, finished = deque(calls), Future[None]()
    ends = (*_context.ends, finished)

    def work() -> None:
        with until(*ends):
            while not finished.done():
                try:
                    item, result = waiting.popleft()
                except IndexError:
                    return
                try:
                    result.set_result(function(item))
                except BaseException as error:
                    result.set_exception(error)

    try:
        for _ in calls[:threads]:
            threading.Thread(target=work, name="rowfeed-request", daemon=True).start()
        return [_wait_for(result, timeout) for _, result in calls]
    finally:
        finished.set_result(None)


def in_background(function: Callable[[], Result], timeout: float = FOREVER) -> Result:
    return in_parallel(lambda call: call(), [function], timeout)[0]


def _wait_for(result: Future[Result], timeout: float) -> Result:
    wait([result, *_context.ends], timeout, FIRST_COMPLETED)
    pause(0)
    if not result.done():
        raise TimeoutError(f"no answer in {timeout:g} s")
    return result.result()
