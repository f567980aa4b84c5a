"""Reads a whole dataset into a matrix of features and a vector of targets."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from rowfeed._columns import shapes
from rowfeed._columns.choose import stack_members
from rowfeed._columns.parquet_rows import ParquetRows
from rowfeed._columns.resolve import Wishes
from rowfeed._columns.rows import Rows
from rowfeed._columns.specs import Column, Spec, Stack
from rowfeed._errors import RowfeedWarning, warn
from rowfeed._loader.loader import Loader
from rowfeed._loader.whole import read_whole
from rowfeed._parquet import types
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.arguments import flag, whole_number
from rowfeed._sources.dataset import ParquetDataset
from rowfeed._storage.listing import Paths
from rowfeed.torch import _cudf
from rowfeed.torch._batches import TensorBatchDataset

# float32 holds every integer below this, and only some from here on.
_EXACT_INTEGERS = 1 << 24
_LEAST_MEMORY = 12 << 20
_CHECKED_ROWS = 2048


def parquet_to_tensor(
    root_path: ParquetDataset | Paths,
    target_name: str | None = "delinquency_12",
    num_files: int | None = None,
    file_offset: int = 0,
    use_cuDF: bool = False,
    use_GPU_RAM: bool = False,
    *,
    dtype: Any = None,
    fill: Any = None,
) -> tuple[Any, Any]:
    """A row-major matrix of all columns but the target, and the float32 targets.

    Args:
        root_path: A folder, file or glob pattern. Its files are sorted by name.
        target_name: The column of targets. With None, all columns are features and the targets are None.
        num_files: The most files to read. The default is all.
        file_offset: How many files to pass over first.
        use_cuDF: Decode on the GPU.
        use_GPU_RAM: Put the tensors on the current CUDA device.
        dtype: The features' type. The default is int64 if all are integers, else float32, with a
            warning if that rounds any value.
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
    names = [member.name for member in stack_members(dataset._table.catalog, Stack("*", exclude=list(target)))]  # type: ignore[union-attr]
    features = {name: _number_type(dataset, name) for name in names}
    all_whole = all(kind.kind != "f" for kind in features.values())
    chosen = dtype if dtype is not None else "int64" if all_whole else "float32"
    specs: dict[str, Spec] = {"features": Stack(list(map(Column, names)), dtype=chosen, fill=fill)}
    if target_name is not None:
        specs["targets"] = Column(target_name, dtype="float32", fill=fill)

    device = torch.device("cuda", torch.cuda.current_device()) if use_GPU_RAM else None
    rows = ParquetRows(dataset, specs, Wishes())
    keys: Mapping[str, Any] = rows.keys
    tensors = [_allocate((len(dataset), *key.shape), key.dtype, device) for key in keys.values()]
    if use_cuDF:
        _cudf.fill_tensors(dataset, [*features, *target], [*tensors[0].unbind(1), *tensors[1:]], fill)
        large = [np.any([_large(part.cpu().numpy()) for part in each.split(1 << 18)], axis=0) for each in tensors]
    else:
        large = _fill(rows, tensors)

    if dtype is None and not all_whole:
        _report_rounding(dataset, features, large[0], "To keep it, give dtype=torch.float64.")
    if target and large[1].any():
        _report_rounding(dataset, target, large[1], "For targets of another type, use rowfeed.Loader.")
    return tensors[0], tensors[1] if target else None


def batch_dataset_from_parquet(
    root_path: ParquetDataset | Paths,
    num_files: int | None = 1,
    file_offset: int = 0,
    use_cuDF: bool = False,
    use_GPU_RAM: bool = False,
    batch_size: int = 1,
    *,
    target_name: str | None = "delinquency_12",
) -> TensorBatchDataset:
    """The tensors of `parquet_to_tensor`, as batches of `[features, targets]`."""
    whole_number("batch_size", batch_size, minimum=1)
    tensors = parquet_to_tensor(root_path, target_name, num_files, file_offset, use_cuDF, use_GPU_RAM)
    return TensorBatchDataset([tensor for tensor in tensors if tensor is not None], batch_size)


def _number_type(dataset: ParquetDataset, name: str) -> Dtype:
    kind = dataset._table.catalog.find(name).type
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


def _fill(rows: Rows, tensors: Sequence[Any]) -> list[Any]:
    """Returns `_large` of each tensor."""
    large = [np.zeros(tensor.shape[1:], bool) for tensor in tensors]
    on_gpu = tensors[0].is_cuda

    def visit(start: int, arrays: list[Any]) -> None:
        for tensor, array, its_large in zip(tensors, arrays, large, strict=True):
            if on_gpu:
                tensor[start : start + len(array)].copy_(torch.from_numpy(array))
            its_large[_large(array)] = True

    memory = max(sum(tensor.nbytes for tensor in tensors) // 9, _LEAST_MEMORY)
    read_whole(rows, memory, visit, into=[] if on_gpu else [tensor.numpy() for tensor in tensors])
    return large


def _large(array: Any) -> Any:
    """For each column, whether it has a value so large that float32 may have rounded an integer."""
    large = np.zeros(array.shape[1:], bool)
    if array.dtype == np.float32 and array.size:
        # Pieces that stay in the cache, and the slow look at columns only where it is needed.
        for piece in np.array_split(array, min(len(array), 1 + (array.nbytes >> 20))):
            if (
                np.fmax.reduce(piece, axis=None) >= _EXACT_INTEGERS
                or np.fmin.reduce(piece, axis=None) <= -_EXACT_INTEGERS
            ):
                large |= (np.abs(piece) >= _EXACT_INTEGERS).any(axis=0)
    return large


def _report_rounding(dataset: ParquetDataset, columns: Mapping[str, Dtype], large: Any, advice: str) -> None:
    # Where lists widen the matrix, any column may be the large one.
    suspects = large.reshape(-1) if large.size == len(columns) else [large.any()] * len(columns)
    integers = [name for name, suspect in zip(columns, suspects, strict=True) if suspect and columns[name].kind != "f"]
    doubles = [name for name, kind in columns.items() if kind == np.float64]
    if rounded := _first_rounded(dataset, integers) | _first_rounded(dataset, doubles):
        name, value = next(iter(rounded.items()))
        others = "".join(f", {other!r}" for other in list(rounded)[1:8]) + ", ..." * (len(rounded) > 8)
        with np.errstate(over="ignore"):
            example = f"{value} in {name!r} became {np.float32(value).item()}"
        warn(f"float32 loses precision in column(s) {name!r}{others}: for example, {example}. {advice}")


def _first_rounded(dataset: ParquetDataset, names: Sequence[str]) -> dict[str, Any]:
    """Read these columns again, up to a batch that float32 changes. Returns a changed value of each there."""
    if not names:
        return {}
    specs = {name: Column(name, fill=0) for name in names}
    loader = Loader(
        dataset, _CHECKED_ROWS, columns=specs, output="numpy", memory=_LEAST_MEMORY, world_size=1, threads=0
    )
    with warnings.catch_warnings(), loader, np.errstate(all="ignore"):
        # The Loader's advice is about arguments that the caller did not choose.
        warnings.simplefilter("ignore", RowfeedWarning)
        for batch in loader:
            changed = {
                name: values[(values.astype(np.float32).astype(values.dtype) != values) & ~np.isnan(values)]
                for name, values in batch.items()
            }
            if examples := {name: values[0].item() for name, values in changed.items() if len(values)}:
                return examples
    return {}
