"""The files of a dataset as one table: what every split and filter of it shares."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._arrays import Array, edges_of
from rowfeed._parquet import types
from rowfeed._parquet.fallback import Allowance, ArrowReader
from rowfeed._parquet.index import Extent, Index
from rowfeed._parquet.metadata import shared_metadata
from rowfeed._parquet.widening import cast
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import relative_names
from rowfeed._tables.catalog import Catalog, SourceColumn
from rowfeed._tables.files.listed import ListedFiles
from rowfeed._tables.filters import bitmaps
from rowfeed._tables.memory.reader import MemoryReader

STEP_ROWS = 1 << 16

# By a question and a column's name: what its first rows have shown, as JSON.
Findings = dict[str, dict[str, Any]]


class FileTable:
    """The row groups and columns of the listed files, or of a `chosen` slice of them.

    The `excluded` files lie in partitions that a filter rules out. They are not opened, and are no part of the table.
    """

    def __init__(
        self, listed: ListedFiles, chosen: slice = slice(None), excluded: frozenset[StoredFile] = frozenset()
    ) -> None:
        files, footers = listed.read_footers(chosen, excluded)
        delta, names = listed.delta, relative_names(listed.listings, files)
        keys = listed.partition_keys(files, [file for file in listed.candidates if file in excluded])
        self.index = Index(files, delta.renamed(files, footers) if delta else footers, listed.int96_unit)
        # For each file, if they stand for tables in memory.
        self.memory_rows = [listed.memory_rows[file] for file in files if listed.memory_rows]
        self.index.in_memory = bool(self.memory_rows)
        left_out = {name for rows in self.memory_rows for name in rows.left_out}
        self.catalog = Catalog(self.index, keys, delta.schema if delta else None, left_out)
        # The unit of INT96 times, unless it is the default or a log's.
        self.chosen_unit = None if delta or listed.int96_unit == "ns" else listed.int96_unit
        # All files, if some were excluded.
        self.listed = listed if excluded else None
        if excluded:
            self.index.rows_left_out = partial(listed.rows_left_out, files, excluded)
        # For each row group with deleted rows, a shrunk bitmap of the others.
        self.live_rows = delta.live_rows(self.index) if delta else {}
        self.rows = int(self.index.rows.sum())
        self.findings: Findings = {}
        self.stands_in = False  # it has no rows, and stands for any that a request may bring
        digest, contents = hashlib.sha256(), list[bytes]()
        for name, file, footer in zip(names, files, footers, strict=True):
            contents.append(b"%d\0" % file.size + footer.digest)
            digest.update(f"{name}\0".encode(errors="surrogateescape") + contents[-1])
        for group, shrunk in self.live_rows.items():
            live = bitmaps.expand(shrunk).tobytes()
            digest.update(b"%d\0" % group + live)
            contents[self.index.file[group]] += hashlib.sha256(live).digest()
        # Each file's name, and what tells it from another file of that name.
        self.signatures = list(zip(names, contents, strict=True))
        self.fingerprint = digest.hexdigest()[:32]

    def schema_metadata(self) -> dict[bytes, bytes]:
        """Return the metadata that holds for a copy of the rows, such as Hugging Face's label names."""
        return shared_metadata(self.index, [rows.schema.metadata for rows in self.memory_rows])

    def extent(self, column: SourceColumn) -> Extent:
        if self.stands_in:
            return Extent(0, may_have_nulls=True)
        if column.by_file is None:
            return self.index.extent(column.path, column.field_path)
        return Extent(8 * self.rows, column.nullable)

    def null_counts(self, column: SourceColumn) -> Array:
        """Return [groups]: how many rows are null, or -1 where the footers do not say."""
        index = self.index
        if column.by_file is not None:
            return np.where(column.by_file.is_null().to_numpy(zero_copy_only=False)[index.file], index.rows, 0)
        counts = index.chunks(column.path)["nulls"].copy()
        for number, schema in enumerate(index.schemas):
            groups, node = index.schema == number, schema.nodes.get(column.path)
            if node is None or pa.types.is_null(node.type):
                counts[groups] = index.rows[groups]
            elif not node.nullable:
                counts[groups] = 0
            elif pa.types.is_nested(types.storage(node.type)):
                # A leaf's count takes in empty lists and null elements.
                counts[groups] = -1
        return counts


class ColumnReader:
    """Reads a table's columns as Arrow arrays of the table's types."""

    def __init__(self, table: FileTable, allowance: Allowance | None = None, frozen_steps: bool = False) -> None:
        self.index = table.index
        self._arrow: ArrowReader | MemoryReader
        if table.memory_rows:
            self._arrow = MemoryReader(table.index, table.memory_rows)
        else:
            self._arrow = ArrowReader(table.index, allowance or Allowance(64 << 20), frozen_steps)

    def read(self, group: int, column: SourceColumn, start: int, stop: int) -> Iterator[pa.Array]:
        """Yield these rows in arrays of moderate size. Text may come dictionary-encoded."""
        if column.whole:
            yield from (field_of(lists, column) for lists in self.read(group, column.whole, start, stop))
        elif self._is_stored(group, column):
            yield from (_conformed(array, column) for array in self._arrow.read(group, column.path, start, stop))
        else:
            yield from (
                self._constant(group, column, min(STEP_ROWS, stop - at)) for at in range(start, stop, STEP_ROWS)
            )

    def read_groups(self, groups: Sequence[int], column: SourceColumn) -> pa.ChunkedArray:
        """Read all rows of some small row groups of one file. Text may come dictionary-encoded."""
        if self._is_stored(groups[0], column):
            return pa.chunked_array([_conformed(each, column) for each in self._arrow.read_groups(groups, column.path)])
        return pa.chunked_array([self._constant(groups[0], column, int(self.index.rows[groups].sum()))])

    def footer(self, file: int) -> pq.FileMetaData:
        """Return a file's footer as PyArrow parses it, which later reads then share."""
        return self._arrow.footer(file)

    def keep_only(self, groups: Collection[int]) -> None:
        """Close the cursors of all other row groups."""
        self._arrow.keep_only(groups)

    def close_cursor(self, group: int, column: SourceColumn) -> None:
        """Close a cursor that stopped within a row group whose other rows are not wanted."""
        self._arrow.close_cursor(group, column.path)

    def _is_stored(self, group: int, column: SourceColumn) -> bool:
        return column.by_file is None and column.path in self.index.schemas[self.index.schema[group]].nodes

    def _constant(self, group: int, column: SourceColumn, rows: int) -> pa.Array:
        """Return the values of a partition key, or the nulls of a column that the file lacks."""
        if column.by_file is None:
            return pa.nulls(rows, column.type)
        return column.by_file.take(np.full(rows, self.index.file[group]))


def field_of(lists: pa.Array, column: SourceColumn) -> pa.Array:
    """Return lists of one field of the structs in `lists`."""
    values, offsets = lists.flatten(), edges_of(lists.value_lengths().fill_null(0).to_numpy())
    for name in column.field_path:
        values = values.flatten()[values.type.get_field_index(name)]
    return pa.LargeListArray.from_arrays(offsets, values, column.type, mask=lists.is_null())


def _conformed(array: pa.Array, column: SourceColumn) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        wanted, found = types.plain(column.type), array.type.value_type
        if types.is_text(wanted) and types.is_text(found):
            return array
    return cast(array, column.type)
