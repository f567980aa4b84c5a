"""What Spark, Hive, pandas and people leave in a folder."""

import ast
import csv
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from support import comparable, ids, loader, one_batch, rows_of, write, write_ids
from token_support import write_megatron

import rowfeed as rf
from rowfeed._tables.dataset import selection_of

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def table_of(source):
    return pa.concat_tables(loader(source, 1000, output="arrow"))


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_markers_checksums_and_temporary_files_are_not_data(tmp_path):
    write_ids(tmp_path, [3], [2])
    for name in (
        "_temporary/0/a.parquet",
        ".b.parquet",
        "_metadata",
        "c.parquet.tmp",
        ".cache/d.parquet",
        "e.parquet~",
    ):
        write(tmp_path / name, {"id": [99]})
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md", "LICENSE", "info.json", "a_$folder$", "000007_0"):
        put(tmp_path / name, b"" if name[0] in "_0" else b"some text")
    assert ids(loader(tmp_path, 9)) == [0, 1, 2, 3, 4]


def test_any_name_is_data_and_digits_sort_as_numbers(tmp_path):
    names = [
        "2.parq",
        "10.pq",
        "11.PARQUET",
        "000012_0",
        "13 a b.parquet",
        "14[0].parquet",
        "15é日本",
        "16.parquet.gzip",
    ]
    folder = tmp_path / ".hidden" / "_data [v1] é"
    for number, name in enumerate(names):
        write(folder / name, {"id": [number]})
    assert ids(loader(folder, 9)) == list(range(8))
    assert ids(loader([folder / names[5], folder / names[0], str(folder / names[5])], 9)) == [5, 0, 5]
    assert ids(loader(folder / "1*.p*", 9)) == [1, 4, 5, 7]


def test_files_and_row_groups_with_no_rows(tmp_path):
    write_ids(tmp_path, [], [0, 2, 0], [0], [1])
    write(tmp_path / "other.parquet", {"id": pa.array([], pa.string())})
    assert ids(loader(tmp_path, 2)) == [0, 1, 2]
    nothing = rf.ParquetDataset(write_ids(tmp_path / "nothing", [], [0]))
    assert (len(nothing), nothing.schema.names, list(loader(nothing, 2))) == (0, ["id"], [])


def test_hive_partitions(tmp_path):
    cities = ["a b/c=d%", None, "Zürich"]
    table = pa.table({"id": [0, 1, 2], "year": pa.array([9, 10, None], pa.int32()), "city": cities})
    ds.write_dataset(table, tmp_path, format="parquet", partitioning=["year", "city"], partitioning_flavor="hive")
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(tmp_path)))
    assert table_of(dataset).to_pydict() == table.to_pydict()
    assert dataset.schema.types == table.schema.types
    assert rows_of(one_batch(tmp_path, ["year"], nulls="mask"), "year") == [9, 10, None]
    assert one_batch(tmp_path / "year=9")["city"] == cities[:1]
    assert one_batch(tmp_path / "year=*/city=Z*", ["city"])["city"] == cities[2:]


@pytest.mark.parametrize(
    ("folders", "values"),
    [(["-1", "5000000000"], [-1, 5_000_000_000]), (["01", "1"], ["01", "1"]), (["1", "x"], ["1", "x"])],
)
def test_partition_values_are_integers_only_if_nothing_is_lost(tmp_path, folders, values):
    for folder in folders:
        write(tmp_path / f"_key={folder}/0.parquet", {"id": [0]})
    assert sorted(table_of(tmp_path)["_key"].to_pylist()) == values


def test_columns_match_by_name_across_files(tmp_path):
    required = pa.schema([("a", pa.int8(), False), ("b", pa.string(), False), ("c", pa.list_(pa.int16()), False)])
    write(tmp_path / "0.parquet", pa.table({"a": [-1], "b": ["x"], "c": [[1]]}, required))
    write(tmp_path / "1.parquet", {"c": [[2**40]], "b": pa.array(["y"]).dictionary_encode(), "a": [2**53 + 1]})
    write(tmp_path / "2.parquet", {"b": pa.nulls(1), "a": pa.nulls(1), "c": pa.nulls(1)})
    write(tmp_path / "3.parquet", {"a": pa.array([2**32 - 1], pa.uint32()), "b": ["z"], "c": [[]]})
    expected = {"a": [-1, 2**53 + 1, None, 2**32 - 1], "b": ["x", "y", None, "z"], "c": [[1], [2**40], None, []]}
    batch = one_batch(tmp_path, nulls="mask")
    assert {name: rows_of(batch, name) for name in "abc"} == table_of(tmp_path).to_pydict() == expected


