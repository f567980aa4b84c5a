"""Reads the lengths of a list column's lists, or its first rows, when a dataset is opened."""

from contextlib import closing

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import Array, edges_of
from rowfeed._parquet import types
from rowfeed._parquet.direct import core_file
from rowfeed._parquet.leaves import DirectLeaves, LeafRequest
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.scan import computable, scan
from rowfeed._tables.table import ColumnReader, FileTable

_SAMPLE_VALUES = 1 << 17
# Lengths are decoded for this many rows at a time.
_STEP_ROWS = 1 << 18


class ListLengths:
    """Reads the lengths of a column's lists from their levels, without their values. Any thread may use it."""

    def __init__(self, table: FileTable, column: SourceColumn) -> None:
        kind, self._table, self._column = types.plain(types.plain(column.type).value_type), table, column
        request = LeafRequest(column.path, (None,), kind, types.stored_dtype(kind), only_lengths=True)
        self._leaves = DirectLeaves(table.index, [request])
        self._core_table = self._leaves.for_core([_core.Block(0, 1, 8, True, False)], edges_of(table.index.rows))

    def read(self, group: int, rows: int) -> Array:
        """Return the lengths of a row group's first rows, with NULL_LENGTH for a null."""
        if self._leaves.possible[group, 0] and (lengths := self._decode(group, rows)) is not None:
            return lengths
        steps = scan(ColumnReader(self._table), group, [self._column], range(rows))
        chunks = (computable(chunk) for (step,) in steps for chunk in step.chunks)
        return np.concatenate([chunk.value_lengths().fill_null(_core.NULL_LENGTH).to_numpy() for chunk in chunks])

    def _decode(self, group: int, rows: int) -> Array | None:
        """Return the lengths from the direct decoder, or None if PyArrow must read them or say what is wrong."""
        file = self._table.index.file_of(group)
        start, size = self._leaves.chunks[group, 0][["start", "size"]].tolist()
        bookmarks, decoders = _core.Bookmarks(self._core_table, 1 << 22), _core.Decoders(1 << 62)
        arena, problems = _core.Arena((min(rows, _STEP_ROWS) + 3) * _core.SPAN_BYTES), list[object]()
        offset = arena.claim(min(rows, _STEP_ROWS) * _core.SPAN_BYTES)
        spans = np.frombuffer(arena.memory, np.int64, min(rows, _STEP_ROWS) * 3, offset)
        lengths = np.empty(rows, np.int64)
        with closing(file.store.open(file, [(start, start + size)])) as handle:
            files = [core_file(file, handle.read_into)]
            for first in range(0, rows, _STEP_ROWS):
                stop = min(first + _STEP_ROWS, rows)
                ranges = [(group, first, stop, 0, None)]
                _core.Fill(
                    bookmarks, decoders, arena, [offset, 0], ranges, [0], files, lambda *left: problems.append(left)
                ).run()
                if problems:
                    return None
                lengths[first:stop] = spans[1::3][: stop - first]
        return lengths


def sample_values(table: FileTable, column: SourceColumn, skipped: int = 0) -> pa.Array:
    """Return the first rows of a row group, after skipping so many of those that have rows."""
    (group, rows), reader = _sampled_rows(table, column, skipped), ColumnReader(table)
    try:
        with table.index.naming(group, column.name):
            return pa.concat_arrays(list(reader.read(group, column, 0, rows)))
    finally:
        reader.keep_only(())


def sample_lengths(table: FileTable, column: SourceColumn, skipped: int = 0) -> Array:
    """Return the lengths of the lists that `sample_values` gives, with NULL_LENGTH for a null."""
    return ListLengths(table, column).read(*_sampled_rows(table, column, skipped))


def _sampled_rows(table: FileTable, column: SourceColumn, skipped: int) -> tuple[int, int]:
    index = table.index
    group = int(np.flatnonzero(index.rows)[skipped])
    rows, values = int(index.rows[group]), int(index.chunks_in(group, column.path)["values"].sum())
    return group, min(rows, rows * _SAMPLE_VALUES // max(values, 1) + 1)
