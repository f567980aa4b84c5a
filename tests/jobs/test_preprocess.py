"""What `preprocess` makes of map-style datasets and Parquet."""

import dataclasses
import os
import random
import threading
import time
import traceback
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from job_support import Squares, column, contents, obey_markers, preprocess, take_log
from support import IS_OLD_PYARROW, one_batch, rows_of, write, write_ids

import rowfeed as rf
from rowfeed._jobs.preprocess import parts as preprocess_parts

needs_pyarrow_26 = pytest.mark.skipif(IS_OLD_PYARROW, reason="this PyArrow cannot read a fixed-size list that is null")


class Batched(Squares):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = []

    def __getitems__(self, indices):
        self.batches.append(indices)
        return [self[index] for index in indices]


@pytest.mark.parametrize("processes", [0, 2])
def test_with_no_output_every_item_is_touched_once(tmp_path, processes):
    summary = preprocess(Squares(300, tmp_path), processes=processes)
    assert take_log(tmp_path) == list(range(300))
    assert (summary.complete, summary.output, summary.tasks_run) == (True, None, 100)
    assert summary.totals == {"items": 300, "failed": 0}
    assert not list(tmp_path.iterdir())


def test_with_no_receipts_a_worker_touches_exactly_its_assignment(tmp_path):
    for worker in range(3):
        preprocess(Squares(1000, tmp_path), worker_id=worker, num_workers=3)
        assert take_log(tmp_path) == list(range(*rf.get_worker_assignment(1000, worker, 3)))


@pytest.mark.parametrize("processes", [0, 1])
def test_a_failing_item_stops_the_job_and_a_checkpoint_keeps_what_was_done(tmp_path, processes):
    dataset, options = Squares(20, tmp_path), {"checkpoint": tmp_path / "checkpoint", "task_size": 10}
    (tmp_path / "fail-13").touch()
    with pytest.raises(rf.JobError, match="Item 13 failed with ValueError: no square of 13") as caught:
        preprocess(dataset, processes=processes, **options)
    assert "in __getitem__" in "".join(traceback.format_exception(caught.value))
    (tmp_path / "fail-13").unlink()
    assert take_log(tmp_path) == list(range(13))
    assert preprocess(dataset, **options).complete
    assert take_log(tmp_path) == list(range(10, 20))


@pytest.mark.parametrize("kind", [Squares, Batched])
def test_failing_items_can_be_recorded_and_skipped(tmp_path, kind):
    for index in (0, 1, 7):
        (tmp_path / f"fail-{index}").touch()
    with pytest.raises(rf.JobError, match="Item 0 failed"):
        preprocess(kind(10, tmp_path), tmp_path / "out", task_size=2)
    for _ in range(2):
        summary = preprocess(kind(10, tmp_path), tmp_path / "out", task_size=2, on_error="skip")
        assert summary.failed == {index: f"ValueError: no square of {index}" for index in (0, 1, 7)}
        assert summary.totals == {"items": 7, "rows": 7, "failed": 3}
    assert column(tmp_path / "out") == [2, 3, 4, 5, 6, 8, 9]


def test_getitems_gets_whole_batches_and_its_own_bookkeeping_is_no_change(tmp_path):
    dataset = Batched(10)
    for _ in range(2):
        preprocess(dataset, tmp_path, batch_size=4)
        assert dataset.batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_receipts_can_lie_apart_from_the_output(tmp_path):
    for expected in (3, 0):
        assert preprocess(Squares(3), tmp_path / "out", checkpoint=tmp_path / "receipts").tasks_run == expected
    assert column(tmp_path / "out") == [0, 1, 2]
    assert len(contents(tmp_path / "receipts")) == 3


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3), (3, 1, 4)])
def test_arrays_keep_their_shapes_and_dtypes(tmp_path, shape):
    dtypes = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint64", "int64", "float16", "float32", "float64"]
    whole = np.random.default_rng(0).integers(0, 100, (7, *shape))
    items = [{dtype: np.asarray(row, dtype, order="F") for dtype in dtypes} for row in whole]
    preprocess(items, tmp_path, task_size=3)
    batch = one_batch(tmp_path)
    assert list(batch) == dtypes
    for dtype in dtypes:
        np.testing.assert_array_equal(batch[dtype], whole.astype(dtype), strict=True)


