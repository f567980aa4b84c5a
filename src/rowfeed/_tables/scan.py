"""The one loop that reads Parquet as Arrow outside a loader: for filters, splits, summaries and jobs."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.page_watch import MOST_STEP_BYTES
from rowfeed._parquet.widening import cast
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.parallel import ordered_map
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.filters import bitmaps
from rowfeed._tables.table import STEP_ROWS, ColumnReader, FileTable

Item = TypeVar("Item")
Result = TypeVar("Result")
Step = list[pa.ChunkedArray]  # the same rows of each column

# Each thread holds a cursor for each column, and no `memory` argument bounds these reads.
_MOST_THREADS = 16


def map_reads(table: FileTable, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield, in order, the results of a task that reads the table's files. Only a few are held at a time."""
    threads = min(share_of_cores(), _MOST_THREADS) if table.index.is_local else 2 * _MOST_THREADS
    return ordered_map(task, items, threads, ahead=2 * threads)


def scan(
    reader: ColumnReader,
    group: int,
    columns: Sequence[SourceColumn],
    rows: range,
    bits: Array | None = None,
    whole: bool = False,
    encoded: bool = True,
) -> Iterator[Step]:
    """Yield some of a row group's rows, in steps of moderate size.

    Args:
        reader: It keeps its place in each column, for a later scan that goes on from here.
        group: The row group.
        columns: What to read.
        rows: The row numbers in the row group.
        bits: The row group's bitmap. Only the rows with a one are kept.
        whole: Yield one step, however large. Only one column is then open at a time.
        encoded: Let text come dictionary-encoded, and not in the column's type.
    """
    with ExitStack() as opened:
        streams = [
            opened.enter_context(closing(_arrays(reader, group, column, rows, bits, encoded))) for column in columns
        ]
        if whole:
            yield [pa.chunked_array(list(stream)) for stream in streams]
            return
        rests = [pa.nulls(0)] * len(columns)
        while True:
            rests = [rest if len(rest) else next(stream, rest) for rest, stream in zip(rests, streams, strict=True)]
            if not (size := min(map(len, rests), default=0)):
                return
            yield [pa.chunked_array([rest[:size]]) for rest in rests]
            rests = [rest[size:] for rest in rests]


def runs_of(table: FileTable, groups: Array, columns: Sequence[SourceColumn]) -> list[list[int]]:
    """Divide row groups into runs for `scan_run`: a large one alone, or small ones of one file together."""
    size = np.zeros(len(groups))
    for column in columns:
        size += table.index.most_decoded_bytes(column.path)[groups]
    shares = np.maximum(size / MOST_STEP_BYTES, table.index.rows[groups] / STEP_ROWS)
    runs, room, last_file = list[list[int]](), 0.0, -1
    for group, file, share in zip(groups.tolist(), table.index.file[groups].tolist(), shares.tolist(), strict=True):
        if file != last_file or share > room:
            runs.append([])
            room, last_file = 1.0, file
        runs[-1].append(group)
        room -= share
    return runs


def scan_run(reader: ColumnReader, run: Sequence[int], columns: Sequence[SourceColumn]) -> Iterator[Step]:
    """Yield all rows of a run of row groups. Several are read as one step, since each read has a fixed cost."""
    step = None
    if len(run) > 1:
        # After an error they are read one by one, which names the row group at fault.
        with suppress(DataError):
            step = [reader.read_groups(run, column) for column in columns]
    if step is not None:
        yield step
        return
    for group in run:
        yield from scan(reader, group, columns, range(reader.index.rows[group]))


def _arrays(
    reader: ColumnReader, group: int, column: SourceColumn, rows: range, bits: Array | None, encoded: bool
) -> Generator[pa.Array, None, None]:
    """Yield one column's kept rows, in arrays that are not empty and stay small if their dictionaries are decoded."""
    done = rows.start
    try:
        for array in reader.read(group, column, rows.start, rows.stop):
            start, done, longest = done, done + len(array), 1
            if bits is not None:
                array = array.filter(bitmaps.unpack(bits, start, done))
            if pa.types.is_dictionary(array.type) and types.is_text(array.type.value_type):
                longest = pc.max(pc.binary_length(array.dictionary)).as_py() or 1
            step = max(MOST_STEP_BYTES // longest, 1)
            for piece in (array[at : at + step] for at in range(0, len(array), step)):
                yield piece if encoded else cast(piece, column.type)
    except DataError as error:
        raise reader.index.error(group, column.name, str(error)) from error.__cause__


def computable(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the same values as one array, in a type that Arrow's functions take."""
    if isinstance(values, pa.ChunkedArray):
        arrays = [computable(chunk) for chunk in values.chunks]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    if pa.types.is_dictionary(values.type):
        return computable(values.dictionary).take(values.indices)
    return values.cast(pa.float32()) if values.type == pa.float16() else values
