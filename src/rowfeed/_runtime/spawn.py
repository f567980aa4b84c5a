"""Starts and ends one worker process."""

import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rowfeed._runtime.mailbox import NOTICE
from rowfeed._runtime.worker import PROGRAM, STACK_SIGNAL

# Each of these libraries starts a thread per core, in every process, unless it is told otherwise.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
)

_children: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()
_spawning = threading.RLock()


class LaunchSettings:
    """The parent's surroundings at one moment, so that a replacement starts as the first worker did."""

    def __init__(self, pickled_setup: bytes, threads: int, variables: Mapping[str, str]) -> None:
        self.pickled_setup = pickled_setup
        self.path, self.argv, self.folder = list(sys.path), list(sys.argv), None
        with suppress(FileNotFoundError):
            self.folder = os.getcwd()
        # With one hash seed, all workers agree on the order of a set.
        self.environment = {"PYTHONHASHSEED": "0", **os.environ, **variables}
        for name in _THREAD_VARIABLES:
            given = os.environ.get(name, "")
            self.environment[name] = given if given.isdecimal() and 0 < int(given) < threads else str(threads)


class WorkerProcess:
    """A new interpreter, in a process group of its own, which a terminal's Ctrl-C does not reach."""

    def __init__(self, launch: LaunchSettings, files: Sequence[io.FileIO]) -> None:
        self._launch = launch
        with _spawning:
            their_requests, self._requests = _pipe()
            self._replies, their_replies = _pipe()
            their_stdin, self._lifeline = _pipe()
            with their_requests, their_replies, their_stdin:
                self._descriptors = [file.fileno() for file in (their_requests, their_replies, *files)]
                try:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-c", PROGRAM],
                        stdin=their_stdin,
                        cwd=launch.folder,
                        env=launch.environment,
                        pass_fds=self._descriptors,
                        process_group=0,
                    )
                except BaseException:
                    self._close_pipes()
                    raise
            self.pid = self._process.pid
            _children.add(self)

    def send_setup(self, number: int) -> None:
        """Send what the worker needs to begin. This waits for it if `setup` is large."""
        launch = self._launch
        for value in ((launch.path, launch.argv, self._descriptors, number), launch.pickled_setup):
            rest = memoryview(pickle.dumps(value))
            with suppress(OSError):  # it died, which its first task will show
                while rest:
                    rest = rest[self._lifeline.write(rest) :]

    def notify(self, notice: bytes) -> None:
        with suppress(OSError):
            self._requests.write(notice)

    def next_notice(self) -> bytes:
        """Wait for the notice of a reply. It is empty if the process has ended."""
        return self._replies.read(NOTICE.size)

    def print_stack(self) -> None:
        self._process.send_signal(STACK_SIGNAL)

    def kill(self) -> None:
        """Kill the process, and any that it started."""
        with suppress(OSError):
            if self._process.returncode is None:
                os.killpg(self.pid, signal.SIGKILL)

    def end(self) -> int:
        """Let the process finish, and return its exit status."""
        self._requests.close()
        self._replies.readall()
        self.kill()
        self._close_pipes()
        return self._process.wait()

    def disown(self) -> None:
        """Let go of the worker in a fork of the parent, which must not keep it alive."""
        self._close_pipes()
        self._process.returncode = 0

    def _close_pipes(self) -> None:
        for pipe in (self._requests, self._replies, self._lifeline):
            pipe.close()


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    reading, writing = os.pipe()
    return io.FileIO(reading, "r"), io.FileIO(writing, "w")


def _after_fork() -> None:
    global _spawning
    _spawning = threading.RLock()
    for child in list(_children):
        child.disown()


# A fork in the middle of a spawn would hold pipes that nothing knows of yet.
os.register_at_fork(
    before=lambda: _spawning.acquire(), after_in_parent=lambda: _spawning.release(), after_in_child=_after_fork
)
