"""Runs a job's tasks as Ray tasks, so that they spread over whatever nodes there are at the time."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from rowfeed._errors import JobError
from rowfeed._jobs.job import Setup, not_portable
from rowfeed._jobs.options import JobOptions
from rowfeed._runtime.processes import RemoteTraceback

try:
    import ray
except ImportError as error:
    raise ImportError("engine='ray' needs Ray. Install it with: pip install 'rowfeed[ray]'") from error

# In a Ray worker: what the latest job's setup returned. Ray reuses its workers, so a model is loaded once in each.
_prepared: dict[str, Callable[..., Any]] = {}

_DEATHS = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)


class RayEngine:
    def __init__(self, setup: Setup, options: JobOptions) -> None:
        self._limit = options.processes
        # By default Ray ends a worker after each task that used a GPU.
        self._remote = ray.remote(**{"max_calls": 0, **(options.ray_options or {})})(_run)
        self._running: dict[Future[Any], Any] = {}
        self._token = secrets.token_hex(8)
        if not ray.is_initialized():
            ray.init()
        # In a list, Ray passes the reference, so only workers that have no copy fetch the dataset.
        try:
            self._setup = [ray.put(setup)]
        except TypeError as error:
            raise not_portable(error) from error

    @property
    def capacity(self) -> int:
        # Tasks beyond the cores wait in Ray's queue, where an autoscaler sees them.
        return self._limit or max(2, 2 * int(ray.cluster_resources().get("CPU", 0)))

    def submit(self, *arguments: Any) -> Future[Any]:
        reference = self._remote.remote(self._token, self._setup, *arguments)
        future: Future[Any] = Future()
        self._running = {each: its for each, its in self._running.items() if not each.done()} | {future: reference}
        reference.future().add_done_callback(lambda done: _pass_on(done, future))
        return future

    def death(self, error: BaseException) -> str | None:
        return f"Ray reports: {error}" if isinstance(error, _DEATHS) else None

    def close(self, at_once: bool) -> None:
        for future, reference in self._running.items():
            if not future.done():
                ray.cancel(reference, force=True)


def send_by_value(module: ModuleType) -> None:
    """Send this module's classes and functions with the job, for nodes that cannot import it."""
    ray.cloudpickle.register_pickle_by_value(module)


def _run(token: str, setup: list[Any], *arguments: Any) -> Any:
    if token not in _prepared:
        _prepared.clear()
        _prepared[token] = ray.get(setup[0])()
    return _prepared[token](*arguments)


def _pass_on(done: Future[Any], future: Future[Any]) -> None:
    try:
        future.set_result(_outcome(done))
    except BaseException as error:
        future.set_exception(error)


def _outcome(done: Future[Any]) -> Any:
    """Raise the task's own error, as the other engines do, and not Ray's wrapping of it."""
    error = done.exception()
    if error is None or isinstance(error, _DEATHS):
        return done.result()
    if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(error.cause, ray.exceptions.RayError):
        raise error.cause from RemoteTraceback(f"in a Ray worker:\n\n{error}")
    failure = JobError(f"Ray could not run a task: {type(error).__name__}. Every node needs the job's modules.")
    failure.add_note(str(error))
    raise failure
