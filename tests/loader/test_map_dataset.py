import os
import pickle

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from resuming import plain
from support import loader, one_batch, run_python, write
from token_support import packed, write_lists
from tokenizer_support import GPT2, cached_folder
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler

import rowfeed as rf

ROWS = 50
TABLE = pa.table(
    {
        "id": np.arange(ROWS),
        "holes": [None if row % 7 == 0 else row for row in range(ROWS)],
        "vector": [[row, row + 0.5] for row in range(ROWS)],
        "word": [f"w{row}" for row in range(ROWS)],
        "list": [list(range(row % 5)) for row in range(ROWS)],
        "chat": [[{"role": "user", "content": str(row)}] * (row % 3) for row in range(ROWS)],
        "map": pa.array([[(str(row), row)] for row in range(ROWS)], pa.map_(pa.string(), pa.int64())),
    }
)
COLUMNS = {name: name for name in TABLE.column_names} | {"list": rf.Ragged("list"), "padded": rf.Padded("list")}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("rows") / "a.parquet", TABLE, row_group_size=16)


@pytest.mark.parametrize("output", ["torch", "numpy", "arrow", "pandas"])
def test_a_slice_or_an_array_gives_the_batch_that_a_loader_would(path, tmp_path, output):
    # `plain` cannot read maps back from a frame.
    columns = {name: spec for name, spec in COLUMNS.items() if (name, output) != ("map", "pandas")}
    options = {"columns": columns, "nulls": "mask", "output": output}
    rows = rf.MapDataset(path, **options)
    assert len(rows) == ROWS
    for index in slice(3, 20), slice(None, None, -3), [49, -1, 0, 7, 7], np.array([-50, 2], np.int8), torch.arange(9):
        taken = write(tmp_path / "taken.parquet", TABLE.take(np.arange(ROWS)[index]))
        assert plain(rows[index]) == plain(one_batch(taken, **options))
    for index in slice(5, 5), []:
        empty = plain(rows[index])
        assert list(empty) == list(plain(rows[:1]))
        assert all(value == ([0] if key == "list_offsets" else []) for key, value in empty.items())


@pytest.mark.parametrize("output", ["torch", "numpy", "arrow", "pandas"])
@pytest.mark.parametrize("names", [["id", "vector", "word", "chat", "map"], ["id", "vector", "word", "list"]])
def test_an_integer_gives_one_row(path, output, names):
    rows = rf.MapDataset(path, columns={name: COLUMNS[name] for name in names}, output=output)
    expected = [plain(row) for row in TABLE.select(names).to_pylist()]
    assert [plain(row) for row in rows] == expected
    assert [plain(rows[index]) for index in (-1, np.int16(3), torch.tensor(4))] == [expected[at] for at in (-1, 3, 4)]
    assert [plain(row) for row in rows.__getitems__([9, -2, 9])] == [expected[at] for at in (9, -2, 9)]
    assert rows.__getitems__([]) == []


def test_an_array_of_any_shape_gives_windows_of_frames(path):
    rows = rf.MapDataset(path, columns=["id", "vector"], output="numpy")
    index = np.array([3, 20])[:, None] + np.arange(-2, 1)
    assert rows[index]["id"].tolist() == index.tolist()
    assert rows[index]["vector"].tolist() == np.stack([index, index + 0.5], axis=-1).tolist()
    with pytest.raises(ValueError, match="'word' is no dense array"):
        rf.MapDataset(path, columns=["id", "word"])[index]


def test_bad_indices(path):
    rows = rf.MapDataset(path, columns=["id"])
    for index in 50, -51, [0, 50], 2**32, 10**30, np.array([2**64 - 1], np.uint64), np.array([[0], [-51]]):
        with pytest.raises(IndexError, match="out of range for a dataset of 50 rows"):
            rows[index]
    for index in "id", 1.0, None, [0.5], np.ones(ROWS, bool):
        with pytest.raises(TypeError, match="by integers or a slice"):
            rows[index]
    with pytest.raises(TypeError, match="Mix"):
        rf.MapDataset(rf.Mix([(path, 1)], rows=5))


