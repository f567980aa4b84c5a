"""Turns a column's values into the ids that a `Category` asks for."""

import hashlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import NOTHING, Array, int64s
from rowfeed._columns import arrow_values
from rowfeed._columns.specs import Category
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._tables.value_hashes import can_hash, hash_values, string_buffers


class CategoryIds:
    """Maps Arrow arrays of values, or of lists of values, to ids."""

    def __init__(self, spec: Category, kind: pa.DataType) -> None:
        if not can_hash(kind):
            raise ValueError(f"Category takes strings, bytes or numbers, but column {spec.name!r} holds {kind}.")
        self.is_strict = spec.unknown == "error"
        self._first = 0 if self.is_strict else 1
        self.vocabulary = _vocabulary(spec, kind)
        self._buckets = (spec.buckets or 0) - (self._first if spec.vocabulary is None else 0)
        # PyArrow's look-up would build its table anew for every array.
        self._hashes = hash_values(self.vocabulary)
        self.lookup = _core.Categories(self._hashes, *_strings(self.vocabulary), self._buckets)
        self.dtype = np.dtype(np.int32 if len(self.vocabulary) + self._buckets < (1 << 31) - 1 else np.int64)
        # With unknown="error", only the rows in use may be refused, which the direct decoder cannot tell.
        is_plain = types.is_text(kind) or pa.types.is_integer(kind)
        self.for_decoder = self.lookup if is_plain and not self.is_strict else None
        self._kind = kind

    @property
    def digest(self) -> str:
        """A text that differs if any value could get another id."""
        # Stores of floats' ids from before 3007.0 was 3007 have no such note.
        note = b"whole floats are integers " if pa.types.is_floating(self._kind) else b""
        return hashlib.sha256(b"%s%d %d " % (note, self._first, self._buckets) + self._hashes.tobytes()).hexdigest()

    def __call__(self, array: pa.Array) -> pa.Array:
        if types.is_list(array.type):
            return arrow_values.with_elements(array, self(array.flatten()))
        if pa.types.is_dictionary(array.type) and 0 < len(array.dictionary) <= len(array):
            ids = self._ids(array.dictionary)[array.indices.fill_null(0).to_numpy()]
        else:
            ids = self._ids(array.dictionary_decode() if pa.types.is_dictionary(array.type) else array)
        ids[~arrow_values.present(array)] = self._first - 1
        if self.is_strict and len(ids) and ids.min() < 0:
            value = array[int(ids.argmin())].as_py()
            raise DataError(
                f"{value!r} has no id. Add it to the vocabulary, or leave out unknown='error' to give it 0."
            )
        return pa.array(ids)

    def _ids(self, values: pa.Array) -> Array:
        ids = int64s(self.lookup.find(hash_values(values), *_strings(values))) + (self._first - 1)
        if pa.types.is_floating(values.type):
            ids[values.cast(pa.float64()).is_null(nan_is_null=True).to_numpy(zero_copy_only=False)] = self._first - 1
        return ids.astype(self.dtype)


def id_count(spec: Category) -> int:
    """Return how many ids a category can give, which is the size of its embedding table."""
    if spec.vocabulary is None:
        return spec.buckets or 0
    return len(spec.vocabulary) + (spec.buckets or 0) + (0 if spec.unknown == "error" else 1)


def _strings(values: pa.Array) -> tuple[memoryview | Array, Array]:
    return string_buffers(values) if types.is_text(values.type) and len(values) else (NOTHING, NOTHING)


def _vocabulary(spec: Category, kind: pa.DataType) -> pa.Array:
    given = [] if spec.vocabulary is None else spec.vocabulary
    if isinstance(given, Mapping):
        raise TypeError("vocabulary must be a list of values, whose order gives the ids, not a dict.")
    if types.is_text(kind):
        kind = pa.large_string() if types.is_string(kind) else pa.large_binary()
    try:
        values = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else list(given)
        if pa.types.is_integer(kind):
            values = [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]
        vocabulary = pa.array(values, kind)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(f"The vocabulary does not fit column {spec.name!r}, which holds {kind}: {error}") from None
    if vocabulary.null_count or len(vocabulary.unique()) < len(vocabulary):
        raise ValueError(f"The vocabulary of column {spec.name!r} holds None, or a value twice.")
    return vocabulary
