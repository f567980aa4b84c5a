"""Runs a job's tasks on this thread, on threads, in processes or on Ray."""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from rowfeed._jobs.job import Setup, not_portable
from rowfeed._jobs.options import JobOptions
from rowfeed._runtime.parallel import FOREVER, in_background, pause, until
from rowfeed._runtime.threads import TaskGroup, ThreadPool

_CLOSING_SECONDS = 0.25


class Engine(Protocol):
    @property
    def capacity(self) -> int:
        """How many tasks to hand over at a time."""

    def submit(self, *arguments: Any) -> Future[Any]: ...

    def death(self, error: BaseException) -> str | None:
        """Say how the worker ended, if that and not the task's own code is the cause of this error."""

    def close(self, at_once: bool) -> None:
        """End the tasks. Those that cannot be killed are waited for, unless `at_once` is set."""


def start_engine(setup: Setup, options: JobOptions, on_threads: bool, most_tasks: int | None) -> Engine:
    if options.engine == "ray":
        from rowfeed._jobs.ray_engine import RayEngine

        return RayEngine(setup, options)
    size, devices = min(options.local_workers, most_tasks or options.local_workers), options.devices or ()
    if on_threads or not size:
        return _ThreadEngine(partial(setup, *devices), size)
    return _ProcessEngine(setup, size, devices)


class _ThreadEngine:
    def __init__(self, setup: Setup, size: int) -> None:
        self._run, self._size = setup(), size
        # One task waits, so that a stream's next payload is read while the threads work.
        self.capacity = size + 1
        self._closed, self._futures = Future[None](), list[Future[Any]]()
        self._pool = ThreadPool(size)
        self._pool.resume()

    def submit(self, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if not self._size:
            future.set_result(self._run(*arguments))
            return future
        TaskGroup(self._pool).add(partial(self._run_until_closed, arguments, future))
        self._futures = [each for each in self._futures if not each.done()] + [future]
        return future

    def death(self, error: BaseException) -> None:
        return None

    def close(self, at_once: bool) -> None:
        # This ends the tasks' waits for a server. One that computes goes on, and may still publish its files.
        self._closed.set_result(None)
        try:
            if not at_once:
                wait(self._futures, FOREVER)
        finally:
            with suppress(TimeoutError):
                in_background(self._pool.close, _CLOSING_SECONDS)

    def _run_until_closed(self, arguments: tuple[Any, ...], future: Future[Any]) -> None:
        try:
            with until(self._closed):
                pause(0)
                future.set_result(self._run(*arguments))
        except BaseException as error:
            future.set_exception(error)


class _ProcessEngine:
    def __init__(self, setup: Setup, size: int, devices: Sequence[Any]) -> None:
        from rowfeed._runtime.processes import ProcessPool

        # Sums of floats depend on the number of threads, and that must not depend on the number of workers.
        try:
            self._pool = ProcessPool(size, setup, threads=1, arguments=devices)
        except (pickle.PicklingError, TypeError) as error:
            raise not_portable(error) from error
        self.capacity = 2 * size

    def submit(self, *arguments: Any) -> Future[Any]:
        return self._pool.submit(*arguments)

    def death(self, error: BaseException) -> str | None:
        from rowfeed._runtime.processes import WorkerDied

        return str(error) if isinstance(error, WorkerDied) else None

    def close(self, at_once: bool) -> None:
        self._pool.close()
