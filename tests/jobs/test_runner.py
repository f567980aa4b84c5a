"""A job keeps its finished work through any kill, and writes the same bytes with any workers."""

import errno
import json
import os
import queue
import random
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from job_support import Squares, column, contents, preprocess, snapshots, take_log
from support import ids, loader, run_python, write

import rowfeed as rf
from rowfeed._jobs.job import Job, Result, Task
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.runner import run_job
from rowfeed._runtime.parallel import Cancelled, pause

HELPERS = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    preprocess(Squares(40), folder, task_size=5)
    return contents(folder)


class Stream(Job):
    """Two files for each line of a one-pass input."""

    kind, suffixes, on_threads, inputs_are_pinned = "lines", (".a", ".b"), True, False

    def __init__(self, lines, work=None):
        self.inputs, self.settings, self._lines = {}, {}, iter(lines)
        self.worker = lambda: work or self.copy

    def tasks(self):
        return (Task({"line": line}, 1, line.encode()) for line in self._lines)

    @staticmethod
    def copy(task, create):
        create(".a").write(task.payload)
        create(".b").write(task.payload.upper())
        return Result({"bytes": len(task.payload)})


def run_stream(lines, folder, work=None, **options):
    return run_job(Stream(lines, work), folder, JobOptions(**{"progress": False, "processes": 0, **options}))


