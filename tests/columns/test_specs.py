"""Column, Stack, Padded, Ragged, Category and RowIndex."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import comparable, loader, one_batch, rows_of, write

import rowfeed as rf

LISTS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    columns = {
        "x2": pa.array([1, 2, 3, 4], pa.int32()),
        "x1": pa.array([0.5, None, 1.5, 2.5], pa.float32()),
        "holes": pa.array([None, 300, -1, None], pa.int64()),
        "pair": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.int16(), 2)),
        "ids": pa.array(LISTS, pa.list_(pa.int32())),
        "city": ["Oslo", None, "Lima", "Oslo"],
        "tags": [["b", "a"], [], ["z"], None],
    }
    return write(tmp_path_factory.mktemp("specs") / "data.parquet", columns, row_group_size=3)


@pytest.fixture
def get(path):
    return lambda spec, **options: one_batch(path, {"k": spec}, **options)


@pytest.mark.parametrize("dtype", ["float32", np.float32, torch.float32, np.dtype("f4")])
def test_a_dtype_can_be_given_in_any_form(get, dtype):
    assert get(rf.Column("x2", dtype=dtype))["k"].dtype == np.float32


def test_fill_and_mask(get):
    batch = get(rf.Column("holes", fill=7, mask="present"))
    assert {key: value.tolist() for key, value in batch.items()} == {
        "k": [7, 300, -1, 7],
        "present": [False, True, True, False],
    }
    assert get(rf.Column("holes", mask=True))["k"].tolist() == [0, 300, -1, 0]
    assert get(rf.Column("holes", dtype="float32", fill=0.5))["k"].tolist() == [0.5, 300, -1, 0.5]
    assert comparable(get(rf.Column("holes", dtype="float64"))["k"].tolist()) == ["nan", 300, -1, "nan"]
    assert get(rf.Column("x1", fill=-1))["k"].tolist() == [0.5, -1, 1.5, 2.5]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (rf.Column("holes", dtype="int8", fill=0), "row 1, column 'holes'.*int8.*value 300"),
        (rf.Column("holes", dtype="uint32", fill=0), "row 2, column 'holes'.*uint32.*value -1"),
        (rf.Stack(["x2", "x1"], dtype="int32", fill=0), "row 0, column 'x1'.*int32.*value 0.5"),
        (rf.Padded("ids", dtype="bool"), "row 0, column 'ids'.*bool.*value 2"),
    ],
)
def test_a_lossy_cast_names_the_value(get, spec, message):
    with pytest.raises(rf.DataError, match=message):
        get(spec)


EDGES = [0, 1, -1, 127, 128, 255, 256, -129, 2**31 - 1, 2**31, -(2**31), 2**32, 2**63 - 1, -(2**63), 2**64 - 1]


@pytest.mark.parametrize(
    ("old", "new"),
    [("int64", "int32"), ("int64", "uint64"), ("uint64", "int64"), ("uint32", "int8"), ("float64", "int64")],
)
def test_casts_to_integers_at_their_edges(tmp_path, old, new):
    if old == "float64":
        values = [*map(float, EDGES), 0.5, float("inf"), float("nan")]
    else:
        values = [value for value in EDGES if np.iinfo(old).min <= value <= np.iinfo(old).max]
    for value in values:
        path = write(tmp_path / "data.parquet", {"x": pa.array([value], old)})
        if np.iinfo(new).min <= value <= np.iinfo(new).max and value == int(value):
            assert one_batch(path, [rf.Column("x", dtype=new)])["x"].tolist() == [value]
        else:
            with pytest.raises(rf.DataError, match="would change"):
                one_batch(path, [rf.Column("x", dtype=new)])


def test_every_float16_widens_exactly(tmp_path):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    batch = one_batch(write(tmp_path / "data.parquet", {"x": halves}), [rf.Column("x", dtype="float32")])
    np.testing.assert_array_equal(batch["x"], halves.astype("float32"), strict=True)


def test_stack_matches_patterns_in_schema_order(get):
    matrix = get(rf.Stack("x*", dtype="float32", fill=0))["k"]
    assert matrix.tolist() == [[1, 0.5], [2, 0], [3, 1.5], [4, 2.5]]
    assert matrix.flags.c_contiguous
    assert get(rf.Stack("x*", exclude="x1"))["k"].tolist() == [[1], [2], [3], [4]]


def test_stack_takes_specs_and_dense_lists(get):
    city = rf.Category("city", vocabulary=["Lima", "Oslo"])
    batch = get(rf.Stack(["pair", rf.Column("holes", fill=9), city, rf.RowIndex()], mask=True))
    assert batch["k"].tolist() == [[1, 2, 9, 2, 0], [3, 4, 300, 0, 1], [5, 6, -1, 1, 2], [7, 8, 9, 2, 3]]
    assert batch["k_mask"][:, 2].tolist() == [False, True, True, False]


def test_stack_standardizes_after_filling(get):
    by_place = get(rf.Stack(["x2", "x1"], fill=0.5, mean=[1, 0.5], std=[2, 0], dtype="float32"))["k"]
    assert by_place.tolist() == [[0, 0], [0.5, 0], [1, 1], [1.5, 2]]
    by_name = get(rf.Stack(["x2", "x1"], fill=0.5, mean={"x1": 0.5, "x2": 1}, std={"x1": 1, "x2": 2}))["k"]
    assert by_name.tolist() == by_place.tolist()


@pytest.mark.parametrize("width", [1, 3, 4, 7, 8, 9, 16, 17, 70, 600])
def test_stacks_of_every_width_and_mixed_types(tmp_path, width):
    matrix = np.random.default_rng(width).integers(0, 100, (301, width))
    kinds = itertools.cycle(["int32"] * 11 + ["int64"] * 9 + ["float32", "uint8"])
    path = write(tmp_path / "data.parquet", {f"x{at}": matrix[:, at].astype(next(kinds)) for at in range(width)})
    for batch in loader(path, 50, columns={"x": rf.Stack("*", dtype="float32"), "row": rf.RowIndex()}, shuffle=True):
        assert np.array_equal(batch["x"], matrix[batch["row"]])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("keep", ["first", "last"])
@pytest.mark.parametrize(
    ("sizes", "width_for"),
    [
        ({}, lambda longest: longest),
        ({"length": 1}, lambda longest: 1),
        ({"length": 40}, lambda longest: 40),
        ({"length": 700}, lambda longest: 700),
        ({"max_length": 100}, lambda longest: min(longest, 100)),
        ({"multiple_of": 13}, {1: 13, 7: 13, 39: 39, 41: 52, 500: 507}.get),
        ({"multiple_of": 8, "max_length": 45}, {1: 8, 7: 8, 39: 40, 41: 45, 500: 45}.get),
    ],
)
def test_padded_equals_padding_by_hand(tmp_path, side, keep, sizes, width_for):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 9, size).tolist() for size in rng.choice([0, 1, 7, 39, 41, 500], 90)]
    path = write(tmp_path / "data.parquet", {"x": pa.array(rows, pa.list_(pa.int32()))}, row_group_size=20)
    spec = rf.Padded("x", side=side, keep=keep, value=-100, dtype="int64", mask="attention_mask", **sizes)
    for batch in loader(path, 7, columns={"x": spec, "row": rf.RowIndex()}, shuffle=True):
        chosen = [rows[row] for row in batch["row"]]
        width = width_for(max(map(len, chosen)))
        kept = [row[:width] if keep == "first" else row[-width:] for row in chosen]
        fillers = [[-100] * (width - len(row)) for row in kept]
        expected = [row + rest if side == "right" else rest + row for row, rest in zip(kept, fillers, strict=True)]
        assert batch["x"].tolist() == expected
        assert np.array_equal(batch["attention_mask"], batch["x"] != -100)


def test_ragged(get):
    batch = get(rf.Ragged("ids", dtype="int64"))
    assert (batch["k"].dtype, batch["k_offsets"].dtype) == (np.int64, np.int64)
    assert rows_of(batch, "k") == LISTS


def test_category_by_vocabulary(get):
    assert get(rf.Category("city", vocabulary=["Oslo"]))["k"].tolist() == [1, 0, 0, 1]
    assert get(rf.Category("x2", vocabulary=[4, 3, 2, 1], unknown="error"))["k"].tolist() == [3, 2, 1, 0]
    tags = rf.Category("tags", vocabulary=["a", "b"])
    assert get(rf.Padded(tags))["k"].tolist() == [[2, 1], [0, 0], [0, 0], [0, 0]]
    assert rows_of(get(rf.Ragged(tags)), "k") == rows_of(get(tags), "k") == [[2, 1], [], [0], []]
    with pytest.raises(rf.DataError, match=r"column 'x2'.*3 has no id"):
        get(rf.Category("x2", vocabulary=[1, 2, 4], unknown="error"))
    with pytest.raises(rf.DataError, match=r"column 'city'.*None has no id"):
        get(rf.Category("city", vocabulary=["Oslo", "Lima"], unknown="error"))


def test_hashed_ids_never_change(get):
    """Trained embeddings depend on them."""
    assert get(rf.Category("city", buckets=1_000_000))["k"].tolist() == [11022, 0, 404400, 11022]
    assert get(rf.Category("holes", buckets=1_000_000))["k"].tolist() == [0, 511073, 698965, 0]


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"dictionary_pagesize_limit": 200}])
def test_category_ids_do_not_depend_on_the_encoding(tmp_path, options):
    numbers = np.random.default_rng(0).integers(0, 300, 4000)
    words = pa.array([f"w{number}" for number in numbers], mask=numbers == 0)
    path = write(tmp_path / "data.parquet", {"w": words}, write_batch_size=50, row_group_size=1500, **options)
    columns = {
        "known": rf.Category("w", vocabulary=[f"w{number}" for number in range(1, 200)], buckets=10),
        "row": rf.RowIndex(),
    }
    by_word = {}
    for batch in loader(path, 500, columns=columns, shuffle=True, window_rows=1000):
        for number, found in zip(numbers[batch["row"]], batch["known"], strict=True):
            assert found == by_word.setdefault(number, found)
            assert found == number if number < 200 else 200 <= found < 210
    assert len(set(by_word.values())) == 210


def test_rows_of_padding(path):
    columns = {"row": rf.RowIndex(), "x": "x2", "city": "city", "ids": rf.Padded("ids", value=9), "flat": "ids"}
    _, last = loader(path, 3, columns=columns, tail="pad")
    assert comparable({key: list(value) if key == "city" else value.tolist() for key, value in last.items()}) == {
        "row": [3, -1, -1],
        "x": [4, 0, 0],
        "city": ["Oslo", "", ""],
        "ids": [LISTS[3], [9] * 5, [9] * 5],
        "ids_mask": [[True] * 5, [False] * 5, [False] * 5],
        "flat": LISTS[3],
        "flat_offsets": [0, 5, 5, 5],
        "valid": [True, False, False],
    }


@pytest.mark.parametrize("output", ["arrow", "pandas"])
def test_specs_in_tables(path, output):
    columns = {"m": rf.Stack(["x2", "x2"]), "r": rf.Ragged("ids"), "p": rf.Padded("ids", mask=False), "city": "city"}
    batch = one_batch(path, columns, output=output)
    rows = (batch if output == "arrow" else pa.Table.from_pandas(batch)).to_pylist()
    assert rows[2] == {"m": [3, 3], "r": [4], "p": [4, 0, 0, 0, 0], "city": "Lima"}


def test_repr_shows_what_the_columns_became(path):
    text = repr(loader(path, 2, columns={"m": rf.Stack("x*", dtype="float32"), "p": rf.Padded("ids"), "c": "city"}))
    assert text.splitlines()[1:] == [
        "  m: float32 [rows, 2]",
        "  p: int32 [rows, longest]",
        "  p_mask: bool [rows, longest]",
        "  c: list of str",
    ]


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        (["citty"], ValueError, "no column 'citty'. Did you mean 'city'"),
        ({"k": rf.Stack("y*")}, ValueError, "No column matches the pattern"),
        ({"k": rf.Stack(["x1", "city"])}, ValueError, "needs numbers.*Category"),
        ({"k": rf.Stack("x*", exclude="x3")}, ValueError, "no column 'x3'"),
        ({"k": rf.Stack("x*", mean=[1, 2, 3])}, ValueError, "mean must be a number, 2 numbers"),
        ({"k": rf.Stack("x*", mean=1, dtype="int32")}, ValueError, "needs a float dtype"),
        ({"k": rf.Padded("x1")}, ValueError, "needs a list column"),
        ({"k": rf.Column("holes", fill=0.5)}, ValueError, "does not fit int64"),
        ({"k": rf.Column("holes", fill="none")}, TypeError, "fill must be a number"),
        ({"k": rf.Column("pair", shape=3)}, ValueError, "do not fit shape"),
        ({"k": rf.Padded("ids"), "k_mask": "x1"}, ValueError, r"both be batch\['k_mask'\]"),
        (["x1", "x1"], ValueError, "both be batch"),
        ({"k": ["x1", "x2"]}, TypeError, "use Stack"),
        ([rf.Stack("x*")], TypeError, "needs a key"),
        ("x1", TypeError, "must be a list of names"),
        ([], ValueError, "columns is empty"),
    ],
)
def test_wrong_columns_fail_at_open(path, columns, error, message):
    with pytest.raises(error, match=message):
        loader(path, 2, columns=columns)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.Column("x", dtype="complex64"), "dtype must be"),
        (lambda: rf.Padded("x", side="rigth"), "Did you mean 'right'"),
        (lambda: rf.Padded("x", length=0), "length must be at least 1"),
        (lambda: rf.Category("x"), "needs buckets="),
    ],
)
def test_wrong_specs(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_fill_takes_a_value_for_each_name():
    dataset = rf.ParquetDataset({"a": [1, None, 2], "b": [np.nan, 1.0, 4.0], "c": ["x", None, "y"]})
    stats, category = dataset.describe(["a", "b"]), rf.Category("c", vocabulary=["y"])
    columns = {
        "filled": rf.Stack(["a", "b", category], fill=stats.mean),
        "scaled": rf.Stack(["a", "b"], fill=stats.mean, mean=stats.mean),
        "b": rf.Column("b", fill=stats.mean),
    }
    batch = one_batch(dataset, columns)
    assert batch["filled"].tolist() == [[1, 2.5, 0], [1.5, 1, 0], [2, 4, 1]]
    assert batch["scaled"].tolist() == [[-0.5, 0], [0, -1.5], [0.5, 1.5]]
    assert batch["b"].tolist() == [2.5, 1, 4]
    with pytest.raises(ValueError, match="fill has no entry for 'b'"):
        one_batch(dataset, {"x": rf.Stack(["a", "b"], fill={"a": 0})})
