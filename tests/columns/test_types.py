"""What each type becomes with no spec: the table in docs/topics/columns.md."""

import datetime as dt
import functools
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import comparable, loader, one_batch, rows_of, write

import rowfeed as rf


@pytest.fixture
def read(tmp_path):
    def read(array, columns=None, written=(), **options):
        return one_batch(write(tmp_path / "data.parquet", {"x": array}, **dict(written)), columns, **options)

    return read


def assert_same(found, expected, dtype):
    np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integers_keep_their_type_and_extremes(read, dtype):
    values = [np.iinfo(dtype).min, 1, np.iinfo(dtype).max]
    assert_same(read(np.array(values, dtype))["x"], values, dtype)
    assert read(np.array(values, dtype), output="torch")["x"].tolist() == values


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_null_floats_are_nan(read, dtype):
    array = pa.array(np.array([1.5, 0, -np.inf], dtype), mask=np.array([False, True, False]))
    assert_same(read(array)["x"], [1.5, np.nan, -np.inf], dtype)


@pytest.mark.parametrize("values", [[1, None], [True, None], [dt.date(2020, 1, 1), None], [[1, None], [2]]])
def test_a_null_integer_or_bool_names_the_repairs(read, values):
    with pytest.raises(rf.DataError, match=r"data\.parquet, row group 0, .*column 'x'.*fill=.*mask=.*nulls="):
        read(values)


@pytest.mark.parametrize("statistics", [True, False])
def test_a_large_integer_beside_a_null_keeps_its_value(read, statistics):
    values, written = [2**53 + 1, None], {"write_statistics": statistics}
    assert_same(read(values, [rf.Column("x", fill=-1)], written)["x"], [2**53 + 1, -1], "int64")
    assert rows_of(read(values, None, written, nulls="mask"), "x") == values
    assert read(values, None, written, output="arrow")["x"].to_pylist() == values
    assert read(values, None, written, output="pandas")["x"].tolist() == [2**53 + 1, pd.NA]


def test_empty_lists_null_lists_and_null_elements_can_be_told_apart(read):
    rows = [[], None, [None], [1, None, 2], []]
    assert rows_of(read(rows, nulls="mask"), "x") == rows
    assert read(rows, output="arrow")["x"].to_pylist() == rows
    batch = read(rows, [rf.Padded("x", value=-1, row_mask=True)])
    assert batch["x"].tolist() == [[-1] * 3, [-1] * 3, [-1] * 3, [1, -1, 2], [-1] * 3]
    assert batch["x_mask"].sum(axis=1).tolist() == [0, 0, 0, 2, 0]
    assert batch["x_row_mask"].tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("as_integer", [False, True])
@pytest.mark.parametrize("kind", [pa.decimal128(7, 2), pa.decimal128(18, 2), pa.decimal256(50, 2)])
def test_decimals_are_the_nearest_float64(read, kind, as_integer):
    array = pa.array([Decimal("12345.67"), None, Decimal("-0.07")], kind)
    assert_same(read(array, None, {"store_decimal_as_integer": as_integer})["x"], [12345.67, np.nan, -0.07], "float64")


@pytest.mark.parametrize(
    "kind",
    [
        *(pa.date32(), pa.time32("ms"), pa.time64("us"), pa.time64("ns"), pa.duration("s")),
        *(pa.timestamp("ms"), pa.timestamp("us", "Europe/Paris"), pa.timestamp("ns")),
    ],
)
def test_times_are_integers_in_the_unit_of_the_arrow_type(read, kind):
    values = np.array([0, 86_399], f"int{kind.bit_width}")
    assert_same(read(pa.array(values).cast(kind))["x"], values, values.dtype)


def test_int96_timestamps(read):
    array = pa.array([-1, 1_600_000_000_123_456_789]).cast(pa.timestamp("ns"))
    batch = read(array, None, {"use_deprecated_int96_timestamps": True})
    assert_same(batch["x"], [-1, 1_600_000_000_123_456_789], "int64")


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
)
def test_strings_are_lists(read, kind):
    values = ["", "é\0", None, "é\0"]
    assert read(pa.array(values, kind))["x"] == values
    assert read(pa.array(values, kind), output="torch", tail="short", shuffle=False)["x"] == values
    batch = read(pa.array(values, kind), [rf.Column("x", fill="?", mask=True)])
    assert (batch["x"], batch["x_mask"].tolist()) == (["", "é\0", "?", "é\0"], [True, True, False, True])


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(2)])
def test_bytes_are_lists(read, kind):
    assert read(pa.array([b"\xff\0", None], kind))["x"] == [b"\xff\0", None]


def test_a_string_that_is_not_utf8_is_named(read):
    with pytest.raises(rf.DataError, match=r"row 1, column 'x'.*not valid UTF-8"):
        read(pa.array([b"a", b"\xff"]).view(pa.string()))


def test_lists_are_dense_if_fixed_or_floats_of_one_length(read):
    assert_same(read(pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)))["x"], [[1, 2], [3, 4]], "int16")
    assert_same(read([[1.0, None], [3.0, 4.0]])["x"], [[1, np.nan], [3, 4]], "float64")
    assert read([[1, 2], [3, 4]])["x_offsets"].tolist() == [0, 2, 4]
    assert read([[1.0], [2.0, 3.0, 4.0]])["x_offsets"].tolist() == [0, 1, 4]


