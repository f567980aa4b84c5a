import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import write, write_ids

import rowfeed as rf
from rowfeed.torch import (
    BatchDataLoader,
    TensorBatchDataset,
    _cudf,
    batch_dataset_from_parquet,
    load_tensors_from_parquet,
    load_tensors_from_parquet_via_cudf,
    parquet_to_tensor,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA GPU")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def loans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loans")
    for number in (10, 2, 1):
        rows = np.arange(4) + 100 * number
        write(folder / f"part-{number}.parquet", {"a": rows, "delinquency_12": rows % 2 == 1, "b": rows + 2**60})
    (folder / "README.md").touch()
    return folder


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    columns = {"y": [1, None, 0], "n": pa.array([None, -2, 3], pa.int8()), "x": [0.5, 2.0, None], "on": [True] * 3}
    write(folder / "day=1" / "a.parquet", columns | {"late": pa.array([1, 2, 3], pa.uint32())}, row_group_size=2)
    write(folder / "day=2" / "a.parquet", dict(reversed(columns.items())))
    return folder


def test_integer_features_are_exact_and_row_major(loans):
    features, targets = parquet_to_tensor(loans)
    rows = torch.tensor([100 * number + row for number in (1, 2, 10) for row in range(4)])
    assert_same(features, torch.stack([rows, rows + 2**60], dim=1))
    assert_same(targets, (rows % 2).float())
    assert features.is_contiguous()


def test_a_choice_of_files(loans):
    assert parquet_to_tensor(loans, num_files=1, file_offset=1)[0][:, 0].tolist() == [200, 201, 202, 203]
    assert len(parquet_to_tensor(loans, num_files=9, file_offset=1)[0]) == 8
    with pytest.raises(ValueError, match="3"):
        parquet_to_tensor(loans, file_offset=3)


def test_the_target_may_be_none_but_not_missing(loans):
    features, targets = parquet_to_tensor(loans, None)
    assert (features.shape, targets) == ((12, 3), None)
    with pytest.raises(ValueError, match="no column 'delinquency'"):
        parquet_to_tensor(loans, "delinquency")


def test_one_file_may_lack_its_target(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [1, None], "y": [0, 1]})
    options, features = {"dtype": torch.float64, "fill": -1}, torch.tensor([[1.0, 0], [-1, 1]]).double()
    assert_same(load_tensors_from_parquet(path, **options), (features, None))
    expected = [features[:, :1], features[:, 1].float()]
    assert_same(list(load_tensors_from_parquet(path, "y", **options)), expected)
    assert_same(batch_dataset_from_parquet(path, batch_size=2, target_name="y", **options)[0], expected)


def test_many_batches_land_in_their_rows_on_any_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    matrix = np.random.default_rng(0).random((90_001, 6), np.float32)
    pairs = pa.FixedSizeListArray.from_arrays(matrix[:, 1:3].flatten(), 2)
    columns = {"a": matrix[:, 0], "pair": pairs, "b": matrix[:, 3], "c": matrix[:, 4], "y": matrix[:, 5]}
    features, targets = parquet_to_tensor(write(tmp_path / "a.parquet", columns, row_group_size=25_000), "y")
    assert_same(torch.column_stack([features, targets]), torch.from_numpy(matrix))


@pytest.mark.parametrize(
    "sizes", [[[3] * 200, [], [0, 5]], [[400_001]], [[7, 150_000], [1]]], ids=["tiny", "giant", "uneven"]
)
def test_any_layout_of_row_groups(tmp_path, sizes):
    features, _ = parquet_to_tensor(write_ids(tmp_path, *sizes), None)
    assert_same(features[:, 0], torch.arange(sum(map(sum, sizes))))


def test_float16_features_beside_float32_targets(tmp_path):
    path = write(tmp_path / "half.parquet", {"x": [0.5, 1.5], "y": [3, 4]})
    assert_same(
        parquet_to_tensor(path, "y", dtype="float16"), (torch.tensor([[0.5], [1.5]]).half(), torch.tensor([3.0, 4]))
    )


