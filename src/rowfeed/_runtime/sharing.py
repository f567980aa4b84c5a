"""Shares the parts of one task among a pool's threads.

The thread that brings the parts works on them too, and waits only for those that another thread has begun. So it never
depends on a free thread, and nothing can deadlock. All threads serve the oldest task first, so results come in order.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rowfeed._runtime.parallel import pause
from rowfeed._runtime.threads import TaskGroup, ThreadPool

Result = TypeVar("Result")


class _SharedTask:
    def __init__(self, function: Callable[[int], Any], count: int) -> None:
        self._function, self._unbegun, self._ended = function, iter(range(count)), itertools.count(1)
        self.results: list[Any] = [None] * count
        self.errors: list[tuple[int, BaseException]] = []
        self.done = threading.Event()

    def do_part(self) -> bool:
        """Returns False if all parts have been begun."""
        if (part := next(self._unbegun, None)) is None:
            return False
        # A part before a failed one is still done, so that timing does not decide which error is raised.
        if not (self.errors and self.errors[0][0] < part):
            try:
                pause(0)
                self.results[part] = self._function(part)
            except BaseException as error:
                self.errors.append((part, error))
        if next(self._ended) == len(self.results):
            self.done.set()
        return True


class Crew:
    """Some threads of a pool, whose parts take about `memory` bytes at once. The default is the caller alone."""

    def __init__(self, pool: ThreadPool | None = None, threads: int = 0, memory: int = sys.maxsize) -> None:
        self._pool, self._threads, self._memory = pool, threads, memory
        self._tasks: list[_SharedTask] = []  # oldest first
        self._room, self._held, self._peak = threading.Condition(), 0, 0
        self.largest_part = 0

    def map(self, function: Callable[[int], Result], count: int) -> list[Result]:
        """Return `function(part)` for each part below `count`, or raise the error of the first that fails."""
        if self._pool is None or min(self._threads, count) < 2:
            return [_unless_cancelled(function, part) for part in range(count)]
        self._tasks.append(task := _SharedTask(function, count))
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

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count memory that a part takes in this block. It waits for room, or until no other part holds any."""
        with self._room:
            while self._held and self._held + size > self._memory:
                self._room.wait()
            self._held += size
            self._peak, self.largest_part = max(self._peak, self._held), max(self.largest_part, size)
        try:
            pause(0)
            yield
        finally:
            with self._room:
                self._held -= size
                self._room.notify_all()

    def take_held(self) -> int:
        """Return the most bytes that were held since the last call."""
        peak, self._peak = self._peak, self._held
        return peak

    def _do_part(self) -> bool:
        return any(task.do_part() for task in self._tasks.copy())

    def _help(self) -> None:
        while self._do_part():
            pass


def _unless_cancelled(function: Callable[[int], Result], part: int) -> Result:
    pause(0)
    return function(part)
