"""Types are normalised when a file is opened, so every part of rowfeed sees the same values."""

import datetime as dt
import struct
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import ids, loader, one_batch, write

import rowfeed as rf

QUIET = {"processes": 0, "progress": False}
AS_SPARK = {"use_deprecated_int96_timestamps": True, "store_schema": False}
TIMES = [
    dt.datetime(2020, 1, 1),
    dt.datetime(1700, 1, 1),
    dt.datetime(9999, 12, 31, 23, 59, 59, 999999),
    dt.datetime(1, 1, 1),
]


class Labelled(pa.ExtensionType):
    parsed = 0

    def __init__(self, storage):
        super().__init__(storage, "tests.labelled")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        cls.parsed += 1
        return cls(storage)


def labelled(values):
    return pa.ExtensionArray.from_storage(Labelled(pa.array(values).type), pa.array(values))


@pytest.mark.parametrize(
    ("array", "kind"),
    [
        (pa.array([b"a", None], pa.binary_view()), pa.binary()),
        (pa.array([["a"], []], pa.list_(pa.string_view())), pa.list_(pa.string())),
        (pa.array([[1, 2], None], pa.list_view(pa.int8())), pa.list_(pa.int8())),
        (
            pa.array([[{"a": "x"}], []], pa.large_list_view(pa.struct({"a": pa.string()}))),
            pa.large_list(pa.struct({"a": pa.string()})),
        ),
        (pa.array([[("k", b"v")], []], pa.map_(pa.string_view(), pa.binary_view())), pa.map_(pa.string(), pa.binary())),
        (pa.array(["{}", "1"], pa.json_()), pa.string()),
        (pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()), pa.binary(16)),
    ],
)
def test_views_and_extensions_are_their_plain_forms(tmp_path, array, kind):
    try:
        dataset = rf.ParquetDataset(write(tmp_path / "0.parquet", {"x": array}))
    except pa.ArrowNotImplementedError:
        pytest.skip(f"this PyArrow cannot write {array.type}")
    values = getattr(array, "storage", array).to_pylist()
    assert dataset.schema.types == [kind]
    batches = loader(dataset, 1, shuffle=True, output="arrow")
    assert sorted((batch["x"][0].as_py() for batch in batches), key=repr) == sorted(values, key=repr)
    assert dataset.head()["x"].to_pylist() == values


def test_a_registered_type_changes_no_batch_or_state(tmp_path):
    columns = {"x": labelled([{"a": 1, "b": [0.5]}]), "y": pa.ListArray.from_arrays([0, 2], labelled([3, 4]))}
    path = write(tmp_path / "0.parquet", columns)

    def outcome():
        batches = loader(path, 9, shuffle=True)
        return {key: value.tolist() for key, value in next(iter(batches)).items()}, batches.state_dict()

    before = outcome()
    assert before[0] == {"x.a": [1], "x.b": [[0.5]], "y": [3, 4], "y_offsets": [0, 2]}
    pa.register_extension_type(Labelled(pa.null()))
    try:
        Labelled.parsed = 0
        assert outcome() == before
        assert rf.ParquetDataset(path).describe("y")["y"]["max"] == 4
        assert not Labelled.parsed
    finally:
        pa.unregister_extension_type("tests.labelled")


@pytest.mark.parametrize("wrap", [lambda time: time, lambda time: [{"n": 1, "at": time}]], ids=["flat", "nested"])
def test_int96_beyond_nanoseconds_names_the_repair(tmp_path, wrap):
    values = list(map(wrap, [*TIMES, None]))
    path = write(tmp_path / "0.parquet", {"x": values}, row_group_size=2, **AS_SPARK)
    for use in (
        lambda: list(loader(path, 9)),
        lambda: rf.ParquetDataset(path).describe(),
        lambda: rf.ParquetDataset(path, where=pc.field("x").is_valid()).head(),
    ):
        with pytest.raises(rf.DataError, match=r"row group 1, column 'x'.*9999-12-31.*int96_unit='us'"):
            use()
    assert one_batch(rf.ParquetDataset(path, int96_unit="us"), output="arrow")["x"].to_pylist() == values


