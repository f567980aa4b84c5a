"""Delta tables give their live rows. Iceberg and Hudi tables are refused."""

import base64
import datetime
import json
import os
import pickle
import shutil
import struct
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import ids, loader, one_batch, rows_of, write

import rowfeed as rf
from rowfeed._tables.dataset import selection_of

deltalake = pytest.importorskip("deltalake")

BASE85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
WITH_VECTORS = {"delta.enableDeletionVectors": "true"}


def rows(source):
    return sorted(pa.concat_tables(loader(source, 1000, output="arrow")).to_pylist(), key=repr)


def deltalakes_rows(folder):
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(folder))
    return sorted(pa.table(query.execute("select * from t").read_all()).to_pylist(), key=repr)


def actions(folder, kind):
    lines = [line for path in sorted(folder.glob("_delta_log/*.json")) for line in path.read_text().splitlines()]
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit(folder, *entries):
    """Write a version by hand, for what deltalake reads but does not write."""
    version = len(list(folder.glob("_delta_log/*.json")))
    (folder / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, entries)))


def delete_by_vector(folder, deleted):
    """Give the last file an inline deletion vector: a roaring bitmap with one array container."""
    data = struct.pack(f"<IQIIIHHI{len(deleted)}H", 1681511377, 1, 0, 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    text = base64.b85encode(data, pad=True).translate(bytes.maketrans(BASE85, Z85)).decode()
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(data), "cardinality": len(deleted)}
    added = actions(folder, "add")[-1]
    removed = {"path": added["path"], "dataChange": True, "deletionVector": added.get("deletionVector")}
    commit(folder, {"remove": removed}, {"add": added | {"deletionVector": vector}})


@pytest.fixture
def events(tmp_path):
    """A partitioned table that has been appended to, deleted from and checkpointed."""
    folder, day = tmp_path / "my events é", datetime.date(2020, 1, 1)
    for start in (0, 6):
        sites = ["007", "a b/%20é", None] * 2
        table = pa.table({"site": sites, "id": range(start, start + 6), "day": [day] * 6})
        deltalake.write_deltalake(folder, table, partition_by=["site", "day"], mode="append")
    deltalake.DeltaTable(folder).create_checkpoint()
    deltalake.DeltaTable(folder).delete("id in (0, 4)")
    return folder


def test_real_tables(corpus, tmp_path):
    for name, count in (("delta_simple_table", 3), ("delta_deletion_vector", 8)):
        folder = corpus / "wild" / name
        assert len(rf.ParquetDataset(folder)) == count
        assert rows(folder) == rows(shutil.copytree(folder, tmp_path / "100%25" / name)) == deltalakes_rows(folder)


def test_live_files_with_typed_partition_values(events):
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(events)))
    assert dataset.schema == pa.schema([("site", pa.string()), ("id", pa.int64()), ("day", pa.date32())]).set(
        2, pa.field("day", pa.date32(), nullable=False)
    )
    assert len(dataset) == 10
    assert rows(dataset) == deltalakes_rows(events)
    where = (pc.field("site") == "007") & (pc.field("day") == datetime.date(2020, 1, 1))
    assert sorted(ids(loader(rf.ParquetDataset(events, where=where), 9))) == [3, 6, 9]


def test_a_table_on_another_filesystem(events, tmp_path):
    fsspec = pytest.importorskip("fsspec")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, events.name)
    filesystem = fsspec.filesystem("zip", fo=archive)
    assert rows(rf.ParquetDataset(events.name, filesystem=filesystem)) == deltalakes_rows(events)
    with pytest.raises(rf.DataError, match="deleted or replaced"):
        rf.ParquetDataset(filesystem.glob(f"{events.name}/site=007/*/*.parquet"), filesystem=filesystem)
    filesystem.close()


def test_tables_in_a_bucket(events, tmp_path, s3):
    url, expected = s3.upload(events, "events"), deltalakes_rows(events)
    assert rows(rf.ParquetDataset(url, storage_options=s3.options)) == expected
    part = rf.ParquetDataset(f"{url}/site=007", where=pc.field("id") > 3, storage_options=s3.options)
    assert part.vocabulary("id") == [6, 9]

    write(tmp_path / "iceberg/data/0.parquet", {"id": [0]})
    write(tmp_path / "iceberg/metadata/v1.metadata.json", {"id": [0]})
    with pytest.raises(rf.DataError, match="Iceberg"):
        rf.ParquetDataset(s3.upload(tmp_path / "iceberg", "iceberg") + "/data", storage_options=s3.options)


@pytest.mark.parametrize("inside", ["site=007", "site=007/day=2020-01-01", "site=00*/*/*.parquet", "../my*/site=007"])
def test_a_path_inside_a_table_gives_its_live_rows(events, inside):
    assert rows(events / inside) == [row for row in deltalakes_rows(events) if row["site"] == "007"]


