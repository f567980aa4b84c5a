"""What Arrow types mean to rowfeed."""

from typing import Any

import numpy as np
import pyarrow as pa

Dtype = np.dtype[Any]


def plain(kind: pa.DataType) -> pa.DataType:
    """The type of the values, where a column is dictionary-encoded."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def storage(kind: pa.DataType) -> pa.DataType:
    """The type that an extension type, such as UUID, is stored as."""
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def element(kind: pa.DataType) -> pa.DataType:
    """The type of the innermost values of lists, or else that of the column's own."""
    while is_list(kind):
        kind = kind.value_type
    return plain(kind)


def is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_text(kind: pa.DataType) -> bool:
    """Strings or bytes."""
    binary = kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)
    return binary or is_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == ["type", "size", "indices", "values"]


def number_dtype(kind: pa.DataType) -> Dtype | None:
    """The NumPy type that a batch gives these values, if they are numbers."""
    kind = plain(kind)
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    if pa.types.is_unsigned_integer(kind):
        return np.dtype(f"u{kind.bit_width // 8}")
    if pa.types.is_signed_integer(kind) or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind)):
        return np.dtype(f"i{kind.bit_width // 8}")
    return None


def stored_dtype(kind: pa.DataType) -> Dtype | None:
    """The type in a window. As in Parquet, no integer is narrower than four bytes."""
    dtype = number_dtype(kind)
    if dtype is not None and dtype.kind in "iu" and dtype.itemsize < 4:
        return np.dtype(f"{dtype.kind}4")
    return dtype


def decimals_as_floats(array: pa.Array) -> pa.Array:
    """Convert decimals to the nearest float64, through text: Arrow's own cast can be off in the last digit."""
    return array.cast(pa.string()).cast(pa.float64())