def test_tensors_keep_their_shapes_and_dtypes(tmp_path):
    torch = pytest.importorskip("torch")
    images, labels = torch.rand(6, 3, 4, 2, requires_grad=True), torch.arange(6, dtype=torch.int16)
    preprocess(torch.utils.data.TensorDataset(images, labels, images.bfloat16()), tmp_path, task_size=4)
    (batch,) = rf.Loader(tmp_path, 6)
    expected = {"item_0": images.detach(), "item_1": labels, "item_2": images.detach().bfloat16().float()}
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


Pair = namedtuple("Pair", "x y")
Point = dataclasses.make_dataclass("Point", ["x", "y"])


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (1.5, {"item": 1.5}),
        ([1, 2], {"item": [1, 2]}),
        (np.eye(2), {"item": [[1, 0], [0, 1]]}),
        (("a", b"b"), {"item_0": "a", "item_1": b"b"}),
        ([np.ones(1), 2], {"item_0": [1], "item_1": 2}),
        (Pair(1, True), {"x": 1, "y": True}),
        (Point(1, ["a"]), {"x": 1, "y": ["a"]}),
        ({"a": {"b": np.eye(2), "c": 1}, 3: 4}, {"a.b": [[1, 0], [0, 1]], "a.c": 1, "3": 4}),
        ({"chat": [{"role": "user"}]}, {"chat": [{"role": "user"}]}),
        ({"big": np.arange(2, dtype=">i4")}, {"big": [0, 1]}),
    ],
)
def test_each_kind_of_item_becomes_columns(tmp_path, item, expected):
    preprocess([item] * 3, tmp_path, task_size=2)
    batch = one_batch(tmp_path)
    assert {key: rows_of(batch, key) for key in batch} == {key: [value] * 3 for key, value in expected.items()}


def test_none_among_arrays_of_one_shape_is_kept_or_names_the_pyarrow_that_keeps_it(tmp_path):
    items = [{"x": np.ones(2)}, {"x": None}, {"x": np.ones(3)}]
    if IS_OLD_PYARROW:
        with pytest.raises(rf.DataError, match="pyarrow>=26"):
            preprocess(items, tmp_path, task_size=2)
    else:
        preprocess(items, tmp_path, task_size=2)
        assert column(tmp_path, "x") == [[1, 1], None, [1, 1, 1]]


@needs_pyarrow_26
@pytest.mark.parametrize(
    "sizes", [{"task_size": 1}, {"task_size": 2}, {"task_size": 9, "batch_size": 1}, {"task_size": 9}]
)
def test_all_files_get_one_schema_however_the_items_are_split(tmp_path, sizes):
    items = [
        {"n": 1, "ids": np.ones(2, np.int32), "text": None, "box": np.ones((1, 2)), "at": {"a": np.ones((1, 1))}},
        {"n": 2, "ids": np.ones(2, np.int32), "text": None, "box": np.ones((1, 2)), "at": None},
        {"n": 0.5, "ids": np.ones(0, np.int32), "text": "a", "box": np.ones((0, 2)), "at": {"b": 1}, "late": [1]},
        {"n": 3, "ids": None, "text": "b", "box": np.ones((2, 2)), "at": {"a": np.ones((2, 1))}},
    ]
    preprocess(items, tmp_path, **sizes)
    assert len({pq.read_schema(file) for file in tmp_path.glob("*.parquet")}) == 1
    assert pq.read_table(tmp_path).to_pydict() == {
        "n": [1, 2, 0.5, 3],
        "ids": [[1, 1], [1, 1], [], None],
        "text": [None, None, "a", "b"],
        "box": [[[1, 1]], [[1, 1]], [], [[1, 1], [1, 1]]],
        "at": [{"a": [[1]], "b": None}, None, {"a": None, "b": 1}, {"a": [[1], [1]], "b": None}],
        "late": [None, None, [1], None],
    }
    assert one_batch(tmp_path, {"ids": rf.Padded("ids", mask=True)})["ids"].dtype == np.int32


