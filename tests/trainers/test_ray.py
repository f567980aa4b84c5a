import importlib.util
import os
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import rank_support
from ray_support import RAY_WARNINGS, local_ray
from support import write, write_ids

import rowfeed as rf

ray = pytest.importorskip("ray")
torch = pytest.importorskip("torch")

from rowfeed.ray import TorchDatasource, _split, from_torch, read_parquet  # noqa: E402

pytestmark = pytest.mark.filterwarnings(*RAY_WARNINGS)


@pytest.fixture(scope="module")
def cluster():
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with local_ray(cpus=2):
        yield


class Squares:
    """Leaves a file for each item that is loaded."""

    def __init__(self, length, folder=None):
        self.length, self.folder = length, folder

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.folder:
            (self.folder / str(index)).touch()
        return index * index


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, stop=None):
        self.stop = stop

    def __len__(self):
        raise AssertionError("len() of an iterable dataset may read all of it")

    def __iter__(self):
        number = 0
        while number != self.stop:
            yield number
            number += 1


def read_here(dataset, columns=False, parallelism=1):
    """The blocks that a datasource's tasks give, joined."""
    tasks = TorchDatasource(dataset, columns=columns).get_read_tasks(parallelism)
    return pa.concat_tables(block for task in tasks for block in task())


@pytest.mark.parametrize(("length", "parallelism"), [(0, 4), (1, 4), (3, 200), (10, 4), (1000, 7)])
def test_map_style_tasks_have_exact_counts(length, parallelism):
    tasks = TorchDatasource(Squares(length)).get_read_tasks(parallelism)
    items = [[item for block in task() for item in block["item"].to_pylist()] for task in tasks]
    assert len(tasks) == min(length, parallelism)
    assert [task.metadata.num_rows for task in tasks] == list(map(len, items))
    assert [item for part in items for item in part] == [index * index for index in range(length)]


def test_getitems_is_preferred():
    class Batched(Squares):
        def __getitems__(self, indices):
            return [-index for index in indices if index != 25]

    assert read_here(Batched(20))["item"].to_pylist() == list(range(0, -20, -1))
    with pytest.raises(rf.DataError, match="__getitems__ returned 21 items for 22"):
        read_here(Batched(30))


def test_a_failing_item_is_named():
    class Broken(Squares):
        def __getitem__(self, index):
            return 1 / (index - 13)

    with pytest.raises(ZeroDivisionError, match="item 13"):
        read_here(Broken(20))


def test_views_are_stored_without_what_they_view():
    assert read_here(torch.utils.data.TensorDataset(torch.zeros(200, 1000), torch.arange(200))).nbytes < 1_000_000


@pytest.mark.parametrize(
    ("item", "columns", "row"),
    [
        ({"a": 1, "b": "x"}, True, {"a": 1, "b": "x"}),
        ({"a": 1, "b": "x"}, ["b"], {"b": "x"}),
        ((1, torch.tensor(2.5, dtype=torch.bfloat16)), True, {"item_0": 1, "item_1": 2.5}),
        ([1, None], ("a", "b"), {"a": 1, "b": None}),
        (namedtuple("Point", "x y")(1, 2), True, {"x": 1, "y": 2}),
        ("text", True, {"item": "text"}),
        (torch.tensor(True), ["flag"], {"flag": True}),
    ],
)
def test_items_spread_into_columns(item, columns, row):
    assert read_here([item] * 20, columns).to_pylist() == [row] * 20


@pytest.mark.parametrize(
    ("dataset", "columns", "error", "message"),
    [
        (3, False, TypeError, "needs __len__ and __getitem__, or __iter__"),
        ([1], "a", TypeError, "list of names"),
        ([1], ["a", "a"], ValueError, "none twice"),
        ([(1, 2)], ["a"], rf.DataError, "an item has 2"),
        ([{"a": 1}], ["b"], rf.DataError, r"only the keys \['a'\]"),
        ([{"a": 1}, {"b": 1}], True, rf.DataError, "different fields"),
    ],
)
def test_wrong_datasets_and_columns(dataset, columns, error, message):
    with pytest.raises(error, match=message):
        read_here(dataset, columns)


