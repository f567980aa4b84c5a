"""The warning for data whose order a window cannot undo."""

import warnings

import numpy as np
import pyarrow as pa
import pytest
from support import loader, write

import rowfeed as rf

ROWS = np.arange(40_000)
MIXED = np.random.default_rng(0).permutation(ROWS)


def warned(source, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reader = loader(source, 50, **{"shuffle": True, "window_rows": 2000, **options})
        next(iter(reader))
        by_first_batch = len(caught)
        list(reader.steps(3))
    assert len(caught) == by_first_batch
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("row_group_size", [250, 4000, 40_000])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("label", ROWS // 4000),
        ("label", ROWS // 40),
        ("target", (ROWS // 20_000).astype("float32")),
        ("is_fraud", ROWS >= 38_000),
        ("species", np.array(["cat", "dog", "emu"])[ROWS // 14_000]),
        ("digit", pa.array(ROWS // 2000 * 7 % 10, mask=MIXED < 4000)),
    ],
    ids=["10", "1000", "float", "rare", "text", "grouped"],
)
def test_sorted_classes_give_one_warning_whose_repairs_work(tmp_path, name, values, row_group_size):
    noise = {f"c{number}": MIXED * (number + 1) % 50 for number in range(9)}
    path = write(tmp_path / "a.parquet", {"id": ROWS, **noise, name: values}, row_group_size=row_group_size)
    (message,) = warned(path, nulls="mask")
    assert f"column {name!r}:" in message
    assert 'shuffle="full"' in message
    assert warned(path, nulls="mask", shuffle="full", window_rows=None) == []


@pytest.mark.parametrize("row_group_size", [250, 40_000])
def test_ids_times_and_mixed_data_give_none(tmp_path, row_group_size):
    columns = {
        "row": ROWS,
        "user": ROWS // 8,
        "session_id": ROWS // 400,
        "seen": 1_700_000_000 + ROWS // 400,
        "when": pa.array(ROWS // 400, pa.timestamp("s")),
        "day": ROWS // 4000,
        "shipped": np.datetime_as_string(np.datetime64("2024-01-01") + ROWS // 4000),
        "label": MIXED % 1000,
        "y": ROWS / 7,
        "rare": MIXED < 40,
        "constant": np.ones_like(ROWS),
        "turns": ROWS % 10,
    }
    path = write(tmp_path / "a.parquet", columns, row_group_size=row_group_size)
    assert {name: found for name in columns if (found := warned(path, columns=[name]))} == {}


def test_only_what_the_loader_reads_and_leaves_unmixed_counts(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": ROWS, "label": ROWS // 4000}, row_group_size=100)
    assert len(warned(path)) == len(warned(rf.Mix([(path, 1), (path, 2)], rows=999))) == 1
    for options in (
        {"columns": ["id"]},
        {"window_rows": 10_000},
        {"window_rows": None},
        {"rank": 0, "world_size": 8},
        {"shuffle": False},
    ):
        assert warned(path, **options) == []
    rf.reshard(path, tmp_path / "shuffled", shuffle=True, progress=False)
    assert warned(tmp_path / "shuffled") == []


def test_a_partition_key_can_be_the_label(tmp_path):
    for label in range(20):
        write(tmp_path / f"label={label}" / "a.parquet", {"id": ROWS[:1000]})
    assert "column 'label'" in warned(tmp_path)[0]
