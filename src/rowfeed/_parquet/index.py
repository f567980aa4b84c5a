"""The row groups of a set of files, numbered end to end, and where each column lies in them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._errors import DataError, printable
from rowfeed._parquet.footer import CHUNK, Footer
from rowfeed._parquet.page_watch import most_decoded_bytes
from rowfeed._parquet.schema import INT96, ColumnPath, FileSchema
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.files import StoredFile


@dataclass(frozen=True)
class Extent:
    """What the footers say of one column, over all files."""

    bytes: int  # decoded, but with dictionary-encoded text still encoded
    may_have_nulls: bool


class Index:
    """The row groups of some files, as arrays."""

    # Gives [files]: the rows before each that lie in files which were left unopened.
    rows_left_out: Callable[[], Array] | None = None
    # The files stand for tables in memory, and have neither pages nor statistics.
    in_memory = False

    def __init__(self, files: Sequence[StoredFile], footers: Sequence[Footer], int96_unit: str = "ns") -> None:
        self.files, self.int96_unit = list(files), int96_unit
        self.is_local = all(file.store.is_local for file in files)
        numbers: dict[FileSchema, int] = {}
        self.file_schema = np.array([numbers.setdefault(footer.schema, len(numbers)) for footer in footers], np.int64)
        self.schemas = list(numbers)
        counts = [len(footer.rows) for footer in footers]
        # All of these are [groups].
        self.rows: Array = np.concatenate([footer.rows for footer in footers])
        self.file: Array = np.repeat(np.arange(len(footers)), counts)
        self.number_in_file: Array = np.arange(len(self.rows)) - (np.cumsum(counts) - counts)[self.file]
        self._rows_before: Array = np.cumsum(self.rows) - self.rows
        self.schema: Array = self.file_schema[self.file]
        # For each schema, its row groups and their [groups, leaves] chunks.
        tables: list[list[Array]] = [[] for _ in self.schemas]
        for footer in footers:
            tables[numbers[footer.schema]].append(footer.chunks.view(np.int64))
        self._tables = [
            (np.flatnonzero(self.schema == number), np.ascontiguousarray(np.concatenate(parts)).view(CHUNK))
            for number, parts in enumerate(tables)
        ]

    @cached_property
    def first_row(self) -> Array:
        """[groups]: each one's position among the rows of all files. This may have to open those left out."""
        first = self._rows_before
        return first + self.rows_left_out()[self.file] if self.rows_left_out else first

    def file_of(self, group: int) -> StoredFile:
        file: StoredFile = self.files[self.file[group]]
        return file

    def first_file_with(self, schema: FileSchema) -> StoredFile:
        return self.files[int(np.argmax(self.file_schema == self.schemas.index(schema)))]

    def first_row_in_file(self, group: int) -> int:
        return int(self._rows_before[group] - self._rows_before[group - self.number_in_file[group]])

    def place(self, group: int, row: int | None = None) -> str:
        """Name a row group, or one of its rows. A user knows nothing of the row groups of a table in memory."""
        if not len(self.rows):  # it stands in for a request
            return f"Row {row}"
        if not self.in_memory:
            place = f"{self.file_of(group)}, row group {self.number_in_file[group]}"
            return place if row is None else f"{place}, row {row}"
        first = self.first_row_in_file(group)
        rows = f"rows {first} to {first + self.rows[group] - 1}" if row is None else f"row {first + row}"
        return f"{self.file_of(group)}, {rows}"

    def error(self, group: int, column: str, problem: str, row: int | None = None) -> DataError:
        return DataError(f"{self.place(group, row)}, column {column!r}: {printable(problem)}")

    @contextmanager
    def naming(self, group: int, column: str) -> Iterator[None]:
        """Add the file, the row group and the column to an error in reading them."""
        try:
            yield
        except (DataError, pa.ArrowException) as error:
            raise self.error(group, column, str(error)) from error.__cause__

    def chunks(self, path: ColumnPath) -> Array:
        """Return [groups]: the chunks of a column's first leaf. They are zero where it has none."""
        nodes = (schema.nodes.get(path) for schema in self.schemas)
        return self.leaf_chunks([node.leaves[0] if node and node.leaves else None for node in nodes])

    def leaf_chunks(self, leaves: Sequence[int | None]) -> Array:
        """Return [groups]: the chunks of a leaf, given its number in each schema, and zeros where that is None."""
        result = np.zeros(len(self.rows), CHUNK)
        for leaf, (groups, table) in zip(leaves, self._tables, strict=True):
            if leaf is not None:
                if len(self.schemas) == 1:
                    return table[:, leaf]
                result[groups] = table[:, leaf]
        return result

    def chunks_in(self, group: int, path: ColumnPath) -> Array:
        """Return [leaves]: a column's chunks in one row group."""
        node = self.schemas[self.schema[group]].nodes.get(path)
        return self.chunks_of(group)[node.leaves if node else []]

    def chunks_of(self, groups: int | Sequence[int]) -> Array:
        """Return all chunks of a row group, as [leaves], or of several of one schema, as [groups, leaves]."""
        numbers, table = self._tables[self.schema[np.ravel(groups)[0]]]
        result: Array = table[numbers.searchsorted(groups)]
        return result

    def most_decoded_bytes(self, path: ColumnPath) -> Array:
        """Return [groups]: a bound on a column's size in Arrow. It is infinite for INT96, which must be checked."""
        result = np.zeros(len(self.rows))
        for schema, (groups, table) in zip(self.schemas, self._tables, strict=True):
            for number in schema.nodes[path].leaves if path in schema.nodes else ():
                leaf = schema.leaves[number]
                result[groups] += np.inf if leaf.physical == INT96 else most_decoded_bytes(leaf, table[:, number])
        return result

    def extent(self, path: ColumnPath, field_path: ColumnPath = ()) -> Extent:
        size, may_have_nulls = 0, False
        for schema, (groups, table) in zip(self.schemas, self._tables, strict=True):
            filled = self.rows[groups] > 0
            leaves = schema.nodes[path].leaves_of(field_path) if path in schema.nodes else range(0)
            if not leaves:
                may_have_nulls |= bool(filled.any())
            for number in leaves:
                leaf, chunks = schema.leaves[number], table[:, number]
                values = int(chunks["values"][filled].sum())
                size += values * leaf.width if leaf.width else values * 4 + int(chunks["raw_size"][filled].sum())
                may_have_nulls |= leaf.max_level > 0 and bool(chunks["nulls"][filled].any())
        return Extent(size, may_have_nulls)
