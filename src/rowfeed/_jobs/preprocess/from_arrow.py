"""Turns rows of a table into the batch that a user's `fn` gets."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._parquet import types

BATCH_FORMATS = ("numpy", "arrow", "pandas")


def batch_maker(batch_format: str, dense: frozenset[str]) -> Callable[[pa.Table], Any]:
    """`dense` names the list columns whose type does not say that they have one length."""
    if batch_format == "arrow":
        return lambda table: table
    if batch_format == "pandas":
        return lambda table: table.to_pandas(use_threads=False, integer_object_nulls=True)
    return lambda table: {name: _values(table[name].combine_chunks(), name in dense) for name in table.column_names}


def _values(array: pa.Array, dense: bool) -> Any:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if (numbers := _dense(array)) is not None:
        return numbers
    if types.is_list(array.type) and (flat := _dense(array.flatten())) is not None:
        lengths = array.value_lengths().fill_null(0).to_numpy()
        if dense and not array.null_count and lengths.min() == lengths.max():
            return flat.reshape(len(array), lengths[0], *flat.shape[1:])
        rows = np.split(flat, np.cumsum(lengths)[:-1])
        return [row if valid else None for row, valid in zip(rows, array.is_valid().to_pylist(), strict=True)]
    return array.to_pylist()


def _dense(array: pa.Array) -> NDArray[Any] | None:
    """A new array of [rows, ...], if the values are numbers and their type gives them one shape."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType) and not kind.permutation:
        flat = _dense(array.storage)
        return None if flat is None else flat.reshape(len(array), *kind.shape)
    if pa.types.is_fixed_size_list(kind):
        flat = None if array.null_count else _dense(array.flatten())
        return None if flat is None else flat.reshape(len(array), kind.list_size, *flat.shape[1:])
    if pa.types.is_decimal(kind):
        array = types.decimals_as_floats(array)
    elif types.number_dtype(kind) is None or pa.types.is_time(kind) or pa.types.is_dictionary(kind):
        return None
    elif array.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        # Arithmetic keeps the mask, and a masked value is written as null again.
        filled = array.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False, writable=True)
        return np.ma.array(filled, mask=array.is_null().to_numpy(zero_copy_only=False))
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False, writable=True)
    return values
