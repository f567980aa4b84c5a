"""Turns Arrow arrays into the plain values that a window holds, for chunks that the direct decoder does not take."""

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array, edges_of
from rowfeed._columns.fields import Field
from rowfeed._core import DEFINITION_BITS, NULL_LENGTH
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.direct import UNEXPECTED_NULL
from rowfeed._parquet.leaves import InnerPath


def present(array: pa.Array) -> Array:
    """Return a bool for each row, which is false for a null."""
    if not array.null_count:
        return np.ones(len(array), bool)
    result: Array = array.is_valid().to_numpy(zero_copy_only=False)
    return result


def numbers(array: pa.Array, field: Field) -> tuple[Array, Array]:
    """Return the values in the field's type, with its stand-in for nulls, and which are present."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_decimal(array.type):
        array = types.decimals_as_floats(array)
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


def elements(array: pa.Array) -> tuple[pa.Array, Array]:
    """Return the elements of all lists, and each list's length, which is NULL_LENGTH for a null."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.flatten(), array.value_lengths().fill_null(NULL_LENGTH).to_numpy()


def shred(array: pa.Array, inner: InnerPath) -> tuple[pa.Array, Array, Array]:
    """Take one leaf out of nested values, as Parquet stores it: with a slot also for each null and empty list.

    Returns the slots' values, their marks, and each row's number of slots.
    """
    # All four are [slots]. A place is that of the slot's value in `array`, or -1 where the slot has ended.
    count = len(array)
    rows = places = np.arange(count)
    repetitions, definitions, depth = np.zeros(count, np.uint8), np.zeros(count, np.uint8), 0
    for level in range(len(inner) + 1):
        places = np.where(np.append(present(array), False)[places], places, -1)
        definitions[places >= 0] += 1
        if level < len(inner) and inner[level] is not None:
            array = array.field(inner[level])
        elif level < len(inner):
            lengths = np.append(array.value_lengths().fill_null(0).to_numpy(), 0)
            slots, depth = np.maximum(lengths[places], 1), depth + 1
            parents = np.repeat(np.arange(len(places)), slots)
            within, outer = np.arange(len(parents)) - (np.cumsum(slots) - slots)[parents], places[parents]
            places = np.where(lengths[outer] > 0, (np.cumsum(lengths) - lengths)[outer] + within, -1)
            repetitions = np.where(within > 0, np.uint8(depth), repetitions[parents])
            definitions, rows, array = definitions[parents], rows[parents], array.flatten()
            definitions[places >= 0] += 1  # the list has an element
    marks = repetitions << DEFINITION_BITS | definitions
    return array.take(pa.array(places, mask=places < 0)), marks, np.bincount(rows, minlength=count)


def flatten_nested(array: pa.Array, sizes: tuple[int, ...]) -> pa.Array:
    """Turn lists of lists into lists. The inner lists must have these sizes, from the outermost in."""
    lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    values = array.flatten()
    for size in sizes:
        if values.null_count or np.any(values.value_lengths().to_numpy() != size):
            raise DataError(
                f"an inner list is null, or has another length than {size}. Without a spec, rows are Python lists."
            )
        values, lengths = values.flatten(), lengths * size
    return _list_array(lengths, values, present(array))


def densify_vectors(array: pa.Array) -> pa.Array:
    """Turn Spark ML's vectors, sparse (type 0) or dense (type 1), into lists of float64."""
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


def with_elements(array: pa.Array, values: pa.Array) -> pa.Array:
    """Return lists of the same lengths as those of `array`, with other elements."""
    return _list_array(array.value_lengths().fill_null(0).to_numpy(), values, present(array))


def _list_array(lengths: Array, values: pa.Array, marks: Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(edges_of(lengths), values, mask=pa.array(~marks))
