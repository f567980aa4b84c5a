"""Reads a whole dataset into a matrix of features and a vector of targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from rowfeed._columns import shapes
from rowfeed._columns.choose import stack_members
from rowfeed._columns.resolve import BatchOptions
from rowfeed._columns.specs import Column, Spec, Stack
from rowfeed._engine.recipe import Recipe
from rowfeed._loader.whole import read_whole
from rowfeed._mix import mixture_of
from rowfeed._parquet import types
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.arguments import flag, whole_number
from rowfeed._storage.listing import Paths
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed._tables.memory.frames import Tables
from rowfeed.torch import _cudf
from rowfeed.torch._batches import TensorBatchDataset
from rowfeed.torch._rounding import large_columns, may_have_large_integers, report_rounding

_LEAST_MEMORY = 12 << 20


def parquet_to_tensor(
    root_path: ParquetDataset | Paths | Tables,
    target_name: str | None = "delinquency_12",
    num_files: int | None = None,
    file_offset: int = 0,
    use_cuDF: bool = False,
    use_GPU_RAM: bool = False,
    *,
    dtype: Any = None,
    fill: Any = None,
) -> tuple[Any, Any]:
    """Read a row-major matrix of all columns but the target, and the float32 targets.

    Args:
        root_path: A folder, file or glob pattern. Its files are sorted by name.
        target_name: The column of targets. With None, all columns are features and the targets are None.
        num_files: The most files to read. The default is all.
        file_offset: How many files to pass over first.
        use_cuDF: Decode on the GPU.
        use_GPU_RAM: Put the tensors on the current CUDA device.
        dtype: The features' type. The default is int64 if all are integers, else float32. If that
            rounds an integer, it is a `DataError`, and if it rounds a float64, a warning.
        fill: The value for nulls. Without it, a null is NaN, or in integer features a `DataError`.
    """
    start = whole_number("file_offset", file_offset, minimum=0)
    stop = None if num_files is None else start + whole_number("num_files", num_files, minimum=1)
    if isinstance(root_path, ParquetDataset) and (start, stop) != (0, None):
        raise ValueError("A ParquetDataset is read whole. Give num_files=None and no file_offset, or give a path.")
    if not isinstance(target_name, str | None):
        raise TypeError(f"target_name must be the name of a column, or None, not {target_name!r}.")
    if flag("use_cuDF", use_cuDF):
        _cudf.library()
    if (flag("use_GPU_RAM", use_GPU_RAM) or use_cuDF) and not torch.cuda.is_available():
        argument = "use_cuDF" if use_cuDF else "use_GPU_RAM"
        raise RuntimeError(f"{argument}=True needs a CUDA GPU, but torch {torch.__version__} finds none.")

    dataset = ParquetDataset._of(root_path, files=slice(start, stop))
    target = {} if target_name is None else {target_name: _number_type(dataset, target_name)}
    catalog = selection_of(dataset).table.catalog
    names = [member.name for member in stack_members(catalog, Stack("*", exclude=list(target)))]  # type: ignore[union-attr]
    features = {name: _number_type(dataset, name) for name in names}
    all_whole = all(kind.kind != "f" for kind in features.values())
    default = "int64" if all_whole else "float32"
    chosen = default if dtype is None else dtype
    may_round = dtype is None and not all_whole
    specs: dict[str, Spec] = {"features": Stack(list(map(Column, names)), dtype=chosen, fill=fill)}
    if target_name is not None:
        specs["targets"] = Column(target_name, dtype="float32", fill=fill)

    device = torch.device("cuda", torch.cuda.current_device()) if use_GPU_RAM else None
    recipe = Recipe(mixture_of(dataset), specs, BatchOptions())
    keys: Mapping[str, Any] = recipe.keys
    tensors = [_allocate((len(dataset), *key.shape), key.dtype, device) for key in keys.values()]
    if use_cuDF:
        _cudf.fill_tensors(dataset, [*features, *target], [*tensors[0].unbind(1), *tensors[1:]], fill)
        large = [np.any([large_columns(part.cpu().numpy()) for part in t.split(1 << 18)], axis=0) for t in tensors]
    else:
        large = _fill(recipe, tensors, check_features=may_round and may_have_large_integers(dataset, features))

    if may_round:
        report_rounding(dataset, features, large[0], "To keep it, give dtype=torch.float64.", is_accepted=False)
    if target and large[1].any():
        advice = "For targets of another type, use rowfeed.Loader."
        report_rounding(dataset, target, large[1], advice, is_accepted=dtype is not None)
    return tensors[0], tensors[1] if target else None


def batch_dataset_from_parquet(
    root_path: ParquetDataset | Paths | Tables,
    num_files: int | None = 1,
    file_offset: int = 0,
    use_cuDF: bool = False,
    use_GPU_RAM: bool = False,
    batch_size: int = 1,
    *,
    target_name: str | None = "delinquency_12",
    dtype: Any = None,
    fill: Any = None,
) -> TensorBatchDataset:
    """Return the tensors of `parquet_to_tensor`, as batches of `[features, targets]`."""
    whole_number("batch_size", batch_size, minimum=1)
    tensors = parquet_to_tensor(
        root_path, target_name, num_files, file_offset, use_cuDF, use_GPU_RAM, dtype=dtype, fill=fill
    )
    return TensorBatchDataset([tensor for tensor in tensors if tensor is not None], batch_size)


def load_tensors_from_parquet(
    path: ParquetDataset | Paths | Tables,
    target_name: str | None = "delinquency_12",
    *,
    dtype: Any = None,
    fill: Any = None,
) -> tuple[Any, Any]:
    """Read a file's features and targets as `parquet_to_tensor` does. A target that the file lacks gives None."""
    dataset = ParquetDataset._of(path)
    return parquet_to_tensor(dataset, _if_present(dataset, target_name), dtype=dtype, fill=fill)


