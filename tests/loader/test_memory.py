"""A loader's buffers stay within `memory`, however the files are laid out."""

import numpy as np
import pyarrow as pa
import pytest
from support import ids, loader, write

from rowfeed._engine.ranges import RowRange

ROWS, MEMORY = 200_000, 8 << 20


@pytest.mark.parametrize(
    "layout",
    [
        {"row_group_size": ROWS},
        {"row_group_size": 500},
        {"row_group_size": ROWS, "compression": "brotli", "compression_level": 0},
    ],
    ids=["one row group", "small row groups", "decoded by PyArrow"],
)
def test_data_of_five_times_the_memory(tmp_path, layout):
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(32 * ROWS, "float32"), 32)
    # The footers' mean size says little about these rows: all long ones come last.
    text = pa.array(["", "x" * 400]).take(np.arange(ROWS) // (ROWS * 4 // 5))
    table = {"id": np.arange(ROWS), "x": vectors, "text": text}
    # Small pages and dictionaries keep the floor far below the budget.
    path = write(tmp_path / "a.parquet", table, data_page_size=64 << 10, dictionary_pagesize_limit=64 << 10, **layout)
    with loader(path, 200, shuffle=True, memory=MEMORY, threads=2) as batches:
        assert sorted(ids(batches)) == list(range(ROWS))
        assert batches.stats()["peak_buffer_bytes"] <= MEMORY


def test_picked_rows_are_not_copied_when_their_range_is_split():
    whole = RowRange.of_rows(0, np.arange(0, 9000, 10), 0)
    parts = list(whole.split(1000))
    assert [np.shares_memory(part.picks, whole.picks) for part in parts] == [True] * 9
    assert np.concatenate([part.numbers() for part in parts]).tolist() == list(range(0, 9000, 10))