def test_times_in_different_units_and_structs_in_different_orders(tmp_path):
    write(tmp_path / "0.parquet", {"t": pa.array([1], pa.timestamp("ms")), "s": [{"a": 1, "b": 2.5}]})
    write(tmp_path / "1.parquet", {"t": pa.array([1], pa.timestamp("us")), "s": [{"b": 4.5, "a": 3}]})
    batch = {key: values.tolist() for key, values in one_batch(tmp_path).items()}
    assert batch == {"t": [1000, 1], "s.a": [1, 3], "s.b": [2.5, 4.5]}
    assert table_of(tmp_path)["s"].to_pylist() == [{"a": 1, "b": 2.5}, {"a": 3, "b": 4.5}]


@pytest.mark.parametrize("other", [["1"], [True], [[1]], [{"a": 1}]], ids=str)
def test_a_real_conflict_names_both_files(tmp_path, other):
    write(tmp_path / "first.parquet", {"id": [0], "x": [1]})
    write(tmp_path / "second.parquet", {"id": [1], "x": other})
    for open_it in (lambda path: rf.ParquetDataset(path).describe(), lambda path: loader(path, 2)):
        with pytest.raises(rf.DataError, match=r"'x' is int64 in .*first.parquet, but .* in .*second.parquet"):
            open_it(tmp_path)
    assert ids(loader(tmp_path, 2, columns=["id"])) == [0, 1]


