"""Lets tables in memory stand in for Parquet files, so that filters, splits, loaders and jobs need not know of them.

Each table gets a footer, and a reader in the place of PyArrow's. The core copies plain numbers from where they lie.
All else is filled in from Arrow arrays, as it is for any chunk that the direct decoder leaves.
"""

import hashlib
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._parquet.footer import Footer
from rowfeed._storage.files import StoredFile
from rowfeed._storage.in_memory import memory_file
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.files.delta import DeltaFiles
from rowfeed._tables.files.listed import ListedFiles
from rowfeed._tables.memory.footers import digest_of_values, footer_of
from rowfeed._tables.memory.reader import MemoryRows
from rowfeed._tables.table import FileTable


class ListedTables(ListedFiles):
    """Each table is one file. That file's bytes are the table's digest, by which jobs and stores know it."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self.listings, self.delta, self.int96_unit = [], DeltaFiles(None), "ns"
        rows = [MemoryRows(table) for table in tables]
        for each in rows:
            if not each.schema:
                raise DataError(next(iter(each.problems.values()), "The table has no columns."))
        self._footers = [footer_of(each) for each in rows]
        self.candidates = [
            memory_file(f"Table {number}", footer.digest, footer.digest.hex())
            for number, footer in enumerate(self._footers)
        ]
        self.memory_rows = dict(zip(self.candidates, rows, strict=True))

    def partition_keys(self, files: Sequence[StoredFile], others: Sequence[StoredFile] = ()) -> dict[str, SourceColumn]:
        """Return the only columns that the footers lack: those that are an error to read."""
        problems = (pair for file in files for pair in self.memory_rows[file].problems.items())
        return {name: SourceColumn((name,), pa.null(), True, conflict=problem) for name, problem in problems}

    def read_footers(self, chosen: slice, excluded: Set[StoredFile]) -> tuple[list[StoredFile], list[Footer]]:
        if not self.candidates[chosen]:
            raise ValueError(f"There are {len(self.candidates):,} tables, and none of them is chosen.")
        return self.candidates[chosen], self._footers[chosen]


def contents_of(table: FileTable, columns: Iterable[SourceColumn]) -> dict[str, Any]:
    """Return, as JSON, what tells these columns from others that have the same footers."""
    files = [[file.path, file.size, file.version] for file in table.index.files]
    return {"files": files, **({"values": thorough_digest(table, columns)} if table.index.in_memory else {})}


def thorough_digest(table: FileTable, columns: Iterable[SourceColumn], most_bytes: int = 1 << 62) -> str:
    """Digest these columns of tables in memory, for work that reads them all anyway. A fingerprint may only sample."""
    index, digest, names = table.index, hashlib.sha256(), sorted({column.path[0] for column in columns})
    for file, rows in enumerate(table.memory_rows):
        nodes, groups = index.schemas[index.file_schema[file]].nodes, np.flatnonzero(index.file == file).tolist()
        sized = {
            rows.schema.names.index(name): (
                nodes[name,].type,
                sum(int(index.chunks_in(group, (name,))["raw_size"].sum()) for group in groups),
            )
            for name in names
            if (name,) in nodes
        }
        digest.update(digest_of_values(rows, sized, most_bytes // len(table.memory_rows)))
    return digest.hexdigest()[:32]


def values_in_memory(table: FileTable, column: SourceColumn, dtype: np.dtype[Any]) -> list[tuple[int, Array]]:
    """Return a column's chunks, each with its first row, if all hold numbers of this type and no null."""
    chunks, first = [], 0
    for rows in table.memory_rows if len(column.path) == 1 and dtype.kind in "iuf" else ():
        if rows.order is not None or (number := rows.schema.get_field_index(column.path[0])) < 0:
            return []
        values = rows.column(number).values
        if values.null_count or values.type != column.type or values.type != pa.from_numpy_dtype(dtype):
            return []
        for chunk in rows.column(number).chunks:
            chunks.append((first, np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)))
            first += len(chunk)
    return chunks
