"""Files that differ harmlessly are one dataset, and no value changes on the way."""

import datetime as dt

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import ids, loader, one_batch, rows_of, write

import rowfeed as rf
from rowfeed._tables.dataset import selection_of

NOON = dt.datetime(2024, 1, 1, 12, tzinfo=dt.UTC)
CHAT = pa.list_(pa.struct({"role": pa.string(), "name": pa.string()}))


def write_shards(folder, arrays, **options):
    for number, array in enumerate(arrays):
        write(folder / f"{number}.parquet", {"x": array}, **options)
    return folder


def read(source):
    return pa.concat_tables(loader(source, 1000, output="arrow", threads=0))


def of_maps(rows, item):
    return pa.array(rows, pa.map_(pa.string(), item))


HARMLESS = {
    "a struct gains a field": (
        [[{"a": 1}, None], [{"b": "x", "a": 2}]],
        pa.struct({"a": pa.int64(), "b": pa.string()}),
        [{"a": 1, "b": None}, None, {"a": 2, "b": "x"}],
    ),
    "messages gain a field": (
        [[[{"role": "user"}], None, []], [[{"role": "tool", "name": "f"}]]],
        CHAT,
        [[{"role": "user", "name": None}], None, [], [{"role": "tool", "name": "f"}]],
    ),
    "a map's values gain a field": (
        [
            of_maps([[("k", {"a": 1})], None], pa.struct({"a": pa.int8()})),
            of_maps([[("k", {"b": 2})]], pa.struct({"b": pa.int8()})),
        ],
        pa.map_(pa.string(), pa.struct({"a": pa.int8(), "b": pa.int8()})),
        [[("k", {"a": 1, "b": None})], None, [("k", {"a": None, "b": 2})]],
    ),
    "integers and floats": ([[2**53], pa.array([0.5, None], pa.float32())], pa.float64(), [2**53, 0.5, None]),
    "lists of integers and floats": ([[[1, 2]], [[0.5]]], pa.list_(pa.float64()), [[1, 2], [0.5]]),
    "null floats beside integers": ([pa.nulls(1, pa.float64()), [2**60 + 1]], pa.int64(), [None, 2**60 + 1]),
    "null strings beside integers": ([[1], pa.nulls(2, pa.string())], pa.int64(), [1, None, None]),
    "null integers beside lists": ([pa.nulls(1, pa.int32()), [["a"]]], pa.list_(pa.string()), [None, ["a"]]),
    "null structs beside strings": ([pa.nulls(1, CHAT.value_type), ["a"]], pa.string(), [None, "a"]),
    "empty lists of strings": (
        [pa.array([[], None], pa.list_(pa.string())), [[1]]],
        pa.list_(pa.int64()),
        [[], None, [1]],
    ),
    "empty lists beside messages": (
        [pa.array([[]], pa.list_(pa.int32())), pa.array([[{"role": "a"}]], CHAT)],
        CHAT,
        [[], [{"role": "a", "name": None}]],
    ),
    "a field that is all null": (
        [
            pa.array([[("a", None)]], pa.list_(pa.struct({"role": pa.string(), "name": pa.int32()}))),
            pa.array([[("b", "f")]], CHAT),
        ],
        CHAT,
        [[{"role": "a", "name": None}], [{"role": "b", "name": "f"}]],
    ),
    "spellings of UTC": (
        [pa.array([NOON], pa.timestamp(*kind)) for kind in (("us", "+00:00"), ("ms", "Etc/UTC"), ("us", "UTC"))],
        pa.timestamp("us", "UTC"),
        [NOON] * 3,
    ),
}


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("case", HARMLESS)
def test_the_loader_and_jobs_give_the_same_values(tmp_path, case, statistics):
    arrays, kind, values = HARMLESS[case]
    dataset = rf.ParquetDataset(write_shards(tmp_path / "in", arrays, write_statistics=statistics))
    assert dataset.schema.types == [kind]
    assert read(dataset)["x"].to_pylist() == dataset.head(9)["x"].to_pylist() == values
    assert len(rf.ParquetDataset(tmp_path / "in", where=pc.field("x").is_null())) == values.count(None)
    if statistics:
        rf.reshard(dataset, tmp_path / "out", processes=0, progress=False)
        assert pq.read_table(tmp_path / "out")["x"].to_pylist() == values


def test_plain_batches_of_a_gained_field_and_of_a_guessed_type(tmp_path):
    batch = one_batch(write_shards(tmp_path / "a", HARMLESS["a struct gains a field"][0]), nulls="mask")
    assert (rows_of(batch, "x.a"), batch["x.b"]) == ([1, None, 2], [None, None, "x"])
    batch = one_batch(write_shards(tmp_path / "b", HARMLESS["empty lists of strings"][0]))
    assert (batch["x"].tolist(), batch["x_offsets"].tolist()) == ([1], [0, 0, 0, 1])