@pytest.mark.usefixtures("cluster")
class TestOnRay:
    def test_rows_equal_those_of_rays_own(self):
        pairs = torch.utils.data.TensorDataset(torch.arange(60.0).reshape(20, 3), torch.arange(20))
        for dataset in (Squares(50), Counting(50), pairs, [{"a": 1, "b": "x"}] * 3, list(np.eye(5))):
            assert repr(from_torch(dataset).take_all()) == repr(ray.data.from_torch(dataset).take_all())

    def test_count_loads_nothing_and_limit_loads_no_more(self, tmp_path):
        dataset = from_torch(Squares(10_000, tmp_path))
        assert (dataset.count(), os.listdir(tmp_path)) == (10_000, [])
        assert [row["item"] for row in dataset.limit(5).take_all()] == [0, 1, 4, 9, 16]
        assert sorted(os.listdir(tmp_path)) == list("01234")
        assert dataset.filter(lambda row: row["item"] > 9998**2).take(1) == [{"item": 9999**2}]

    def test_endless_and_empty_datasets(self):
        assert from_torch(Counting()).take(3) == [{"item": 0}, {"item": 1}, {"item": 2}]
        assert from_torch(Counting(0)).take_all() == from_torch([]).take_all() == []

    def test_tensors_become_tensor_columns(self):
        images = torch.arange(240, dtype=torch.uint8).reshape(20, 3, 4)
        pairs = torch.utils.data.TensorDataset(images, torch.arange(20, dtype=torch.int32))
        batch = from_torch(pairs, columns=["image", "label"], local_read=True).take_batch(20)
        np.testing.assert_array_equal(batch["image"], images.numpy(), strict=True)
        np.testing.assert_array_equal(batch["label"], np.arange(20, dtype=np.int32), strict=True)

    def test_datasource_works_with_read_datasource(self):
        dataset = ray.data.read_datasource(TorchDatasource(Squares(9)), override_num_blocks=3).materialize()
        assert (dataset.num_blocks(), dataset.sum("item")) == (3, 204)

    def test_read_parquet_gives_the_loaders_columns(self, tmp_path, monkeypatch):
        rows = np.arange(101)
        lists, text = [[row] * (row % 4) for row in range(101)], [None, *map(str, rows[1:])]
        write(tmp_path / "a.parquet", {"x0": rows, "x1": -rows, "list": lists, "text": text}, row_group_size=30)
        columns = {
            "x": rf.Stack("x*", dtype="float32"),
            "padded": rf.Padded("list", length=3),
            "category": rf.Category("text", buckets=7),
            "row": rf.RowIndex(),
        }
        (expected,) = rf.Loader(tmp_path, 101, columns=columns, output="numpy")
        # The workers have another working directory.
        monkeypatch.chdir(tmp_path)
        columns |= {"ragged": rf.Ragged("list"), "longest": rf.Padded("list", mask=False), "text": "text"}
        dataset = read_parquet("a.parquet", columns=columns, override_num_blocks=7)
        batch = dataset.take_batch(101)
        assert dataset.count() == 101
        for key, values in expected.items():
            np.testing.assert_array_equal(batch[key], values, strict=True)
        assert [row.tolist() for row in batch["ragged"]] == lists
        assert [row[: len(real)].tolist() for row, real in zip(batch["longest"], lists, strict=True)] == lists
        assert batch["text"].tolist() == text

    def test_read_parquet_with_filters_limits_and_few_rows(self, tmp_path):
        folder = write_ids(tmp_path / "rows", [4, 0, 3], [2])
        assert [row["id"] for row in read_parquet(folder, override_num_blocks=4).take(4)] == [0, 1, 2, 3]
        some = rf.ParquetDataset(folder, where=pc.field("id") >= 6)
        assert [row["id"] for row in read_parquet(some).take_all()] == [6, 7, 8]
        assert read_parquet(write_ids(tmp_path / "empty", [0])).take_all() == []
        with pytest.raises(ValueError, match="no column 'di'"):
            read_parquet(folder, columns=["di"])

    @pytest.mark.skipif(not importlib.util.find_spec("pydantic"), reason="Ray Train is not installed")
    @pytest.mark.timeout(300)
    def test_ray_train_example(self, tmp_path):
        # The script's ray.init() joins this cluster.
        command = [sys.executable, rank_support.EXAMPLES / "train_ray.py", "--output", tmp_path, "--epochs", "2"]
        environment = os.environ | rank_support.ON_LOOPBACK
        ran = subprocess.run([*command, "--save-every=10"], env=environment, capture_output=True, timeout=280)
        assert ran.returncode == 0, ran.stderr.decode()
        saved = [torch.load(path)["loader"] for path in sorted(tmp_path.glob("run/*/checkpoint.pt"))]
        # Two workers take 16 steps for an epoch, where one that read everything would take 32.
        one_of_two = rf.Loader(tmp_path / "data", 32, columns=["id"], shuffle=True, rank=0, world_size=2)
        left = []
        for state in saved:
            one_of_two.load_state_dict(state)
            left.append((one_of_two.epoch, len(list(one_of_two))))
        assert left == [(0, 6), (1, 16), (1, 6), (2, 16)]


@pytest.mark.parametrize("rows", [144, 149, 1000])
@pytest.mark.parametrize("limit", [None, 20])
def test_tapering_tasks_hold_each_row_once(rows, limit):
    tasks = _split(rows, 6, limit, tapers=True)
    assert [row for task in tasks for row in task] == list(range(limit or rows))
    if not limit:
        sizes = list(map(len, tasks))
        assert len(sizes) == 6
        assert sizes == sorted(set(sizes), reverse=True)