def test_a_folder_of_tables(events):
    expected = deltalakes_rows(events)
    assert rows(events.parent) == expected
    shutil.copytree(events, events.parent / "copy")
    assert rows(events.parent) == rows([events, events]) == sorted(expected * 2, key=repr)
    write(events.parent / "plain/0.parquet", {"id": [0]})
    assert rows(events.parent / "pl*") == [{"id": 0}]
    with pytest.raises(rf.DataError, match=r"plain/0.parquet cannot be one dataset with the Delta table"):
        rf.ParquetDataset(events.parent)


def test_named_files_must_hold_no_deleted_rows(events):
    live = deltalake.DeltaTable(events).file_uris()
    assert sorted(ids(loader(live, 9, columns=["id"]))) == sorted(ids(loader(events, 9, columns=["id"])))
    with pytest.raises(rf.DataError, match=r"not in the Delta table .* deleted or replaced"):
        rf.ParquetDataset(sorted(events.glob("site=007/*/*.parquet")))


@pytest.mark.parametrize("operation", ["append", "overwrite"])
def test_named_files_of_an_iceberg_table_need_a_history_of_appends(tmp_path, operation):
    file = write(tmp_path / "data/day=1/0.parquet", {"id": [0]})
    snapshots = [{"summary": {"operation": "append"}}, {"parent-snapshot-id": 1, "summary": {"operation": operation}}]
    (tmp_path / "metadata").mkdir()
    for number in 1, 2:
        (tmp_path / f"metadata/0000{number}-a.metadata.json").write_text(json.dumps({"snapshots": snapshots[:number]}))
    if operation == "append":
        assert len(rf.ParquetDataset([file])) == 1
    else:
        with pytest.raises(rf.DataError, match="Apache Iceberg table"):
            rf.ParquetDataset([file])


