"""store=: decoded rows in a local folder."""

import fcntl
import os
import re
import resource
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from resuming import on_ranks, plain
from support import ids, loader, loader_threads, run_python, write
from token_support import rows_in, write_lists, write_megatron

import rowfeed as rf
from rowfeed._runtime.progress import Progress

ROWS = 20_000
SMALL = {"shuffle": "full", "memory": "256KiB"}

pytestmark = pytest.mark.filterwarnings("ignore:The loader's buffers need")


def table(shift=0):
    rows = np.arange(ROWS)
    # The footers do not tell these apart.
    values = np.roll(rows % 100, shift)
    return {"id": rows, "value": values, "word": rows.astype(str), "list": [[row] * (row % 3) for row in range(ROWS)]}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data" / "a.parquet", table(), row_group_size=3000, compression=None)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "new" / "store"


def epoch(source, **options):
    """Returns the batches, and the bytes that were read from the source."""
    with loader(source, 500, **{"shuffle": "full", **options}) as shuffled:
        return [plain(batch) for batch in shuffled], shuffled.stats()["bytes_read"]


def test_rows_that_do_not_fit_are_decoded_once_and_used_again(path, store, capsys):
    expected, _ = epoch(path, store=store)
    assert not store.exists()
    batches, read = epoch(path, store=store, **SMALL)
    assert (batches, read > 0) == (expected, True)
    assert f"Decoding into {store}: 100% 20000/20000 rows" in capsys.readouterr().err
    assert epoch(path, store=store, seed=0, threads=0, **SMALL) == (expected, 0)
    assert (
        plain(rf.MapDataset(path, memory="256KiB", store=store)[ids(loader(path, 500, shuffle="full"))[:500]])
        == (expected[0])
    )
    assert sorted(each.suffix for each in store.iterdir()) == [".lock", ".rows"]


@pytest.mark.parametrize("is_understated", [False, True])
def test_rows_that_fit_nowhere_are_an_error_whose_repairs_work(tmp_path, store, is_understated):
    # Lists of one repeated string take far more room than their footers say.
    words = [["word"] * 30] * ROWS if is_understated else np.arange(ROWS).astype(str)
    path = write(tmp_path / "a.parquet", {"id": np.arange(ROWS), "words": words})
    with pytest.raises(ValueError, match=r"take about [\d.]+ [KM]iB, and memory=256 KiB .* store=") as refusal:
        epoch(path, **SMALL)
    memory = re.search(r"raise memory= to about (.*)\.", str(refusal.value))[1]
    assert epoch(path, memory=memory)[0] == epoch(path, store=store, **SMALL)[0]


def test_rows_that_outgrow_their_footers_move_to_the_folder(tmp_path, store):
    words = [f"{'long ' * 40}{row // 2}" for row in range(ROWS)]
    options = {"use_dictionary": False, "column_encoding": {"word": "DELTA_BYTE_ARRAY"}}
    path = write(tmp_path / "a.parquet", {"word": words}, **options)
    with pytest.raises(ValueError, match=r"take about 4\.\d+ MiB"):
        epoch(path, memory="2MiB")
    assert sorted(word for batch in epoch(path, memory="2MiB", store=store)[0] for word in batch["word"]) == sorted(
        words
    )


def test_other_files_columns_and_rows_never_get_stale_ones(path, store):
    def check(source, **options):
        assert epoch(source, store=store, **SMALL, **options)[0] == epoch(source, **options)[0]

    check(path)
    check(rf.ParquetDataset(path, where=pc.field("value") != 1))
    check(rf.ParquetDataset(path, where=pc.field("value") != 2))
    for spec in "value", rf.RowIndex(), *(rf.Category("word", vocabulary=[word]) for word in "12"):
        check(path, columns={"list": "list", "x": spec})
    other = write(path.parent.with_name("other") / path.name, table(1), row_group_size=3000, compression=None)
    shutil.copystat(path, other)
    check(other)
    write(path, table(2), row_group_size=3000, compression=None)
    check(path)