def test_int96_with_the_negative_nanoseconds_of_older_pyarrow(tmp_path):
    times = [dt.datetime(1969, 12, 31, 23), None, dt.datetime(2400, 1, 1, 1)]
    path = write(tmp_path / "0.parquet", {"x": times}, compression="none", row_group_size=2, **AS_SPARK)
    hour, epoch = 3600 * 10**9, 2_440_588
    negative = struct.pack("<qi", -hour, epoch)
    path.write_bytes(path.read_bytes().replace(struct.pack("<qi", 23 * hour, epoch - 1), negative))
    assert negative in path.read_bytes()
    assert rf.ParquetDataset(path).head(2)["x"].to_pylist() == times[:2]
    with pytest.raises(rf.DataError, match="2400-01-01"):
        rf.ParquetDataset(path).head()
    for unit in ("us", "ms", "s"):
        assert rf.ParquetDataset(path, int96_unit=unit).head()["x"].to_pylist() == times


def test_the_int96_unit_keeps_a_state_but_not_a_jobs_output(tmp_path):
    path = write(tmp_path / "0.parquet", {"id": range(4), "x": TIMES}, row_group_size=2, **AS_SPARK)
    later, first = pc.field("x") > dt.datetime(2030, 1, 1), loader(path, 2)
    with pytest.raises(rf.DataError, match="int96_unit"):
        rf.ParquetDataset(path, where=later)
    assert ids(loader(rf.ParquetDataset(path, where=later, int96_unit="us"), 9)) == [2]
    assert ids(first.steps(1)) == [0, 1]
    second = loader(rf.ParquetDataset(path, int96_unit="us"), 2)
    second.load_state_dict(first.state_dict())
    assert ids(second) == [2, 3]
    rf.reshard(rf.ParquetDataset(path, int96_unit="us"), tmp_path / "out", **QUIET)
    with pytest.raises(rf.JobError, match="int96_unit"):
        rf.reshard(rf.ParquetDataset(path, int96_unit="ms"), tmp_path / "out", **QUIET)
    with pytest.raises(ValueError, match="int96_unit must be one of"):
        rf.ParquetDataset(path, int96_unit="micros")


def test_a_decimal_is_the_same_float_everywhere(tmp_path):
    texts = [f"{number / 100:.2f}" for number in range(1, 1000)]
    array, floats = pa.array(map(Decimal, texts), pa.decimal128(9, 2)), list(map(float, texts))
    path = write(tmp_path / "0.parquet", {"x": array, "y": pa.FixedSizeListArray.from_arrays(array, 1)})
    rf.preprocess(path, tmp_path / "out", fn=lambda rows: rows, **QUIET)
    for batch in (one_batch(path), one_batch(tmp_path / "out")):
        assert batch["x"].tolist() == np.ravel(batch["y"]).tolist() == floats
    assert rf.ParquetDataset(path).describe("x")["x"]["max"] == floats[-1]


def test_files_with_no_columns_or_an_empty_struct(tmp_path):
    def without_row_groups(name, schema):
        """PyArrow writes neither, so these are Thrift by hand: a version, the schema, no rows and no row groups."""
        footer = b"\x15\x02\x19" + bytes([len(schema) << 4 | 12]) + b"".join(schema) + b"\x16\x00\x19\x0c\x00"
        (path := tmp_path / name).write_bytes(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")
        return path

    empty = without_row_groups("empty.parquet", [b"\x48\x01r\x15\x00\x00"])
    assert (len(rf.ParquetDataset(empty)), list(loader(empty, 2))) == (0, [])
    # One row group, of three rows and no column chunks.
    footer = b"\x15\x02\x19\x1c\x48\x01r\x15\x00\x00\x16\x06\x19\x1c\x19\x0c\x16\x00\x16\x06\x00\x00"
    empty.write_bytes(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(rf.DataError, match="claims 3 rows, but has no columns"):
        rf.ParquetDataset(empty)

    data = write(tmp_path / "0.parquet", {"id": [0, 1]}, store_schema=False).read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # Give the root a first child, a group named "s" with no children.
    footer = data[start:-8].replace(b"\x19\x2c", b"\x19\x3c", 1)
    footer = footer.replace(b"schema\x15\x02\x00", b"schema\x15\x04\x00\x35\x02\x18\x01s\x15\x00\x00", 1)
    empty.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    assert ids(loader(empty, 9)) == ids(loader(empty, 9, columns=["id"])) == [0, 1]
    for use in (lambda: one_batch(empty, output="arrow"), rf.ParquetDataset(empty).head):
        with pytest.raises(rf.DataError, match=r"'s' of .* struct with no fields"):
            use()