def test_no_rows_and_a_saved_index(tmp_path):
    pd.DataFrame({"a": [1.5], "y": [1]}, index=["k"]).iloc[:0].to_parquet(tmp_path / "a.parquet")
    assert [tensor.shape for tensor in parquet_to_tensor(tmp_path, "y")] == [(0, 1), (0,)]


@pytest.mark.parametrize("values", [[0, 2**24 + 1], [None, -(2**63) + 1], [0.5, 0.1], [0.5, 1e300]])
def test_rounding_is_reported_unless_asked_for(tmp_path, values):
    path = write(tmp_path / "a.parquet", {"exact": [2**30, 1], "x": [0.5, None], "lossy": values})
    check, kind = (pytest.raises, rf.DataError) if isinstance(values[1], int) else (pytest.warns, rf.RowfeedWarning)
    with check(kind, match=r"column\(s\) 'lossy':"):
        parquet_to_tensor(path, None)
    assert parquet_to_tensor(path, None, dtype=torch.float32)[0].dtype == torch.float32
    assert parquet_to_tensor(path, None, dtype=torch.float64)[0][1, 2].item() == float(values[1])


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("odd", [2**24 + 1, -(2**24) - 1, np.uint32(2**32 - 1)])
def test_rounding_is_reported_from_the_last_of_large_row_groups(tmp_path, odd, statistics):
    values = np.ones(60_000, type(odd))
    write(tmp_path / "a.parquet", {"x": values / np.float32(2), "n": values}, row_group_size=30_000)
    assert parquet_to_tensor(tmp_path, None)[0].sum() == 90_000
    floats, values[-1] = values / np.float32(2), odd
    write(tmp_path / "b.parquet", {"x": floats, "n": values}, row_group_size=30_000, write_statistics=statistics)
    with pytest.raises(rf.DataError, match=f"{odd} in 'n'"):
        parquet_to_tensor(tmp_path, None)


def test_rounded_targets_are_reported(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [1], "y": [2**24 + 1]})
    with pytest.raises(rf.DataError, match="16777217 in 'y'.*dtype=torch.float32"):
        parquet_to_tensor(path, "y")
    with pytest.warns(rf.RowfeedWarning, match="16777217 in 'y'"):
        assert parquet_to_tensor(path, "y", dtype=torch.float32)[1].item() == 2**24


def test_nothing_is_truncated_or_made_up(tmp_path):
    with pytest.raises(rf.DataError, match=r"change the value 0\.5"):
        parquet_to_tensor(write(tmp_path / "a.parquet", {"x": [0.5]}), None, dtype=torch.int64)
    with pytest.raises(ValueError, match="'name' holds string"):
        parquet_to_tensor(write(tmp_path / "b.parquet", {"name": ["a"]}), None)
    path = write(tmp_path / "c.parquet", {"n": [1, None]})
    with pytest.raises(rf.DataError, match="fill="):
        parquet_to_tensor(path, None)
    assert parquet_to_tensor(path, None, fill=-1)[0].tolist() == [[1], [-1]]


@needs_no_gpu
def test_missing_hardware_and_libraries_are_named(loans, monkeypatch):
    with pytest.raises(RuntimeError, match="use_GPU_RAM=True needs a CUDA GPU"):
        parquet_to_tensor(loans, use_GPU_RAM=True)
    monkeypatch.setitem(sys.modules, "pylibcudf", None)
    with pytest.raises(ImportError, match="needs cuDF"):
        batch_dataset_from_parquet(loans, use_cuDF=True)
    with pytest.raises(ImportError, match="needs cuDF"):
        load_tensors_from_parquet_via_cudf(loans / "part-1.parquet")
    with pytest.warns(rf.RowfeedWarning, match="pin_memory"):
        BatchDataLoader(TensorBatchDataset([torch.ones(2)]), pin_memory=True)


def read_with_pyarrow(path, group, names):
    """Columns as the GPU's reader hands them over, with rubbish where a value is null."""
    for column in pq.ParquetFile(path).read_row_group(group, names).select(names).columns:
        valid = torch.tensor(column.is_valid().to_pylist(), dtype=torch.uint8) if column.null_count else None
        yield torch.tensor((column.fill_null(99) if column.null_count else column).to_numpy()), valid


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float32, -1), (torch.float64, 0.1)])
def test_the_rules_applied_after_gpu_decoding_are_those_of_the_cpu(awkward, dtype, fill):
    expected, _ = parquet_to_tensor(awkward, None, dtype=dtype, fill=fill)
    dataset, actual = rf.ParquetDataset(awkward), torch.empty_like(expected)
    _cudf.fill_tensors(dataset, dataset.schema.names, actual.unbind(1), fill, read_with_pyarrow)
    assert_same(actual, expected)