def test_rows_are_numbered_among_those_that_a_filter_leaves(path):
    rows = rf.MapDataset(rf.ParquetDataset(path, where=pc.field("holes") > 12), columns={"row": rf.RowIndex()})
    assert rows[:3]["row"].tolist() == [13, 15, 16]
    assert len(rf.MapDataset(rf.ParquetDataset(path, where=pc.field("id") < 0), columns=["id"])[:]["id"]) == 0


def test_tokens(path, tmp_path):
    documents = [list(range(1, length)) for length in range(2, 12)]
    rows = rf.MapDataset(rf.TokenDataset(write_lists(tmp_path / "a.parquet", documents), seq_len=8))
    assert [plain(row) for row in rows] == packed(documents, 8)
    columns = {"ids": rf.Tokens("word", cached_folder(GPT2))}
    rows = rf.MapDataset(path, columns=columns)
    assert plain(rows[:]) == plain(one_batch(path, columns))
    assert len(rows[:0]["ids"]) == 0


def test_a_batch_stays_as_it_is(path):
    rows = rf.MapDataset(path, columns=["id"], output="numpy")
    first = rows[:8]["id"]
    rows[:8]["id"][:] = -1
    assert first.tolist() == rows[:8]["id"].tolist() == list(range(8))


def test_a_dataloader_stacks_the_batches_that_a_loader_gives(path):
    columns = {"id": "id", "vector": "vector", "word": "word", "padded": rf.Padded("list", mask=True)}
    rows, expected = rf.MapDataset(path, columns=columns), [plain(each) for each in loader(path, 4, columns=columns)]
    assert [plain(batch) for batch in DataLoader(rows, 4)] == expected
    whole_batches = DataLoader(rows, None, sampler=BatchSampler(range(ROWS), 4, drop_last=False))
    assert [plain(batch) for batch in whole_batches] == expected
    sampler = WeightedRandomSampler([row in (3, 40) for row in range(ROWS)], 64, generator=torch.Generator())
    assert {row for batch in DataLoader(rows, 8, sampler=sampler) for row in batch["id"].tolist()} == {3, 40}


def test_a_pickled_copy_decodes_its_own_rows(path):
    rows = rf.MapDataset(path, columns=COLUMNS, nulls="mask")
    assert plain(pickle.loads(pickle.dumps(rows))[:]) == plain(rows[:])


@pytest.mark.parametrize("has_memfd", [True, False])
def test_the_rows_are_freed_with_the_dataset(path, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    rf.MapDataset(path, columns=["id"])[0]
    before = psutil.Process().num_fds()
    rows = rf.MapDataset(path, columns=["id"])
    assert rows[7]["id"] == 7
    assert psutil.Process().num_fds() > before
    del rows
    assert psutil.Process().num_fds() == before


def test_forked_and_spawned_workers_share_the_rows(tmp_path):
    """The files are gone by the time that the workers start, so these cannot have decoded a copy."""
    path = write(tmp_path / "a.parquet", {"id": np.arange(5000), "word": np.arange(5000).astype(str)})
    script = """
        import os, sys, torch, rowfeed as rf

        datasets = rf.MapDataset(sys.argv[1]), rf.MapDataset(sys.argv[1], memory="64KiB", store=sys.argv[2])
        os.remove(sys.argv[1])
        for method in "fork", "spawn":
            both = torch.utils.data.StackDataset(*datasets)
            loader = torch.utils.data.DataLoader(both, 500, True, num_workers=1, multiprocessing_context=method)
            for batches in zip(*loader):
                pairs = [pair for batch in batches for pair in zip(batch["id"].tolist(), batch["word"])]
                assert sorted(pairs) == [(row, str(row)) for row in range(5000)]
    """
    ended = run_python(script, path, tmp_path / "store")
    assert ended.returncode == 0, ended.stderr
    assert len(list((tmp_path / "store").glob("*.rows"))) == 1
