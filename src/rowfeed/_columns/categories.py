"""Turns a column's values into the ids that a `Category` asks for."""

import hashlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from rowfeed._columns import arrow_values
from rowfeed._columns.specs import Category
from rowfeed._datasets.value_hashes import can_hash, hash_values
from rowfeed._errors import DataError
from rowfeed._kernels.hashes import find_hashes, index_hashes
from rowfeed._kernels.tables import Array, address_of
from rowfeed._parquet import types


class CategoryIds:
    """Maps Arrow arrays of values, or of lists of values, to ids."""

    def __init__(self, spec: Category, kind: pa.DataType) -> None:
        if not can_hash(kind):
            raise ValueError(f"Category takes strings, bytes or numbers, but column {spec.name!r} holds {kind}.")
        self._strict = spec.unknown == "error"
        self._first = 0 if self._strict else 1
        self._vocabulary = _vocabulary(spec, kind)
        self._buckets = (spec.buckets or 0) - (self._first if spec.vocabulary is None else 0)
        # PyArrow's look-up would build its table anew for every array.
        self._hashes = hash_values(self._vocabulary)
        self._table = np.full(1 << (2 * len(self._vocabulary)).bit_length(), -1, np.int32)
        index_hashes(self._hashes, self._table)
        self.dtype = np.dtype(np.int32 if len(self._vocabulary) + self._buckets < (1 << 31) - 1 else np.int64)
        # With unknown="error", only the rows in use may be refused, which the direct decoder cannot tell.
        is_plain = types.is_text(kind) or pa.types.is_integer(kind)
        self._id_table = self._describe() if is_plain and not self._strict else np.empty(0)
        self.id_table = address_of(self._id_table)

    @property
    def digest(self) -> str:
        """A text that differs if any value could get another id."""
        return hashlib.sha256(b"%d %d " % (self._first, self._buckets) + self._hashes.tobytes()).hexdigest()

    def _describe(self) -> Array:
        """The fields that `_kernels.hashes` names, in its order."""
        is_text = types.is_text(self._vocabulary.type)
        edges, text = (buffer.address if is_text and buffer else 0 for buffer in self._vocabulary.buffers()[-2:])
        slots = address_of(self._hashes), address_of(self._table), len(self._table) - 1
        return np.array([*slots, edges, text, len(self._vocabulary), self._buckets], np.int64)

    def __call__(self, array: pa.Array) -> pa.Array:
        if types.is_list(array.type):
            return arrow_values.with_elements(array, self(array.flatten()))
        if pa.types.is_dictionary(array.type) and 0 < len(array.dictionary) <= len(array):
            ids = self._ids(array.dictionary)[array.indices.fill_null(0).to_numpy()]
        else:
            ids = self._ids(array.dictionary_decode() if pa.types.is_dictionary(array.type) else array)
        ids[~arrow_values.present(array)] = self._first - 1
        if self._strict and len(ids) and ids.min() < 0:
            value = array[int(ids.argmin())].as_py()
            raise DataError(
                f"{value!r} has no id. Add it to the vocabulary, or leave out unknown='error' to give it 0."
            )
        return pa.array(ids)

    def _ids(self, values: pa.Array) -> Array:
        hashes, places = hash_values(values), np.empty(len(values), np.int64)
        find_hashes(self._hashes, self._table, hashes, places)
        if types.is_text(values.type) and len(self._vocabulary):
            # Two strings can share a hash; two numbers cannot.
            found = self._vocabulary.take(np.maximum(places, 0))
            if not found.filter(places >= 0).equals(values.filter(places >= 0).cast(found.type)):
                exact = {value: place for place, value in enumerate(self._vocabulary.to_pylist())}
                places[:] = [exact.get(value, -1) for value in values.to_pylist()]
        if self._buckets:
            hashed = (hashes % np.uint64(self._buckets)).astype(np.int64) + len(self._vocabulary)
            places = np.where(places < 0, hashed, places)
        return (places + self._first).astype(self.dtype)


def _vocabulary(spec: Category, kind: pa.DataType) -> pa.Array:
    given = [] if spec.vocabulary is None else spec.vocabulary
    if isinstance(given, Mapping):
        raise TypeError("vocabulary must be a list of values, whose order gives the ids, not a dict.")
    if types.is_text(kind):
        kind = pa.large_string() if types.is_string(kind) else pa.large_binary()
    try:
        values = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else list(given)
        vocabulary = pa.array(values, kind)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(f"The vocabulary does not fit column {spec.name!r}, which holds {kind}: {error}") from None
    if vocabulary.null_count or len(vocabulary.unique()) < len(vocabulary):
        raise ValueError(f"The vocabulary of column {spec.name!r} holds None, or a value twice.")
    return vocabulary
