"""Shares the parts of one task among a pool's threads.

The thread that brings the parts works on them too, and waits only for those that another thread has begun. So it never
depends on a free thread, and nothing can deadlock. All threads serve the oldest task first, so results come in order.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from rowfeed._runtime.threads import TaskGroup, ThreadPool

Result = TypeVar("Result")

_AT_ONCE = nullcontext()


class _SharedTask:
    def __init__(self, function: Callable[[int], Any], count: int) -> None:
        self._function, self._ended = function, itertools.count(1)
        self.unbegun = iter(range(count))
        self.results: list[Any] = [None] * count
        self.errors: list[tuple[int, BaseException]] = []
        self.done = threading.Event()

    def do(self, part: int) -> None:
        # A part before a failed one is still done, so that timing does not decide which error is raised.
        if not (self.errors and self.errors[0][0] < part):
            try:
                self.results[part] = self._function(part)
            except BaseException as error:
                self.errors.append((part, error))
        if next(self._ended) == len(self.results):
            self.done.set()


class Crew:
    """Some threads of a pool, whose parts take about `memory` bytes at once. The default is the caller alone."""

    def __init__(self, pool: ThreadPool | None = None, threads: int = 0, memory: int = sys.maxsize) -> None:
        self._pool, self._threads = pool, max(threads, 1)
        self._tasks: list[_SharedTask] = []  # oldest first
        # Half of the memory is divided among the threads. Larger parts share the other half.
        self._own_bytes, self._shared_bytes = memory // 2 // self._threads, memory // 2
        self._room, self._held, self._peak = threading.Condition(), 0, 0
        self._largest_own = self.largest_part = 0

    def map(self, function: Callable[[int], Result], count: int) -> list[Result]:
        """Return `function(part)` for each part below `count`, or raise the error of the first that fails."""

        def unless_closed(part: int) -> Result:
            if self._pool and self._pool.closed:
                raise CancelledError
            return function(part)

        if self._pool is None or min(self._threads, count) < 2:
            return [unless_closed(part) for part in range(count)]
        task = _SharedTask(unless_closed, count)
        self._tasks.append(task)
        helpers = TaskGroup(self._pool, is_urgent=True)
        for _ in range(min(self._threads, count) - 1):
            helpers.add(self._help)
        while not task.done.is_set() and self._do_part():
            pass
        self._tasks.remove(task)
        task.done.wait()
        if not task.errors:
            return task.results
        try:
            raise min(task.errors)[1]
        finally:
            # Their tracebacks lead back to the task, and would keep its memory until the next garbage collection.
            task.errors.clear()

    def holding(self, size: int) -> AbstractContextManager[None]:
        """Count memory that a part takes in a block. A large part waits for room, or until it is the only large one."""
        if size > self._own_bytes:
            return self._holding_shared(size)
        if size > self._largest_own:
            self._largest_own = size
        return _AT_ONCE

    def take_held(self) -> int:
        """Return the most bytes that may have been held since the last call."""
        peak, self._peak = self._peak, self._held
        return peak + self._largest_own * self._threads

    @contextmanager
    def _holding_shared(self, size: int) -> Iterator[None]:
        with self._room:
            while self._held and self._held + size > self._shared_bytes:
                self._room.wait()
            self._held += size
            self._peak, self.largest_part = max(self._peak, self._held), max(self.largest_part, size)
        try:
            yield
        finally:
            with self._room:
                self._held -= size
                self._room.notify_all()

    def _do_part(self) -> bool:
        """Returns False if all parts have been begun."""
        for task in self._tasks.copy():
            for part in task.unbegun:
                task.do(part)
                return True
        return False

    def _help(self) -> None:
        while self._do_part():
            pass