def test_a_column_that_some_files_lack_needs_a_rule(tmp_path):
    write(tmp_path / "first.parquet", {"id": [0], "x": [1.5]})
    write(tmp_path / "second.parquet", {"id": [1]})
    with pytest.raises(rf.DataError, match=r"'x' is in .*first.parquet, but not in .*second.parquet.*fill="):
        loader(tmp_path, 2)
    assert one_batch(tmp_path, [rf.Column("x", fill=-1)])["x"].tolist() == [1.5, -1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.parquet", b"id,x\n1,2\n", "b.parquet is not a Parquet file. It looks like CSV"),
        ("b.parquet", LFS_POINTER, "b.parquet .* Git LFS pointer.*git lfs pull"),
        ("000001_0", LFS_POINTER, "000001_0 .* Git LFS pointer"),
        ("b.parquet", b"", "b.parquet is empty"),
        ("000001_0", b"PAR1" + bytes(99), "000001_0 is cut short"),
    ],
)
def test_what_stands_in_a_files_place_is_named(tmp_path, name, content, message):
    put(write_ids(tmp_path, [1]) / name, content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(rf.DataError, match=message):
            rf.ParquetDataset(path)


@pytest.mark.parametrize("name", ["more.csv", "000001_0", "more.parquet.zip"])
def test_data_in_other_formats_is_not_left_out_in_silence(tmp_path, name):
    put(write_ids(tmp_path, [1]) / name, b"id,x\n1,2\n")
    with pytest.warns(UserWarning, match=name):
        assert len(rf.ParquetDataset(tmp_path)) == 1


@pytest.mark.parametrize("name", ["part-1.csv", "part-12", "part-1.parquet.zip"])
def test_a_part_in_another_format_is_refused(tmp_path, name):
    put(write_ids(tmp_path, [1]) / name, b"id,x\n1,2\n")
    with pytest.raises(rf.DataError, match=f"{name} is named like"):
        rf.ParquetDataset(tmp_path)
    assert len(rf.ParquetDataset(tmp_path / "**/*.parquet")) == 1


def test_a_folder_with_no_parquet(tmp_path):
    with pytest.raises(FileNotFoundError, match="it is empty"):
        rf.ParquetDataset(tmp_path)
    put(tmp_path / "a.csv", b"id\n1\n")
    with pytest.raises(rf.DataError, match="but CSV files"):
        rf.ParquetDataset(tmp_path)
    with pytest.raises(ValueError, match="list of paths is empty"):
        rf.ParquetDataset([])


def test_some_of_a_folders_files(tmp_path):
    for number in range(3):
        write(tmp_path / f"key={number}/data", {"id": [number]})
    put(tmp_path / "LICENSE", b"text")
    put(tmp_path / "key=9/unread.parquet", b"damaged")
    assert table_of(rf.ParquetDataset._of(tmp_path, slice(1, 3))).to_pydict() == {"id": [1, 2], "key": [1, 2]}
    with pytest.raises(ValueError, match="There are 4 Parquet files"):
        rf.ParquetDataset._of(tmp_path, slice(4, 5))


def test_real_folders_give_pyarrows_values(corpus):
    folders = [path for path in (corpus / "wild").iterdir() if path.is_dir() and not (path / "_delta_log").exists()]
    assert len(folders) >= 5
    for folder in folders:
        found = table_of(folder)
        files = [file.path for file in selection_of(folder).table.index.files]
        assert sorted(files) == sorted(ds.dataset(folder, exclude_invalid_files=True).files)
        expected = ds.dataset(files, partitioning="hive", partition_base_dir=str(folder)).to_table(use_threads=False)
        assert comparable(found.to_pydict()) == comparable(expected.to_pydict()), folder.name

        batch = one_batch(folder, nulls="mask", shuffle=True)
        for name in [each.name for each in expected.schema if not pa.types.is_nested(each.type)]:
            if pa.types.is_integer(expected[name].type) or pa.types.is_string(expected[name].type):
                assert sorted(rows_of(batch, name), key=repr) == sorted(expected[name].to_pylist(), key=repr), name


def test_real_spark_vectors_are_dense_rows(corpus):
    batch, table = one_batch(corpus / "wild/sparkml_vectors"), pq.read_table(corpus / "wild/sparkml_vectors")
    names = [each.name for each in table.schema if pa.types.is_struct(each.type)]
    assert names
    for name in names:
        for row, vector in zip(batch[name], table[name].to_pylist(), strict=True):
            dense = np.zeros(vector["size"] or len(vector["values"]))
            dense[slice(None) if vector["type"] else vector["indices"]] = vector["values"]
            assert row.tolist() == dense.tolist()


def test_real_files_give_the_values_that_come_with_them(corpus):
    paths = sorted(corpus.glob("parquet-testing/*_expect.csv"))
    assert len(paths) == 4
    for path in paths:
        source = path.with_name(path.name.replace("_expect.csv", ".parquet"))
        with path.open(encoding="utf-8", newline="") as file:
            _, *expected = csv.reader(file)
        batch = one_batch(source, nulls="mask")
        columns = [rows_of(batch, name) for name in rf.ParquetDataset(source).schema.names]
        assert [
            ["" if value is None else str(value) for value in row] for row in zip(*columns, strict=True)
        ] == expected


def test_the_output_of_an_unfinished_job_is_refused(tmp_path):
    output = tmp_path / "output"
    rf.reshard(write_ids(tmp_path / "input", [5], [5]), output, processes=0)
    assert ids(loader(output, 99)) == list(range(10))
    (output / "_manifest.json").unlink()
    for path in (output, output / "*.parquet", tmp_path):
        with pytest.raises(rf.DataError, match="unfinished output of a job"):
            rf.ParquetDataset(path)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"], "data/train-*"),
        (["train/0", "train/test-1", "validation/0"], "train"),
        (["en/x_train", "de/y_train", "en/x_val"], "*/*train*"),
        (["[a]/train", "b/c/train", "test"], "**/train.*"),
        (["split=train/0", "split=train/1", "split=test/0"], "split=train"),
        (["day=1/is_test=false/0", "day=2/is_test=false/0", "day=2/is_test=true/0"], "*/is_test=false"),
        (["training_data/train/0", "training_data/train/1", "training_data/holdout/0"], "training_data/train"),
    ],
)
def test_splits_in_one_folder_give_a_pattern_that_works(tmp_path, names, pattern):
    for number, name in enumerate(names):
        write(tmp_path / f"{name}.parquet", {"id": [number]})
    with pytest.raises(rf.DataError, match=re.escape(f"such as '{tmp_path / pattern}'")) as caught:
        rf.ParquetDataset(tmp_path)
    assert sorted(ids(loader(tmp_path / pattern, 9))) == [0, 1]
    advised = ast.literal_eval(str(caught.value).partition("give a list: ")[2].rstrip("."))
    assert sorted(ids(loader(advised, 9))) == [0, 1, 2]


