import datetime
import gc
import os
import pickle
import random
import signal

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
from support import ids, loader_threads, run_python, write, write_ids

import rowfeed as rf
from rowfeed.torch import FileDataLoader


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [13, 10], [], [2], [50, 25])


@pytest.fixture(scope="module")
def csv_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csv")
    for number, rows in enumerate([range(23), range(0), range(23, 25), range(25, 100)]):
        pd.DataFrame({"id": rows}).to_csv(folder / f"{number}.csv", index=False)
    return sorted(folder.iterdir())


NUMBERS = {
    "a": np.arange(50, dtype="int32"),
    "x*": pa.array([0.5, None] * 25, pa.float32()),
    "b": np.arange(50, dtype="int32")[::-1],
    "flag": [True, False] * 25,
    "huge": np.arange(50, dtype="uint64") + 2**63,
    "small": np.arange(50, dtype="int8"),
}
OTHERS = {"text": ["a", None] * 25, "time": [datetime.datetime(2020, 1, 1)] * 50, "list": [[1, 2], []] * 25}


@pytest.mark.parametrize("columns", [NUMBERS, NUMBERS | OTHERS], ids=["numbers", "mixed"])
def test_frames_are_those_of_pandas_and_the_users_own(tmp_path, columns):
    path = write(tmp_path / "a.parquet", columns, row_group_size=20)
    whole = pd.concat([pd.read_parquet(path)] * 2)
    loader = FileDataLoader([path, path], batch_size=16)
    frames = list(loader)
    assert len(frames) == len(loader) == 7
    for number, frame in enumerate(frames):
        pd.testing.assert_frame_equal(frame, whole[16 * number : 16 * number + 16].reset_index(drop=True))
        frame.loc[:, "a"] = -1
        frame["new"], frame.index.name, frame.columns.name = 1, "rows", "columns"


