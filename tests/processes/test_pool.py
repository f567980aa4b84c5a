import os
import signal
import subprocess
import sys
import textwrap
import threading
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pytest
from support import run_python

from rowfeed._runtime.pickling import Codec
from rowfeed._runtime.processes import ProcessPool, WorkerDied


def calling(size=1, **options):
    """A pool whose tasks are a function and its arguments."""
    return ProcessPool(size, lambda: lambda function, *args: function(*args), **options)


@pytest.fixture(scope="module")
def pool():
    with calling(ahead=True) as pool:
        yield pool


def test_setup_runs_once_in_each_worker():
    def setup():
        seen = []
        return lambda item: (seen.append(item), os.getpid(), len(seen))[1:]

    with ProcessPool(2, setup) as pool:
        results = [future.result() for future in [pool.submit(item) for item in range(50)]]
    pids = {pid for pid, _ in results}
    assert os.getpid() not in pids
    assert sum(max(count for its_pid, count in results if its_pid == pid) for pid in pids) == 50
    assert not any(map(psutil.pid_exists, pids))


def test_arrays_cross_whole_writable_and_for_keeps(pool):
    arrays = [np.full(size, size % 251, np.uint8) for size in (0, 1, 3 << 20, 100, 1 << 18, 5 << 20, 7)]
    arrays += [np.arange(12.0).reshape(3, 4).T, np.arange(10)[::2], np.array(3), np.empty((0, 3))]
    results = [future.result() for future in [pool.submit(lambda array: array, array) for array in arrays]]
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, array, strict=True)
        assert result.flags.writeable
        assert result.flags.aligned


def test_a_slice_crosses_without_the_rest_of_its_array():
    table = pa.table({"text": ["x" * 100] * 1000, "lists": [[1, 2]] * 1000}).slice(500, 2)
    parts = Codec().encode(table)
    assert sum(map(len, parts)) < 2000
    assert Codec().decode(parts) == table


def test_errors_keep_their_type_and_traceback(pool):
    class Awkward(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.lock = threading.Lock()

    def fail_awkwardly():
        raise Awkward(code=7)

    with pytest.raises(Awkward, match="code 7") as caught:
        pool.submit(fail_awkwardly).result()
    assert "in fail_awkwardly" in str(caught.value.__cause__)


def test_what_cannot_be_pickled_fails_only_its_task(pool):
    futures = [pool.submit(threading.Lock), pool.submit(str, threading.Lock()), pool.submit(abs, -1)]
    assert [type(future.exception()) for future in futures] == [TypeError, TypeError, type(None)]


def test_a_failed_setup_fails_every_task():
    with ProcessPool(1, lambda: 1 / 0) as pool:
        assert [type(pool.submit().exception()) for _ in range(2)] == [ZeroDivisionError] * 2


@pytest.mark.parametrize(
    ("die", "message"), [(partial(signal.raise_signal, signal.SIGKILL), "SIGKILL"), (partial(sys.exit, 3), "status 3")]
)
def test_a_death_fails_one_task(pool, die, message):
    futures = [pool.submit(abs, -1), pool.submit(die), pool.submit(abs, -2), pool.submit(abs, -3)]
    with pytest.raises(WorkerDied, match=message):
        futures.pop(1).result()
    assert [future.result() for future in futures] == [1, 2, 3]


def test_a_death_is_seen_although_the_worker_has_forked(pool):
    def fork_and_die():
        if os.fork():
            os._exit(5)
        signal.pause()

    with pytest.raises(WorkerDied, match="status 5"):
        pool.submit(fork_and_die).result()


def test_a_worker_killed_while_idle_is_reported(pool):
    os.kill(pool.submit(os.getpid).result(), signal.SIGTERM)
    with pytest.raises(WorkerDied, match="SIGTERM"):
        pool.submit(abs, 1).result()
    assert pool.submit(abs, 1).result() == 1


def test_workers_leave_ctrl_c_to_the_parent(pool):
    assert pool.submit(os.getpgrp).result() != os.getpgrp()
    assert pool.submit(signal.raise_signal, signal.SIGINT).exception() is None


def test_close_fails_what_is_unfinished():
    with calling() as pool:
        pid = pool.submit(os.getpid).result()
        futures = [pool.submit(signal.pause) for _ in range(3)]
    assert all("closed" in str(future.exception()) for future in [*futures, pool.submit(abs, 1)])
    assert not psutil.pid_exists(pid)


def test_a_queued_task_names_the_worker_that_holds_it_up(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with calling() as pool:
        pid = pool.submit(os.getpid).result()
        futures = [pool.submit(fifo.read_text), pool.submit(abs, 1)]
        with open(fifo, "w"):
            assert [pool.running(future).worker.pid for future in futures] == [pid, pid]
        assert futures[1].result() == 1
        assert pool.running(futures[1]) is None


def test_a_dropped_pool_leaves_nothing():
    before = psutil.Process().num_fds(), threading.active_count()
    pool = calling(2)
    pid = pool.submit(os.getpid).result()
    del pool
    assert not psutil.pid_exists(pid)
    assert (psutil.Process().num_fds(), threading.active_count()) <= before


def test_workers_have_the_parents_surroundings(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_here.py").write_text("VALUE = 5")
    (tmp_path / "pickle.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    with calling(threads=1) as pool:
        seen = pool.submit(lambda: (__import__("only_here").VALUE, os.getcwd(), os.environ["OMP_NUM_THREADS"]))
        assert seen.result() == (5, str(tmp_path), "1")


def test_without_memfd_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with calling() as pool:
        assert pool.submit(np.negative, np.ones(1 << 20)).result().sum() == -(1 << 20)
        assert not list(tmp_path.iterdir())


def test_an_unguarded_script_runs_once_and_keeps_its_classes(tmp_path):
    script = """
        from rowfeed._runtime.processes import ProcessPool
        print("started")
        class Box:
            def scale(self):
                return SCALE
        SCALE = 1
        pool = ProcessPool(1, lambda: lambda: (print("worked"), Box())[1])
        box = pool.submit().result()
        SCALE = 2
        print(type(box) is Box, box.scale())
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, "-uWerror", tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\nworked\nTrue 2\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a worker needs the GIL to end")
def test_a_busy_worker_ends_when_the_parent_is_killed():
    # The worker shares the output pipe, so this returns only when it has ended.
    done = run_python("""
        import itertools, os, signal
        from rowfeed._runtime.processes import ProcessPool

        def kill_parent_and_hold_the_gil():
            any(itertools.chain(map(os.kill, [os.getppid()], [signal.SIGKILL]), itertools.repeat(0)))

        pool = ProcessPool(1, lambda: kill_parent_and_hold_the_gil)
        pool.submit().result()
    """)
    assert done.returncode == -signal.SIGKILL


def test_a_fork_of_the_parent_leaves_the_workers_alone():
    done = run_python("""
        import os, sys
        from rowfeed._runtime.processes import ProcessPool
        pool = ProcessPool(1, lambda: os.getpid)
        before = pool.submit().result()
        if not os.fork():
            sys.exit(0 if pool.forked else 1)
        print(os.wait()[1], pool.submit().result() == before)
    """)
    assert done.stdout == "0 True\n"