@pytest.mark.parametrize(("write_tokens", "name"), [(write_lists, "a.parquet"), (write_megatron, "a")])
def test_rewritten_token_files_never_get_stale_rows(tmp_path, store, write_tokens, name):
    for last in 1, 2:
        write_tokens(tmp_path / "tokens" / name, [[0, 1, 2, 3]] * 40_000 + [[0, last, 3 - last, 3]] * 8)
        dataset = rf.TokenDataset(tmp_path / "tokens", seq_len=32)
        assert rows_in([rf.MapDataset(dataset, memory="256KiB", store=store)[-1:]])[0]["input_ids"][1] == last
    assert len(list(store.glob("*.rows"))) == 2


def test_a_mix_keeps_in_memory_the_sources_that_fit(path, store):
    small = write(path.parent.with_name("small") / "a.parquet", pq.read_table(path)[:10])
    mix = rf.Mix([(path, 1), (small, 1)], rows=2000)
    assert epoch(mix, store=store, **SMALL)[0] == epoch(mix)[0]
    assert len(list(store.glob("*.rows"))) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("values", [np.arange(1000), [f"text {row}" for row in range(1000)], [[1, 2]] * 1000])
def test_a_mix_of_many_sources_keeps_to_its_memory(tmp_path, values):
    script = """
        import pathlib, sys, rowfeed as rf
        peak = lambda: int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
        for sources in 1, 100:
            before, mix = peak(), rf.Mix([(sys.argv[1], 1)] * sources, rows=1000 * sources)
            list(rf.Loader(mix, 256, shuffle="full", memory="32MiB", output="numpy"))
        print(peak() - before)
    """
    assert int(run_python(script, write(tmp_path / "a.parquet", {"x": values}), check=True).stdout) < 32


