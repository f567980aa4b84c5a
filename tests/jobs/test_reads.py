"""A rerun notices changes in the files, listings and variables that a job has read, and nothing else."""

import contextlib
import functools
import glob
import importlib
import json
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from job_support import column, contents, preprocess, reshard, snapshots
from support import run_python, write

import rowfeed as rf
from rowfeed._cli.main import main
from rowfeed._jobs import fingerprints, input_files
from rowfeed._jobs.user_code import watch

FROZEN = Path(__file__).parent / "frozen"
ROOT = Path("refs")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "in.parquet", {"id": range(4)})
    Path("a.json").write_text('"refs/table/a.parquet"')
    put(1, monkeypatch)


def put(value, monkeypatch):
    """Store a digit in each way that a job can read. Sizes and footers do not tell the digits apart."""
    write(ROOT / "table" / "a.parquet", {"x": [value, 0, 9]}, compression=None)
    (ROOT / "names").mkdir(exist_ok=True)
    for old in (ROOT / "names").iterdir():
        old.unlink()
    (ROOT / "names" / f"{value}.name").touch()
    (ROOT / "value.txt").write_text(str(value))
    np.save(ROOT / "value.npy", value)
    (ROOT / "value.db").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(ROOT / "value.db")) as database:
        database.execute(f"PRAGMA user_version = {value}")
    monkeypatch.setenv("JOB_VALUE", str(value))
    monkeypatch.setenv("JOB_TABLE", "refs/table/a.parquet")


def hidden(path):
    """Gives a path that is in none of the job's strings, from its reverse."""
    return path[::-1]


def with_value(batch, read):
    return {"value": [int(read())] * len(batch["id"])}


def run(read, output="out", **options):
    options = {"task_size": 1, "fn": functools.partial(with_value, read=read), **options}
    return preprocess("in.parquet", output, **options)


def first(table):
    return table["x"][0].as_py()


def read_text():
    return Path(hidden("txt.eulav/sfer")).read_text()


def from_database():
    with contextlib.closing(sqlite3.connect(hidden("bd.eulav/sfer"))) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def on_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read_text).result()