@pytest.mark.parametrize("values", [[0.5], [float("nan")], [1, None], pa.array([2**63], pa.uint64())])
def test_gpu_decoding_truncates_nothing(tmp_path, values):
    dataset = rf.ParquetDataset(write(tmp_path / "a.parquet", {"x": values}))
    with pytest.raises(rf.DataError, match=r"a\.parquet, row group 0, column 'x'"):
        _cudf.fill_tensors(dataset, ["x"], [torch.empty(len(values), dtype=torch.int64)], None, read_with_pyarrow)


@needs_gpu
@pytest.mark.parametrize(("use_cuDF", "use_GPU_RAM"), [(False, True), (True, False), (True, True)])
def test_the_gpu_gives_the_values_of_the_cpu(loans, awkward, use_cuDF, use_GPU_RAM):
    if use_cuDF:
        pytest.importorskip("pylibcudf")
    for folder, options in ((loans, {}), (awkward, {"target_name": "y", "fill": -1})):
        tensors = parquet_to_tensor(folder, use_cuDF=use_cuDF, use_GPU_RAM=use_GPU_RAM, **options)
        assert {tensor.is_cuda for tensor in tensors} == {use_GPU_RAM}
        assert_same(tuple(tensor.cpu() for tensor in tensors), parquet_to_tensor(folder, **options))


@needs_gpu
def test_batches_on_the_gpu_and_in_pinned_memory():
    dataset = TensorBatchDataset([torch.arange(9, device="cuda"), torch.arange(9)], 4, pin_memory=True)
    for on_gpu, on_cpu in BatchDataLoader(dataset, shuffle=True, pin_memory=True):
        assert (on_gpu.is_cuda, on_cpu.is_pinned(), on_gpu.tolist()) == (True, True, on_cpu.tolist())


def test_a_batch_dataset_from_parquet(loans):
    dataset = batch_dataset_from_parquet(loans, batch_size=3)
    assert [[tuple(tensor.shape) for tensor in batch] for batch in dataset] == [[(3, 2), (3,)], [(1, 2), (1,)]]
    assert len(batch_dataset_from_parquet(loans, target_name=None)[0]) == 1


def test_a_dataset_is_a_sequence_of_slices():
    rows = torch.arange(10)
    dataset = TensorBatchDataset([rows, -rows], batch_size=4)
    assert len(dataset) == 3
    assert_same(dataset[-1], [rows[8:], -rows[8:]])
    assert dataset[1][0].data_ptr() == rows[4:].data_ptr()
    for index in (3, -4):
        with pytest.raises(IndexError):
            dataset[index]
    assert list(BatchDataLoader(TensorBatchDataset([rows[:0]]), shuffle=True)) == []
    with pytest.raises(ValueError, match="same number of rows"):
        TensorBatchDataset([rows, rows[1:]])


def test_shuffles_keep_rows_together_and_leave_the_tensors_alone():
    rows = torch.arange(100)
    dataset = TensorBatchDataset([rows, -rows[:, None]], batch_size=8)

    def order(batches):
        first, second = map(torch.cat, zip(*batches, strict=True))
        assert_same(first, -second[:, 0])
        return first.tolist()

    loader = BatchDataLoader(dataset, shuffle=True)
    torch.manual_seed(0)
    epochs = [order(loader), order(loader), *map(order, zip(*zip(loader, loader, strict=True), strict=True))]
    assert order(dataset) == list(range(100))
    torch.manual_seed(0)
    dataset.shuffle()
    assert order(dataset) == epochs[0] != epochs[1]
    assert all(sorted(epoch) == rows.tolist() == list(range(100)) for epoch in epochs)
    dropping = BatchDataLoader(dataset, shuffle=True, drop_last=True)
    assert (len(loader), len(dropping), len(set(order(dropping)))) == (13, 12, 96)
