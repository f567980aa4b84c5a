"""A thread pool with priorities, which can be paused and can also run without threads.

Threads start with `resume`, and `pause` ends them but keeps the queue. So a loader holds no
thread between passes, and still finds its read-ahead when the next pass begins.
"""

import atexit
import heapq
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from rowfeed._runtime.parallel import FOREVER
from rowfeed._runtime.turns import Turns

Result = TypeVar("Result")
Task = Callable[[], "Later | None"]

# How long to wait for a task that is still running. Ours take milliseconds; a user's may be stuck.
_PATIENCE_SECONDS = 3.0

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class Later(NamedTuple):
    """What a staged task returns to go on with `task` once `ready` is done. It holds no thread meanwhile."""

    ready: Future[None]
    task: Task


class ThreadPool:
    """Runs tasks, lowest priority number first. With no threads, `wait` runs them."""

    def __init__(self, threads: int) -> None:
        self.size = threads
        self._process = os.getpid()
        self._queue: list[tuple[int, int, Callable[[], Any], Future[Any]]] = []
        self._tickets = itertools.count()
        self._changed = threading.Condition(threading.Lock())
        self._workers: list[threading.Thread] = []
        self._closed, self._idle = False, 0
        self.turns = Turns(threads)
        _pools.add(self)

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a forked child, where the threads are gone and locks may be stuck."""
        return self._process != os.getpid()

    def submit(self, task: Callable[[], Result], priority: int = 0) -> Future[Result]:
        future: Future[Result] = Future()
        with self._changed:
            if not self._closed:
                heapq.heappush(self._queue, (priority, next(self._tickets), task, future))
                self._changed.notify()
                if self._idle:
                    self.turns.flags[-1] = 1
        return future

    def submit_stages(self, stages: Iterator[Sequence[Task]], priority: int = 0) -> Future[None]:
        """Run each stage's tasks side by side, and ask for the next stage when all have ended."""
        staged = _Stages(self, stages, priority)
        self.submit(staged.advance, priority)
        return staged.finished

    def wait(self, future: Future[Any]) -> None:
        self.resume()
        while not self.size and not future.done():
            _, _, task, its_future = heapq.heappop(self._queue)
            _run(task, its_future, catch=Exception)
        future.exception(FOREVER)
        self.turns.note_pause()

    def resume(self) -> None:
        while len(self._workers) < self.size and not self._closed:
            number = len(self._workers)
            worker = threading.Thread(target=self._work, args=(number,), name=f"rowfeed-{number}", daemon=True)
            self._workers.append(worker)
            worker.start()

    def pause(self) -> None:
        """End the threads, after their current tasks."""
        if self.forked:
            return
        with self._changed:
            workers, self._workers = self._workers, []
            self._changed.notify_all()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for worker in workers:
            if worker.is_alive() and worker is not threading.current_thread():
                worker.join(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        """Drop the queued tasks and end the threads."""
        if self.forked:
            return
        with self._changed:
            self._closed = True
            dropped, self._queue = self._queue, []
        for *_, future in dropped:
            future.set_exception(RuntimeError("The loader was closed while it was being read."))
        self.pause()

    def _work(self, number: int) -> None:
        me, flags = threading.current_thread(), self.turns.flags
        self.turns.join(number)
        while True:
            with self._changed:
                while me in self._workers and not self._queue:
                    self._idle, flags[number] = self._idle + 1, 0
                    self._changed.wait()
                    self._idle, flags[number], flags[-1] = self._idle - 1, 1, 0
                if me not in self._workers:
                    flags[number] = 0
                    return
                _, _, task, future = heapq.heappop(self._queue)
            _run(task, future, catch=BaseException)
            del task, future


def _run(task: Callable[[], Result], future: Future[Result], catch: type[BaseException]) -> None:
    try:
        result = task()
    except catch as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class _Stages:
    def __init__(self, pool: ThreadPool, stages: Iterator[Sequence[Task]], priority: int) -> None:
        self.finished: Future[None] = Future()
        self._pool, self._stages, self._priority = pool, stages, priority
        self._lock = threading.Lock()
        self._running = 0
        self._error: BaseException | None = None

    def advance(self) -> None:
        try:
            tasks = next((stage for stage in self._stages if stage), None)
        except Exception as error:
            self.finished.set_exception(error)
            return
        if tasks is None:
            self.finished.set_result(None)
            return
        self._running = len(tasks)
        for task in tasks:
            self._start(task)

    def _start(self, task: Task) -> None:
        self._pool.submit(task, self._priority).add_done_callback(self._count)

    def _count(self, task: Future[Later | None]) -> None:
        if not task.exception() and (later := task.result()):
            if not self._pool.size:
                # With no threads, only the caller may touch the queue.
                later.ready.exception(FOREVER)
            later.ready.add_done_callback(lambda _: self._start(later.task))
            return
        with self._lock:
            self._error = self._error or task.exception()
            self._running -= 1
            if self._running:
                return
        if self._error:
            self.finished.set_exception(self._error)
        else:
            self.advance()


@atexit.register
def _close_all() -> None:
    # A kernel that outlived the interpreter would write to freed memory.
    for pool in list(_pools):
        pool.close()