READERS = {
    "open": (read_text, "value.txt"),
    "thread": (on_a_thread, "value.txt"),
    "numpy": (lambda: np.load(hidden("ypn.eulav/sfer")), "value.npy"),
    "mapped for writing": (lambda: np.load(hidden("ypn.eulav/sfer"), mmap_mode="r+"), "value.npy"),
    "sqlite": (from_database, "value.db"),
    "program": (lambda: subprocess.check_output(["cat", hidden("txt.eulav/sfer")]), "value.txt"),
    "rowfeed": (lambda: first(rf.ParquetDataset(hidden("elbat/sfer")).head(1)), "a.parquet"),
    "native": (lambda: first(pq.read_table("refs/table/a.parquet")), "a.parquet"),
    "native, folder": (lambda: first(pq.read_table("refs/table")), "a.parquet"),
    "native, joined": (lambda: first(pq.read_table(ROOT / "table" / "a.parquet")), "a.parquet"),
    "native, by variable": (lambda: first(pq.read_table(os.environ["JOB_TABLE"])), "a.parquet"),
    "native, f-string": (lambda name="a": first(pq.read_table(f"refs/table/{name}.parquet")), "a.parquet"),
    "native, start of a name": (lambda end=".parquet": first(pq.read_table("refs/table/a" + end)), "a.parquet"),
    "native, template": (lambda: first(pq.read_table("refs/%s/a.parquet" % hidden("elbat"))), "a.parquet"),  # noqa: UP031
    "native, listed": (lambda: first(pq.read_table(glob.glob(hidden("*/elbat/sfer")))), "a.parquet"),
    "native, by settings": (lambda: first(pq.read_table(json.loads(Path("a.json").read_text()))), "a.parquet"),
    "listdir": (lambda: os.listdir(hidden("seman/sfer"))[0][0], "listing"),
    "glob": (lambda: glob.glob(hidden("eman.*/seman/sfer"))[0][-6], "listing"),
    "rglob": (lambda: next(Path(hidden("sfer")).rglob("*.name")).stem, "listing"),
    "walk": (lambda: next(os.walk(hidden("seman/sfer")))[2][0][0], "listing"),
    "environ": (lambda: os.environ[hidden("EULAV_BOJ")], "variable JOB_VALUE"),
    "getenv": (lambda: os.getenv("JOB_VALUE"), "variable JOB_VALUE"),
    "expandvars": (lambda: os.path.expandvars("$JOB_VALUE"), "variable JOB_VALUE"),
    "copy of environ": (lambda: dict(os.environ)["JOB_VALUE"], "variable JOB_VALUE"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_change_in_what_the_code_reads_is_named(monkeypatch, reader):
    read, name = READERS[reader]
    run(read)
    put(1, monkeypatch)
    Path("unrelated.txt").write_text("new")
    monkeypatch.setenv("UNRELATED", "new")
    assert run(read).tasks_run == 0
    put(2, monkeypatch)
    with pytest.raises(rf.JobError, match=f"{name}.* changed.*overwrite=True.*allow_changes=True"):
        run(read)
    assert run(read, allow_changes=True).tasks_run == 0
    run(read, overwrite=True)
    assert (run(read).tasks_run, column("out", "value")) == (0, [2] * 4)


@pytest.mark.parametrize("kind", ["rowfeed", "pyarrow", "open", "polars", "mapped", "file", "database"])
def test_the_data_of_a_captured_object_is_compared(monkeypatch, kind):
    def reader(stack):
        if kind == "rowfeed":
            dataset = rf.ParquetDataset("refs/table")
            return lambda: len(dataset)
        if kind == "pyarrow":
            dataset = pyarrow.dataset.dataset("refs/table")
            return lambda: first(dataset.to_table())
        if kind == "open":
            parquet = stack.enter_context(pq.ParquetFile("refs/table/a.parquet"))
            return lambda: first(parquet.read())
        if kind == "polars":
            frame = pytest.importorskip("polars").scan_parquet("refs/table/a.parquet")
            return lambda: frame.collect()["x"][0]
        if kind == "mapped":
            array = np.load("refs/value.npy", mmap_mode="r")
            return lambda: array
        if kind == "file":
            file = stack.enter_context(open("refs/value.txt"))  # noqa: SIM115
            return lambda: os.pread(file.fileno(), 1, 0)
        database = stack.enter_context(contextlib.closing(sqlite3.connect("refs/value.db")))
        return lambda: database.execute("PRAGMA user_version").fetchone()[0]

    with contextlib.ExitStack() as stack:
        assert [run(reader(stack)).tasks_run for _ in range(2)] == [4, 0]
        put(2, monkeypatch)
        with pytest.raises(rf.JobError, match="changed"):
            run(reader(stack))


def tried():
    with contextlib.suppress(FileNotFoundError):
        return Path("optional.txt").read_text()
    return 0


def looked_for():
    return Path("optional.txt").read_text() if os.path.exists("optional.txt") else 0


@pytest.mark.parametrize("optional", [tried, looked_for])
def test_a_file_that_appears_or_goes_is_a_change(optional):
    for change in (lambda: Path("optional.txt").write_text("1"), Path("optional.txt").unlink):
        run(optional, overwrite=True)
        change()
        with pytest.raises(rf.JobError, match=r"optional\.txt changed"):
            run(optional)


def test_a_new_file_in_a_folder_that_a_library_reads_is_a_change():
    run(read := READERS["native, folder"][0])
    (ROOT / "table" / "notes.md").write_text("no data")
    assert run(read).tasks_run == 0
    write(ROOT / "table" / "b.parquet", {"x": [1]})
    with pytest.raises(rf.JobError, match="listing"):
        run(read)


def test_a_folder_that_only_shares_its_name_with_a_variable_or_a_token_is_no_input(monkeypatch):
    refs = types.SimpleNamespace(refs=1)
    vocabulary = [(str(number), number) for number in range(1000)] + [("refs", 0)]
    run(read := lambda: refs.refs + len(vars(refs)) + len(vocabulary))
    put(2, monkeypatch)
    assert run(read).tasks_run == 0


def test_a_module_that_is_imported_by_a_computed_name_is_compared():
    Path("computed_plugin.py").write_text("VALUE = 1")
    read = lambda: importlib.import_module(hidden("nigulp_detupmoc")).VALUE  # noqa: E731
    assert [run(read).tasks_run for _ in range(2)] == [4, 0]
    del sys.modules["computed_plugin"]
    Path("computed_plugin.py").write_text("VALUE = 2")
    with pytest.raises(rf.JobError, match=r"computed_plugin\.py changed"):
        run(read)


def test_workers_reads_count_and_leave_the_bytes_of_one_run(monkeypatch):
    def setup():
        return int(read_text()) + int(os.environ["JOB_VALUE"]) + len(os.environ.get("RANK", "")) * 0

    options = {"setup": setup, "fn": lambda batch, value: {"value": [value]}}
    run(None, "alone", **options)
    for worker, processes in enumerate((2, 0)):
        monkeypatch.setenv("RANK", str(worker))
        run(None, processes=processes, worker_id=worker, num_workers=2, **options)
        with monkeypatch.context() as patch:
            patch.setenv("JOB_VALUE", "5")
            with pytest.raises(rf.JobError, match="JOB_VALUE changed"):
                run(None, **options)
    assert contents("out") == contents("alone")


def test_a_kill_at_any_moment_keeps_what_finished_tasks_have_read(tmp_path):
    with snapshots(tmp_path / "out", tmp_path / "killed") as copies:
        run(read_text, task_size=2)
    for copy in copies:
        if any(copy.glob("part-*")):
            (ROOT / "value.txt").write_text("2")
            with pytest.raises(rf.JobError, match=r"value\.txt changed"):
                run(read_text, copy, task_size=2)
            (ROOT / "value.txt").write_text("1")
        run(read_text, copy, task_size=2)
        assert contents(copy) == contents("out")


def test_a_file_that_is_edited_while_the_job_runs_keeps_it_from_finishing(monkeypatch):
    take = watch.Watch.take

    def take_and_edit(self):
        reads = take(self)
        (ROOT / "value.txt").write_text("22")
        return reads

    monkeypatch.setattr(watch.Watch, "take", take_and_edit)
    with pytest.raises(rf.JobError, match=r"while the job ran.*value\.txt changed"):
        run(read_text)
    assert not Path("out/_manifest.json").exists()


def test_what_the_job_writes_itself_is_no_input(monkeypatch, tmp_path):
    def busy():
        os.environ.setdefault("JOB_DEFAULT", "1")
        with open("calls.txt", "a") as log:
            print(os.environ.get("TMPDIR"), os.environ.get("LOCAL_RANK"), file=log)
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(pa.table({"x": [1]}), f"{folder}/a.parquet")
            Path(folder, "a.parquet").read_bytes()
        os.makedirs("cache", exist_ok=True)
        pq.write_table(pa.table({"x": [1]}), f"cache/{len(os.listdir('cache'))}.parquet")
        Path("count.txt").write_text(str(int(Path("count.txt").read_text()) + 1))
        logging.getLogger().debug("%s", Path("/proc/uptime").exists() and Path("/proc/uptime").read_text())
        return len(Path("calls.txt").read_text())

    monkeypatch.setenv("JOB_DEFAULT", "")
    monkeypatch.delenv("JOB_DEFAULT")
    Path("count.txt").write_text("0")
    for worker in (0, 1, 0):
        monkeypatch.setenv("TMPDIR", tempfile.mkdtemp(dir=tmp_path))
        monkeypatch.setenv("LOCAL_RANK", str(worker))
        summary = run(busy, worker_id=worker, num_workers=2)
    assert (summary.complete, summary.tasks_run) == (True, 0)
    monkeypatch.setenv("JOB_DEFAULT", "2")
    with pytest.raises(rf.JobError, match="values: the variable JOB_DEFAULT changed"):
        run(busy)


class Exports:
    def __init__(self, value):
        self.value = value

    def __len__(self):
        return 4

    def __getitem__(self, index):
        pq.write_table(pa.table({"x": [self.value]}), f"exports/{index}.parquet")


def test_old_results_that_a_library_replaces_are_no_inputs():
    os.mkdir("exports")
    for value in (1, 2):
        runs = [preprocess(Exports(value), checkpoint="done", overwrite=flag).tasks_run for flag in (True, False)]
        assert runs == [4, 0]


class Numbers:
    def __init__(self):
        self.paths = sorted(glob.glob("numbers/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return int(Path(self.paths[index]).read_text())


def test_a_file_that_stopped_the_job_may_be_mended_but_one_that_was_skipped_is_a_change():
    os.mkdir("numbers")
    for number, text in enumerate(["0", "1", "bad", "3"]):
        Path(f"numbers/{number}.txt").write_text(text)
    preprocess(Numbers(), "skipped", on_error="skip")
    with pytest.raises(rf.JobError, match="Item 2 failed"):
        preprocess(Numbers(), "out")
    Path("numbers/2.txt").write_text("2")
    assert (preprocess(Numbers(), "out").tasks_run, column("out", "item")) == (2, [0, 1, 2, 3])
    with pytest.raises(rf.JobError, match=r"2\.txt changed"):
        preprocess(Numbers(), "skipped", on_error="skip")


def test_no_value_of_a_variable_is_stored_or_shown(monkeypatch):
    monkeypatch.setenv("JOB_PASSWORD", "correct horse")
    run(read := lambda: len(os.environ["JOB_PASSWORD"]))
    assert not any(b"horse" in content for content in contents("out").values())
    monkeypatch.setenv("JOB_PASSWORD", "battery staple")
    with pytest.raises(rf.JobError, match="JOB_PASSWORD changed") as refusal:
        run(read)
    assert "staple" not in str(refusal.value)


def test_a_copy_of_the_project_is_compared_by_its_own_files(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/value.txt").write_text("1")
    (tmp_path / "a/copied_job.py").write_text(
        "import pathlib\ndef fn(batch): return {'x': [pathlib.Path(__file__).with_name('value.txt').read_text()]}"
    )
    script = """
        import pathlib, runpy, shutil, sys, rowfeed

        def run(folder):
            sys.path.insert(0, str(pathlib.Path(folder).resolve()))
            sys.modules.pop("copied_job", None)
            import copied_job
            print(rowfeed.preprocess("in.parquet", f"{folder}/out", fn=copied_job.fn, processes=0).tasks_run)

        run("a")
        shutil.copytree("a", "b")
        run("b")
        pathlib.Path("b/value.txt").write_text("2")
        run("b")
    """
    done = run_python(script, cwd=tmp_path)
    assert done.stdout.split() == ["1", "0"]
    assert "b/value.txt changed" in done.stderr


def test_large_files_are_digested_once_by_the_jobs_own_process(monkeypatch):
    run(read_text, "small")
    monkeypatch.setattr(watch, "_DIGESTED_BYTES", 0)
    run(read_text)
    assert contents("out") == contents("small")


def unseen():
    return first(pq.read_table(hidden("elbat/sfer")))


@pytest.mark.parametrize("path", ["refs/table", "refs/table/a.parquet", "refs/*/*.parquet"])
def test_depends_on_covers_what_cannot_be_seen(monkeypatch, path):
    run(unseen, depends_on=path)
    shutil.copytree("refs", "copy/refs")
    assert run(unseen, depends_on=[Path("copy", path)]).tasks_run == 0
    with pytest.raises(rf.JobError, match="of depends_on changed"):
        run(unseen)
    put(2, monkeypatch)
    with pytest.raises(rf.JobError, match="of depends_on changed"):
        run(unseen, depends_on=[path])


def test_depends_on_may_be_added_unless_its_files_are_newer_than_the_job(monkeypatch):
    run(unseen)
    assert run(unseen, depends_on="refs").tasks_run == 0
    os.utime("out/_rowfeed_job.json", (1, 1))
    with pytest.raises(rf.JobError, match="refs of depends_on changed"):
        run(unseen, depends_on="refs")


def test_depends_on_takes_objects_in_a_bucket(s3):
    options = {"depends_on": [s3.url("made"), "refs"], "storage_options": s3.options}
    preprocess([1], s3.url("made"), storage_options=s3.options)
    assert [run(unseen, s3.url("out"), **options).tasks_run for _ in range(2)] == [4, 0]
    preprocess([2], s3.url("made"), storage_options=s3.options, overwrite=True)
    with pytest.raises(rf.JobError, match="made of depends_on changed"):
        run(unseen, s3.url("out"), **options)


@pytest.mark.parametrize(("given", "error"), [("missing", FileNotFoundError), (3, TypeError), ([3], TypeError)])
def test_a_wrong_depends_on_is_named(given, error):
    with pytest.raises(error, match="depends_on"):
        run(unseen, depends_on=given)


@pytest.mark.parametrize(("entry", "flags"), [(", depends_on: refs", []), ("", ["--depends-on", "refs"])])
def test_the_command_takes_depends_on(monkeypatch, capsys, entry, flags):
    Path("options.yaml").write_text(f"datasets: {{a: {{type: job_support.Squares, size: 2, output: out{entry}}}}}")
    command = ["preprocess", "--opt", "options.yaml", "--processes", "0", *flags]
    assert [main(command), main(command)] == [0, 0]
    put(2, monkeypatch)
    assert main(command) == 1
    assert "refs of depends_on changed" in capsys.readouterr().err


JOBS = {
    "preprocess": lambda source: preprocess(source, "out", fn=lambda batch: {"x": batch["x"][:1]}, batch_size=10**6),
    "append": lambda source: preprocess(source, "out", fn=lambda _: None, batch_size=10**6, append=True),
    "reshard": lambda source: reshard(source, "out"),
}


@pytest.mark.parametrize("job", JOBS)
def test_an_input_is_compared_in_full_but_only_if_it_was_rewritten(monkeypatch, job):
    monkeypatch.setattr(fingerprints, "_MOST_BLOCKS", 2)
    monkeypatch.setattr(input_files, "_LEAST_STAMPED_BYTES", 0)
    values, plain = np.arange(200_000), {"compression": None, "use_dictionary": False, "write_statistics": False}
    path = write(Path("large/a.parquet"), {"x": values}, **plain)
    JOBS[job]("large")
    with monkeypatch.context() as patch:
        patch.setattr(input_files, "whole_digests", lambda files: [pytest.fail(f"{each} was read") for each in files])
        assert JOBS[job]("large").tasks_run == 0
    assert JOBS[job](shutil.copytree("large", "copy")).tasks_run == 0
    values[100_000], before = 0, path.stat()
    write(path, {"x": values}, **plain)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(rf.JobError, match=r"a\.parquet has changed"):
        JOBS[job]("large")


def test_a_run_keeps_the_digests_that_a_stopped_one_has_made_of_a_large_input(monkeypatch):
    def stop_at_third(files):
        digested.extend(file.path for file in files)
        if len(digested) == 3:
            raise KeyboardInterrupt
        return fingerprints.whole_digests(files)

    digested = []
    for name in "abcd":
        write(Path(f"many/{name}.parquet"), {"id": [ord(name)]})
    reshard("many", "unbroken")
    monkeypatch.setattr(input_files, "_SHARE_BYTES", 1)
    monkeypatch.setattr(input_files, "whole_digests", stop_at_third)
    with pytest.raises(KeyboardInterrupt):
        reshard("many", "out")
    reshard("many", "out")
    assert (len(digested), len(set(digested))) == (5, 4)
    assert contents("out") == contents("unbroken")


def test_a_damaged_record_of_reads_is_not_taken_for_none():
    run(read_text)
    next(Path("out/_reads").iterdir()).write_text("{")
    with pytest.raises(rf.JobError, match=r"is damaged.*overwrite=True"):
        run(read_text)
    assert run(read_text, overwrite=True).complete


def test_the_records_stay_as_they_were_frozen(monkeypatch):
    monkeypatch.syspath_prepend(FROZEN)
    monkeypatch.setenv("OFFSET", "10")
    options = {"fn": importlib.import_module("reading_job").shifted, "depends_on": FROZEN / "ids.parquet"}
    out = shutil.copytree(FROZEN / "code-3", "out")
    assert json.loads(Path("out/_rowfeed_job.json").read_text())["code"]["<version>"] == "3"
    assert preprocess(FROZEN / "ids.parquet", out, **options).tasks_run == 0
    monkeypatch.setenv("OFFSET", "11")
    with pytest.raises(rf.JobError, match="values: the variable OFFSET changed"):
        preprocess(FROZEN / "ids.parquet", out, **options)
