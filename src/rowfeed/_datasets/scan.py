"""Passes over a few columns, outside a loader: to count rows, and to summarize them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.table import ColumnReader, FileTable
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.parallel import ordered_map

Result = TypeVar("Result")

# Each thread holds a cursor for each column, and no `memory` argument bounds these passes.
_MOST_THREADS = 16
_DECODED_BYTES = 1 << 24


def map_reads(table: FileTable, task: Callable[[int], Result], numbers: Sequence[int]) -> Iterator[Result]:
    """The results of a task that reads the table's files, in order. Only a few are held at a time."""
    threads = min(share_of_cores(), _MOST_THREADS) if table.index.is_local else 2 * _MOST_THREADS
    return ordered_map(task, numbers, threads, ahead=2 * threads)


def scan(
    table: FileTable, reader: ColumnReader, group: int, columns: Sequence[SourceColumn]
) -> Iterator[list[pa.Array]]:
    """A whole row group in steps, each an array per column, of one length. Text may be dictionary-encoded."""
    left = int(table.index.rows[group])
    with ExitStack() as opened:
        streams = [opened.enter_context(closing(_arrays(table, reader, group, column))) for column in columns]
        rests = [pa.nulls(0)] * len(columns)
        while left:
            rests = [rest if len(rest) else next(stream) for rest, stream in zip(rests, streams, strict=True)]
            rows = min(map(len, rests))
            yield [rest[:rows] for rest in rests]
            rests, left = [rest[rows:] for rest in rests], left - rows


def _arrays(
    table: FileTable, reader: ColumnReader, group: int, column: SourceColumn
) -> Generator[pa.Array, None, None]:
    """Arrays that stay small even if their dictionaries are decoded."""
    try:
        for array in reader.read(group, column, 0, int(table.index.rows[group])):
            longest = 1
            if pa.types.is_dictionary(array.type) and types.is_text(array.type.value_type):
                longest = pc.max(pc.binary_length(array.dictionary.cast(pa.large_binary()))).as_py() or 1
            step = max(_DECODED_BYTES // longest, 1)
            yield from (array[start : start + step] for start in range(0, len(array), step))
    except DataError as error:
        raise table.index.error(group, column.name, str(error)) from error.__cause__


def computable(array: pa.Array) -> pa.Array:
    """The same values, in a type that Arrow's functions take."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        return computable(array.dictionary).take(array.indices)
    wider = {pa.float16(): pa.float32(), pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return array.cast(wider[array.type]) if array.type in wider else array
