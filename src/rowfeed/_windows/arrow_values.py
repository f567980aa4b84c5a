"""Turns Arrow arrays into the plain numbers and spans that a window holds."""

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._kernels.tables import NULL_LENGTH, Array
from rowfeed._parquet import types
from rowfeed._parquet.direct import UNEXPECTED_NULL
from rowfeed._windows.fields import Field


def present(array: pa.Array) -> Array:
    """[rows] of bool."""
    if not array.null_count:
        return np.ones(len(array), bool)
    result: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return result


def numbers(array: pa.Array, field: Field) -> tuple[Array, Array]:
    """The values in the field's type, with its stand-in for nulls, and which are present."""
    assert field.dtype is not None
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_decimal(array.type):
        # Through text, since Arrow's own cast can be off in the last digit.
        array = array.cast(pa.string()).cast(pa.float64())
    marks = present(array)
    if pa.types.is_null(array.type) or not len(array):
        values = np.zeros(len(array), field.dtype)
    elif pa.types.is_boolean(array.type):
        values = array.fill_null(False).to_numpy(zero_copy_only=False)
    else:
        held = np.frombuffer(array.buffers()[1], types.number_dtype(array.type), array.offset + len(array))
        values = held[array.offset :].astype(field.dtype, copy=False)
    if array.null_count:
        if not field.nulls_allowed:
            raise DataError(UNEXPECTED_NULL)
        values = np.where(marks, values, np.array([field.null_bits], np.int64).view(field.dtype)[0])
    return values, marks


def lists(array: pa.Array, field: Field) -> tuple[Array, Array]:
    """Bytes, and [rows, 3] spans into them."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    spans = np.full((len(array), 3), -1, np.int64)
    spans[:, 1] = array.value_lengths().fill_null(0)
    slots = np.cumsum(spans[:, 1]) - spans[:, 1]
    values, marks = numbers(array.flatten(), field)
    spans[:, 0] = slots * field.width
    spans[~present(array), 1] = NULL_LENGTH
    if not field.presence:
        return values.view(np.uint8), spans
    spans[:, 2] = slots + values.nbytes
    return np.concatenate([values.view(np.uint8), marks.view(np.uint8)]), spans


def text(array: pa.Array) -> tuple[Array, Array]:
    """Bytes, and [rows, 3] spans into them. Rows that share a dictionary entry share its bytes."""
    if pa.types.is_dictionary(array.type) and len(array.dictionary):
        data, spans = text(array.dictionary)
        spans = spans[array.indices.fill_null(0).to_numpy()]
    else:
        array = array.cast(pa.large_binary())
        _, offsets, values = array.buffers()
        edges = np.frombuffer(offsets or bytes(8), np.int64)[array.offset : array.offset + len(array) + 1]
        data = np.frombuffer(values or b"", np.uint8)[edges[0] : edges[-1]]
        spans = np.stack([edges[:-1] - edges[0], np.diff(edges), np.full(len(array), -1)], axis=1)
    spans[~present(array), 1] = NULL_LENGTH
    return data, spans


def flatten_nested(array: pa.Array, sizes: tuple[int, ...]) -> pa.Array:
    """Lists of lists as lists. The inner lists must have these sizes, from the outermost in."""
    lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    values = array.flatten()
    for size in sizes:
        if values.null_count or np.any(values.value_lengths().to_numpy() != size):
            raise DataError(
                f"an inner list is null, or has another length than {size}. Without shape=, rows are lists."
            )
        values, lengths = values.flatten(), lengths * size
    return _list_array(lengths, values, present(array))


def densify_vectors(array: pa.Array) -> pa.Array:
    """Spark ML's vectors, sparse (type 0) or dense (type 1), as lists of float64."""
    kinds, sizes, indices, values = array.flatten()
    sparse = kinds.fill_null(1).to_numpy() == 0
    counts = values.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    lengths = np.where(sparse, sizes.fill_null(0).to_numpy(), counts)
    rows = np.repeat(np.arange(len(array)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    listed = indices.filter(sparse)
    if np.array_equal(listed.value_lengths().fill_null(0).to_numpy(), counts[sparse]):
        places[sparse[rows]] = listed.flatten().fill_null(-1).to_numpy()
        if np.all((places >= 0) & (places < lengths[rows])) and np.all(lengths >= 0):
            dense = np.zeros(lengths.sum())
            dense[(np.cumsum(lengths) - lengths)[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
            return _list_array(lengths, pa.array(dense), present(array))
    raise DataError("a sparse vector's indices do not match its size or its values.")


def with_elements(array: pa.Array, elements: pa.Array) -> pa.Array:
    """Lists of the same lengths as `array`, with other elements."""
    return _list_array(array.value_lengths().fill_null(0).to_numpy(), elements, present(array))


def _list_array(lengths: Array, values: pa.Array, marks: Array) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(~marks))
