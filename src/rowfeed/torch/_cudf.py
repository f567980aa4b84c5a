"""Decodes on the GPU with pylibcudf, which cuDF is built on and installs.

A table's own `to_dlpack` is column-major, of one type, and refuses nulls. So each column crosses by
itself, as values and a mask, and torch applies the rules of the CPU path.
"""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import torch

from rowfeed._errors import DataError
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.dataset import ParquetDataset, selection_of

# From a file, a row group and column names, to each column's values and, if it has nulls, where it has none.
Reader = Callable[[str, int, Sequence[str]], Iterable[tuple[Any, Any]]]


def library() -> Any:
    try:
        return importlib.import_module("pylibcudf")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"use_cuDF=True needs cuDF's pylibcudf and a CUDA GPU, but {error.name} is not installed: "
            "pip install pylibcudf-cu12, or the build for your CUDA version."
        ) from None


def read_on_gpu(path: str, group: int, names: Sequence[str]) -> Iterator[tuple[Any, Any]]:
    cudf = library()

    def tensor(column: Any) -> Any:
        return torch.from_dlpack(cudf.interop.to_dlpack(cudf.Table([column]))).reshape(-1)

    parquet = cudf.io.parquet
    builder = parquet.ParquetReaderOptions.builder(cudf.io.SourceInfo([path]))
    options = builder.use_pandas_metadata(False).ignore_missing_columns(False).column_names(list(names)).build()
    options.set_row_groups([[group]])
    table = parquet.read_parquet(options)
    columns = dict(zip(table.column_names(include_children=False), table.columns, strict=True))
    for column in map(columns.__getitem__, names):
        values = tensor(column.with_mask(None, 0))
        valid = tensor(cudf.unary.is_valid(column)) if column.null_count() else None
        yield values, valid
        # cuDF frees this memory without regard to torch's stream.
        torch.cuda.current_stream().synchronize()


def fill_tensors(
    dataset: ParquetDataset, names: Sequence[str], outputs: Sequence[Any], fill: Any, read: Reader = read_on_gpu
) -> None:
    """Write each named column to its output, a vector or a column of a matrix, a row group at a time."""
    table = selection_of(dataset).table
    index, columns = table.index, list(map(table.catalog.find, names))
    _check_supported(dataset, columns)
    for group, (start, count) in enumerate(zip(index.first_row.tolist(), index.rows.tolist(), strict=True)):
        if not count:
            continue
        nodes = index.schemas[index.schema[group]].nodes
        stored = [column.name for column in columns if column.path in nodes]
        decoded = iter(read(index.file_of(group).path, int(index.number_in_file[group]), stored))
        for column, output in zip(columns, outputs, strict=True):
            if column.path in nodes:
                values, valid = next(decoded)
            else:
                value = None if column.by_file is None else column.by_file[index.file[group]].as_py()
                values, valid = torch.full((count,), value or 0), torch.full((count,), value is not None)
            try:
                output[start : start + count] = _converted(values, valid, output.dtype, fill)
            except DataError as error:
                raise index.error(group, column.name, str(error)) from None
        next(decoded, None)


def _converted(values: Any, valid: Any, dtype: Any, fill: Any) -> Any:
    result = values.to(dtype)
    null = torch.zeros_like(values, dtype=torch.bool) if valid is None else ~valid.bool()
    if not dtype.is_floating_point:
        # A cast there and back does not show a change of sign.
        changed = (result.to(values.dtype) != values) | ((result.double() < 0) != (values.double() < 0))
        if (changed & ~null).any():
            raise DataError(f"the cast to {dtype} would change a value. Choose a wider dtype.")
        if fill is None and null.any():
            raise DataError(f"it holds a null, which {dtype} cannot. Give fill=.")
    if valid is None or not null.any():
        return result
    return torch.where(null, torch.tensor(math.nan if fill is None else fill, dtype=dtype, device=null.device), result)


def _check_supported(dataset: ParquetDataset, columns: Sequence[SourceColumn]) -> None:
    table = selection_of(dataset).table
    if len(dataset) != table.rows or not table.index.is_local or table.index.in_memory:
        raise ValueError("use_cuDF=True reads only whole local files. Leave it out to decode on the CPU.")
    for column in columns:
        kind = column.type
        is_plain = pa.types.is_integer(kind) or kind in (pa.bool_(), pa.float32(), pa.float64())
        if not is_plain or len(column.path) > 1:
            raise ValueError(
                f"use_cuDF=True reads only plain integer, float and bool columns, but {column.name!r} is not one. "
                "Leave it out to decode on the CPU."
            )
