"""The files of a dataset as one table: what every split and filter of it shares."""

import hashlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.fallback import ArrowReader
from rowfeed._parquet.index import Extent, Index
from rowfeed._sources.catalog import Catalog, SourceColumn
from rowfeed._sources.files import read_footers
from rowfeed._storage.listing import Listing, relative_names


class FileTable:
    def __init__(self, listings: Sequence[Listing]) -> None:
        files, footers = read_footers(listings)
        names = relative_names(listings, files)
        self.index = Index(files, footers)
        self.catalog = Catalog(self.index, names)
        self.rows = int(self.index.rows.sum())
        digest = hashlib.sha256()
        for name, file, footer in zip(names, files, footers, strict=True):
            digest.update(f"{name}\0{file.size}\0".encode(errors="surrogateescape") + footer.digest)
        self.fingerprint = digest.hexdigest()[:32]

    def extent(self, column: SourceColumn) -> Extent:
        if column.by_file is None:
            return self.index.extent(column.path)
        return Extent(8 * self.rows, column.nullable)


class ColumnReader:
    """Reads a table's columns as Arrow arrays of the table's types."""

    def __init__(self, table: FileTable) -> None:
        self._index = table.index
        self._arrow = ArrowReader(table.index)

    def read(self, group: int, column: SourceColumn, start: int, stop: int) -> Iterator[pa.Array]:
        """These rows, in arrays of moderate size. Text may come dictionary-encoded."""
        if column.by_file is not None:
            yield column.by_file.take(np.full(stop - start, self._index.file[group]))
        elif column.path not in self._index.schemas[self._index.schema[group]].nodes:
            yield pa.nulls(stop - start, column.type)
        else:
            for array in self._arrow.read(group, column.path, start, stop):
                as_is = array.type == column.type or (
                    types.is_text(types.plain(column.type)) and pa.types.is_dictionary(array.type)
                )
                yield array if as_is else cast(array, column.type)

    def keep_only(self, groups: Collection[int]) -> None:
        """Close the cursors of all other row groups."""
        self._arrow.keep_only(groups)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        if pa.types.is_null(array.type):
            return pa.nulls(len(array), kind)
        if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(array.type):
            array = array.dictionary_encode()
        return array.cast(kind)
    except pa.ArrowException as error:
        raise DataError(f"its values do not fit {kind}, the column's type over all files: {error}") from None