def test_a_task_that_outgrows_memory_is_written_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(preprocess_parts, "ROW_GROUP_BYTES", 20)
    items = [*range(99), 0.5]
    preprocess(items, tmp_path, task_size=100, batch_size=10)
    assert pq.read_metadata(tmp_path / "part-00000.parquet").num_row_groups == 50
    assert column(tmp_path, "item") == items


def test_a_dataset_may_reuse_its_buffer(tmp_path):
    class Reusing(Squares):
        buffer = np.zeros(2)

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer

    preprocess(Reusing(3), tmp_path, task_size=3)
    assert column(tmp_path, "item") == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([1, "a"], "holds int64 in some rows and string in others"),
        ([{"x": object()}], "Item 0: Column 'x' cannot be stored"),
        ([np.ones(2, complex)], "Item 0: Column 'item' cannot be stored"),
        ([2**70], "cannot be stored"),
        ([np.ones(2), np.ones((2, 2))], "in some rows"),
        ([{}], "no columns"),
    ],
)
def test_items_that_parquet_cannot_hold_are_named(tmp_path, items, message):
    with pytest.raises(rf.DataError, match=message):
        preprocess(items, tmp_path)
    assert not (tmp_path / "_manifest.json").exists()


def test_an_empty_dataset_is_a_complete_job(tmp_path):
    assert preprocess([], tmp_path).complete


def test_random_items_are_the_same_in_any_worker_and_leave_the_callers_generators_alone(tmp_path):
    class Noise:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return random.random(), np.random.rand()

    before = random.getstate()
    for name, options in {"here": {}, "there": {"processes": 2}, "other": {"seed": 1}}.items():
        preprocess(Noise(), tmp_path / name, **options)
    assert random.getstate() == before
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
    assert len({value for name in ("here", "other") for value in column(tmp_path / name, "item_1")}) == 12


def test_a_dataset_that_cannot_be_sent_to_workers_names_the_repair():
    dataset = Squares(2)
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match="processes=0"):
        preprocess(dataset, processes=1)


def test_one_large_row_group_is_shared_among_workers_in_order(tmp_path):
    def setup():
        with open(tmp_path / "log", "a") as log:
            print(os.getpid(), file=log)
        return 10

    def fn(batch, factor):
        return {"scaled": batch["id"] * factor, "pair": np.stack([batch["id"]] * 2, axis=1).astype(np.float32)}

    source, options = write_ids(tmp_path / "in", [5000]), {"fn": fn, "setup": setup, "keep": ["id"], "batch_size": 100}
    assert preprocess(source, tmp_path / "out", processes=2, **options).tasks_run == 50
    workers = take_log(tmp_path)
    assert len(workers) == len(set(workers)) == 2
    batch = one_batch(tmp_path / "out")
    assert list(batch) == ["id", "scaled", "pair"]
    assert batch["scaled"].tolist() == list(range(0, 50_000, 10))
    assert (batch["pair"].shape, batch["pair"].dtype) == ((5000, 2), np.float32)
    preprocess(source, tmp_path / "alone", **options)
    assert contents(tmp_path / "alone") == contents(tmp_path / "out")


def test_batches_run_across_files_and_fn_may_return_any_number_of_rows(tmp_path):
    source, sizes = write_ids(tmp_path / "in", [3, 0, 9], [], [1, 12]), []

    def fn(batch):
        sizes.append(len(batch["id"]))
        return {"id": [int(row) for row in batch["id"] if row > 9 for _ in range(row % 3)]}

    summary = preprocess(source, tmp_path / "out", fn=fn, batch_size=4)
    assert sizes == [4] * 6 + [1]
    assert column(tmp_path / "out") == [row for row in range(10, 25) for _ in range(row % 3)]
    assert summary.totals == {"items": 25, "rows": 15, "failed": 0}


def test_when_no_row_is_left_the_output_still_has_its_columns(tmp_path):
    preprocess(write_ids(tmp_path / "in", [9]), tmp_path / "out", fn=lambda batch: {"id": batch["id"][:0]})
    dataset = rf.ParquetDataset(tmp_path / "out")
    assert (len(dataset), dataset.schema.types) == (0, [pa.int64()])