def test_a_later_list_of_another_length_names_ragged_and_padded(tmp_path):
    path = write(tmp_path / "data.parquet", {"x": [[1.0, 2.0]] * 2 + [[1.0], [2.0, 3.0, 4.0]]}, row_group_size=2)
    batches = iter(loader(path, 2))
    assert next(batches)["x"].shape == (2, 2)
    with pytest.raises(rf.DataError, match=r"row group 1, row 0, column 'x'.*Ragged or Padded"):
        next(batches)


def test_tensors_keep_their_shape(read):
    cubes = np.arange(24, dtype="float32").reshape(2, 3, 4)
    assert_same(read(pa.FixedShapeTensorArray.from_numpy_ndarray(cubes))["x"], cubes, "float32")
    assert_same(read(pa.array(cubes.tolist(), pa.list_(pa.list_(pa.float32(), 4), 3)))["x"], cubes, "float32")
    assert_same(read(cubes.tolist(), [rf.Column("x", dtype="float32")])["x"], cubes, "float32")
    assert_same(read(cubes.reshape(2, 12).tolist(), [rf.Column("x", shape=(-1, 4))])["x"], cubes, "float64")


def test_spark_vectors_are_dense_rows(read):
    kind = pa.struct(
        {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    )
    vectors = [(0, 3, [0, 2], [1.0, 2.0]), (1, None, None, [4.0, 5.0, 6.0]), (0, 3, [], [])]
    assert_same(read(pa.array(vectors, kind))["x"], [[1, 0, 2], [4, 5, 6], [0, 0, 0]], "float64")
    with pytest.raises(rf.DataError, match="sparse vector"):
        read(pa.array([(1, None, None, [1.0]), (0, 1, [7], [1.0])], kind))


def test_structs_give_their_fields(read):
    images = [{"bytes": b"png", "path": None, "size": {"w": 1}}, {"bytes": b"jpg", "path": "a", "size": {"w": 2}}]
    batch = read(images)
    assert list(batch) == ["x.bytes", "x.path", "x.size.w"]
    assert (batch["x.bytes"], batch["x.path"], batch["x.size.w"].tolist()) == ([b"png", b"jpg"], [None, "a"], [1, 2])
    assert list(read(images, ["x.size"])) == ["x.size.w"]
    assert read(images, {"image": "x.bytes"}) == {"image": [b"png", b"jpg"]}
    assert comparable(read([{"a": 1.0}, None])["x.a"].tolist()) == [1.0, "nan"]


def test_a_column_with_a_dot_in_its_name_wins_over_a_field(tmp_path):
    path = write(tmp_path / "data.parquet", {"a": [{"b": 1}], "a.b": [2]})
    assert one_batch(path)["a.b"].tolist() == one_batch(path, ["a.b"])["a.b"].tolist() == [2]


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[{"role": "user", "content": "hi"}], None, []]),
        pa.array([["a", None], ["b"]]),
        pa.array([[[1], [2, 3]], [None]]),
        pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
        pa.nulls(2),
    ],
)
def test_anything_else_is_python_values(read, array):
    assert read(array)["x"] == array.to_pylist()


def test_pandas_categoricals_and_indexes(tmp_path):
    frame = pd.DataFrame({"kind": pd.Categorical(["b", None, "a"]), "grade": pd.Categorical([3, 1, 3]), "v": 0.5})
    frame.set_axis([7, 9, 4]).to_parquet(tmp_path / "data.parquet")
    batch = one_batch(tmp_path)
    assert (batch["kind"], batch["grade"].tolist()) == (["b", None, "a"], [3, 1, 3])
    assert list(batch) == ["kind", "grade", "v"]
    assert one_batch(tmp_path, ["__index_level_0__"])["__index_level_0__"].tolist() == [7, 9, 4]
    assert one_batch(tmp_path, {"x": rf.Stack("*", exclude="kind")})["x"].tolist() == [[3, 0.5], [1, 0.5], [3, 0.5]]


def test_nulls_mask_adds_a_mask_to_each_nullable_integer_and_bool(tmp_path):
    schema = pa.schema([("a", pa.int32()), ("b", pa.bool_()), ("f", pa.float32()), pa.field("r", pa.int8(), False)])
    path = write(tmp_path / "data.parquet", pa.table([[1, 2], [None, True], [None, 1], [1, 2]], schema=schema))
    batch = one_batch(path, nulls="mask")
    assert list(batch) == ["a", "a_mask", "b", "b_mask", "f", "r"]
    assert (batch["b"].tolist(), batch["b_mask"].tolist()) == ([False, True], [False, True])


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (rf.Padded, {"length": 10**12}),
        (functools.partial(rf.Tokens, tokenizer="unused"), {"length": 10**12}),
        (rf.Column, {"shape": (10**6, -1, 10**6)}),
        (rf.Category, {"buckets": 10**30}),
    ],
)
def test_an_absurd_size_names_the_argument_and_the_limit(spec, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be at most [0-9,]+, not 1,000,000,000,000"):
        spec("x", **options)
