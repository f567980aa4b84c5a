"""The one process pool, for the loader's transforms and for jobs.

The standard pools and loky do not fit: they give up on every task when one worker dies, and their
workers outlive a killed parent. Here each worker has a thread in the parent, its supervisor, which takes
tasks from one queue and then waits on that worker alone. So a death has one known victim, and an
idle pool uses no CPU.
"""

import os
import queue
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from rowfeed._core import BufferPool
from rowfeed._errors import Error
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.mailbox import Mailbox, nameless_file
from rowfeed._runtime.pickling import Codec, dump_setup
from rowfeed._runtime.spawn import LaunchSettings, WorkerProcess
from rowfeed._runtime.worker import IDLE_BUFFER_BYTES

# Far more than a machine has cores.
MOST_PROCESSES = 2048
# How long an idle worker gets to end by itself.
_GRACE_SECONDS = 0.5


class WorkerDied(Error):
    """A worker process ended before it had finished a task."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""


class BusyWorker(NamedTuple):
    worker: WorkerProcess
    seconds: float


class ProcessPool:
    """Worker processes, each of which calls `setup()` once and then its result for each task.

    `setup`, arguments and results cross by cloudpickle, and the arrays in them through shared memory.
    If `setup` raises, so does each task. A worker that dies fails its task, or its next one if it was
    idle, with `WorkerDied`, and is replaced. Workers end with the pool, and with this process.

    Args:
        threads: For libraries such as BLAS, in each worker. The default is its share of the cores.
        variables: Additions to the workers' environment.
        ahead: Send a busy worker its next task too. That suits many short tasks.
        arguments: One for each worker, which its `setup` is called with. A replacement gets the same one.
    """

    def __init__(
        self,
        size: int,
        setup: Callable[..., Callable[..., Any]],
        *,
        threads: int | None = None,
        variables: Mapping[str, str] | None = None,
        ahead: bool = False,
        arguments: Sequence[Any] = (),
    ) -> None:
        self.size, self._process = size, os.getpid()
        pickled_setup, codec = dump_setup([partial(setup, each) for each in arguments] or [setup] * size)
        launch = LaunchSettings(pickled_setup, threads or max(1, share_of_cores() // size), variables or {})
        self._state = state = _PoolState(launch, codec)
        # The threads know only this state, so a pool that is dropped ends its workers.
        self._close = weakref.finalize(self, state.close, self._process)
        try:
            for number in range(size):
                state.supervisors.append(_Supervisor(state, number, depth=1 + ahead))
        except BaseException:
            self.close()
            raise

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a forked child, which the workers do not serve."""
        return self._process != os.getpid()

    @property
    def usable(self) -> bool:
        return not (self.forked or self._state.closed)

    def submit(self, *args: Any) -> Future[Any]:
        """Queue a task, which can be cancelled until it is sent. Its arguments are pickled only then."""
        if self.forked:
            raise RuntimeError("Worker processes cannot be used from a fork of the process that started them.")
        future: Future[Any] = Future()
        self._state.tasks.put((future, args))
        if self._state.closed:
            self._state.fail_queued()
        return future

    def running(self, future: Future[Any]) -> BusyWorker | None:
        """Return the worker that this task waits for, and for how long it has given no answer."""
        busy = []
        for supervisor in self._state.supervisors:
            if (child := supervisor.child) and (tasks := supervisor.sent.copy()):
                busy.append(BusyWorker(child, time.monotonic() - supervisor.since))
                if any(sent.future is future for sent in tasks):
                    return busy[-1]
        # A task in the queue waits for any worker, so the one that answered last counts.
        is_queued = not (future.running() or future.done())
        return min(busy, key=lambda each: each.seconds) if is_queued and len(busy) == self.size else None

    def close(self) -> None:
        """End the workers now. Unfinished tasks fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _PoolState:
    """What a pool shares with its supervisors."""

    def __init__(self, launch: LaunchSettings, codec: Codec) -> None:
        self.launch, self.codec, self.buffers = launch, codec, BufferPool(IDLE_BUFFER_BYTES)
        # This queue is safe to use from the garbage collector. None wakes the threads when it is closed.
        self.tasks: queue.SimpleQueue[tuple[Future[Any], tuple[Any, ...]] | None] = queue.SimpleQueue()
        self.supervisors: list[_Supervisor] = []
        self.closed = False

    def fail_queued(self) -> None:
        with suppress(queue.Empty):
            while True:
                if (task := self.tasks.get_nowait()) and task[0].set_running_or_notify_cancel():
                    task[0].set_exception(_closed())
        self.tasks.put(None)

    def close(self, owner: int) -> None:
        if owner != os.getpid():
            return
        self.closed = True
        self.fail_queued()
        for spare_idle in (True, False):
            for supervisor in self.supervisors:
                if (child := supervisor.child) and not (spare_idle and supervisor.has_answered and not supervisor.sent):
                    child.kill()
            deadline = time.monotonic() + (_GRACE_SECONDS if spare_idle else 10 * _GRACE_SECONDS)
            for supervisor in self.supervisors:
                if supervisor.thread is not threading.current_thread():
                    supervisor.thread.join(max(0.0, deadline - time.monotonic()))
        self.buffers.close()


class _Sent(NamedTuple):
    future: Future[Any]
    notice: bytes


class _Supervisor:
    """A thread that sends tasks to one worker process, waits for its answers, and replaces it if it dies."""

    def __init__(self, state: _PoolState, number: int, depth: int) -> None:
        self._state, self._number = state, number
        # The worker visits these in turn. The first belongs to the oldest task that was sent.
        self._mailboxes = deque(Mailbox(nameless_file(), state.buffers) for _ in range(depth))
        self.sent: deque[_Sent] = deque()
        self.child: WorkerProcess | None = None
        self.has_answered, self.since = False, 0.0
        self.thread = threading.Thread(target=self._run, name=f"rowfeed-process-{number}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        state = self._state
        try:
            with suppress(OSError):  # the first task tries again, and reports it
                self._spawn()
            while not state.closed:
                if not self.sent or (len(self.sent) < len(self._mailboxes) and self._may_send_ahead()):
                    self._send_next()
                else:
                    self._finish_oldest()
        finally:
            if self.child:
                if self.sent or not self.has_answered:
                    self.child.kill()
                self.child.end()
            for mailbox in self._mailboxes:
                mailbox.close()
            while self.sent:
                self.sent.popleft().future.set_exception(_closed())
            state.tasks.put(None)

    def _may_send_ahead(self) -> bool:
        return self._state.tasks.qsize() > sum(not supervisor.sent for supervisor in self._state.supervisors)

    def _send_next(self) -> None:
        try:
            task = self._state.tasks.get(block=not self.sent)
        except queue.Empty:
            return
        if task is None or not task[0].set_running_or_notify_cancel():
            return
        future, args = task
        try:
            notice = self._mailboxes[len(self.sent)].write(self._state.codec.encode(args))
        except Exception as error:
            future.set_exception(error)
            return
        if not self.sent:
            self.since = time.monotonic()
        self.sent.append(_Sent(future, notice))
        if self.child:
            self.child.notify(notice)

    def _finish_oldest(self) -> None:
        try:
            value, remote_traceback = self._receive()
        except Exception as error:
            value, failed = _closed() if self._state.closed else error, True
        else:
            if failed := remote_traceback is not None:
                value.__cause__ = RemoteTraceback(f"in a worker process:\n\n{remote_traceback}")
        self._mailboxes.rotate(-1)
        self.since = time.monotonic()
        future = self.sent.popleft().future
        (future.set_exception if failed else future.set_result)(value)

    def _receive(self) -> Any:
        child = self.child or self._spawn()
        if not (notice := child.next_notice()):
            self.child = None
            raise WorkerDied(f"Worker process {child.pid} {_how_it_ended(child.end())}")
        self.has_answered = True
        return self._state.codec.decode(self._mailboxes[0].read(notice))

    def _spawn(self) -> WorkerProcess:
        self.has_answered = False
        self.child = child = WorkerProcess(self._state.launch, [mailbox.file for mailbox in self._mailboxes])
        if self._state.closed:
            child.kill()
        child.send_setup(self._number)
        for sent in self.sent:
            child.notify(sent.notice)
        return child


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}."
    name = next((known.name for known in signal.Signals if known == -status), "a signal")
    cause = " The usual cause is that the machine or container ran out of memory." if name == "SIGKILL" else ""
    return f"was killed by {name} (signal {-status}).{cause}"


def _closed() -> RuntimeError:
    return RuntimeError("The worker processes were closed before this task was done.")
