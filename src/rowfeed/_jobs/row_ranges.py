"""Reads any range of a Parquet dataset's rows as Arrow tables, so that tasks need not follow its layout."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._datasets.catalog import SourceColumn, usable
from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._datasets.job_output import Record
from rowfeed._datasets.table import ColumnReader, cast
from rowfeed._errors import DataError
from rowfeed._jobs.fingerprints import content_digest
from rowfeed._kernels.tables import Array
from rowfeed._parquet import types

_SAMPLED_GROUPS, _SAMPLED_ROWS = 16, 128


class RowRanges:
    """Rows are numbered over the dataset's selected rows. Any thread may read."""

    def __init__(self, dataset: ParquetDataset, names: Sequence[str] | None) -> None:
        self.dataset, catalog = dataset, dataset._table.catalog
        chosen = catalog.top_level if names is None else [catalog.find(name) for name in names]
        self.columns = [usable(column, absent_is_null=True) for column in chosen]
        self.schema = pa.schema((column.name, column.type) for column in self.columns)
        self._edges: Array = np.concatenate([[0], np.cumsum(dataset._group_rows)])  # [groups + 1]
        self.rows = int(self._edges[-1])
        self._readers: dict[int, ColumnReader] = {}  # by thread

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def identity(self) -> Record:
        # Footers alone would miss a change of values that leaves the sizes and statistics as they were.
        return {**self.dataset._identity, "content": content_digest(self.dataset._table.index.files)}

    def read(self, start: int, stop: int, most: int) -> Iterator[pa.Table]:
        """These rows, in tables of at most `most`."""
        # A reader goes on from where it stopped, so a thread decodes a giant row group only once.
        reader = self._readers.setdefault(threading.get_ident(), ColumnReader(self.dataset._table))
        while start < stop:
            group, first = self._find(start)
            count = min(stop - start, int(self._edges[group + 1]) - start, most)
            reader.keep_only([group])
            yield self._table(reader, group, first, first + count)
            start += count

    def close(self) -> None:
        for reader in self._readers.values():
            reader.keep_only(())

    def place(self, row: int) -> str:
        index, (group, _) = self.dataset._table.index, self._find(row)
        return f"{index.file_of(group)}, row group {index.number_in_file[group]}"

    def row_bytes(self) -> Array:
        """[groups]: about how many bytes a row takes in memory."""
        table = self.dataset._table
        stored = np.zeros(len(table.index.rows))
        for leaf in (leaf for column in self.columns for leaf in table.catalog.leaves(column)):
            chunks, element = table.index.chunks(leaf.path), getattr(leaf.type, "storage_type", leaf.type)
            while types.is_list(element):
                element = element.value_type
            dtype = types.number_dtype(element)
            stored += np.maximum(chunks["raw_size"], chunks["values"] * (4 if dtype is None else dtype.itemsize))
        estimate: Array = np.maximum(stored / np.maximum(table.index.rows, 1), 1)
        # Text in a dictionary decodes to far more than the footers say.
        filled, hidden = np.flatnonzero(self.dataset._group_rows), [0.0]
        if any(types.number_dtype(column.type) is None for column in self.columns):
            for group in filled[:: len(filled) // _SAMPLED_GROUPS + 1]:
                start = int(self._edges[group])
                sample = next(self.read(start, self.rows, _SAMPLED_ROWS))
                hidden.append(sample.nbytes / len(sample) - estimate[group])
            self.close()
        return estimate + max(hidden)

    def cuts(self, row_bytes: Array, size: int) -> list[int]:
        """The edges of ranges that each take about `size` bytes, or one row."""
        before = np.concatenate([[0], np.cumsum(row_bytes * self.dataset._group_rows)])
        marks = np.interp(np.arange(size, before[-1], size), before, self._edges)
        return sorted({0, *map(int, marks), self.rows})

    def _find(self, row: int) -> tuple[int, int]:
        group = int(np.searchsorted(self._edges, row, side="right")) - 1
        return group, row - int(self._edges[group])

    def _table(self, reader: ColumnReader, group: int, start: int, stop: int) -> pa.Table:
        picks = self.dataset._selected(group, start, stop)
        if picks is not None:
            start, stop = int(picks[0]), int(picks[-1]) + 1
        columns = [self._column(reader, group, column, start, stop, picks) for column in self.columns]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def _column(
        self, reader: ColumnReader, group: int, column: SourceColumn, start: int, stop: int, picks: Array | None
    ) -> pa.ChunkedArray:
        chunks = []
        try:
            for array in reader.read(group, column, start, stop):
                first, start = start, start + len(array)
                if picks is not None:
                    array = array.take(picks[np.searchsorted(picks, first) : np.searchsorted(picks, start)] - first)
                chunks.append(array if array.type == column.type else cast(array, column.type))
        except DataError as error:
            raise self.dataset._table.index.error(group, column.name, str(error)) from error.__cause__
        return pa.chunked_array(chunks, column.type)
