"""Reads any range of a Parquet dataset's rows as Arrow tables, so that tasks need not follow its layout."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array, cut_at
from rowfeed._errors import DataError
from rowfeed._jobs.fingerprints import content_digest
from rowfeed._parquet import types
from rowfeed._parquet.schema import INT96
from rowfeed._parquet.widening import cast
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed._tables.files.job_output import Record
from rowfeed._tables.memory.as_files import thorough_digest
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader

_SAMPLED_GROUPS, _SAMPLED_ROWS = 16, 128
_ONCE_DIGESTED_BYTES = 8 << 30  # of tables in memory, by an earlier rowfeed


class RowRanges:
    """Some columns of a dataset, whose selected rows are numbered from 0. Any thread may read them."""

    def __init__(self, source: ParquetDataset | Selection, names: Sequence[str] | None) -> None:
        self.selection = selection_of(source)
        catalog = self.selection.table.catalog
        chosen = catalog.top_level if names is None else [catalog.find(name) for name in names]
        self.columns = [usable(column, absent_is_null=True) for column in chosen]
        self.schema = pa.schema((column.name, column.type) for column in self.columns)
        self.rows = int(self.selection.edges[-1])
        self._readers: dict[int, ColumnReader] = {}  # by thread

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def identity(self) -> Record:
        identity, table = _identity(self.selection), self.selection.table
        if table.memory_rows:
            identity["content"] = thorough_digest(table, self.columns)
        return identity

    def released_identity(self) -> Record | None:
        """Return the identity that an earlier release gave these rows, if it was another one and can be found."""
        if self.selection.table.memory_rows:
            return {"content": thorough_digest(self.selection.table, self.columns, _ONCE_DIGESTED_BYTES)}
        try:
            return _identity(self.selection.unpruned()) if self.selection.table.listed else None
        except DataError:
            return None

    def read(self, start: int, stop: int, most: int) -> Iterator[pa.Table]:
        """Yield these rows in tables of at most `most`."""
        # A reader goes on from where it stopped, so a thread decodes a giant row group only once.
        reader = self._readers.setdefault(threading.get_ident(), ColumnReader(self.selection.table))
        reader.keep_only([self.selection.group_of(start)])
        for table in self.selection.read(range(start, stop), self.columns, reader=reader, table_rows=most):
            yield pa.Table.from_arrays(table.columns, schema=self.schema)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.keep_only(())

    def place(self, row: int) -> str:
        return self.selection.table.index.place(self.selection.group_of(row))

    def origins(self, rows: range) -> tuple[Array, Array]:
        """Return each row's row group, and its number among all rows of that."""
        edges = self.selection.edges
        _, groups, starts, stops = cut_at(edges, np.array([rows.start]), np.array([rows.stop]))
        numbers = []
        for group, start, stop in zip(groups, starts - edges[groups], stops - edges[groups], strict=True):
            selected = self.selection.selected(group, start, stop)
            numbers.append(np.arange(start, stop) if selected is None else selected)
        return np.repeat(groups, stops - starts), np.concatenate(numbers)

    def row_bytes(self) -> Array:
        """Return [groups]: about how many bytes a row takes in memory.

        Tasks are cut by this, so for jobs that have begun it must stay the same to the last digit.
        """
        table = self.selection.table
        stored = np.zeros(len(table.index.rows))
        for leaf in (leaf for column in self.columns for leaf in table.catalog.leaves(column)):
            chunks, element = table.index.chunks(leaf.path), getattr(leaf.type, "storage_type", leaf.type)
            while types.is_list(element):
                element = element.value_type
            dtype = types.number_dtype(element)
            stored += np.maximum(chunks["raw_size"], chunks["values"] * (4 if dtype is None else dtype.itemsize))
        estimate: Array = np.maximum(stored / np.maximum(table.index.rows, 1), 1)
        # Text in a dictionary decodes to far more than the footers say.
        filled, hidden = np.flatnonzero(self.selection.group_rows), [0.0]
        if any(types.number_dtype(column.type) is None for column in self.columns):
            for group in filled[:: len(filled) // _SAMPLED_GROUPS + 1]:
                rows = min(int(self.selection.group_rows[group]), _SAMPLED_ROWS)
                hidden.append(
                    sum(self._sample(group, rows, column).nbytes for column in self.columns) / rows - estimate[group]
                )
        return estimate + max(hidden)

    def cuts(self, row_bytes: Array, size: int) -> list[int]:
        """Return the edges of ranges that each take about `size` bytes, or one row."""
        before = np.concatenate([[0], np.cumsum(row_bytes * self.selection.group_rows)])
        marks = np.interp(np.arange(size, before[-1], size), before, self.selection.edges)
        return sorted({0, *map(int, marks), self.rows})

    def _sample(self, group: int, rows: int, column: SourceColumn) -> pa.ChunkedArray:
        """Read a row group's first selected rows. How they are cut and picked shows in their size, so it is frozen."""
        table, picks = self.selection.table, self.selection.selected(group, 0, rows)
        start, stop = (0, rows) if picks is None else (int(picks[0]), int(picks[-1]) + 1)
        column, chunks = replace(column, type=column.narrow_type or column.type), []
        try:
            for array in ColumnReader(table, frozen_steps=True).read(group, column, start, stop):
                first, start = start, start + len(array)
                if picks is not None:
                    array = array.take(picks[np.searchsorted(picks, first) : np.searchsorted(picks, start)] - first)
                chunks.append(cast(array, column.type))
        except DataError as error:
            raise table.index.error(group, column.name, str(error)) from error.__cause__
        return pa.chunked_array(chunks, column.type)


def _identity(selection: Selection) -> Record:
    index = selection.table.index
    # Footers alone would miss a change of values that leaves the sizes and statistics as they were.
    identity = {**selection.identity, "content": content_digest(index.files)}
    if selection.table.chosen_unit and any(leaf.physical == INT96 for each in index.schemas for leaf in each.leaves):
        identity["int96_unit"] = selection.table.chosen_unit
    return identity
