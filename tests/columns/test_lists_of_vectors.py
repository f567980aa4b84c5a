"""`Padded` and `Ragged` on a `Stack` of lists, on lists of vectors, and on fields of lists of structs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import loader, one_batch, rows_of, write

import rowfeed as rf


def detections(seed, rows=300):
    rng = np.random.default_rng(seed)
    objects = [
        [
            {"name": f"n{rng.integers(3)}", "box": rng.integers(99, size=4).tolist(), "at": {"score": float(number)}}
            for number in range(rng.integers(5))
        ]
        for _ in range(rows)
    ]
    objects[:2] = [], None
    boxes = [row and [each["box"] for each in row] for row in objects]
    return pa.table({"id": range(rows), "objects": objects, "boxes": boxes}), objects


def assert_padded(batch, key, lists, shape, value=0):
    expected = np.full((len(lists), batch[key].shape[1], *shape), value, batch[key].dtype)
    for row, values in zip(expected, lists, strict=True):
        row[: len(values)] = np.reshape(values, (len(values), *shape))
    np.testing.assert_array_equal(batch[key], expected, strict=True)
    assert batch[f"{key}_mask"].tolist() == [[at < len(row) for at in range(expected.shape[1])] for row in lists]


@pytest.mark.parametrize("seed", range(6))
def test_against_python_lists(tmp_path, seed):
    table, objects = detections(seed)
    source = table if seed % 3 == 2 else write(tmp_path / "a.parquet", table, row_group_size=70, data_page_size=256)
    dataset = rf.ParquetDataset(source, where=pc.field("id") != 5)
    names = rf.Category("objects.name", vocabulary=dataset.vocabulary("objects.name"))
    columns = {
        "id": "id",
        "box": rf.Padded("objects.box", dtype="float32", value=-1, row_mask=True),
        "boxes": rf.Ragged("boxes"),
        "score": rf.Padded("objects.at.score"),
        "all": rf.Padded(rf.Stack([names, "objects.box", "objects.at.*"]), multiple_of=3),
        "names": "objects.name",
    }
    options = {"shuffle": [True, "full"][seed % 2], "tail": "pad", "lanes": 1 + seed // 3}
    seen = []
    with loader(dataset, 16, columns=columns, **options) as batches:
        for batch in batches:
            pairs = zip(batch["id"], batch["valid"], strict=True)
            stored = [objects[row] if valid else None for row, valid in pairs]
            rows = [each or [] for each in stored]
            boxes = [[each["box"] for each in row] for row in rows]
            assert batch["box"].shape[1] == max(map(len, rows)) or not batch["valid"].all()
            assert_padded(batch, "box", boxes, (4,), -1)
            assert batch["box_row_mask"].tolist() == [row is not None for row in stored]
            assert rows_of(batch, "boxes") == boxes
            assert_padded(batch, "score", [[each["at"]["score"] for each in row] for row in rows], ())
            joined = [[[int(each["name"][1]) + 1, *each["box"], each["at"]["score"]] for each in row] for row in rows]
            assert_padded(batch, "all", joined, (6,))
            assert batch["all"].shape[1] % 3 == 0
            assert batch["names"] == [row and [each["name"] for each in row] for row in stored]
            seen += batch["id"][batch["valid"]].tolist()
        decoders = batches.stats()["decoders"]
    assert sorted(seen) == [row for row in range(300) if row != 5]
    assert source is table or not decoders["objects.box"]["pyarrow"]


def test_cuts_and_sides():
    table = pa.table({"x": [[[1, 2], [3, 4], [5, 6]], [[7, 8]]]})
    batch = one_batch(table, {"x": rf.Padded("x", length=2, keep="last", side="left", mask="real")})
    assert batch["x"].tolist() == [[[3, 4], [5, 6]], [[0, 0], [7, 8]]]
    assert batch["real"].tolist() == [[True, True], [False, True]]


def test_tables_and_single_rows():
    table = pa.table({"x": [[[1, 2], [3, 4]], []]})
    assert one_batch(table, [rf.Ragged("x")], output="arrow").to_pydict() == table.to_pydict()
    assert one_batch(table, [rf.Padded("x")], output="pandas")["x_mask"].map(list).tolist() == [[1, 1], [0, 0]]
    assert rf.MapDataset(table, columns=[rf.Ragged("x")])[0]["x"].tolist() == [[1, 2], [3, 4]]


def test_nulls_follow_the_stack():
    table = pa.table({"a": [[1, None]], "b": [[3, 4]]})
    with pytest.raises(rf.DataError, match=r"row 0, column 'a': it holds a null"):
        one_batch(table, {"x": rf.Padded(rf.Stack(["a", "b"]))})
    assert one_batch(table, {"x": rf.Padded(rf.Stack(["a", "b"], fill=9))})["x"].tolist() == [[[1, 3], [9, 4]]]
    batch = one_batch(table, {"x": rf.Padded(rf.Stack(["a", "b"]))}, nulls="mask")
    assert batch["x_mask"].tolist() == [[True, True]]
    assert batch["x_value_mask"].tolist() == [[[True, True], [False, True]]]


def test_lists_that_do_not_fit_are_errors(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [0, 1], "a": [[1], [1, 2]], "b": [[1], [1]], "v": [[[1, 2]], [[1]]]})
    with pytest.raises(rf.DataError, match=r"a\.parquet, row group 0, row 1, column 'b'.*equally long"):
        one_batch(path, {"x": rf.Padded(rf.Stack(["a", "b"]))})
    with pytest.raises(rf.DataError, match=r"a\.parquet, row group 0.*column 'v'"):
        one_batch(path, [rf.Padded("v")])
    with pytest.raises(ValueError, match=r"needs list columns, but Column\('id'\)"):
        one_batch(path, {"x": rf.Padded(rf.Stack(["a", "id"]))})


def test_vectors_that_never_come():
    table = pa.table({"v": pa.array([[], None], pa.list_(pa.list_(pa.int8())))})
    with pytest.raises(ValueError, match="shape=4"):
        one_batch(table, [rf.Padded("v")])
    assert one_batch(table, {"v": rf.Padded(rf.Stack([rf.Column("v", shape=4)]))})["v"].shape == (2, 0, 4)
