"""Fills in, through PyArrow, the chunks that the direct decoder leaves."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array, edges_of, int64s
from rowfeed._columns import arrow_values
from rowfeed._columns.arrow_keys import serialized
from rowfeed._columns.fields import ARROW, MOST_ARROW_ROWS, ROW_SHIFT, TEXT, Block, Field
from rowfeed._core import SPAN_BYTES, Arena, Marks
from rowfeed._engine.ranges import RowRange
from rowfeed._parquet.widening import cast
from rowfeed._tables.table import ColumnReader
from rowfeed._tables.value_hashes import string_buffers


class ArrowFallback:
    def __init__(self, reader: ColumnReader) -> None:
        self._reader, self.keep_only = reader, reader.keep_only

    def read(self, rows: RowRange, block: Block, field: Field, arena: Arena, offset: int) -> tuple[Array, Array] | None:
        with self._reader.index.naming(rows.group, field.name):
            arrays = _read(self._reader, rows, field)
            if block.is_list:
                offset += rows.slot * SPAN_BYTES
                for array in arrays:
                    _store_lists(arena, array, field, offset)
                    offset += len(array) * SPAN_BYTES
                return None
            values, marks = zip(*(_stored(arena, array, field) for array in arrays), strict=True)
        if len(values) == 1:
            return np.ascontiguousarray(values[0]), marks[0]
        return np.concatenate(values), np.concatenate(marks)


def store_column(arena: Arena, blocks: Sequence[int], block: Block, field: Field, array: pa.Array) -> None:
    """Write one field of all rows of a window, whose blocks lie at these offsets."""
    if not len(array):
        return
    array = field.prepare(array) if field.prepare else array
    if block.is_list:
        _store_lists(arena, array, field, blocks[block.number])
        return
    values, marks = _stored(arena, array, field)
    shape, place = (len(array), len(block.fields)), block.fields.index(field)
    np.ndarray(shape, field.dtype, arena.memory, blocks[block.number])[:, place] = values
    if block.marks:
        np.ndarray(shape, bool, arena.memory, blocks[block.number + 1])[:, place] = marks


def _store_lists(arena: Arena, array: pa.Array, field: Field, offset: int) -> None:
    if field.marks == Marks.LEVELS:
        elements, marks, lengths = arrow_values.shred(array, field.inner)
        values, _ = _stored(arena, elements, field)
    else:
        elements, lengths = arrow_values.elements(array)
        values, marks = _stored(arena, elements, field)
    spans = np.frombuffer(arena.memory, np.int64, 3 * len(array), offset).reshape(-1, 3)
    firsts = edges_of(np.maximum(lengths, 0))[:-1]
    spans[:, 0], spans[:, 1] = _copy(arena, values) + firsts * field.width, lengths
    spans[:, 2] = _copy(arena, marks) + firsts if field.marks else -1


def _read(reader: ColumnReader, rows: RowRange, field: Field) -> Iterator[pa.Array]:
    """Yield the picked rows in arrays of moderate size."""
    if field.column is None:
        first = reader.index.first_row[rows.group]
        arrays = iter([pa.array(np.arange(first + rows.start, first + rows.stop))])
    else:
        arrays = reader.read(rows.group, field.column, rows.start, rows.stop)
    done, offsets = 0, None if rows.picks is None else rows.numbers() - rows.start
    for array in arrays:
        start, done = done, done + len(array)
        if offsets is not None:
            array = array.take(offsets[np.searchsorted(offsets, start) : np.searchsorted(offsets, done)] - start)
        if len(array):
            yield field.prepare(array) if field.prepare else array


def _stored(arena: Arena, array: pa.Array, field: Field) -> tuple[Array, Array]:
    """Return the values as a window holds them, and which are present. Any bytes that they point at are copied."""
    if field.holds == TEXT:
        present = arrow_values.present(array)
        return np.where(present, _store_text(arena, array), 0), present
    if field.holds == ARROW:
        assert field.column
        array = cast(array, field.column.type)
        parts = [_store_array(arena, array[at : at + MOST_ARROW_ROWS]) for at in range(0, len(array), MOST_ARROW_ROWS)]
        return np.concatenate(parts), np.ones(len(array), bool)
    return arrow_values.numbers(array, field)


def _store_text(arena: Arena, array: pa.Array) -> Array:
    if array.null_count == len(array):
        return np.zeros(len(array), np.int64)
    if pa.types.is_dictionary(array.type):
        # Rows that share an entry share its bytes.
        indices, is_used = array.indices.fill_null(0).to_numpy(), np.zeros(len(array.dictionary), bool)
        is_used[indices] = True
        entries = array.dictionary.filter(is_used)
        offsets = np.where(arrow_values.present(entries), _store_text(arena, entries), 0)
        entry_of_row = np.cumsum(is_used)[indices] - 1
        shared: Array = offsets[entry_of_row]
        return shared
    return int64s(arena.keep_strings(*string_buffers(array)))


def _store_array(arena: Arena, array: pa.Array) -> Array:
    data = np.frombuffer(serialized(array), np.uint8)
    start = _copy(arena, np.concatenate([np.array([len(data)]).view(np.uint8), data]))
    return start + (np.arange(len(array)) << ROW_SHIFT)


def _copy(arena: Arena, values: Array) -> int:
    start = arena.claim(values.nbytes)
    np.frombuffer(arena.memory, values.dtype, len(values), start)[:] = values
    return start
