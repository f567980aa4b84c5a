"""`describe` and `vocabulary`, and the specs that they are for."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import one_batch, write

import rowfeed as rf

NAN = float("nan")


def dataset_of(tmp_path, columns, **options):
    return rf.ParquetDataset(write(tmp_path / "0.parquet", columns, row_group_size=2), **options)


def test_describe_equals_numpy_on_the_selected_rows(tmp_path):
    rng = np.random.default_rng(0)
    x, keep = rng.normal(1e9, 2, 150_000), rng.random(150_000) < 0.6
    nulls = rng.random(150_000) < 0.1
    path = write(tmp_path / "0.parquet", {"x": pa.array(x, mask=nulls), "keep": keep}, row_group_size=70_001)
    x = x[keep & ~nulls]
    assert rf.ParquetDataset(path, where=pc.field("keep")).describe(["x"]) == {
        "x": {
            "count": len(x),
            "nulls": (keep & nulls).sum(),
            "nans": 0,
            "min": x.min(),
            "max": x.max(),
            "mean": pytest.approx(x.mean(), rel=1e-14),
            "std": pytest.approx(x.std(), rel=1e-8),
        }
    }


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([NAN, NAN, 1.0, None, 3.0, np.inf], (3, 1, 2, 1.0, np.inf, 2.0, 1.0)),
        ([0.1] * 7, (7, 0, 0, 0.1, 0.1, 0.1, 0.0)),
        ([2**53 + 1, None], (1, 1, 0, 2**53 + 1, 2**53 + 1, 2.0**53, 0.0)),
        (pa.array([2**64 - 1], pa.uint64()), (1, 0, 0, 2**64 - 1, 2**64 - 1, 2.0**64, 0.0)),
        (np.array([1, 3], np.float16), (2, 0, 0, 1.0, 3.0, 2.0, 1.0)),
        ([True, None, False], (2, 1, 0, False, True, 0.5, 0.5)),
        ([decimal.Decimal("0.5"), decimal.Decimal("1.5")], (2, 0, 0, 0.5, 1.5, 1.0, 0.5)),
        ([datetime.date(1970, 1, 2), datetime.date(1970, 1, 4)], (2, 0, 0, 1, 3, 2.0, 1.0)),
        (["b", None, "a", "é"], (3, 1, 0, "a", "é", None, None)),
        (pa.array(["b", None, "a"]).dictionary_encode(), (2, 1, 0, "a", "b", None, None)),
        (pa.array([None, None], pa.float32()), (0, 2, 0, None, None, None, None)),
        (pa.nulls(3), (0, 3, 0, None, None, None, None)),
        ([[1.0, 10.0], None, [3.0, 10.0]], (2, 1, 0, 1.0, 10.0, [2.0, 10.0], [1.0, 0.0])),
        ([[1, 3], [1, 3], [1], [3]], (4, 0, 0, 1, 3, 2.0, 1.0)),
        ([[], [], [1, 3], [3, 1]], (4, 0, 0, 1, 3, 2.0, 1.0)),
        ([[[1], [5]], [[3], [5]]], (2, 0, 0, 1, 5, [2.0, 5.0], [1.0, 0.0])),
        ([[{"role": "user"}], None], (1, 1, 0, None, None, None, None)),
    ],
    ids=range(17),
)
def test_describe_each_type(tmp_path, values, expected):
    names = ("count", "nulls", "nans", "min", "max", "mean", "std")
    assert dataset_of(tmp_path, {"x": values}).describe()["x"] == dict(zip(names, expected, strict=True))


def test_describe_takes_names_patterns_structs_and_partition_keys(tmp_path):
    write(tmp_path / "year=2020/0.parquet", {"d0": [1], "d1": [2], "meta": [{"a": 1, "b": 2}]})
    write(tmp_path / "year=2022/0.parquet", {"d0": [1]})
    dataset = rf.ParquetDataset(tmp_path)
    assert list(dataset.describe("d*")) == ["d0", "d1"]
    assert json.loads(json.dumps(dataset.describe(["meta", "year"]).mean)) == {"meta.a": 1, "meta.b": 2, "year": 2021}
    assert dataset.describe("d1")["d1"]["nulls"] == 1
    with pytest.raises(ValueError, match="Did you mean 'year'"):
        dataset.describe("yeer")
    with pytest.raises(TypeError, match="a list of them"):
        dataset.describe([rf.Column("d0")])


def test_a_description_standardizes_a_stack(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"a": rng.integers(99, size=40), "b": rng.normal(5, 3, (40, 2)).tolist(), "c": [0.1] * 40}
    train, _ = dataset_of(tmp_path, columns | {"d": pa.nulls(40, pa.float32())}).split(0.3)
    found = train.describe()
    x = one_batch(train, {"x": rf.Stack("*", mean=found.mean, std=found.std, fill=0)})["x"]
    np.testing.assert_allclose(x.mean(axis=0), 0, atol=1e-9)
    np.testing.assert_allclose(x.std(axis=0), [1, 1, 1, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", None, "é", "a", "b", ""], ["", "a", "b", "é"]),
        (pa.DictionaryArray.from_arrays([2, None, 0], ["z", "unused", "a"]), ["a", "z"]),
        (pa.array(["b", "a"], pa.string_view()), ["a", "b"]),
        ([b"\xff", b"a"], [b"a", b"\xff"]),
        ([2**53 + 1, None, -1], [-1, 2**53 + 1]),
        ([0.0, NAN, -0.0, 1.5], [0.0, 1.5]),
        ([True, False, None], [False, True]),
        ([["b", None], None, [], ["a", "b"]], ["a", "b"]),
        ([datetime.date(2020, 1, 1)], [datetime.date(2020, 1, 1)]),
        (pa.nulls(2, pa.string()), []),
        (pa.nulls(2), []),
    ],
    ids=range(11),
)
def test_vocabulary_of_each_type(tmp_path, values, expected):
    assert dataset_of(tmp_path, {"x": values}).vocabulary("x") == expected


def test_vocabulary_of_many_values(tmp_path):
    values = np.random.default_rng(0).integers(400_000, size=600_000)
    dataset = rf.ParquetDataset(write(tmp_path / "0.parquet", {"x": values}, row_group_size=100_000))
    distinct, counts = np.unique(values, return_counts=True)
    assert dataset.vocabulary("x", min_count=3) == distinct[counts >= 3].tolist()
    assert dataset.vocabulary("x", max_size=50) == sorted(distinct[np.argsort(-counts, kind="stable")[:50]].tolist())


def test_vocabulary_sees_only_the_selected_rows_and_fits_category(tmp_path):
    columns = {"id": range(5), "city": ["Oslo", "Bern", "Rome", None, "Bern"]}
    known = dataset_of(tmp_path, columns, where=pc.field("id") != 2).vocabulary("city")
    assert known == ["Bern", "Oslo"]
    assert one_batch(tmp_path, [rf.Category("city", vocabulary=known)])["city"].tolist() == [2, 1, 0, 0, 1]
    nothing = dataset_of(tmp_path, columns, where=pc.field("id") < 0)
    assert (nothing.vocabulary("city"), nothing.describe("id")["id"]["count"]) == ([], 0)


def test_vocabulary_refuses_what_category_cannot_take(tmp_path):
    dataset = dataset_of(tmp_path, {"chat": [[{"role": "user"}]]})
    with pytest.raises(ValueError, match="holds list"):
        dataset.vocabulary("chat")
    with pytest.raises(TypeError, match="one column"):
        dataset.vocabulary(["chat"])


def test_a_vocabulary_of_whole_floats_has_integers_and_can_have_counts():
    dataset = rf.ParquetDataset({"user": np.array([7, 3007, np.nan, 7]), "score": np.array([1, 0.5, np.inf, 1])})
    counts = dataset.vocabulary("user", counts=True)
    assert (repr(counts), repr(dataset.vocabulary("score"))) == ("{7: 2, 3007: 1}", "[0.5, 1.0, inf]")
    assert dataset.vocabulary("user", max_size=1, counts=True) == {7: 2}


def test_a_field_of_a_list_of_structs_is_described_as_a_list_is():
    areas = [[1.0, 2.0], [], None, [6.0]]
    objects = [row and [{"area": area, "name": "a"} for area in row] for row in areas]
    described = rf.ParquetDataset(pa.table({"areas": areas, "objects": objects})).describe(["areas", "objects.area"])
    assert described["objects.area"] == described["areas"]
    assert described["objects.area"]["mean"] == 3
