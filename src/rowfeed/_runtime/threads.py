"""The loader's thread pool, which can be paused and can also run without threads.

Threads start with `resume`, and `pause` ends them but keeps the queue. So a loader holds no thread
between passes, and still finds its read-ahead when the next pass begins.

The pool takes no lock. `close` may therefore be called from anywhere, even from a signal handler that
has interrupted the pool's own code.
"""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from rowfeed._runtime.parallel import FOREVER, join_briefly, until
from rowfeed._runtime.turns import Turns

Result = TypeVar("Result")
Task = Callable[[], "Later | None"]

# How long to wait for a task that is still running. Ours take milliseconds; a user's may be stuck.
_PAUSE_SECONDS, _CLOSE_SECONDS = 3.0, 0.6

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class Later(NamedTuple):
    """A task of a group returns this to go on with `task` once `ready` is done. It holds no thread meanwhile."""

    ready: Future[None] | None
    task: Task


class ThreadPool:
    """Runs single tasks before those of groups. With no threads, `wait` runs them."""

    def __init__(self, threads: int) -> None:
        self.size, self.closed = threads, False
        self.turns = Turns(threads)
        self._process = os.getpid()
        self._singles: deque[tuple[Callable[[], None], Future[Any]]] = deque()
        self._grouped: deque[Callable[[], None]] = deque()
        # There is a token for each queued task. Any further ones only wake a thread.
        self._tokens = SimpleQueue[None]()
        self._waiter = SimpleQueue[None]() if threads else self._tokens
        self._ended: Future[None] = Future()
        self._workers: list[threading.Thread] = []
        self._idle = 0
        _pools.add(self)

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a forked child, where the threads are gone and locks may be stuck."""
        return self._process != os.getpid()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._put(self._singles, (partial(self._settle, task, future), future))
        return future

    def submit_group(self, plan: Callable[[], Sequence[Task]]) -> Future[None]:
        """Call `plan`, and then run the tasks that it returns side by side. The result is done when all have ended."""
        return _Group(partial(self._put, self._grouped), self._caught, plan).finished

    def wait(self, future: Future[Any]) -> None:
        """Return when the future is done or the pool is closed."""
        self.resume()
        future.add_done_callback(partial(_wake, self._waiter))
        with until(self._ended):
            while not (future.done() or self.closed):
                self._waiter.get(timeout=FOREVER)
                if not self.size:
                    self._run_next()
        self.turns.note_pause()

    def resume(self) -> None:
        while len(self._workers) < self.size and not self.closed:
            number = len(self._workers)
            worker = threading.Thread(target=self._work, args=(number,), name=f"rowfeed-{number}", daemon=True)
            self._workers.append(worker)
            worker.start()

    def pause(self, seconds: float = _PAUSE_SECONDS) -> None:
        """End the threads, after their current tasks."""
        if not self.forked:
            workers, self._workers = self._workers, []
            for _ in workers:
                self._tokens.put(None)
            join_briefly(workers, seconds)

    def close(self) -> None:
        """Cancel all tasks, and end the threads."""
        self.cancel()
        self.pause(_CLOSE_SECONDS)

    def cancel(self) -> None:
        """Drop the queued tasks, and end the waits of the running ones and of `wait`. This does not block."""
        if self.forked or self.closed:
            return
        self.closed = True
        self._waiter.put(None)
        with suppress(InvalidStateError):
            self._ended.set_result(None)
        self._grouped.clear()
        with suppress(IndexError):
            while True:
                self._singles.popleft()[1].cancel()

    @property
    def _caught(self) -> type[BaseException]:
        # Without threads, Ctrl-C arrives inside a task.
        return BaseException if self.size else Exception

    def _put(self, queue: deque[Any], entry: Any) -> None:
        if not self.closed:
            queue.append(entry)
            self._tokens.put(None)
            if self._idle:
                self.turns.flags[-1] = 1

    def _settle(self, task: Callable[[], Result], future: Future[Result]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                result = task()
            except self._caught as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    def _run_next(self) -> None:
        try:
            call = self._singles.popleft()[0]
        except IndexError:
            try:
                call = self._grouped.popleft()
            except IndexError:
                return
        call()

    def _work(self, number: int) -> None:
        me, flags = threading.current_thread(), self.turns.flags
        self.turns.join(number)
        with until(self._ended):
            while me in self._workers and not self.closed:
                self._idle, flags[number] = self._idle + 1, 0
                self._tokens.get()
                self._idle, flags[number], flags[-1] = self._idle - 1, 1, 0
                if me in self._workers:
                    self._run_next()
        flags[number] = 0


def _wake(waiter: SimpleQueue[None], _: object) -> None:
    waiter.put(None)


class _Group:
    def __init__(
        self, put: Callable[[Callable[[], None]], None], caught: type[BaseException], plan: Callable[[], Sequence[Task]]
    ) -> None:
        self.finished: Future[None] = Future()
        self._put, self._caught = put, caught
        self._error: BaseException | None = None
        # One entry for each task that has not ended. The task that takes the first entry is the last.
        self._running = [True]
        put(partial(self._run, partial(self._start, plan)))

    def _start(self, plan: Callable[[], Sequence[Task]]) -> None:
        tasks = plan()
        self._running += [False] * len(tasks)
        for task in tasks:
            self._put(partial(self._run, task))

    def _run(self, task: Task) -> None:
        later = None
        try:
            later = task()
        except self._caught as error:
            self._error = self._error or error
        if later and later.ready:
            later.ready.add_done_callback(lambda _: self._put(partial(self._run, later.task)))
        elif later:
            self._put(partial(self._run, later.task))
        elif self._running.pop():
            if self._error:
                self.finished.set_exception(self._error)
            else:
                self.finished.set_result(None)


@atexit.register
def _close_all() -> None:
    # A kernel that outlived the interpreter would write to freed memory.
    for pool in list(_pools):
        pool.close()
