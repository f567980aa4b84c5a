"""Reads the start of a list column when a dataset is opened, to see the lengths of its lists."""

from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.table import ColumnReader, FileTable
from rowfeed._errors import DataError
from rowfeed._kernels.decoder import CURSOR
from rowfeed._kernels.tables import NULL_LENGTH, SPAN_BYTES, Array, Full, address_of
from rowfeed._parquet import types
from rowfeed._parquet.direct import Decoder, one_task
from rowfeed._parquet.leaves import DirectLeaves, LeafRequest
from rowfeed._runtime.arena import Arena

_SAMPLE_VALUES = 1 << 17


def sample_values(table: FileTable, column: SourceColumn, skipped: int = 0) -> pa.Array:
    """Return the first rows of a row group, after skipping so many of those that have rows."""
    (group, rows), reader = _sampled_rows(table, column, skipped), ColumnReader(table)
    try:
        return pa.concat_arrays(list(reader.read(group, column, 0, rows)))
    except DataError as error:
        raise table.index.error(group, column.name, str(error)) from error.__cause__
    finally:
        reader.keep_only(())


def sample_lengths(table: FileTable, column: SourceColumn, skipped: int = 0) -> Array:
    """Return the lengths of the lists that `sample_values` gives, with NULL_LENGTH for a null."""
    with suppress(Full):
        if (lengths := _decode_lengths(table, column, skipped)) is not None:
            return lengths
    result: Array = sample_values(table, column, skipped).value_lengths().fill_null(NULL_LENGTH).to_numpy()
    return result


def _sampled_rows(table: FileTable, column: SourceColumn, skipped: int) -> tuple[int, int]:
    index = table.index
    group = int(np.flatnonzero(index.rows)[skipped])
    rows, values = int(index.rows[group]), int(index.chunks_in(group, column.path)["values"].sum())
    return group, min(rows, rows * _SAMPLE_VALUES // max(values, 1) + 1)


def _decode_lengths(table: FileTable, column: SourceColumn, skipped: int) -> Array | None:
    """Try the direct decoder, since PyArrow would decompress a giant page whole."""
    kind = types.plain(column.type.value_type)
    if (dtype := types.stored_dtype(kind)) is None:
        return None
    leaves = DirectLeaves(table.index, [LeafRequest(column.path, (None,), kind, dtype)])
    group, rows = _sampled_rows(table, column, skipped)
    arena, cursors = Arena(rows * SPAN_BYTES + 4 * _SAMPLE_VALUES * dtype.itemsize), np.zeros(1, CURSOR)
    tasks, spans = one_task(leaves, group, 0, rows, cursors), arena.new_array(rows * 3, np.int64)
    tasks["spans"], file = address_of(spans), table.index.file_of(group)
    start, size = leaves.chunks[group, 0][["start", "size"]].tolist()
    with closing(file.store.open(file, [(start, start + size)])) as handle:
        return None if any(Decoder().run(tasks, leaves, {0: handle}, arena, Arena(0))) else spans[1::3]
