"""Turns users' items and columns into Arrow tables that keep their shapes and dtypes."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._arrays import edges_of
from rowfeed._errors import DataError
from rowfeed._parquet import types

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def as_row(item: Any) -> dict[str, Any]:
    """Split an item into columns. Arrays are copied, since a dataset may fill the same buffer for its next item."""
    value = _plain(item)
    if isinstance(item, Mapping | tuple) and not value:
        raise DataError(f"An empty {type(item).__name__} has no columns, so it cannot be a row.")
    if isinstance(value, dict):
        return value
    # torch's default collation also takes a list of arrays for a tuple.
    if isinstance(item, tuple) or (isinstance(value, list) and any(isinstance(each, np.ndarray) for each in value)):
        return {f"item_{place}": each for place, each in enumerate(value)}
    return {"item": value}


def rows_table(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        with _column(name):
            columns[name] = _from_values([row.get(name) for row in rows])
    return pa.table(columns)


def columns_table(result: Any) -> pa.Table:
    """Make a table of what `fn` returned: a dict of columns, a table, a list of rows, or None for no rows."""
    pandas = sys.modules.get("pandas")
    if result is None:
        return pa.table({})
    if pandas and isinstance(result, pandas.DataFrame):
        result = {name: result[name] for name in result.columns}
    elif hasattr(result, "__arrow_c_stream__") or isinstance(result, pa.RecordBatch):
        table = pa.table(result)
        result = dict(zip(table.column_names, table.columns, strict=True))
    elif isinstance(result, list) and all(isinstance(row, Mapping) for row in result):
        return rows_table([as_row(row) for row in result])
    if not isinstance(result, Mapping):
        raise DataError(f"fn must return columns, as a dict or a table, not a {type(result).__name__}.")
    columns = {}
    for name, values in result.items():
        with _column(name):
            columns[str(name)] = _from_column(values)
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise DataError(f"The columns that fn returns must have the same number of rows, but {lengths}.")
    return pa.table(columns)


@contextmanager
def _column(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"Column {name!r} cannot be stored: {str(error).rstrip('.')}. "
            "Give it numbers, text, bytes or arrays of one type, or lists or dicts of those."
        ) from None


def _plain(value: Any) -> Any:
    """Convert a value to Python's and NumPy's types."""
    if type(value) in _PLAIN or isinstance(value, np.generic | str | bytes):
        return value
    if isinstance(value, Mapping):
        return {str(name): each if type(each) in _PLAIN else _plain(each) for name, each in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, list | tuple):
        return list(value) if _PLAIN.issuperset(map(type, value)) else [_plain(each) for each in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = _numpy(value)
        return _plain(array.tolist()) if array.dtype.hasobject else array[()]
    return value


def _numpy(value: Any) -> NDArray[Any]:
    """Copy any framework's array. Parquet has no bfloat16, and float32 holds it exactly."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array: NDArray[Any] = np.asanyarray(value)
    kind: np.dtype[Any] = np.dtype(np.float32) if array.dtype.name == "bfloat16" else array.dtype.newbyteorder("=")
    return array.astype(kind, order="C", subok=np.ma.isMaskedArray(array))


def _from_column(values: Any) -> pa.Array | pa.ChunkedArray:
    pandas = sys.modules.get("pandas")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if pandas and isinstance(values, pandas.Series) and values.dtype != object:
        return pa.array(values)
    if isinstance(values, Mapping):
        return columns_table(values).to_struct_array()
    if hasattr(values, "__array__") and np.ndim(values):
        values = _numpy(values)
        if not values.dtype.hasobject:
            return _from_stacked(values)
    if not isinstance(values, list | tuple | range | np.ndarray):
        raise TypeError(f"it is a {type(values).__name__}, and not a list or array with a value for each row")
    return _from_values([_plain(value) for value in values])


def _from_values(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= _PLAIN:
        if bool in kinds and len(kinds) > 1:
            raise TypeError("it mixes bools with other values")
        return pa.array(values)
    present = [value for value in values if value is not None]
    if kinds == {dict}:
        table = rows_table(present)
        dense = table.to_struct_array().combine_chunks() if table.num_columns else pa.nulls(len(present))
    elif all(issubclass(kind, np.number | np.bool | int | float) for kind in kinds):
        dense = pa.array(np.array(present))
    elif any(issubclass(kind, np.ndarray) for kind in kinds):
        dense = _from_arrays([np.asanyarray(value) for value in present])
    elif kinds == {list}:
        dense = _lists(_from_values([each for value in present for each in value]), list(map(len, present)))
    else:
        return pa.array(values)
    if len(present) == len(values):
        return dense
    missing = np.array([value is None for value in values])
    return dense.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _from_arrays(arrays: list[NDArray[Any]]) -> pa.Array:
    shapes = np.array(sorted({array.shape for array in arrays}), object)
    if shapes.ndim != 2:
        raise ValueError(f"its arrays differ in their number of dimensions, as {shapes[0]} and {shapes[-1]} do")
    join = np.ma if any(map(np.ma.isMaskedArray, arrays)) else np
    if len(shapes) == 1:
        return _from_stacked(join.stack(arrays))
    values = pa.array(join.concatenate([array.ravel() for array in arrays]))
    shapes = np.array([array.shape for array in arrays], np.int64)
    for axis in reversed(range(shapes.shape[1])):
        values = _lists(values, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    return values


def _from_stacked(array: NDArray[Any]) -> pa.Array:
    """[rows, ...] as one value for each row."""
    values, shape = pa.array(array.ravel()), array.shape[1:]
    if len(shape) > 1 and math.prod(shape) and types.number_dtype(values.type) is not None:
        storage = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
        return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)
    for axis in reversed(range(1, array.ndim)):
        values = _lists(values, np.full(math.prod(array.shape[:axis]), array.shape[axis]))
    return values


def _lists(values: pa.Array, lengths: Any) -> pa.Array:
    """Lists of these lengths. Numbers in lists of one length get a type that says so, and so load as a matrix."""
    element = values.type
    while types.is_list(element):
        element = element.value_type
    if len(values) and np.min(lengths) == np.max(lengths) and types.number_dtype(element) is not None:
        return pa.FixedSizeListArray.from_arrays(values, int(lengths[0]))
    return pa.ListArray.from_arrays(pa.array(edges_of(lengths), pa.int32()), values)