def test_deletion_vectors_across_row_groups_with_filters_and_states(tmp_path):
    properties = deltalake.WriterProperties(max_row_group_size=10)
    table = pa.table({"id": range(50)})
    deltalake.write_deltalake(tmp_path, table, configuration=WITH_VECTORS, writer_properties=properties)
    deleted = [3, *range(9, 21), 33]
    delete_by_vector(tmp_path, deleted)
    live = [row for row in range(50) if row not in deleted]
    assert rows(tmp_path) == deltalakes_rows(tmp_path)
    with pytest.raises(rf.DataError, match="deleted or replaced"):
        rf.ParquetDataset(list(tmp_path.glob("*.parquet")))
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(tmp_path)))
    assert selection_of(dataset).group_rows.tolist() == [8, 0, 9, 9, 10]
    ranks = [loader(dataset, 4, shuffle=True, window_rows=7, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(row for rank in ranks for row in ids(rank)) == dataset.vocabulary("id") == live
    assert one_batch(dataset, {"row": rf.RowIndex()})["row"].tolist() == live
    assert sorted(row for side in dataset.split(0.5) for row in ids(loader(side, 9))) == live
    assert ids(loader(rf.ParquetDataset(tmp_path, where=pc.field("id") < 25), 9)) == live[:12]

    rf.reshard(dataset, tmp_path / "_copy", processes=0)
    assert ids(loader(tmp_path / "_copy", 9)) == live

    # The same files and as many rows, but not the same rows.
    state = loader(dataset, 4).state_dict()
    delete_by_vector(tmp_path, [4, *deleted[1:]])
    with pytest.raises(rf.StateError, match="fingerprint"):
        loader(tmp_path, 4).load_state_dict(state)


def test_the_log_gives_the_columns_and_their_types(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [0], "s": [{"a": 1}]}))
    later = pa.table({"id": [1], "s": [{"a": 2, "b": "x"}], "at": pa.array([5], pa.timestamp("us", "UTC"))})
    deltalake.write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    deltalake.DeltaTable(tmp_path).alter.add_columns(deltalake.Field("unwritten", "double"))
    # Spark writes timestamps as INT96, which PyArrow reads in nanoseconds and with no time zone.
    path = write(
        tmp_path / "spark.parquet",
        later.set_column(0, "id", [[2]]),
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    added = {"path": path.name, "size": path.stat().st_size, "stats": None}
    commit(tmp_path, {"add": actions(tmp_path, "add")[-1] | added})
    assert rows(tmp_path) == deltalakes_rows(tmp_path)
    batch = one_batch(tmp_path, nulls="mask")
    assert sorted(zip(batch["id"].tolist(), rows_of(batch, "at"), batch["s.b"], strict=True)) == [
        (0, None, None),
        (1, 5, "x"),
        (2, 5, "x"),
    ]


def test_column_mapping_with_renamed_and_dropped_columns(tmp_path):
    table = pa.table({"id": [0, 1], "old name": [[1.5], [2.5]], "dropped": [7, 7], "key": ["a", "b"]})
    deltalake.write_deltalake(tmp_path, table, partition_by=["key"], configuration={"delta.columnMapping.mode": "name"})
    metadata = actions(tmp_path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"].replace("old name", "new name"))
    schema["fields"] = [field for field in schema["fields"] if field["name"] != "dropped"]
    commit(tmp_path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    expected = [{"id": 0, "new name": [1.5], "key": "a"}, {"id": 1, "new name": [2.5], "key": "b"}]
    assert rows(tmp_path) == deltalakes_rows(tmp_path) == expected
    assert one_batch(rf.ParquetDataset(tmp_path, where=pc.field("id") == 1))["new name"].tolist() == [[2.5]]


@pytest.mark.parametrize(("mode", "value"), [("name", [{"a": 1}]), ("name", {"a": 1}), ("id", 1)], ids=str)
def test_other_column_mapping_is_refused(tmp_path, mode, value):
    deltalake.write_deltalake(tmp_path, pa.table({"x": [value]}), configuration={"delta.columnMapping.mode": mode})
    with pytest.raises(rf.DataError, match=r"column mapping.*Export"):
        rf.ParquetDataset(tmp_path)


def test_damaged_and_unreadable_tables(tmp_path, events):
    def refusal(change):
        shutil.rmtree(tmp_path / "changed", ignore_errors=True)
        change(folder := shutil.copytree(events, tmp_path / "changed"))
        with pytest.raises(rf.DataError) as caught:
            rf.ParquetDataset(folder)
        return str(caught.value)

    clone = actions(events, "add")[0] | {"path": f"{tmp_path.as_uri()}/elsewhere.parquet"}
    features = {"readerFeatures": ["novelty"], "writerFeatures": ["novelty"]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    assert "is missing" in refusal(lambda folder: shutil.rmtree(folder / "site=007"))
    assert "cannot be read" in refusal(lambda folder: commit(folder, {"add": "nonsense"}))
    assert "outside its folder" in refusal(lambda folder: commit(folder, {"add": clone}))
    assert "novelty" in refusal(lambda folder: commit(folder, {"protocol": protocol}))
    assert "no rows" in refusal(lambda folder: deltalake.DeltaTable(folder).delete())


def test_without_deltalake_the_repair_is_named(events, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(rf.DataError, match=r"is a Delta table.*pip install 'rowfeed\[delta\]'"):
        loader(events, 9)


@pytest.mark.parametrize("inside", ["", "..", "data", "data/day=1", "data/*/*.parquet", "../*/data/day=1"])
def test_iceberg_is_refused(tmp_path, inside):
    write(tmp_path / "table/data/day=1/0.parquet", {"id": [0]})
    (tmp_path / "table/metadata").mkdir()
    assert len(rf.ParquetDataset(tmp_path / "table" / inside)) == 1
    (tmp_path / "table/metadata/00001-abc.metadata.json").write_text("{}")
    with pytest.raises(rf.DataError, match=r"table belongs to an Apache Iceberg table.*Export"):
        rf.ParquetDataset(tmp_path / "table" / inside)


@pytest.mark.parametrize("inside", ["", "..", "2020", "2020/01/*.parquet"])
def test_hudi_is_refused(tmp_path, inside):
    write(tmp_path / "table/2020/01/0.parquet", {"id": [0]})
    (tmp_path / "table/.hoodie").mkdir()
    for name in (".hoodie/hoodie.properties", "2020/01/.hoodie_partition_metadata"):
        (tmp_path / "table" / name).write_text("a=b")
    with pytest.raises(rf.DataError, match=r"Apache Hudi table.*Export"):
        rf.ParquetDataset(tmp_path / "table" / inside)


def change_type(folder, old, new, *other_features):
    """Commit a change of the type of "x" as Spark does, since deltalake does not write one."""
    metadata, features = actions(folder, "metaData")[-1], ["typeWidening", "timestampNtz", *other_features]
    schema = json.loads(metadata["schemaString"].replace(f'"{old}"', f'"{new}"'))
    schema["fields"][0]["metadata"] = {"delta.typeChanges": [{"fromType": old, "toType": new}]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    changes = {"schemaString": json.dumps(schema), "configuration": {"delta.enableTypeWidening": "true"}}
    commit(folder, {"protocol": protocol}, {"metaData": metadata | changes})


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "value", "old", "new", "expected"),
    [
        (pa.int8(), -128, "byte", "long", -128),
        (pa.int16(), -3, "short", "integer", -3),
        (pa.int32(), 2**31 - 1, "integer", "double", 2.0**31 - 1),
        (pa.float32(), 0.5, "float", "double", 0.5),
        (pa.date32(), datetime.date(9999, 1, 2), "date", "timestamp_ntz", datetime.datetime(9999, 1, 2)),
        (pa.decimal128(5, 2), Decimal("1.25"), "decimal(5,2)", "decimal(20,4)", Decimal("1.25")),
        (pa.int32(), 2**31 - 1, "integer", "decimal(12,2)", Decimal(2**31 - 1)),
        (pa.int64(), -(2**63), "long", "decimal(20,0)", Decimal(-(2**63))),
    ],
)
def test_widened_types(tmp_path, nested, kind, value, old, new, expected):
    wrap = (lambda each: [{"a": each}]) if nested else (lambda each: each)
    array = pa.array([wrap(value), None], pa.list_(pa.struct({"a": kind})) if nested else kind)
    deltalake.write_deltalake(tmp_path, pa.table({"x": array}))
    change_type(tmp_path, old, new)
    assert one_batch(tmp_path, output="arrow")["x"].to_pylist() == [wrap(expected), None]
    if not nested:
        assert len(rf.ParquetDataset(tmp_path, where=pc.field("x") == rf.ParquetDataset(tmp_path).head()["x"][0])) == 1
        number = pa.scalar(expected).value if kind == pa.date32() else float(expected)
        assert one_batch(tmp_path, [rf.Column("x", fill=0)])["x"].tolist() == [number, 0]


@pytest.mark.parametrize(("value", "old", "new"), [(0.1, "double", "float"), ("1", "string", "long")])
def test_another_change_of_type_is_refused_by_name(tmp_path, value, old, new):
    deltalake.write_deltalake(tmp_path, pa.table({"x": [value], "id": [0]}))
    change_type(tmp_path, old, new)
    with pytest.raises(rf.DataError, match=r"'x' is (float|int64) in the table's log, but .* no widening"):
        one_batch(tmp_path)
    assert ids(loader(tmp_path, 9, columns=["id"])) == [0]


@pytest.mark.parametrize("name", ["table", "100%25"], ids=["in place", "through a copy of the log"])
def test_a_widened_type_beside_deletion_vectors(tmp_path, name):
    table = pa.table({"x": pa.array(range(4), pa.int32())})
    deltalake.write_deltalake(tmp_path / "written", table, configuration=WITH_VECTORS)
    folder = shutil.copytree(tmp_path / "written", tmp_path / name)
    change_type(folder, "integer", "double", "deletionVectors")
    delete_by_vector(folder, [1])
    before = sorted(folder.rglob("*"))
    assert one_batch(folder)["x"].tolist() == [0.0, 2.0, 3.0]
    assert len(rf.ParquetDataset(folder, version=1)) == 4
    assert sorted(folder.rglob("*")) == before


def test_the_log_gives_int96_its_unit(tmp_path):
    end = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)
    deltalake.write_deltalake(tmp_path, table := pa.table({"at": [end]}))
    write(next(tmp_path.glob("*.parquet")), table, use_deprecated_int96_timestamps=True, store_schema=False)
    assert rows(tmp_path) == [{"at": end}]


@pytest.mark.parametrize("name", ["table", "100%25"], ids=["in place", "through a copy of the log"])
def test_an_older_version_resumes_after_a_write(tmp_path, name):
    written, folder = tmp_path / "written", tmp_path / name
    for start in (0, 5):
        deltalake.write_deltalake(written, pa.table({"id": range(start, start + 5)}), mode="append")
    first = loader(written, 2, shuffle=True)
    start = ids(first.steps(2))
    deltalake.write_deltalake(written, pa.table({"id": [99], "new": [1]}), mode="overwrite", schema_mode="overwrite")
    deltalake.DeltaTable(written).create_checkpoint()
    shutil.copytree(written, folder)
    second = loader(rf.ParquetDataset(folder, version=1), 2, shuffle=True)
    second.load_state_dict(first.state_dict())
    assert sorted(start + ids(second)) == list(range(10))
    assert [len(rf.ParquetDataset(folder, version=version)) for version in (0, 2, None)] == [5, 1, 1]
    with pytest.raises(rf.DataError, match="version=3"):
        rf.ParquetDataset(folder, version=3)
    os.remove(rf.ParquetDataset(folder, version=0).files[0])
    with pytest.raises(rf.DataError, match=r"VACUUM.*version 1"):
        rf.ParquetDataset(folder, version=1)
    with pytest.raises(ValueError, match="needs the folder of a Delta table"):
        rf.ParquetDataset(write(tmp_path / "plain/0.parquet", {"id": [0]}).parent, version=0)