@pytest.mark.parametrize(("total", "workers"), [(10, 3), (2, 5), (0, 2), (12, 4), (7, 1)])
def test_assignments_are_contiguous_and_the_first_get_one_more(total, workers):
    shares = [range(*rf.get_worker_assignment(total, worker, workers)) for worker in range(workers)]
    assert [item for share in shares for item in share] == list(range(total))
    assert list(map(len, shares)) == [total // workers + (worker < total % workers) for worker in range(workers)]


@pytest.mark.parametrize("arguments", [(10, 3, 3), (10, -1, 3), (10, 0, 0), (-1, 0, 1)])
def test_a_wrong_assignment_is_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        rf.get_worker_assignment(*arguments)


@pytest.mark.parametrize(
    ("moment", "name", "redone"),
    [("fsync", "part-00003", range(15, 40)), ("replace", "part-00003", range(15, 40)), ("replace", "_manifest", [])],
)
def test_sigkill_then_other_workers_give_the_bytes_of_an_unbroken_run(tmp_path, unbroken, moment, name, redone):
    script = """
        import os, pathlib, sys
        from job_support import Squares, preprocess
        out, moment, name = sys.argv[1:]
        real = getattr(os, moment)
        def or_die(*arguments):
            if any(pathlib.Path(out).glob(f".{name}*")) and (moment == "fsync" or name in arguments[1]):
                os.kill(os.getpid(), 9)
            return real(*arguments)
        setattr(os, moment, or_die)
        preprocess(Squares(40), out, task_size=5)
    """
    out = tmp_path / "out"
    assert run_python(script, out, moment, name, env=HELPERS).returncode == -signal.SIGKILL
    assert any(out.glob(f".{name}*"))
    with pytest.raises(rf.Error, match="unfinished"):
        loader(out, 4)
    for worker in range(3):
        summary = preprocess(Squares(40, tmp_path), out, task_size=5, worker_id=worker, num_workers=3)
    assert summary.complete
    assert take_log(tmp_path) == list(redone)
    assert contents(out) == unbroken


def test_a_kill_before_any_change_of_a_file_is_survived(tmp_path):
    # The first task's types are too narrow, so its file is written twice.
    items, out = [{"x": None}, {"x": 1.5}, {"x": 2.0}], tmp_path / "out"
    with snapshots(out, tmp_path / "killed") as copies:
        preprocess(items, out)
    assert len(copies) == 10
    for copy in copies:
        with pytest.raises((rf.DataError, FileNotFoundError)):
            loader(copy, 1)
        for worker in (1, 0):
            preprocess(items, copy, worker_id=worker, num_workers=2)
        assert contents(copy) == contents(out)


def test_a_kill_while_starting_over_is_survived(tmp_path):
    out = tmp_path / "out"
    preprocess([1, 2, 3], out)
    with snapshots(out, tmp_path / "killed") as copies:
        preprocess([4, 5], out, overwrite=True)
    for copy in copies[1:]:
        with pytest.raises(rf.DataError):
            loader(copy, 1)
        preprocess([4, 5], copy, overwrite=True)
        assert contents(copy) == contents(out)


def test_a_killed_worker_is_replaced_and_its_task_is_retried(tmp_path, unbroken):
    (tmp_path / "kill-12").touch()
    summary = preprocess(Squares(40, tmp_path), tmp_path / "out", task_size=5, processes=2)
    assert (summary.complete, summary.tasks_run) == (True, 8)
    assert take_log(tmp_path) == sorted([*range(40), 10, 11])
    assert contents(tmp_path / "out") == unbroken


def test_an_item_that_always_kills_its_worker_ends_the_job(tmp_path):
    (tmp_path / "always-kill-3").touch()
    with pytest.raises(rf.JobError, match=r"died 3 times on task 3 \(start 3, stop 4\).*SIGKILL"):
        preprocess(Squares(4, tmp_path), processes=1)


def test_workers_that_are_in_the_same_task_at_the_same_moment_do_no_harm(tmp_path):
    lines, together = ["a", "bb", "ccc"], threading.Barrier(2, timeout=60)

    def work(task, create):
        result = Stream.copy(task, create)
        together.wait()
        return result

    run_stream(lines, tmp_path / "alone")
    with ThreadPoolExecutor(2) as pool:
        summaries = list(pool.map(lambda _: run_stream(lines, tmp_path / "out", work), range(2)))
    assert [summary.totals for summary in summaries] == [{"bytes": 6}] * 2
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_a_straggler_leaves_a_finished_job_as_it_is(tmp_path):
    finished = {}

    def slow_and_different(task, create):
        create(".a").write(b"something else")
        assert run_stream(["a"], tmp_path).complete
        finished.update(contents(tmp_path))
        return Result()

    assert run_stream(["a"], tmp_path, slow_and_different).totals == {"bytes": 1}
    assert contents(tmp_path) == finished


def test_racing_workers_with_overlapping_shares_finish_the_job(tmp_path):
    source = write(tmp_path / "in.parquet", {"id": range(600)})
    options = {"shuffle": True, "memory": 30_000, "file_rows": 100, "progress": False, "processes": 0}
    rf.reshard(source, tmp_path / "alone", **options)
    for out in (tmp_path / str(attempt) for attempt in range(5)):
        with ThreadPoolExecutor(5) as pool:
            shares = [(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]
            runs = [pool.submit(rf.reshard, source, out, worker_id=i, num_workers=n, **options) for i, n in shares]
        assert any([run.result().complete for run in runs])  # noqa: C419 - none may have raised
        assert contents(out) == contents(tmp_path / "alone")


@pytest.mark.parametrize("writes_that_fit", [1, 2, 7, 8, 17])
def test_a_full_disk_loses_no_finished_work(tmp_path, unbroken, monkeypatch, writes_that_fit):
    out, room, replace = tmp_path / "out", iter(range(writes_that_fit)), os.replace

    def replace_if_room(*paths):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_if_room)
        with pytest.raises(OSError, match="No space left on device. Make room"):
            preprocess(Squares(40), out, task_size=5)
    finished = len(list(out.glob("part-*")))
    assert finished == (writes_that_fit - 1) // 2
    preprocess(Squares(40, tmp_path), out, task_size=5)
    assert take_log(tmp_path) == list(range(5 * finished, 40))
    assert contents(out) == unbroken


def test_a_write_that_the_system_cuts_short_loses_no_finished_work(tmp_path):
    script = """
        import random, resource, sys, rowfeed
        items = [random.Random(0).randbytes(size) for size in (10, 10, 200_000)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        rowfeed.preprocess(items, sys.argv[1], processes=0)
    """
    assert "Make room, and run it again" in run_python(script, tmp_path).stderr
    assert not list(tmp_path.glob(".*"))
    items = [random.Random(0).randbytes(size) for size in (10, 10, 200_000)]
    assert preprocess(items, tmp_path).tasks_run == 1
    assert column(tmp_path, "item") == items


def test_the_last_worker_writes_the_manifest(tmp_path, unbroken):
    out = tmp_path / "out"
    for worker, expected in [(2, range(30, 40)), (0, range(15)), (1, range(15, 30))]:
        summary = preprocess(Squares(40, tmp_path), out, task_size=5, worker_id=worker, num_workers=3)
        assert take_log(tmp_path) == list(expected)
        assert summary.complete == (out / "_manifest.json").exists() == (worker == 1)
    assert contents(out) == unbroken
    again = preprocess(Squares(40, tmp_path), out, task_size=5)
    assert (again.tasks_run, again.tasks_skipped, again.totals["rows"], take_log(tmp_path)) == (0, 8, 40, [])


@pytest.mark.parametrize("name", ["part-00002.parquet", "_manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_a_rerun_repairs_a_lost_or_truncated_file(tmp_path, unbroken, name, damage):
    preprocess(Squares(40), tmp_path, task_size=5)
    damage(tmp_path / name)
    with pytest.raises(rf.DataError):
        loader(tmp_path, 4)
    assert preprocess(Squares(40), tmp_path, task_size=5).tasks_run == name.startswith("part")
    assert contents(tmp_path) == unbroken


@pytest.mark.parametrize("pattern", ["out", "out/*.parquet", "", "*/*"])
def test_the_loader_refuses_unfinished_output_however_it_is_named(tmp_path, pattern):
    preprocess(Squares(40), tmp_path / "out", task_size=5, num_workers=2)
    with pytest.raises(rf.JobError, match="unfinished"):
        loader(tmp_path / pattern, 4)
    preprocess(Squares(40), tmp_path / "out", task_size=5)
    assert ids(loader(tmp_path / pattern, 4)) == list(range(40))
    assert ids(loader(tmp_path / "out/part-00001*", 4)) == list(range(5, 10))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Squares(41), {}, "items was 40, and is now 41"),
        (Squares(40), {"task_size": 4}, "task_size was 5, and is now 4"),
        (Squares(40, scale=2), {}, "dataset.scale changed"),
    ],
)
def test_a_changed_job_is_refused_until_told_to_start_over(tmp_path, unbroken, dataset, options, message):
    out, options = tmp_path / "out", {"task_size": 5, **options}
    preprocess(Squares(40), out, task_size=5)
    with pytest.raises(rf.JobError, match=f"{message}.*overwrite=True"):
        preprocess(dataset, out, **options)
    assert contents(out) == unbroken
    preprocess(dataset, out, overwrite=True, **options)
    preprocess(dataset, tmp_path / "fresh", **options)
    assert contents(out) == contents(tmp_path / "fresh")


