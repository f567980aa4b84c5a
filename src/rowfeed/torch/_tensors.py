"""Reads a whole dataset into a matrix of features and a vector of targets."""

import math
import warnings
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from rowfeed._columns import shapes
from rowfeed._columns.choose import stack_members
from rowfeed._columns.resolve import Wishes, resolve
from rowfeed._columns.specs import Column, Spec, Stack
from rowfeed._errors import RowfeedWarning, warn
from rowfeed._loader.loader import Loader
from rowfeed._parquet import types
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.arguments import flag, whole_number
from rowfeed._runtime.cores import share_of_cores
from rowfeed._sources.dataset import ParquetDataset
from rowfeed._storage.listing import Paths
from rowfeed.torch import _cudf
from rowfeed.torch._batches import TensorBatchDataset

# float32 holds every integer below this, and only some from here on.
_EXACT_INTEGERS = 1 << 24
_MIB = 1 << 20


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
    keys: Mapping[str, Any] = resolve(dataset._table, specs, Wishes()).keys
    tensors = {name: _allocate((len(dataset), *key.shape), key.dtype, device) for name, key in keys.items()}
    if use_cuDF:
        outputs = [*tensors["features"].unbind(1), *[tensors["targets"] for _ in target]]
        _cudf.fill_tensors(dataset, [*features, *target], outputs, fill)
        large = {name: _large(tensor) for name, tensor in tensors.items()}
    else:
        large = _fill_tensors(dataset, specs, tensors)

    if dtype is None and not all_whole:
        _report_rounding(dataset, features, large["features"], "To keep them, give dtype=torch.float64.")
    if target and large["targets"].any():
        _report_rounding(dataset, target, large["targets"], "For targets of another type, use rowfeed.Loader.")
    return tensors["features"], tensors.get("targets")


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


def _batches(dataset: ParquetDataset, specs: Mapping[str, Spec], row_bytes: int) -> Generator[Any, None, None]:
    """All rows in order, with buffers that are small beside the result."""
    memory = min(max(len(dataset) * row_bytes // 12, 16 * _MIB), 512 * _MIB)
    batch_size = max(1, min(_MIB, memory // 64) // max(row_bytes, 1))
    with warnings.catch_warnings():
        # The Loader's advice is about arguments that the caller did not choose.
        warnings.simplefilter("ignore", RowfeedWarning)
        with Loader(dataset, batch_size, columns=specs, output="numpy", memory=memory, world_size=1) as loader:
            yield from loader


def _fill_tensors(dataset: ParquetDataset, specs: Mapping[str, Spec], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `_large` of each tensor, which is found while its rows are in the cache."""
    large = {name: np.zeros(tensor.shape[1:], bool) for name, tensor in tensors.items()}

    def store(batch: dict[str, Any], start: int) -> None:
        for name, values in batch.items():
            rows = tensors[name][start : start + len(values)]
            if rows.is_cuda:
                rows.copy_(torch.from_numpy(values))
            else:
                rows.numpy()[...] = values
            if values.dtype == np.float32 and not max(values.max(initial=0), -values.min(initial=0)) < _EXACT_INTEGERS:
                large[name][(np.abs(values) >= _EXACT_INTEGERS).any(axis=0)] = True

    row_bytes = sum(tensor.element_size() * math.prod(tensor.shape[1:]) for tensor in tensors.values())
    threads, pending, start = share_of_cores(), deque[Future[None]](), 0
    # Faulting in the result's pages is too much work for one thread.
    with ThreadPoolExecutor(threads, "rowfeed-store") as pool, closing(_batches(dataset, specs, row_bytes)) as batches:
        for batch in batches:
            pending.append(pool.submit(store, batch, start))
            start += len(batch["features"])
            if len(pending) > threads:
                pending.popleft().result()
        for future in pending:
            future.result()
    return large


def _large(tensor: Any) -> Any:
    """For each column, whether it has a value so large that float32 may have rounded an integer."""
    large = torch.zeros(tensor.shape[1:], dtype=torch.bool, device=tensor.device)
    for rows in tensor.split(1 << 16) if tensor.dtype == torch.float32 else ():
        large |= (rows.abs() >= _EXACT_INTEGERS).any(dim=0)
    return large.cpu().numpy()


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
    row_bytes = sum(dataset._table.extent(dataset._table.catalog.find(name)).bytes for name in names)
    with closing(_batches(dataset, specs, row_bytes // max(dataset._table.rows, 1))) as batches:
        for batch in batches:
            with np.errstate(all="ignore"):
                changed = {
                    name: values[(values.astype(np.float32).astype(values.dtype) != values) & ~np.isnan(values)]
                    for name, values in batch.items()
                }
            if examples := {name: values[0].item() for name, values in changed.items() if len(values)}:
                return examples
    return {}