@pytest.mark.parametrize("damage", ["flip", "header", "cut", "empty", "lock"])
def test_a_damaged_store_is_built_again(path, store, damage):
    expected, _ = epoch(path, store=store, **SMALL)
    (rows,) = store.glob("*.rows")
    if damage == "lock":
        rows.with_suffix(".lock").write_bytes(b"\xff")
        assert epoch(path, store=store, **SMALL) == (expected, 0)
        return
    data, before = bytearray(rows.read_bytes()), rows.stat()
    data[20 if damage == "header" else len(data) // 2] ^= 1
    rows.write_bytes(data[: {"cut": 1000, "empty": 0}.get(damage)])
    os.utime(rows, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(rf.RowfeedWarning, match="is damaged, so its rows are decoded again"):
        assert epoch(path, store=store, **SMALL)[0] == expected


def test_a_killed_build_is_done_again_and_other_files_stay(path, store):
    store.mkdir(parents=True)
    (store / "mine.rows").write_text("mine")
    script = """
        import os, sys, rowfeed as rf
        from rowfeed._runtime.progress import Progress

        Progress.advance = lambda *_: os.kill(os.getpid(), 9)
        rf.MapDataset(sys.argv[1], output="numpy", memory="256KiB", store=sys.argv[2])
    """
    assert run_python(script, path, store).returncode == -signal.SIGKILL
    assert len(list(store.glob("*.unfinished"))) == 1
    assert epoch(path, store=store, **SMALL)[0] == epoch(path)[0]
    assert sorted(each.suffix for each in store.iterdir()) == [".lock", ".rows", ".rows"]
    assert (store / "mine.rows").read_text() == "mine"


@pytest.mark.parametrize("can_allocate", [True, False])
def test_a_full_disk_is_a_clear_error_and_leaves_nothing(path, store, monkeypatch, can_allocate):
    expected, limits = epoch(path)[0], resource.getrlimit(resource.RLIMIT_FSIZE)
    if not can_allocate:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    with loader(path, 500, store=store, **SMALL) as shuffled:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_100_000, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot be kept in .*store: .* about [\d.]+ MiB\. Make room"):
                next(iter(shuffled))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [each.suffix for each in store.iterdir()] == [".lock"]
        assert [plain(batch) for batch in shuffled] == expected


def test_a_file_in_place_of_the_folder(path):
    with pytest.raises(OSError, match="Give store= a local folder"):
        epoch(path, store=path, **SMALL)


def test_a_damaged_source_is_named_and_leaves_no_store(path, store):
    dataset, start = rf.ParquetDataset(path), pq.read_metadata(path).row_group(3).column(0).data_page_offset
    with path.open("r+b") as file:
        times = os.stat(path)
        file.seek(start)
        file.write(b"\xff" * 40)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(rf.DataError, match=r"a\.parquet, row group 3, column 'id'"):
        epoch(dataset, store=store, **SMALL)
    assert [each.suffix for each in store.iterdir()] == [".lock"]


def test_ranks_that_start_together_build_it_once(path, store):
    with ThreadPoolExecutor(3) as ranks:
        results = list(ranks.map(lambda rank: epoch(path, store=store, rank=rank, world_size=3, **SMALL), range(3)))
    assert sum(read > 0 for _, read in results) == 1
    expected, _ = on_ranks(path, 3, 500, shuffle="full")
    assert [batches for batches, _ in results] == [list(map(plain, batches)) for batches in expected]


@pytest.mark.parametrize("hosts", ["ab", "aa"])
def test_hosts_that_are_both_granted_the_lock_get_the_right_rows(path, store, monkeypatch, hosts):
    expected, advance, names = epoch(path)[0], Progress.advance, iter(hosts)
    arrivals, first_began, second_began, first_ended = [], threading.Event(), threading.Event(), threading.Event()

    def overlapping(progress, *arguments):
        if progress not in arrivals:
            arrivals.append(progress)
            began, awaited = [(first_began, second_began), (second_began, first_ended)][len(arrivals) - 1]
            began.set()
            assert awaited.wait(60)
        advance(progress, *arguments)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr("socket.gethostname", lambda: next(names))
    monkeypatch.setattr(Progress, "advance", overlapping)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(epoch, path, store=store, **SMALL)
        first.add_done_callback(lambda _: first_ended.set())
        assert first_began.wait(60)
        second = pool.submit(epoch, path, store=store, **SMALL)
    assert first.result()[0] == second.result()[0] == expected
    assert epoch(path, store=store, **SMALL) == (expected, 0)
    assert sorted(each.suffix for each in store.iterdir()) == [".lock", ".rows"]


@pytest.mark.parametrize("has_lock", [True, False])
def test_a_finished_store_opens_in_a_read_only_folder(path, store, has_lock):
    epoch(path, store=store, **SMALL)
    if not has_lock:
        next(store.glob("*.lock")).unlink()
    # Permissions would not stop root.
    script = """
        import errno, os, sys, rowfeed as rf

        def refuse_writes(event, arguments):
            if event == "open" and str(arguments[0]).startswith(sys.argv[2]) and arguments[2] & os.O_ACCMODE:
                raise OSError(errno.EROFS, "Read-only file system")

        sys.addaudithook(refuse_writes)
        rows = rf.MapDataset(sys.argv[1], output="numpy", memory="256KiB", store=sys.argv[2])
        print(rows[[7, 19_999]]["id"].tolist())
    """
    assert run_python(script, path, store).stdout == "[7, 19999]\n"


def test_close_ends_the_wait_for_another_ranks_build(path, store):
    epoch(path, store=store, **SMALL)
    next(store.glob("*.rows")).unlink()
    with next(store.glob("*.lock")).open("rb") as lock, loader(path, 500, store=store, **SMALL) as waiting:
        fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Timer(0.2, waiting.close).start()
        with pytest.raises(RuntimeError, match="its loader was closed"):
            next(iter(waiting))


def test_a_loader_decodes_once_for_all_passes_and_close_frees_the_rows(path):
    shuffled = loader(path, 500, shuffle="full")
    next(iter(shuffled))
    read = shuffled.stats()["bytes_read"]
    assert ids(shuffled) != ids(shuffled)
    assert shuffled.stats()["bytes_read"] == read
    assert shuffled.stats()["peak_buffer_bytes"] > ROWS * 48
    shuffled.close()
    assert not loader_threads()
    assert sorted(ids(shuffled)) == list(range(ROWS))
    assert shuffled.stats()["bytes_read"] == 2 * read
    shuffled.close()


def test_a_store_of_version_1_is_used_as_it_is(tmp_path):
    """If this fails, do not write the file again: another layout needs another version."""
    rows = range(150)
    table = pa.table({"id": rows, "word": [f"w{row}" for row in rows], "list": [[row] * (row % 3) for row in rows]})
    store = shutil.copytree(Path(__file__).parent / "frozen", tmp_path / "store")
    assert epoch(table, store=store, memory="4KiB") == (epoch(table)[0], 0)
    assert [path.read_bytes() for path in store.glob("*.rows")] == [
        path.read_bytes() for path in Path(__file__).parent.glob("frozen/*.rows")
    ]
