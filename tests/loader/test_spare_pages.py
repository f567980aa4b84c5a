"""The windows of a pass that has ended serve the next one."""

import gc
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowfeed as rf
from rowfeed._runtime import pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux which pages are resident")

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_spares():
    gc.collect()
    pages._spares.clear()


def retire(size):
    block = pages.reuse(size)
    block[:] = 1
    pages.spare(block)
    return block.ctypes.data


def resident_bytes():
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Rss:"))


def test_pages_are_not_reused_while_a_view_of_them_lives():
    block = pages.reuse(8 * MIB)
    block[:] = 7
    view = memoryview(block[100:200].view(np.int32))
    pages.spare(block)
    del block
    pages.reuse(8 * MIB)[:] = 0
    assert view.tobytes() == bytes([7]) * 100
    assert not pages._spares
    del view
    assert len(pages._spares) == 1


def test_a_smaller_window_keeps_only_its_own_size():
    address = retire(64 * MIB)
    before = resident_bytes()
    block = pages.reuse(8 * MIB)
    assert (block.ctypes.data, len(block)) == (address, 8 * MIB)
    assert before - resident_bytes() > 48 * MIB


@pytest.mark.parametrize("size", [1000, 32 * MIB])
def test_spares_that_do_not_suit_are_freed(size):
    retire(8 * MIB)
    assert len(pages.reuse(size)) == size
    assert not pages._spares


def test_no_more_than_two_windows_are_kept():
    blocks = [pages.reuse(4 * MIB) for _ in range(5)]
    while blocks:
        pages.spare(blocks.pop())
    assert len(pages._spares) == 2


@pytest.mark.parametrize("threads", [0, 2])
def test_a_loader_reads_other_data_on_the_pages_of_a_closed_one(tmp_path, threads):
    rows, held, mappings = 600_000, [], []
    for factor in (3, 5):
        path = tmp_path / f"{factor}.parquet"
        ids = np.arange(rows)
        pq.write_table(pa.table({"id": ids, "x": pa.array(ids * factor, mask=ids % factor == 0)}), path)
        columns = {"id": "id", "x": rf.Column("x", fill=-1)}
        with rf.Loader(path, 50_000, columns=columns, shuffle=True, output="numpy", threads=threads) as loader:
            held.append((factor, list(loader)))
        mappings.append(set(pages._spares))
    assert mappings[0] & mappings[1]
    for factor, batches in held:
        ids, values = (np.concatenate([batch[key] for batch in batches]) for key in ("id", "x"))
        np.testing.assert_array_equal(np.sort(ids), np.arange(rows))
        np.testing.assert_array_equal(values, np.where(ids % factor, ids * factor, -1))
