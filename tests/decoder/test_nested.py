"""Structs, lists of structs, lists of strings and lists of lists, through the direct decoder."""

import gc
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from random_files import pick, random_nested_file, random_shaped_file
from support import comparable, loader, one_batch, write

import rowfeed as rf
from rowfeed._parquet import codecs
from rowfeed._parquet.leaves import DirectLeaves

CHAT = [[{"role": "user", "content": "héllo"}, {"role": "assistant", "content": None}], [], None]


def some_rows(path, rng):
    """A loader's arguments that enter pages in the middle and pick rows from them."""
    dataset = rf.ParquetDataset(path)
    source = dataset.split(0.3)[0] if len(dataset) > 60 and rng.random() < 0.4 else dataset
    ranks = {"rank": 1, "world_size": 3} if len(dataset) > 60 and rng.random() < 0.4 else {}
    return source, {"shuffle": True, "window_rows": pick(rng, [None, 40]), "threads": pick(rng, [0, 2]), **ranks}


def used_decoders(batches):
    counts = [each for name, each in batches.stats()["decoders"].items() if name.startswith("c0")]
    return {which for each in counts for which in ("direct", "pyarrow") if each[which]}


def read_nested(path, seed, output):
    source, options = some_rows(path, np.random.default_rng([seed, 1]))
    batches = loader(
        source,
        25,
        columns={"x": rf.Column("c0") if output == "numpy" else "c0", "row": rf.RowIndex()},
        output=output,
        **options,
    )
    expected = pq.read_table(path)["c0"]
    for batch in batches:
        if output == "arrow":
            batch.validate(full=True)
            assert batch["x"].type == expected.type
        found = batch["x"] if output == "numpy" else batch["x"].to_pylist()
        assert comparable(found) == comparable(expected.take(np.asarray(batch["row"])).to_pylist())
    return used_decoders(batches)


@pytest.mark.parametrize("seed", range(100))
def test_all_three_ways_give_pyarrows_values(tmp_path, monkeypatch, seed):
    path = random_nested_file(tmp_path / "data.parquet", seed)
    kind = pq.read_schema(path).types[0]
    while pa.types.is_list(kind):
        kind = kind.value_type
    # With a spec, lists of lists of numbers would have to be dense.
    output = "arrow" if seed % 2 or pa.types.is_primitive(kind) else "numpy"
    assert read_nested(path, seed, output) == {"direct"}

    # A chunk that the decoder gives up while it runs is taken apart into the same leaves.
    original = DirectLeaves.for_core

    def give_up(leaves, *arguments, **options):
        leaves.possible[:] = False
        return original(leaves, *arguments, **options)

    with monkeypatch.context() as patched:
        patched.setattr(DirectLeaves, "for_core", give_up)
        assert read_nested(path, seed, output) == {"pyarrow"}
    monkeypatch.setattr(codecs, "DIRECT", ())
    assert read_nested(path, seed, output) == {"pyarrow"}


@pytest.mark.parametrize("seed", range(40))
def test_lists_of_lists_of_one_shape(tmp_path, seed):
    dense = random_shaped_file(path := tmp_path / "data.parquet", seed)
    source, options = some_rows(path, np.random.default_rng([seed, 1]))
    batches = loader(source, 25, columns={"x": rf.Column("c0", shape=dense.shape[1:]), "row": rf.RowIndex()}, **options)
    for batch in batches:
        np.testing.assert_array_equal(batch["x"], dense[batch["row"]], strict=True)
    assert used_decoders(batches) == {"direct"}


@pytest.mark.parametrize(
    "row", [[[1, 2, 3], [4]], [[1], [2, 3, 4]], [[1, 2], None], [[1, 2], []], [[1, 2], [3]], [[1, 2]] * 3, []]
)
def test_a_row_of_another_shape_is_an_error(tmp_path, row):
    path = write(tmp_path / "a.parquet", {"x": [[[1, 2], [3, 4]], row]})
    with pytest.raises(rf.DataError, match=r"column 'x'.*(inner list|the list has)"):
        one_batch(path, {"x": rf.Column("x", shape=(2, 2))})


def test_files_that_differ_in_what_may_be_null(tmp_path):
    for number, nullable in enumerate([True, False]):
        message = pa.struct([pa.field("role", pa.string(), nullable)])
        field = pa.field("c0", pa.list_(pa.field("element", message, nullable)), nullable)
        rows = [[{"role": "a"}], []] + [None, [None, {"role": None}]] * nullable
        write(tmp_path / f"{number}.parquet", pa.table([pa.array(rows, field.type)], schema=pa.schema([field])))
    batches = loader(tmp_path, 9)
    assert [batch["c0"] for batch in batches] == [
        [[{"role": "a"}], [], None, [None, {"role": None}], [{"role": "a"}], []]
    ]
    assert used_decoders(batches) == {"direct"}


@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_other_writers(tmp_path, writer):
    import duckdb
    import polars

    table, path = pa.table({"c0": CHAT * 50, "c0_tags": [["a", None], [], None] * 50}), tmp_path / "a.parquet"
    if writer == "polars":
        polars.from_arrow(table).write_parquet(path)
    else:
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(path))
    batches = loader(path, 150)
    assert list(batches) == [table.to_pydict()]
    assert used_decoders(batches) == {"direct"}


@pytest.mark.parametrize("options", [{}, {"output": "arrow"}, {"transform": dict}])
def test_a_string_that_is_not_utf8_is_an_error_at_its_place(tmp_path, options):
    texts = pa.array([b"fine"] * 70 + [b"\xff"] + [b"fine"] * 9).view(pa.string())
    path = write(tmp_path / "a.parquet", {"tags": pa.ListArray.from_arrays(np.arange(0, 81, 2), texts)})
    seen = []
    with pytest.raises(rf.DataError, match=r"row 35, column 'tags': the string is not valid UTF-8"):
        seen.extend(loader(path, 5, **options))
    assert len(seen) == 7


def test_objects_are_neither_leaked_nor_shared(tmp_path):
    batches = loader(write(tmp_path / "a.parquet", {"chat": CHAT * 1000}), 100)

    def blocks_after_an_epoch():
        for batch in batches:
            for chat in filter(None, batch["chat"]):
                assert chat[0].pop("role") == "user"
        gc.collect()
        return sys.getallocatedblocks()

    counts = [blocks_after_an_epoch() for _ in range(4)]
    assert counts[3] - counts[1] < 500


def test_a_row_of_many_pages_stays_whole(tmp_path):
    rows = [list(range(size)) for size in (3, 5000, 0, 2, 1200, 1)]
    table = {"x": rows, "words": [[str(value) for value in row] for row in rows]}
    path = write(tmp_path / "a.parquet", table, data_page_size=100, write_batch_size=16, write_page_index=False)
    assert one_batch(path, output="arrow").to_pydict() == table
