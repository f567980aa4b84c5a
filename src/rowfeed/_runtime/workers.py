"""Worker processes as a loader keeps them: started at first use, kept across passes, and watched."""

import sys
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any

from rowfeed._errors import warn
from rowfeed._runtime.processes import ProcessPool, WorkerDied

# A worker that gives no answer for this long is reported. It may only be slow, so it is not ended.
STUCK_SECONDS = 20.0
# Starting workers anew is likely quicker than waiting out an unwanted task that has run this long.
_WORTH_WAITING_SECONDS = 5.0
_DOZE_SECONDS = 0.3
_ABANDONED = "The loader was closed while it was being read."


class Workers:
    """A loader's process pool. Errors call the code in `setup` by the name of its `argument`."""

    def __init__(self, size: int, setup: Callable[[], Callable[..., Any]], argument: str) -> None:
        self.size, self._setup, self._argument = size, setup, argument
        self._pool: ProcessPool | None = None

    def open(self) -> "Tasks":
        """Start the workers if need be, and return a new group of tasks. Call it on the consumer's thread."""
        if self._pool is None or not self._pool.usable:
            # JAX would claim most of a GPU's memory in each worker.
            variables = {"JAX_PLATFORMS": "cpu"}
            if jax := sys.modules.get("jax"):
                variables["JAX_ENABLE_X64"] = str(jax.config.jax_enable_x64)
            try:
                self._pool = ProcessPool(self.size, self._setup, threads=1, variables=variables, ahead=True)
            except OSError:
                raise
            except Exception as error:
                raise TypeError(
                    f"{self._argument} cannot be sent to worker processes: {error}. "
                    "Let it make its locks, files and connections when it is first called, rather than hold them."
                ) from error
        return Tasks(self._pool)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pool": None}


class Tasks:
    """The tasks of one reader, which are abandoned together. Any thread may use it."""

    # A generator that is collected at exit may call `abandon` when this module's globals are gone.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._wanted: set[Future[Any]] = set()
        self._abandoned: Future[None] = Future()
        self._patience = STUCK_SECONDS

    def submit(self, *args: Any) -> Future[Any]:
        if self._abandoned.done():
            raise CancelledError(_ABANDONED)
        future = self._pool.submit(*args)
        self._wanted.add(future)
        return future

    def doze(self, future: Future[Any]) -> None:
        """Wait a short while for the last of several tasks. Waking for each of them would take the workers' cores."""
        wait([future, self._abandoned], _DOZE_SECONDS, FIRST_COMPLETED)

    def result(self, future: Future[Any], subject: str) -> Any:
        """Wait for a task. `subject` is what messages call it."""
        while not future.done():
            if self._abandoned.done():
                raise CancelledError(_ABANDONED)
            if not wait([future, self._abandoned], STUCK_SECONDS / 8, FIRST_COMPLETED).done:
                self._report_if_stuck(future, subject)
        self._wanted.discard(future)
        if isinstance(death := future.exception(), WorkerDied):
            raise WorkerDied(f"{subject[0].upper()}{subject[1:]} did not finish. {death}")
        return future.result()

    def abandon(self) -> None:
        """Drop the tasks that have not started, and wake all who wait."""
        if self._is_exiting() or self._pool.forked or self._abandoned.done():
            return
        self._abandoned.set_result(None)
        wanted, self._wanted = self._wanted.copy(), set()
        started = [self._pool.running(future) for future in wanted if not future.cancel()]
        if any(running and running.seconds > _WORTH_WAITING_SECONDS for running in started):
            self._pool.close()

    def _report_if_stuck(self, future: Future[Any], subject: str) -> None:
        running = self._pool.running(future)
        if running and running.seconds > self._patience:
            self._patience = 2 * running.seconds
            running.worker.print_stack()
            warn(
                f"Worker process {running.worker.pid} may be stuck: it has not answered for {running.seconds:.0f} s, "
                f"and {subject} waits for it. It was asked to print its stack to stderr."
            )
