"""Fills in, through PyArrow, the chunks that the direct decoder leaves."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rowfeed._columns import arrow_values
from rowfeed._columns.arrow_keys import serialized
from rowfeed._columns.fields import ARROW, MOST_ARROW_ROWS, ROW_SHIFT, TEXT, Block, Field
from rowfeed._datasets.table import ColumnReader
from rowfeed._engine.window import RowRange, Window
from rowfeed._kernels.tables import LEVELS, SPAN_BYTES, Array
from rowfeed._kernels.text import store_text
from rowfeed._parquet.widening import cast
from rowfeed._runtime.arena import Arena


def fill_scalars(
    reader: ColumnReader, arena: Arena, rows: RowRange, field: Field, values: Array, marks: Array | None
) -> None:
    """Write the picked rows into `values` and `marks`, which have an entry for each row of the range."""
    for places, array in _read(reader, rows, field):
        values[places], present = _stored(arena, array, field)
        if marks is not None:
            marks[places] = present


def fill_lists(reader: ColumnReader, window: Window, rows: RowRange, block: Block) -> None:
    arena, (field,), slot = window.arena, block.fields, rows.slot
    for _, array in _read(reader, rows, field):
        if field.marks == LEVELS:
            elements, marks, lengths = arrow_values.shred(array, field.inner)
            values, _ = _stored(arena, elements, field)
        else:
            elements, lengths = arrow_values.elements(array)
            values, marks = _stored(arena, elements, field)
        spans = arena.array(window.blocks[block.number] + slot * SPAN_BYTES, 3 * len(array), np.int64).reshape(-1, 3)
        counts = np.maximum(lengths, 0, dtype=np.int64)
        firsts = np.cumsum(counts) - counts
        spans[:, 0], spans[:, 1] = _copy(arena, values) + firsts * field.width, lengths
        spans[:, 2] = _copy(arena, marks) + firsts if field.marks else -1
        slot += len(array)


def _read(reader: ColumnReader, rows: RowRange, field: Field) -> Iterator[tuple[Array | slice, pa.Array]]:
    """Yield the picked rows in arrays, each with its rows' offsets in the range."""
    if field.column is None:
        first = reader.index.first_row[rows.group]
        arrays = iter([pa.array(np.arange(first + rows.start, first + rows.stop))])
    else:
        arrays = reader.read(rows.group, field.column, rows.start, rows.stop)
    done, offsets = 0, None if rows.picks is None else rows.picks - rows.start
    for array in arrays:
        start, done = done, done + len(array)
        places: Array | slice = slice(start, done)
        if offsets is not None:
            places = offsets[np.searchsorted(offsets, start) : np.searchsorted(offsets, done)]
            array = array.take(places - start)
        if len(array):
            yield places, field.prepare(array) if field.prepare else array


def _stored(arena: Arena, array: pa.Array, field: Field) -> tuple[Array, Array]:
    """Return the values as a window holds them, and which are present. Any bytes that they point at are copied."""
    if field.holds == TEXT:
        present = arrow_values.present(array)
        return _store_text(arena, array) * present, present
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
        shared: Array = (_store_text(arena, entries) * arrow_values.present(entries))[np.cumsum(is_used)[indices] - 1]
        return shared
    array, offsets = array.cast(pa.large_binary()), np.empty(len(array), np.int64)
    _, edges, data = array.buffers()
    edges = np.frombuffer(edges, np.int64)[array.offset : array.offset + len(array) + 1].copy()
    store_text(arena.address, data.address if data else 0, edges, offsets)
    return offsets


def _store_array(arena: Arena, array: pa.Array) -> Array:
    data = np.frombuffer(serialized(array), np.uint8)
    start = arena.claim(8 + len(data))
    arena.array(start, 1, np.int64)[0] = len(data)
    arena.bytes[start + 8 :][: len(data)] = data
    return start + (np.arange(len(array)) << ROW_SHIFT)


def _copy(arena: Arena, values: Array) -> int:
    start = arena.claim(values.nbytes)
    arena.array(start, len(values), values.dtype)[:] = values
    return start
