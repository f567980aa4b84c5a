"""Maps a function over items on threads, in order, so that the caller can always stop waiting.

A request inside a client's native code cannot be interrupted. So calls run on daemon threads, which
are left behind on Ctrl-C or close. Such a thread learns at its next `pause` that nobody waits for it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from rowfeed._errors import Error

Item = TypeVar("Item")
Result = TypeVar("Result")

# The timeout for a wait that needs none. Polars makes the system restart untimed waits, so Ctrl-C would not end them.
FOREVER = threading.TIMEOUT_MAX / 2
# For calls that mostly wait for a server.
REQUEST_THREADS = 32
# How long to wait for calls that are still running when their results are no longer wanted.
_GRACE_SECONDS = 0.25
_THREAD_NAME = "rowfeed-map"


class Cancelled(Error):
    """Nobody waits for this thread's work any more."""


class _Context(threading.local):
    # The thread's work is wanted until one of these is done.
    ends: tuple[Future[Any], ...] = ()


_context = _Context()


@contextmanager
def until(*ends: Future[Any]) -> Iterator[None]:
    """In this block, waiting raises `Cancelled` once one of `ends` is done."""
    before = _context.ends
    _context.ends = (*before, *ends)
    try:
        yield
    finally:
        _context.ends = before


def pause(seconds: float) -> None:
    """Sleep, and raise `Cancelled` as soon as this thread's work is no longer wanted."""
    if seconds and _context.ends:
        wait(_context.ends, seconds, FIRST_COMPLETED)
    elif seconds:
        time.sleep(seconds)
    if any(end.done() for end in _context.ends):
        raise Cancelled("The read was given up, since its loader was closed.")


def result_of(future: Future[Result], timeout: float = FOREVER) -> Result:
    """Wait for a result. Ctrl-C ends the wait, and so does the end of an `until` block's work."""
    if not future.done():
        wait([future, *_context.ends], timeout, FIRST_COMPLETED)
    pause(0)
    if not future.done():
        raise TimeoutError(f"no answer in {timeout:g} s")
    return future.result()


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int = REQUEST_THREADS,
    ahead: int | None = None,
    timeout: float = FOREVER,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order.

    With `ahead`, at most that many results are computed before they are asked for.
    The first error in the items' order cancels the calls that have not started, and so does closing the generator.
    """
    calls: SimpleQueue[tuple[Item, Future[Result]] | None] = SimpleQueue()
    results, finished = deque[Future[Result]](), Future[None]()
    ends, workers, remaining = (*_context.ends, finished), list[threading.Thread](), iter(items)

    def work() -> None:
        with until(*ends):
            while (call := calls.get()) and not finished.done():
                try:
                    call[1].set_result(function(call[0]))
                except BaseException as error:
                    call[1].set_exception(error)
                del call

    def start(count: int | None) -> None:
        for item in islice(remaining, count):
            results.append(Future())
            calls.put((item, results[-1]))
            if len(workers) < threads:
                workers.append(threading.Thread(target=work, name=_THREAD_NAME, daemon=True))
                workers[-1].start()

    try:
        start(ahead)
        while results:
            result = result_of(results.popleft(), timeout)
            start(1)
            yield result
    finally:
        finished.set_result(None)
        for _ in workers:
            calls.put(None)
        join_briefly(workers)


def in_background(function: Callable[[], Result], timeout: float = FOREVER) -> Result:
    """Make one call on another thread, so that Ctrl-C can end the wait for it."""
    (result,) = ordered_map(lambda call: call(), [function], timeout=timeout)
    return result


def join_briefly(threads: Iterable[threading.Thread], seconds: float = _GRACE_SECONDS) -> None:
    """Wait a short while for threads to end, and leave behind any that are stuck."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