def test_integers_with_nulls_stay_exact_and_a_saved_index_is_left_out(tmp_path):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None, 3], "Int64")}, index=[7, 5, 9])
    frame.to_parquet(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(next(FileDataLoader(tmp_path)), frame.reset_index(drop=True))


INDEXES = {
    "plain": lambda frame: frame,
    "range": lambda frame: frame[3::2].rename_axis("n"),
    "filtered": lambda frame: frame[frame.a % 3 > 0],
    "in one shard": lambda frame: frame[frame.a % 3 > 0] if frame.a[0] else frame,
    "named": lambda frame: frame.set_index("text"),
    "also a column": lambda frame: frame.set_index("a", drop=False),
    "levels": lambda frame: frame.set_index(["text", pd.date_range("2024", periods=12, tz="CET", name="t")]),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_frames_can_keep_the_index_of_pandas(tmp_path, kind):
    paths = [tmp_path / f"{number}.parquet" for number in (0, 1, 0)]
    for number in range(2):
        frame = pd.DataFrame({"a": np.arange(12) + 50 * number, "x": 0.5, "text": list("abcdefghijkl")})
        INDEXES[kind](frame if kind in ("named", "levels") else frame[["a", "x"]]).to_parquet(paths[number])
    expected = pd.concat(map(pd.read_parquet, paths))
    pd.testing.assert_frame_equal(pd.concat(FileDataLoader(paths, 5, index=True)), expected)
    shares = [frame for rank in (0, 1) for frame in FileDataLoader(paths, 5, index=True, rank=rank, world_size=2)]
    pd.testing.assert_frame_equal(pd.concat(shares), expected)
    if kind != "in one shard":
        pd.testing.assert_frame_equal(pd.concat(FileDataLoader(tmp_path, 5, index=True)), pd.read_parquet(tmp_path))


def test_a_filtered_datasets_rows_keep_their_numbers_in_their_files(tmp_path):
    for day in range(3):
        write_ids(tmp_path / f"day={day}", [0, 2, 2])
    dataset = rf.ParquetDataset(tmp_path, where=(pc.field("day") > 0) & (pc.field("id") != 1))
    assert list(pd.concat(FileDataLoader(dataset, 4, index=True)).index) == [0, 2, 3] * 2


def test_frames_can_keep_the_index_of_a_file_reader(csv_files):
    frames = iter(FileDataLoader(csv_files, 16, 0, file_reader=pd.read_csv, index=True))
    assert list(pd.concat(frames).index) == [*range(23), *range(2), *range(75)]


def test_get_and_is_done_lose_no_batch_and_no_error(data):
    loader, batches = FileDataLoader(data, 30), []
    while not (loader.is_done() or loader.is_done()):
        batches.append(loader.get())
    assert (ids(batches), loader.get(), loader.get()) == (list(range(100)), None, None)
    assert FileDataLoader([]).is_done()
    with FileDataLoader(data, 30, 0, transform=lambda frame: {0: None}[frame["id"][0]]) as loader:
        assert (loader.is_done(), loader.get(), loader.is_done()) == (False, None, False)
        with pytest.raises(KeyError):
            loader.get()
        with pytest.raises(RuntimeError, match="has failed"):
            loader.is_done()


def test_next_epochs_and_several_passes_at_once(data):
    loader = FileDataLoader(data, 30)
    assert ids([next(loader), next(loader)]) == list(range(60))
    assert ids(loader) == ids(pickle.loads(pickle.dumps(loader))) == list(range(100))
    assert all(first.equals(second) for first, second in zip(loader, loader, strict=True))
    assert [len(next(loader)) for _ in range(4)] == [30, 30, 30, 10]
    with pytest.raises(StopIteration):
        next(loader)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_any_result_of_a_transform_is_a_batch(data, num_workers):
    with FileDataLoader(data, 10, num_workers, 1, lambda frame: [None, 0, 5, ()][frame["id"][0] // 10 % 4]) as loader:
        assert list(loader) == list(loader) == [None, 0, 5, (), None, 0, 5, (), None, 0]


def test_workers_keep_to_the_prefetch_and_end_with_the_loader(data, tmp_path):
    def transform(frame):
        (tmp_path / str(frame["id"][0])).touch()
        return os.getpid(), random.random()

    loader, steps = FileDataLoader(data, 1, num_workers=2, prefetch_batches=5, transform=transform), []
    for step in loader:
        steps.append(step)
        assert len(list(tmp_path.iterdir())) <= len(steps) + 5
    steps.append(next(loader))
    pids, draws = map(set, zip(*steps, strict=True))
    assert (len(pids), len(draws)) == (2, 101)
    del loader
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))
    assert not loader_threads()


def test_a_killed_worker_is_an_error_and_the_pass_does_not_seem_finished(data):
    def transform(frame):
        return frame["id"][0] == 30 and signal.raise_signal(signal.SIGKILL)

    with FileDataLoader(data, 10, transform=transform) as loader:
        assert [next(loader) for _ in range(3)] == [False] * 3
        with pytest.raises(rf.Error, match=r"batch 3 .*SIGKILL"):
            next(loader)
        with pytest.raises(RuntimeError, match="has failed"):
            next(loader)


def test_close_ends_a_pass(data):
    with FileDataLoader(data, 10) as loader:
        batches = iter(loader)
        next(batches)
    assert not loader_threads()
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)


def test_close_from_a_transform_ends_the_pass(data):
    loader = FileDataLoader(data, 10, 0, transform=lambda frame: loader.close())
    with pytest.raises(RuntimeError, match="was closed"):
        list(loader)
    assert not loader_threads()


def test_leaving_the_interpreter_during_a_pass_and_a_job_prints_nothing(data):
    script = """
        import signal, sys, threading, time, psutil, rowfeed
        from rowfeed.torch import FileDataLoader

        options = {"fn": lambda batch: signal.pause(), "processes": 1, "progress": False}
        threading.Thread(target=rowfeed.preprocess, args=sys.argv[1:], kwargs=options, daemon=True).start()
        while not psutil.Process().children():
            time.sleep(0.01)
        loader = FileDataLoader(sys.argv[1], 10, transform=lambda frame: len(frame))
        print(loader.get())
    """
    done = run_python(script, data)
    assert (done.stdout, done.stderr) == ("10\n", "")


def test_no_paths_and_empty_files(tmp_path):
    pd.DataFrame().to_parquet(tmp_path / "bare.parquet")
    for paths in ([], tmp_path / "bare.parquet", write_ids(tmp_path / "empty", [], [0])):
        loader = FileDataLoader(paths, transform=len)
        assert (list(loader), len(loader)) == ([], 0)
    assert list(FileDataLoader([], file_reader=pd.read_csv)) == []


@pytest.mark.parametrize(("reader", "num_workers"), [(pd.read_csv, 0), (pyarrow.csv.read_csv, 2)])
def test_a_file_reader_gives_full_batches_in_order(csv_files, reader, num_workers):
    with FileDataLoader([*csv_files, csv_files[0]], 16, num_workers, file_reader=reader) as loader:
        frames = list(loader)
        with pytest.raises(TypeError, match="not known"):
            len(loader)
    assert ids(frames) == [*range(100), *range(23)]
    assert [list(frame.index) for frame in frames] == [list(range(16))] * 7 + [list(range(11))]


def test_a_readers_error_comes_after_the_batches_before_it(csv_files):
    with FileDataLoader([csv_files[0], "missing.csv"], 10, transform=len, file_reader=pd.read_csv) as loader:
        steps = []
        with pytest.raises(FileNotFoundError, match=r"missing\.csv"):
            steps.extend(loader)
    assert steps == [10, 10]


def test_a_reader_must_give_tables_with_the_same_columns():
    with pytest.raises(TypeError, match="gave a str for 'a'"):
        list(FileDataLoader(["a"], num_workers=0, file_reader=str))
    with pytest.raises(rf.DataError, match="only one of 'a' and 'b'"):
        list(FileDataLoader(["a", "b"], num_workers=0, file_reader=lambda path: pd.DataFrame({path: [1]})))


def test_ranks_share_the_rows_only_when_told(data, csv_files, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(FileDataLoader(data, 11)) == list(range(100))
    shares = [list(FileDataLoader(data, 11, rank=rank, world_size=3)) for rank in range(3)]
    assert len(set(map(len, shares))) == 1
    assert [row for share in shares for row in ids(share)] == list(range(100))
    options = {"num_workers": 0, "file_reader": pd.read_csv, "world_size": 3}
    rows = [row for rank in range(3) for row in ids(FileDataLoader(csv_files[0].parent, rank=rank, **options))]
    assert sorted(rows) == list(range(100))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"num_workers": 100_000},
        {"prefetch_batches": 0},
        {"transform": 3},
        {"rank": 0},
        {"world_size": 2},
    ],
)
def test_bad_arguments_are_named(data, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        FileDataLoader(data, **options)
