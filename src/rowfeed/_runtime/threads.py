"""The loader's thread pool, which can be paused and can also run without threads.

The queue is the core's. A thread runs native work from it without the GIL, and comes back only for a task in Python.
Threads start with `resume`, and `pause` ends them but keeps the queue. So a loader holds no thread between passes, and
still finds its read-ahead when the next pass begins.

No lock is held while Python runs. `close` may therefore be called from anywhere, even from a signal handler that has
interrupted the pool's own code.
"""

import atexit
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from rowfeed import _core
from rowfeed._runtime.parallel import join_briefly, until

Task = Callable[[], object] | _core.Work

# How long to wait for a task that is still running. Ours take milliseconds; a user's may be stuck.
_PAUSE_SECONDS, _CLOSE_SECONDS = 3.0, 0.6

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class TaskGroup:
    """Tasks that may run side by side, and may add more. Urgent ones run before all others."""

    def __init__(self, pool: "ThreadPool", is_urgent: bool = False) -> None:
        self._pool, self.is_urgent, self.native = pool, is_urgent, _core.Group()
        self.error: BaseException | None = None  # the first of its tasks in Python

    @property
    def done(self) -> bool:
        return self.native.done

    def add(self, task: Task, after: Future[None] | None = None) -> "TaskGroup":
        """Queue a task. One in Python may wait for a future, and holds no thread meanwhile."""
        self._pool.submit(self, task, after)
        return self

    def check(self) -> None:
        """Raise the first error of its tasks, once. It must be done."""
        self.native.check()
        if self.error:
            try:
                raise self.error
            finally:
                # The traceback leads back here, and would keep the tasks' memory until the next garbage collection.
                self.error = None


class ThreadPool:
    """Runs the tasks of groups. With no threads, `wait` runs them."""

    def __init__(self, threads: int) -> None:
        self.size, self.closed = threads, False
        self._queue, self._process = _core.Pool(), os.getpid()
        # The queue knows a task in Python by its number.
        self._tasks: dict[int, tuple[TaskGroup, Callable[[], object]]] = {}
        self._numbers = itertools.count()
        self._ended: Future[None] = Future()
        self._workers: list[threading.Thread] = []
        self.helper: threading.Thread | None = None  # the thread that is running tasks in `wait`
        _pools.add(self)

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a forked child, where the threads are gone and locks may be stuck."""
        return self._process != os.getpid()

    def submit(self, group: TaskGroup, task: Task, after: Future[None] | None) -> None:
        queue, number = self._queue, next(self._numbers)
        if isinstance(task, _core.Work):
            queue.submit(group.native, task, group.is_urgent)
            return
        queue.begin(group.native)
        self._tasks[number] = group, task
        if self.closed:
            self._tasks.clear()
        elif after:
            after.add_done_callback(lambda _: queue.submit_token(number, is_urgent=False))
        else:
            queue.submit_token(number, group.is_urgent)

    def wait(self, group: TaskGroup) -> None:
        """Return when the group is done or the pool is closed."""
        self.resume()
        self.helper = None if self.size else threading.current_thread()
        try:
            with until(self._ended):
                while not (group.done or self.closed):
                    self._run(self._queue.wait(group.native, helps=not self.size))
        finally:
            self.helper = None

    def resume(self) -> None:
        while len(self._workers) < self.size and not self.closed:
            name = f"rowfeed-{len(self._workers)}"
            worker = threading.Thread(target=self._work, args=(self._queue.shift,), name=name, daemon=True)
            self._workers.append(worker)
            worker.start()

    def pause(self, seconds: float = _PAUSE_SECONDS) -> None:
        """End the threads, after their current tasks."""
        if not self.forked:
            workers, self._workers = self._workers, []
            self._queue.dismiss()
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
        self._queue.close()
        with suppress(InvalidStateError):
            self._ended.set_result(None)
        self._tasks.clear()

    def _work(self, shift: int) -> None:
        _wake_without_preempting()
        with until(self._ended):
            while (number := self._queue.serve(shift)) is not None:
                self._run(number)

    def _run(self, number: int | None) -> None:
        group, task = (None, None) if number is None else self._tasks.pop(number, (None, None))
        if group is None or task is None:
            return
        try:
            task()
        except BaseException as error:
            # Without threads, Ctrl-C arrives inside a task.
            if not (self.size or isinstance(error, Exception)):
                raise
            group.error = group.error or error
        del task
        self._queue.end(group.native)


def _wake_without_preempting() -> None:
    """Keep this thread's share of the CPU, but do not let it take the core of the consumer that wakes it."""
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes refuse these calls
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@atexit.register
def _close_all() -> None:
    pools = list(_pools)
    for pool in pools:
        pool.close()
    # A daemon thread that is inside PyArrow's reader when the interpreter ends would abort the process.
    join_briefly([helper for pool in pools if not pool.forked and (helper := pool.helper)], _CLOSE_SECONDS)