@pytest.mark.parametrize("folder", ["subset={}", "{}"])
def test_a_filter_must_choose_among_the_splits(tmp_path, folder):
    for number, split in enumerate(["train", "val", "test"]):
        write(
            tmp_path / folder.format(split) / "0.parquet",
            {"id": [number]} | ({} if "=" in folder else {"subset": [split]}),
        )
    assert len(rf.ParquetDataset(tmp_path, where=pc.field("subset") != "test")) == 2
    assert len(rf.ParquetDataset(tmp_path, where=pc.field("id") == 0)) == 1
    with pytest.raises(rf.DataError, match="holds the splits"):
        rf.ParquetDataset(tmp_path, where=pc.field("id") < 2)


def test_jobs_and_token_files_do_not_join_splits(tmp_path):
    for split in "train", "test":
        put(tmp_path / f"text/{split}.jsonl", b'{"id": 1}\n')
        write(tmp_path / f"rows/{split}.parquet", {"id": [1]})
        write_megatron(tmp_path / f"tokens/{split}", [[1, 2, 3]])
    for folder in "text", "rows":
        with pytest.raises(rf.DataError, match="holds the splits"):
            rf.reshard(tmp_path / folder, tmp_path / "out", processes=0)
    with pytest.raises(rf.DataError, match="holds the splits"):
        rf.TokenDataset(tmp_path / "tokens", 2)
    for title in "abc":
        put(tmp_path / f"text/{title}.jsonl", b'{"id": 1}\n')
    assert rf.reshard(tmp_path / "text", tmp_path / "out", processes=0).complete


@pytest.mark.parametrize(
    "names", [["env=dev/by=bus/0", "env=live/by=train/0"], ["trains", "latest"], ["test-0", "dev-0"]]
)
def test_other_names_are_no_splits(tmp_path, names):
    for name in names:
        write(tmp_path / f"{name}.parquet", {"id": [0]})
    assert len(rf.ParquetDataset(tmp_path)) == 2


def test_unrelated_tables_in_subfolders_are_named(tmp_path):
    frames = {"action": [[0.5]], "timestamp": [0.0], "index": [0], "episode_index": [0], "task_index": [0]}
    write(tmp_path / "data/chunk-000/file-000.parquet", frames)
    write(tmp_path / "meta/episodes/chunk-000/file-000.parquet", {"episode_index": [0], "length": [1]})
    write(tmp_path / "meta/tasks.parquet", {"task_index": [0], "task": ["pick"]})
    with pytest.raises(rf.DataError, match=r"unrelated tables: .*/data has .*/meta has .*such as '.*/data'") as caught:
        loader(tmp_path, 2, columns=[rf.Column("index", fill=0)])
    assert "fill=" not in str(caught.value)
    assert len(rf.ParquetDataset(tmp_path / "data")) == 1
    assert len(rf.ParquetDataset([tmp_path / "data", tmp_path / "meta/tasks.parquet"])) == 2


def test_a_hidden_folder_that_holds_data_is_refused(tmp_path):
    for name in ("2023", "_temporary/0", "_spark_metadata", ".git", "__MACOSX/_2024"):
        write(tmp_path / name / "0.parquet", {"id": [0]})
    rf.reshard(tmp_path / "2023", tmp_path / "_output", processes=0)
    assert len(rf.ParquetDataset(tmp_path)) == 1
    write(tmp_path / "_2024/0.parquet", {"id": [1]})
    with pytest.raises(rf.DataError, match="_2024 holds Parquet files"):
        rf.ParquetDataset(tmp_path)
    assert len(rf.ParquetDataset(tmp_path / "[!_]*")) == 1
    assert len(rf.ParquetDataset([tmp_path, tmp_path / "_2024"])) == 2
    assert len(rf.ParquetDataset(tmp_path / "202*")) == 1
    assert len(rf.ParquetDataset([tmp_path / "2023", tmp_path / "_2024"])) == 2