def test_starting_over_deletes_only_what_the_job_made(tmp_path):
    out = tmp_path / "out"
    preprocess(Squares(40), out, task_size=5)
    mine = [out / "notes.txt", out / "mine.parquet", out / "_receipts" / "notes.txt", tmp_path / "part-1.parquet"]
    for file in mine:
        file.write_text("mine")
    receipt = json.loads((out / "_receipts/00001.json").read_text())
    (out / "_receipts/00099.json").write_text(json.dumps({**receipt, "files": {"../part-1.parquet": 4}}))
    preprocess(Squares(2), out, overwrite=True)
    assert [file.read_text() for file in mine] == ["mine"] * 4
    assert sorted(file.name for file in out.glob("part-*")) == ["part-00000.parquet", "part-00001.parquet"]
    (out / "part-00002.parquet").write_text("mine")
    with pytest.raises(rf.JobError, match="never overwritten"):
        preprocess(Squares(3), out, overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_of_other_data_is_refused(tmp_path, overwrite):
    write(tmp_path / "part-00000.parquet", {"id": [7]})
    with pytest.raises(rf.JobError, match=r"part-00000\.parquet"):
        preprocess(Squares(3), tmp_path, overwrite=overwrite)
    assert list(contents(tmp_path)) == ["part-00000.parquet"]


def test_a_worker_stops_when_another_job_takes_the_folder(tmp_path):
    def work(task, create):
        preprocess([1], tmp_path, overwrite=True)
        return Result()

    with pytest.raises(rf.JobError, match="taken over"):
        run_stream(["a"], tmp_path, work)
    assert column(tmp_path, "item") == [1]


def test_a_stream_is_shared_among_workers_and_compared_on_every_rerun(tmp_path):
    lines = ["a", "bb", "c", "d", "e"]
    assert run_stream(lines, tmp_path, worker_id=1, num_workers=2, processes=2).totals == {"bytes": 3}
    assert run_stream(lines, tmp_path, processes=2).tasks_run == 3
    finished = contents(tmp_path)
    assert finished["part-00000001.b"] == b"BB"
    assert run_stream(lines, tmp_path).tasks_skipped == 5
    for other, message in [(lines[:-1], "longer"), ([*lines, "f"], "shorter"), (["x", *lines[1:]], "line x")]:
        with pytest.raises(rf.JobError, match=message):
            run_stream(other, tmp_path)
    assert contents(tmp_path) == finished


def test_output_in_an_object_store_has_the_same_bytes(s3, unbroken):
    options = {"task_size": 5, "storage_options": s3.options}
    preprocess(Squares(40), s3.url("out"), worker_id=1, num_workers=2, **options)
    with pytest.raises(rf.JobError, match="unfinished"):
        rf.ParquetDataset(s3.url("out"), storage_options=s3.options)
    assert preprocess(Squares(40), s3.url("out"), processes=1, **options).tasks_run == 4
    assert s3.contents("out") == unbroken
    preprocess(Squares(5), s3.url("out"), overwrite=True, **options)
    assert ids(loader(rf.ParquetDataset(s3.url("out"), storage_options=s3.options), 4)) == list(range(5))


def test_ctrl_c_leaves_tasks_that_wait_or_compute_behind(tmp_path):
    both, release, outcomes = threading.Barrier(2, timeout=60), threading.Event(), queue.SimpleQueue()

    def work(task, create):
        try:
            if both.wait():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                release.wait(60)
            pause(60)
        except Cancelled:
            outcomes.put(release.is_set())
            raise

    with pytest.raises(KeyboardInterrupt):
        run_stream(["a", "b", "c"], tmp_path, work, processes=2)
    assert outcomes.get(timeout=30) is False
    assert outcomes.empty()
    release.set()
    assert outcomes.get(timeout=30) is True


def test_progress_is_plain_lines_in_a_log_and_one_bar_on_a_terminal(tmp_path, capsys, monkeypatch):
    preprocess(Squares(40), progress=True)
    lines = capsys.readouterr().err.split("\n")
    assert lines[-2].startswith("preprocess: 100% 40/40 items in ")
    assert lines[-2].endswith(" items/s, 00:00 left")
    assert "\r" not in "".join(lines)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    preprocess(Squares(40), progress=True)
    bar = capsys.readouterr().err
    assert (bar[0], bar.count("\n")) == ("\r", 1)
    assert "40/40 [" in bar


FROZEN = Path(__file__).parent / "frozen" / "version-1"
FROZEN_LINES = ["one", "two", "three"]


def test_the_records_are_written_as_version_1_froze_them(tmp_path):
    run_stream(FROZEN_LINES, tmp_path)
    assert contents(tmp_path) == contents(FROZEN)


def test_a_job_that_version_1_left_unfinished_is_resumed(tmp_path):
    out = shutil.copytree(FROZEN, tmp_path / "out")
    for name in ("_manifest.json", "part-00000002.b"):
        (out / name).unlink()
    assert run_stream(FROZEN_LINES, out).tasks_run == 1
    assert contents(out) == contents(FROZEN)


@pytest.mark.parametrize("name", ["_rowfeed_job.json", "_manifest.json", "_receipts/00000001.json"])
def test_a_newer_format_is_refused(tmp_path, name):
    out = shutil.copytree(FROZEN, tmp_path / "out")
    (out / name).write_text((out / name).read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(rf.JobError, match=r"version 2.*Upgrade"):
        run_stream(FROZEN_LINES, out)
