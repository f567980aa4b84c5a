"""Hashes of column values that no machine, file layout or library version changes.

Users' embedding tables and splits depend on them, so they are frozen.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._order.hashing import mix
from rowfeed._parquet import types

_NULL = 0x6E75_6C6C_6E75_6C6C


def can_hash(kind: pa.DataType) -> bool:
    return types.is_text(types.plain(kind)) or types.number_dtype(kind) is not None


def string_buffers(text: pa.Array) -> tuple[memoryview, Array]:
    """Return the bytes of an array of strings, and the int64 offsets of its strings and of their end."""
    text = text.cast(pa.large_binary())
    _, offsets, data = text.buffers()
    return memoryview(data or b""), np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]


def hash_values(array: pa.Array) -> NDArray[np.uint64]:
    """SplitMix64's mixer of a whole number's 64 bits, another float's as float64, or text's FNV-1a hash.

    pandas makes floats of integers, and NaN of null, in a column that has both. Neither changes a hash.
    """
    kind, words = array.type, np.zeros(len(array), np.uint64)
    if array.null_count == len(array):
        pass
    elif pa.types.is_dictionary(kind):
        known = hash_values(array.dictionary)[array.indices.fill_null(0).to_numpy()]
        return np.where(array.is_valid().to_numpy(zero_copy_only=False), known, np.uint64(_NULL))
    elif types.is_text(kind) or pa.types.is_decimal(kind):
        text = array.cast(pa.string()) if pa.types.is_decimal(kind) else array
        words = np.frombuffer(_core.hash_strings(*string_buffers(text)), np.uint64)
    elif pa.types.is_floating(kind):
        return _hash_floats(array.cast(pa.float64()).fill_null(np.nan).to_numpy())
    else:
        plain = array if pa.types.is_boolean(kind) else array.view(pa.from_numpy_dtype(types.number_dtype(kind)))
        words = plain.cast(pa.int64(), safe=False).fill_null(0).to_numpy().view(np.uint64)
    return np.where(array.is_valid().to_numpy(zero_copy_only=False), mix(words), np.uint64(_NULL))


def _hash_floats(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    words = values.view(np.uint64).copy()
    with np.errstate(invalid="ignore"):  # signalling NaNs
        is_whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
        words[is_whole] = np.abs(values[is_whole]).astype(np.uint64)
        np.negative(words, out=words, where=is_whole & (values < 0))
    return np.where(np.isnan(values), np.uint64(_NULL), mix(words))
