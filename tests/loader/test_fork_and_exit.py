"""A fork, Ctrl-C and the end of the interpreter find other threads anywhere in the core, also in its callbacks."""

import signal
from pathlib import Path

import numpy as np
import pytest
import support
from support import run_python, write

ROWS = 20_000
HELPERS = Path(support.__file__).parent


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The core calls Python to decompress gzip, and leaves brotli to PyArrow."""
    folder, ids = tmp_path_factory.mktemp("codecs"), np.arange(ROWS)
    columns = {"id": ids, "text": ids.astype(str), "list": [[row] * (row % 3) for row in ids]}
    for codec in "snappy", "gzip", "brotli":
        write(folder / f"{codec}.parquet", columns, compression=codec, row_group_size=5000, data_page_size=2000)
    return folder


def test_a_fork_while_other_threads_read_a_map_dataset(data):
    script = """
        import os, signal, sys, threading, numpy as np, rowfeed
        rows, numbers = rowfeed.MapDataset(sys.argv[1], output="numpy"), np.arange(0, 20_000, 7)
        def read():
            batch = rows[numbers]
            return batch["id"].tolist() == numbers.tolist() == list(map(int, batch["text"]))
        def read_for_ever():
            while read():
                pass
        sys.setswitchinterval(1e-5)
        for _ in range(2):
            threading.Thread(target=read_for_ever, daemon=True).start()
        for _ in range(40):
            if not os.fork():
                signal.alarm(60)
                os._exit(0 if read() else 1)
            assert os.wait()[1] == 0
    """
    result = run_python(script, data / "snappy.parquet")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("ending", ["exit", "interrupt", "fork"])
def test_the_end_while_daemon_threads_iterate(data, threads, ending):
    script = """
        import os, signal, sys, threading, time, warnings, rowfeed
        from web_support import FolderServer
        folder, threads, ending = sys.argv[1:]
        server, started = FolderServer(folder).__enter__(), threading.Semaphore(0)
        def batches(path):
            options = {"output": "numpy", "threads": int(threads), "shuffle": True, "window_rows": 3000}
            return rowfeed.Loader(path, 1000, **options).steps()
        def iterate(path):
            try:
                for step, _ in enumerate(batches(path)):
                    if step == 10:
                        started.release()
            except RuntimeError as error:
                assert "closed" in str(error) or "shutdown" in str(error)
        paths = [f"{folder}/{codec}.parquet" for codec in ("snappy", "gzip", "brotli")]
        for path in [*paths, f"{server.url}/gzip.parquet"]:
            threading.Thread(target=iterate, args=[path], daemon=True).start()
        # PyArrow imports pandas for the first brotli chunk, and Python cannot end cleanly during a daemon's import.
        for _ in range(4):
            started.acquire()
        if ending == "interrupt":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            for _ in batches(paths[1]):
                pass
        warnings.simplefilter("ignore", DeprecationWarning)
        for _ in range(2 if ending == "fork" else 0):
            if not os.fork():
                signal.alarm(60)
                sys.exit(len(next(batches(paths[1]))["id"]) != 1000)
            assert os.wait()[1] == 0
    """
    result = run_python(script, data, threads, ending, cwd=HELPERS)
    if ending == "interrupt":
        assert (result.returncode, result.stderr.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    else:
        assert (result.returncode, result.stderr) == (0, "")