def load_tensors_from_parquet_via_cudf(
    path: ParquetDataset | Paths | Tables,
    target_name: str | None = "delinquency_12",
    *,
    dtype: Any = None,
    fill: Any = None,
) -> tuple[Any, Any]:
    """Read the tensors of `load_tensors_from_parquet` with cuDF, and leave them on the current CUDA device."""
    dataset = ParquetDataset._of(path)
    target_name = _if_present(dataset, target_name)
    return parquet_to_tensor(dataset, target_name, use_cuDF=True, use_GPU_RAM=True, dtype=dtype, fill=fill)


def _if_present(dataset: ParquetDataset, name: str | None) -> str | None:
    try:
        if isinstance(name, str):
            selection_of(dataset).table.catalog.find(name)
    except ValueError:
        return None
    return name


def _number_type(dataset: ParquetDataset, name: str) -> Dtype:
    kind = selection_of(dataset).table.catalog.find(name).type
    element = shapes.structure(kind).element
    dtype = np.dtype(np.float32) if pa.types.is_null(element) else types.number_dtype(element)
    if dtype is None:
        raise ValueError(
            f"Column {name!r} holds {kind}, which a tensor cannot. To choose or encode columns, use rowfeed.Loader."
        )
    return dtype


def _allocate(shape: tuple[int, ...], dtype: Dtype, device: Any) -> Any:
    if device is None:
        # NumPy asks for huge pages, which are faulted in several times as fast.
        return torch.from_numpy(np.empty(shape, dtype))
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)


def _fill(recipe: Recipe, tensors: Sequence[Any], check_features: bool) -> list[Any]:
    """Returns `large_columns` of each tensor."""
    large = [np.zeros(tensor.shape[1:], bool) for tensor in tensors]
    on_gpu = tensors[0].is_cuda

    def visit(start: int, arrays: Sequence[Any]) -> None:
        for tensor, array, its_large in zip(tensors, arrays, large, strict=True):
            if on_gpu:
                tensor[start : start + len(array)].copy_(torch.from_numpy(array))
            if check_features or tensor is not tensors[0]:
                its_large[large_columns(array)] = True

    memory = max(sum(tensor.nbytes for tensor in tensors) // 6, _LEAST_MEMORY)
    read_whole(recipe, memory, visit, into=[] if on_gpu else [tensor.numpy() for tensor in tensors])
    return large
