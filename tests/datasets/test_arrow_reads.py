"""Reading as Arrow: ranges of selected rows, in steps that stay small on any layout."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import write, write_ids

import rowfeed as rf
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._parquet import page_watch
from rowfeed._parquet.fallback import Allowance, ArrowReader
from rowfeed._tables.dataset import selection_of
from rowfeed._tables.table import ColumnReader

HUGE = 200_000


def test_any_range_of_the_selected_rows(tmp_path):
    rng, numbers = random.Random(0), np.arange(3000)
    table = pa.table({"id": numbers, "word": (numbers % 7).astype(str), "text": [f"{n}" * 40 for n in numbers]})
    where = pc.field("word") > "2"
    dataset = rf.ParquetDataset(write(tmp_path / "0.parquet", table, row_group_size=700), where=where)
    selection, expected = selection_of(dataset), table.filter(where)
    reader = ColumnReader(selection.table)
    for table_rows in (None, 1000, 50) * 5:
        start, stop = sorted(rng.sample(range(len(expected) + 1), 2))
        columns = selection.table.catalog.top_level
        tables = list(selection.read(range(start, stop), columns, reader=reader, table_rows=table_rows))
        assert pa.concat_tables(tables).equals(expected[start:stop])
        assert max(map(len, tables)) <= (table_rows or 700)
    assert [dataset.head(n).to_pydict() for n in (0, 500, 9999)] == [expected[:n].to_pydict() for n in (0, 500, 9999)]
    assert dataset.head().shape == (5, 3)
    assert dataset.files == [str(tmp_path / "0.parquet")]


def test_small_row_groups_are_read_together(tmp_path, monkeypatch):
    folder, calls, real = write_ids(tmp_path, [20] * 100, [20] * 100), [], ArrowReader.read_groups
    monkeypatch.setattr(ArrowReader, "read", None)
    monkeypatch.setattr(ArrowReader, "read_groups", lambda *given: calls.append(len(given[1])) or real(*given))
    assert len(rf.ParquetDataset(folder, where=pc.bit_wise_and(pc.field("id"), 3) == 0)) == 1000
    assert calls == [100, 100]


def test_an_error_in_a_run_names_its_row_group(tmp_path):
    with pytest.raises(rf.DataError, match=r"row group 2, column 'id'.*divide by zero"):
        rf.ParquetDataset(write_ids(tmp_path, [5] * 4), where=pc.scalar(1) / (pc.field("id") - 12) > 3)


@pytest.mark.parametrize("form", ["plain", "in lists", "repeated", "repeated in lists"])
def test_a_run_of_huge_rows_is_read_in_small_steps(tmp_path, monkeypatch, form):
    monkeypatch.setattr(page_watch, "MOST_STEP_BYTES", 1 << 20)
    short = [f"row {number:020}" for number in range(30_000)]
    huge = [("" if "repeated" in form else str(number)).ljust(HUGE, "x") for number in range(200)]
    texts = pa.array(short[:15_000] + huge + short[15_000:])
    array = pa.ListArray.from_arrays(range(len(texts) + 1), texts) if "lists" in form else texts
    path = write(tmp_path / "0.parquet", {"x": array}, use_dictionary="repeated" in form)
    table, allowance = selection_of(path).table, Allowance(0)
    arrays = []
    for piece in ColumnReader(table, allowance).read(0, table.catalog.find("x"), 0, len(array)):
        assert piece.get_total_buffer_size() < 25 * HUGE
        assert allowance.used > piece.nbytes
        arrays.append(piece)
    assert pa.chunked_array(arrays).equals(pa.chunked_array([array]))
    assert len(arrays) < 100
    # PyArrow decompresses a page whole and reserves as much again, and here the huge rows share one.
    chunk = pq.read_metadata(path).row_group(0).column(0)
    assert -4e6 < allowance.floor - 2 * chunk.total_uncompressed_size < 40 * HUGE
    assert allowance.used < 10_000


def test_page_headers_that_reads_cut_in_two(tmp_path):
    path = write(tmp_path / "0.parquet", {"x": [str(n) * 999 for n in range(3000)]}, data_page_size=50_000)
    index, data = selection_of(path).table.index, memoryview(bytearray(path.read_bytes()))
    held = set()
    for size in (len(data), 7):
        watch = page_watch.PageWatch(index.schemas[0].leaves[0], index.chunks_of(0)[0], 3000, stays_encoded=False)
        for start in range(0, len(data), size):
            watch.see(start, data[start : start + size])
        held.add((watch.held, watch.step_rows(2990)))
    assert len(held) == 1
    assert held.pop()[1] == 11


def test_the_sizes_by_which_jobs_cut_tasks_are_frozen(tmp_path):
    columns = {
        "id": range(600),
        "word": [f"word {n % 23}" * 99 for n in range(600)],
        "list": [[1] * (n % 5) for n in range(600)],
    }
    path = write(tmp_path / "0.parquet", columns)
    sizes = [
        RowRanges(rf.ParquetDataset(path, where=where), None).row_bytes()[0]
        for where in (None, pc.field("word") > "word 2")
    ]
    assert sizes == pytest.approx([678.78125, 651.5859375], abs=1e-9)