@pytest.mark.parametrize(
    "arrays",
    [
        [[2**53 + 1], [0.5]],
        [[[{"a": 2**53 + 1}]], [[{"a": 0.5}]]],
        [pa.array([2**63], pa.uint64()), [-1]],
        [pa.array([dt.datetime(9999, 1, 1)]), pa.array([0], pa.timestamp("ns"))],
    ],
)
def test_a_value_that_would_change_is_an_error(tmp_path, arrays):
    dataset = rf.ParquetDataset(write_shards(tmp_path, arrays))
    for use in (read, rf.ParquetDataset.head, rf.ParquetDataset.describe):
        with pytest.raises(rf.DataError, match=r"0.parquet, row group 0, column 'x'.*do not fit"):
            use(dataset)


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_other_time_zones_conflict(tmp_path, zone):
    with pytest.raises(rf.DataError, match=r"'x' is timestamp.*0.parquet, but.*1.parquet"):
        read(write_shards(tmp_path, [pa.array([0], pa.timestamp("us", each)) for each in ("UTC", zone)]))


def test_a_field_is_not_null_where_its_struct_is_another_type(tmp_path):
    with pytest.raises(rf.DataError, match=r"'x.a' is in .*0.parquet, but not in .*1.parquet"):
        one_batch(write_shards(tmp_path, [[{"a": 1.5}], [7]]), ["x.a"])


def test_a_conflict_in_a_column_that_nobody_reads(tmp_path):
    write(tmp_path / "0.parquet", {"id": [0], "input_ids": [[1, 2]], "score": [1]})
    write(tmp_path / "1.parquet", {"id": [1], "input_ids": [[3, 4]], "score": ["high"]})
    assert ids(loader(rf.ParquetDataset(tmp_path, where=pc.field("id") > 0), 9, columns=["id"])) == [1]
    assert len(rf.TokenDataset(tmp_path, seq_len=2)) == 2
    with pytest.raises(rf.DataError, match="'score' is int64"):
        rf.ParquetDataset(tmp_path, where=pc.field("score") > 0)


def test_an_index_that_pandas_saved_in_some_files_is_no_column(tmp_path):
    frame = pd.DataFrame({"a": range(5)})
    frame.to_parquet(tmp_path / "0.parquet")
    frame.iloc[[0, 1, 4]].to_parquet(tmp_path / "1.parquet")
    assert read(tmp_path).to_pydict() == {"a": [0, 1, 2, 3, 4, 0, 1, 4]}
    assert one_batch(tmp_path, {"i": rf.Column("__index_level_0__", fill=-1)})["i"].tolist() == [-1] * 5 + [0, 1, 4]
    frame.iloc[[0, 1, 4]].rename_axis("key").to_parquet(tmp_path / "1.parquet")
    with pytest.warns(rf.RowfeedWarning, match="index 'key' in only some files"):
        assert rf.ParquetDataset(tmp_path).schema.names == ["a"]


@pytest.mark.parametrize("nested", [False, True])
def test_categories_that_outgrow_their_codes_together(tmp_path, nested):
    cities = [[f"c{shard}_{number}" for number in range(100)] for shard in range(2)]
    arrays = [pa.array(pd.Categorical(names)) for names in cities]
    assert arrays[0].type.index_type == pa.int8()
    arrays = [pa.ListArray.from_arrays(range(101), array) for array in arrays] if nested else arrays
    expected = [[name] if nested else name for names in cities for name in names]
    assert read(write_shards(tmp_path / "in", arrays))["x"].to_pylist() == expected
    rf.reshard(tmp_path / "in", tmp_path / "out", shuffle=True, processes=0, progress=False)
    assert sorted(pq.read_table(tmp_path / "out")["x"].to_pylist()) == sorted(expected)


def test_the_metadata_that_files_share(tmp_path):
    for number, rows in enumerate([2, 3]):
        table = pa.Table.from_pandas(pd.DataFrame({"x": pd.array(range(rows), "Int8")}))
        notes = table.schema.metadata | {b"huggingface": b"{}", b"origin": b"%d" % number}
        write(tmp_path / f"{number}.parquet", table.replace_schema_metadata(notes))
    with pytest.warns(rf.RowfeedWarning, match=r"'origin' of .*1.parquet differs"):
        shared = selection_of(tmp_path).table.schema_metadata()
    assert (set(shared), shared[b"huggingface"]) == ({b"pandas", b"huggingface"}, b"{}")
    assert str(read(tmp_path).replace_schema_metadata(shared).to_pandas()["x"].dtype) == "Int8"
