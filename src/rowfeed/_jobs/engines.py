"""Where tasks run: on this thread, on threads, in processes or on Ray."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from rowfeed._jobs.options import JobOptions

# Called once in each process. What it returns is called for each task.
Setup = Callable[[], Callable[..., Any]]


class Engine(Protocol):
    @property
    def capacity(self) -> int:
        """How many tasks to hand over at a time."""

    def submit(self, *arguments: Any) -> Future[Any]: ...

    def death(self, error: BaseException) -> str | None:
        """How the worker ended, if that and not the task's own code is the cause of this error."""

    def close(self) -> None: ...


def start_engine(setup: Setup, options: JobOptions, on_threads: bool, most_tasks: int | None) -> Engine:
    if options.engine == "ray":
        from rowfeed._jobs.ray_engine import RayEngine

        return RayEngine(setup, options)
    size = min(options.local_workers, most_tasks or options.local_workers)
    return _Threads(setup, size) if on_threads or not size else _Processes(setup, size)


def not_portable(error: Exception) -> TypeError:
    return TypeError(
        f"The job cannot be sent to its workers: {error}. Open files, locks and connections on first use, "
        "or in setup. Or pass processes=0 to run it in this process."
    )


class _Threads:
    def __init__(self, setup: Setup, size: int) -> None:
        self._run = setup()
        # One task waits, so that a stream's next payload is read while the threads work.
        self.capacity = size + 1
        self._pool = ThreadPoolExecutor(size, thread_name_prefix="rowfeed-job") if size else None

    def submit(self, *arguments: Any) -> Future[Any]:
        if self._pool:
            return self._pool.submit(self._run, *arguments)
        future: Future[Any] = Future()
        future.set_result(self._run(*arguments))
        return future

    def death(self, error: BaseException) -> None:
        return None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


class _Processes:
    def __init__(self, setup: Setup, size: int) -> None:
        from rowfeed._runtime.processes import ProcessPool

        # Sums of floats depend on the number of threads, and that must not depend on the number of workers.
        try:
            self._pool = ProcessPool(size, setup, threads=1)
        except (pickle.PicklingError, TypeError) as error:
            raise not_portable(error) from error
        self.capacity = 2 * size

    def submit(self, *arguments: Any) -> Future[Any]:
        return self._pool.submit(*arguments)

    def death(self, error: BaseException) -> str | None:
        from rowfeed._runtime.processes import WorkerDied

        return str(error) if isinstance(error, WorkerDied) else None

    def close(self) -> None:
        self._pool.close()
