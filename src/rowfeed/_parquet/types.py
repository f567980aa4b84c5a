"""What Arrow types mean to rowfeed."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

Dtype = np.dtype[Any]


def plain(kind: pa.DataType) -> pa.DataType:
    """Return the type of the values, where a column is dictionary-encoded."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def storage(kind: pa.DataType) -> pa.DataType:
    """Return the type that an extension type, such as a tensor, is stored as."""
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def element(kind: pa.DataType) -> pa.DataType:
    """Return the type of the innermost values of lists, or else that of the column's own values."""
    while is_list(kind):
        kind = kind.value_type
    return plain(kind)


def plain_form(kind: pa.DataType) -> pa.DataType:
    """Return the type without views and extension types, at any depth. Tensors stay, since their shape is data."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return plain_form(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, plain_form(kind.value_type), kind.ordered)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.string() if pa.types.is_string_view(kind) else pa.binary()
    return with_fields(kind, lambda field: field.with_type(plain_form(field.type)))


def with_fields(kind: pa.DataType, change: Callable[[pa.Field], pa.Field]) -> pa.DataType:
    """Return a struct, map or list type with its fields changed, in order. A list view becomes a list."""
    if pa.types.is_struct(kind):
        return pa.struct([change(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(change(kind.key_field), change(kind.item_field), kind.keys_sorted)
    if isinstance(kind, pa.LargeListType | pa.LargeListViewType):
        return pa.large_list(change(kind.value_field))
    if isinstance(kind, pa.ListType | pa.ListViewType | pa.FixedSizeListType):
        return pa.list_(change(kind.value_field), getattr(kind, "list_size", -1))
    return kind


def types_in(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield the type, and all that are nested in it."""
    yield kind
    for place in range(kind.num_fields):
        yield from types_in(kind.field(place).type)


def leaf_types(kind: pa.DataType) -> list[pa.DataType]:
    """Return the types of the Parquet columns that store a type, in their order."""
    kind = storage(kind)
    if not pa.types.is_nested(kind):
        return [kind]
    return [leaf for place in range(kind.num_fields) for leaf in leaf_types(kind.field(place).type)]


def leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the values of each of `leaf_types`. The array must not be a slice."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if not pa.types.is_nested(array.type):
        yield array
        return
    for inner in array.flatten() if pa.types.is_struct(array.type) else [array.values]:
        yield from leaf_arrays(inner)


def is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_text(kind: pa.DataType) -> bool:
    """Return whether the values are strings or bytes."""
    binary = kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)
    return binary or is_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == ["type", "size", "indices", "values"]


def number_dtype(kind: pa.DataType) -> Dtype | None:
    """Return the NumPy type that a batch gives these values, if they are numbers."""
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
    """Return the type in a window. As in Parquet, no integer is narrower than four bytes."""
    dtype = number_dtype(kind)
    if dtype is not None and dtype.kind in "iu" and dtype.itemsize < 4:
        return np.dtype(f"{dtype.kind}4")
    return dtype


def decimals_as_floats(array: pa.Array) -> pa.Array:
    """Convert decimals to the nearest float64, through text: Arrow's own cast can be off in the last digit."""
    return array.cast(pa.string()).cast(pa.float64())