MIXED = pa.table(
    {
        "count": pa.array([1, None, 3], pa.int16()),
        "flag": [True, None, False],
        "text": ["a", None, "c"],
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32())),
        "ids": pa.array([[1], None, [2, 3]], pa.list_(pa.int32())),
        "when": pa.array([0, None, 5], pa.timestamp("ms")),
        "meta": [{"a": 1}, None, {"a": 2}],
    }
)


@pytest.mark.parametrize(
    "batch_format", ["arrow", *(pytest.param(name, marks=needs_pyarrow_26) for name in ("numpy", "pandas"))]
)
def test_a_batch_that_is_returned_as_it_came_keeps_its_values(tmp_path, batch_format):
    source = write(tmp_path / "in.parquet", MIXED)
    preprocess(source, tmp_path / "out", fn=lambda batch: batch, batch_format=batch_format, batch_size=2)
    assert pq.read_table(tmp_path / "out").to_pydict() == MIXED.to_pydict()


def test_fn_gets_writable_numpy_and_kept_columns_are_untouched(tmp_path):
    def fn(batch):
        assert list(batch) == ["vector", "count"]
        batch["vector"] *= 2
        return [
            {"sum": row.sum(), "twice": count} for row, count in zip(batch["vector"], batch["count"] * 2, strict=True)
        ]

    source = write(tmp_path / "in.parquet", MIXED)
    preprocess(source, tmp_path / "out", fn=fn, columns=["vector", "count"], keep=True, batch_size=3)
    table = pq.read_table(tmp_path / "out")
    assert table.select(MIXED.column_names).equals(pq.read_table(source))
    assert table.select(["sum", "twice"]).to_pydict() == {"sum": [6, 14, 22], "twice": [2, None, 6]}


def test_a_filtered_dataset_and_an_output_inside_the_input(tmp_path):
    source = write_ids(tmp_path, [40, 30])
    for expected in (2, 0):
        assert preprocess(source, source / "out", fn=dict).tasks_run == expected
    odd = rf.ParquetDataset(source / "out", where=pc.bit_wise_and(pc.field("id"), 1) == 1)
    preprocess(odd, tmp_path / "odd", fn=dict, batch_size=8)
    assert column(tmp_path / "odd") == list(range(1, 70, 2))


def test_a_failing_batch_is_named_and_skipping_loses_only_the_rows_at_fault(tmp_path):
    def fn(batch):
        return {"inverse": [1 / (row % 11) for row in batch["id"].tolist()]}

    source, options = write_ids(tmp_path / "in", [20]), {"fn": fn, "keep": "id", "batch_size": 8}
    with pytest.raises(rf.JobError, match=r"Rows 0 to 7 \(from .*part-0.parquet, row group 0\) failed with Zero"):
        preprocess(source, tmp_path / "out", **options)
    assert list(preprocess(source, tmp_path / "out", on_error="skip", **options).failed) == [0, 11]
    assert column(tmp_path / "out") == [row for row in range(20) if row % 11]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fn": None}, TypeError, "needs fn"),
        ({"keep": ["ip"]}, ValueError, "Did you mean|no column 'ip'"),
        ({"fn": lambda batch: {"x": [1]}, "keep": ["id"]}, rf.JobError, "returned 1 rows for 4"),
        ({"fn": lambda batch: {"x": [1], "y": []}}, rf.DataError, "'x' has 1, 'y' has 0"),
        ({"fn": lambda batch: batch["id"]}, rf.DataError, "must return columns"),
        ({"fn": lambda batch: {"x": 3}}, rf.DataError, "a value for each row"),
        ({"setup": lambda: 1 / 0}, rf.JobError, "setup failed with ZeroDivisionError"),
        ({"worker_id": 2, "num_workers": 2}, ValueError, "worker_id must be from 0 to 1"),
        ({"num_workers": 2, "overwrite": True}, ValueError, "several workers"),
        ({"processes": 100_000}, ValueError, "processes must be at most 2,048"),
        ({"devices": "cuda:0"}, TypeError, "devices must be a list"),
        ({"devices": []}, ValueError, "devices must have from 1"),
        ({"devices": [0, 1], "processes": 3}, ValueError, "Leave out processes"),
        ({"devices": [0], "engine": "ray"}, ValueError, "num_gpus"),
        ({"append": True, "overwrite": True}, ValueError, "only one of them"),
        ({"engine": "spark"}, ValueError, "engine must be"),
    ],
)
def test_mistakes_are_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        preprocess(write_ids(tmp_path / "in", [4]), tmp_path / "out", **{"fn": dict, "batch_size": 4, **options})


