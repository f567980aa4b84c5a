"""Transforms, ownership of batches, and every way in which a pass can end."""

import gc
import os
import signal
import threading
import traceback

import numpy as np
import pytest
from support import ids, loader, loader_threads, run_python, write, write_ids

import rowfeed as rf


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), *[[500] * 4] * 5)


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_a_transforms_result_is_one_step_whatever_it_is(data, threads):
    results = [None, 0, [], StopIteration()]
    batches = loader(data, 100, threads=threads, transform=lambda batch: results[batch["id"][0] // 100 % 4])
    assert list(batches) == results * 25


@pytest.mark.parametrize(("threads", "elsewhere"), [(0, False), (2, True)])
def test_a_transform_runs_off_the_training_thread(data, threads, elsewhere):
    found = set(loader(data, 100, threads=threads, transform=lambda _: threading.get_ident()))
    assert (threading.get_ident() not in found) == elsewhere


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this policy")
@pytest.mark.parametrize("threads", [0, 2])
def test_only_the_loaders_own_threads_are_scheduled_as_batch_work(data, threads):
    before = os.sched_getscheduler(0)
    found = set(loader(data, 100, threads=threads, transform=lambda _: os.sched_getscheduler(0)))
    assert found == {os.SCHED_BATCH if threads and before == os.SCHED_OTHER else before}
    assert os.sched_getscheduler(0) == before


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("error", [KeyError, rf.DataError, SystemExit])
def test_a_transforms_exception_arrives_in_order_with_its_traceback(data, threads, error):
    def fail_at_row_3000(batch):
        if batch["id"][0] == 3000:
            raise error("no good")
        return batch

    seen, batches = [], loader(data, 10, threads=threads, transform=fail_at_row_3000)
    with pytest.raises(error, match="no good") as caught:
        seen.extend(batches)
    assert ids(seen) == list(range(3000))
    assert "fail_at_row_3000" in "".join(traceback.format_exception(caught.value))
    assert not loader_threads()


def test_stop_iteration_in_a_transform_does_not_end_the_epoch_in_silence(data):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader(data, 10, transform=lambda _: next(iter(()))))


def test_iter_starts_nothing(data):
    batches = loader(data, 10)
    iter(batches)
    assert not loader_threads()
    assert batches.stats()["bytes_read"] == 0


def test_no_thread_outlasts_a_pass(data):
    batches = loader(data, 10, threads=3)
    for _ in batches:
        assert len(loader_threads()) == 3
        break
    assert not loader_threads()
    for _ in range(3):
        assert len(ids(batches)) == 10_000
        assert not loader_threads()


def test_an_abandoned_iterator_takes_its_threads_and_files_with_it(data):
    before = len(os.listdir("/dev/fd"))
    batches = iter(loader(data, 10, threads=2))
    next(batches)
    del batches
    gc.collect()
    assert not loader_threads()
    assert len(os.listdir("/dev/fd")) <= before


def test_close_ends_a_held_iterator_and_keeps_the_position(data):
    with loader(data, 10, threads=2) as batches:
        next(held := iter(batches))
    assert not loader_threads()
    with pytest.raises(RuntimeError, match="was closed"):
        next(held)
    assert ids(batches.steps(1)) == list(range(10, 20))


@pytest.mark.parametrize("output", ["numpy", "torch", "arrow", "pandas"])
def test_a_kept_view_is_never_overwritten(tmp_path, output):
    path = write(tmp_path / "data.parquet", {"id": np.arange(200_000)}, row_group_size=10_000)
    batches, kept = loader(path, 500, shuffle=True, memory="2MiB", output=output), []
    for step, batch in enumerate(batches.steps(1200)):
        if step % 50 == 0:
            view = batch["id"][7:9]
            kept.append((view, np.asarray(view).tolist()))
    batches.close()
    assert [np.asarray(view).tolist() for view, _ in kept] == [values for _, values in kept]


def test_changing_a_batch_changes_no_other(data):
    batches = loader(data, 64)
    for _ in range(2):
        seen = []
        for batch in batches:
            seen += batch["id"].tolist()
            batch["id"][:] = -1
        assert seen == list(range(10_000))


def test_stats(data):
    batches = loader(data, 300, shuffle=True, transform=lambda batch: batch)
    list(batches)
    stats = batches.stats()
    assert (stats["rows"], stats["batches"]) == (10_000, 34)
    assert stats["rows_per_second"] == pytest.approx(10_000 / stats["seconds"])
    assert 0 < stats["wait_seconds"] <= stats["seconds"]
    assert all(stats["stage_seconds"][stage] > 0 for stage in ("shuffle", "decode", "gather", "transform"))
    assert 80_000 < stats["peak_buffer_bytes"] < 1 << 30
    assert stats["decoders"] == {"id": {"direct": 20, "pyarrow": 0, "reasons": []}}


@pytest.mark.parametrize("library", ["math", "polars"])
def test_ctrl_c_and_exit_do_not_wait_for_a_stuck_transform(data, library):
    script = """
        import importlib, os, signal, sys, threading, time, rowfeed
        def stuck(batch):
            time.sleep(0.2)  # until the consumer waits
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        importlib.import_module(sys.argv[2])
        list(rowfeed.Loader(sys.argv[1], 10, output="numpy", threads=1, transform=stuck))
    """
    result = run_python(script, data, library)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.strip().endswith("KeyboardInterrupt")


def test_exit_and_fork_in_the_middle_of_a_pass(data):
    script = """
        import os, sys, rowfeed
        loader = rowfeed.Loader(sys.argv[1], 10, output="numpy", threads=2)
        batches = iter(loader)
        next(batches)
        if os.fork() == 0:
            print("child", sum(len(batch["id"]) for batch in loader.steps(999)))
            sys.exit()
        os.wait()
        print("parent", next(batches)["id"][0])
    """
    result = run_python(script, data)
    assert (result.returncode, result.stdout) == (0, "child 9990\nparent 10\n"), result.stderr
    assert "Traceback" not in result.stderr
