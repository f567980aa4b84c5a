"""`close()` and Ctrl-C end every wait, wherever they come from, and leave the state right."""

import gc
import os
import pickle
import signal
import sys
import threading
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import ids, loader, loader_threads, run_python, write, write_ids
from web_support import FolderServer

import rowfeed as rf
from rowfeed._core import Arena

ROWS = 40_000


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [2000] * 20)


def assert_resumes(batches, seen, data):
    """The state counts just the batches that were handed over."""
    resumed = loader(data, 100, shuffle=True)
    resumed.load_state_dict(batches.state_dict())
    assert sorted(ids(seen) + ids(resumed)) == list(range(ROWS))


@pytest.mark.parametrize("threads", [0, 2])
def test_close_from_a_transform(data, threads):
    def close_in_time(batch):
        if next(calls) == 30:
            batches.close()
        return batch

    calls, seen = iter(range(10**6)), []
    batches = loader(data, 100, shuffle=True, threads=threads, transform=close_in_time)
    with pytest.raises(RuntimeError, match="was closed"):
        seen.extend(batches)
    assert_resumes(batches, seen, data)


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("closer", ["thread", "signal"])
def test_close_at_any_moment(data, threads, closer):
    for delay in np.random.default_rng(0).uniform(0.001, 0.01, 15):
        batches, seen = loader(data, 100, shuffle=True, threads=threads, memory="2MiB"), []
        steps = batches.steps()
        seen.append(next(steps))
        before = signal.signal(signal.SIGUSR1, lambda *_, batches=batches: batches.close())
        timer = threading.Timer(
            delay, batches.close if closer == "thread" else lambda: os.kill(os.getpid(), signal.SIGUSR1)
        )
        timer.start()
        with pytest.raises(RuntimeError, match="was closed"):
            seen.extend(steps)
        timer.join()
        signal.signal(signal.SIGUSR1, before)
        assert batches.epoch == len(seen) // 400
        again = loader(data, 100, shuffle=True, memory="2MiB")
        assert ids(again.steps(len(seen) + 3))[-300:] == ids(batches.steps(3))
        batches.close()
        again.close()


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("kind", ["table", "tokens"])
def test_close_ends_a_wait_for_a_stalled_server(tmp_path, threads, kind):
    write(
        tmp_path / "a.parquet", {"input_ids": pa.ListArray.from_arrays(np.arange(0, 200_001, 10), np.arange(200_000))}
    )
    with FolderServer(tmp_path) as server:
        url = f"{server.url}/a.parquet"
        batches = loader(url if kind == "table" else rf.TokenDataset(url, 8), 64, threads=threads)
        server.stall()
        threading.Thread(target=lambda: server.is_stalling.wait() and batches.close()).start()
        with pytest.raises(RuntimeError, match="was closed"):
            list(batches)


def test_remote_data_needs_no_threads(tmp_path):
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(4000 * 768, "float32"), 768)
    write(tmp_path / "a.parquet", {"id": np.arange(4000), "x": vectors}, row_group_size=2000)
    with FolderServer(tmp_path) as server:
        assert ids(loader(f"{server.url}/a.parquet", 64, threads=0, memory="32MiB")) == list(range(4000))


def test_ctrl_c_while_tokens_are_counted_on_a_stalled_server(tmp_path):
    # Without statistics, the lists are read to count their tokens.
    write(
        tmp_path / "a.parquet", {"input_ids": [list(range(9))] * 50_000}, write_statistics=False, use_dictionary=False
    )
    script = """
        import os, signal, sys, threading, polars, rowfeed
        from web_support import FolderServer
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with FolderServer(sys.argv[1]) as server:
            patient = {"timeout": 600, "retry_timeout": 600}
            dataset = rowfeed.ParquetDataset(f"{server.url}/a.parquet", storage_options=patient)
            server.stall()
            threading.Thread(target=lambda: server.is_stalling.wait() and os.kill(os.getpid(), signal.SIGINT)).start()
            rowfeed.TokenDataset(dataset, 8)
    """
    helpers = os.path.dirname(sys.modules["support"].__file__)
    result = run_python(script, tmp_path, cwd=helpers)
    assert result.returncode == -signal.SIGINT, result.stderr


@pytest.mark.parametrize("threads", [0, 2])
def test_leaving_the_interpreter_with_a_pass_under_way_prints_nothing(data, threads):
    script = """
        import sys, rowfeed
        from web_support import FolderServer
        server = FolderServer(sys.argv[1]).__enter__()
        options = {"output": "numpy", "threads": int(sys.argv[2]), "memory": "2MiB", "shuffle": True}
        passes = [iter(rowfeed.Loader(path, 10, **options)) for path in (sys.argv[1], f"{server.url}/part-0.parquet")]
        print(len([next(each) for each in passes]))
    """
    result = run_python(script, data, threads, cwd=os.path.dirname(sys.modules["support"].__file__))
    assert (result.returncode, result.stdout, result.stderr) == (0, "2\n", "")


@pytest.mark.parametrize("column", ["id", "text"])
def test_close_frees_the_windows_at_once(tmp_path, monkeypatch, column):
    arenas = weakref.WeakSet()
    monkeypatch.setattr("rowfeed._engine.lane.Arena", lambda size: arenas.add(arena := Arena(size)) or arena)
    path = write(
        tmp_path / "a.parquet", {"id": np.arange(ROWS), "text": list(map(str, range(ROWS)))}, row_group_size=2000
    )
    gc.disable()
    try:
        with loader(path, 100, columns=[column], shuffle=True, memory="2MiB") as batches:
            kept = [next(held := iter(batches)) for _ in range(1)] + [next(held) for _ in range(5)]
            assert arenas
        assert not arenas
    finally:
        gc.enable()
    assert len(kept[-1][column]) == 100
    assert not loader_threads()


def test_an_error_keeps_its_place_under_a_filter(tmp_path):
    for number in range(4):
        write(
            tmp_path / f"{number}.parquet",
            {"id": np.arange(900) + 900 * number, "x": np.arange(900) % 3},
            row_group_size=100,
        )
    # A copy has to find the matching rows again.
    dataset, seen = pickle.loads(pickle.dumps(rf.ParquetDataset(tmp_path, where=pc.field("x") > 0))), []
    (tmp_path / "2.parquet").unlink()
    with pytest.raises(rf.DataError, match="2.parquet"):
        seen.extend(loader(dataset, 100))
    assert ids(seen) == [row for row in range(1800) if row % 3]