def test_changed_values_and_changed_code_are_refused_but_moved_data_is_not(tmp_path):
    def adding(number):
        return lambda batch: {"id": batch["id"] + number}

    def store(folder, values):
        return write(tmp_path / folder / "in.parquet", {"id": values}, compression="none", use_dictionary=False)

    out = tmp_path / "out"
    preprocess(store("a", [0, 1, 2, 3]), out, fn=adding(1), num_workers=2, task_size=1)
    with pytest.raises(rf.JobError, match="content was"):  # with the very same footer
        preprocess(store("a", [0, 2, 1, 3]), out, fn=adding(1), task_size=1)
    with pytest.raises(rf.JobError, match=r"fn changed.*allow_changes"):
        preprocess(store("b", [0, 1, 2, 3]), out, fn=adding(10))
    preprocess(store("b", [0, 1, 2, 3]), out, fn=adding(10), allow_changes=True)
    assert column(out) == [1, 2, 12, 13]


def test_fn_gets_at_least_64_rows_by_default(tmp_path):
    for rows, sizes in [(1000, {64, 1000 % 64}), (132_000, {1024, 64, 132_000 % 1088})]:
        source = write(tmp_path / f"{rows}.parquet", {"id": range(rows)})
        seen = []
        preprocess(source, fn=lambda batch, seen=seen: seen.append(len(batch["id"])))
        assert set(seen) == sizes


def test_sizes_beyond_the_input_make_one_task(tmp_path):
    preprocess(write_ids(tmp_path / "in", [4]), tmp_path / "out", fn=dict, batch_size=10**30, task_size=10**30)
    assert column(tmp_path / "out") == [0, 1, 2, 3]


def test_each_worker_keeps_its_device_also_after_a_death(tmp_path):
    def setup(device):
        (tmp_path / f"{device}-{os.getpid()}").touch()
        while len({file.name[:6] for file in tmp_path.glob("cuda*")}) < 2:
            time.sleep(0.01)
        return device

    def fn(batch, device):
        if device == "cuda:1":
            obey_markers(tmp_path, 1)
        # The job cannot end before the replacement has begun.
        while batch["id"][0] < 2 and device == "cuda:0" and len(list(tmp_path.glob("cuda*"))) < 3:
            time.sleep(0.01)
        return {"worker": [f"{device}-{os.getpid()}"]}

    (tmp_path / "kill-1").touch()
    options = {"fn": fn, "setup": setup, "task_size": 1, "processes": None, "devices": ["cuda:0", "cuda:1"]}
    assert preprocess(write_ids(tmp_path / "in", [8]), tmp_path / "out", **options).complete
    started = sorted(file.name for file in tmp_path.glob("cuda*"))
    assert [name[:6] for name in started] == ["cuda:0", "cuda:1", "cuda:1"]
    assert set(column(tmp_path / "out", "worker")) <= set(started)


def test_a_rerun_may_use_other_devices(tmp_path):
    source = write_ids(tmp_path / "in", [4])
    options = {"fn": lambda batch, device: batch, "setup": lambda device: device}
    assert preprocess(source, tmp_path / "out", devices=["cuda:0"], **options).tasks_run > 0
    assert preprocess(source, tmp_path / "out", devices=["cuda:1"], **options).tasks_run == 0


def test_devices_that_no_setup_takes_are_reported(tmp_path):
    with pytest.warns(rf.RowfeedWarning, match="no setup with a parameter 'device'"):
        preprocess(write_ids(tmp_path, [4]), fn=lambda batch, state: None, setup=list, devices=["cpu"])
