"""The files of a dataset as one table: what every split and filter of it shares."""

import hashlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowfeed._datasets import bitmaps
from rowfeed._datasets.catalog import Catalog, SourceColumn
from rowfeed._datasets.files import read_footers
from rowfeed._datasets.job_output import check_finished
from rowfeed._datasets.table_formats import live_files
from rowfeed._kernels.tables import Array
from rowfeed._parquet import types
from rowfeed._parquet.fallback import Allowance, ArrowReader
from rowfeed._parquet.index import Extent, Index
from rowfeed._parquet.widening import cast as cast
from rowfeed._storage.listing import Listing, relative_names

STEP_ROWS = 1 << 16


class FileTable:
    def __init__(self, listings: Sequence[Listing], chosen: slice = slice(None)) -> None:
        for listing in listings:
            check_finished(listing)
        listings, delta = live_files(listings)
        files, footers = read_footers(listings, chosen)
        declaration = delta.declaration(files) if delta else None
        names = relative_names(listings, files)
        self.index = Index(files, delta.renamed(files, footers) if delta else footers)
        self.catalog = Catalog(self.index, names, declaration)
        # For each row group with deleted rows, a shrunk bitmap of the others.
        self.live_rows = delta.live_rows(self.index) if delta else {}
        self.rows = int(self.index.rows.sum())
        digest = hashlib.sha256()
        for name, file, footer in zip(names, files, footers, strict=True):
            digest.update(f"{name}\0{file.size}\0".encode(errors="surrogateescape") + footer.digest)
        for group, shrunk in self.live_rows.items():
            digest.update(b"%d\0" % group + bitmaps.expand(shrunk).tobytes())
        self.fingerprint = digest.hexdigest()[:32]

    def extent(self, column: SourceColumn) -> Extent:
        if column.by_file is None:
            return self.index.extent(column.path)
        return Extent(8 * self.rows, column.nullable)

    def null_counts(self, column: SourceColumn) -> Array:
        """[groups]: how many rows are null, or -1 where the footers do not say."""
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

    def __init__(self, table: FileTable, allowance: Allowance | None = None) -> None:
        self._index = table.index
        self._arrow = ArrowReader(table.index, allowance or Allowance(64 << 20))

    def read(self, group: int, column: SourceColumn, start: int, stop: int) -> Iterator[pa.Array]:
        """These rows, in arrays of moderate size. Text may come dictionary-encoded."""
        sizes = (min(STEP_ROWS, stop - at) for at in range(start, stop, STEP_ROWS))
        if column.by_file is not None:
            yield from (column.by_file.take(np.full(size, self._index.file[group])) for size in sizes)
        elif column.path not in self._index.schemas[self._index.schema[group]].nodes:
            yield from (pa.nulls(size, column.type) for size in sizes)
        else:
            for array in self._arrow.read(group, column.path, start, stop):
                as_is = array.type == column.type or (
                    types.is_text(types.plain(column.type)) and pa.types.is_dictionary(array.type)
                )
                yield array if as_is else cast(array, column.type)

    def keep_only(self, groups: Collection[int]) -> None:
        """Close the cursors of all other row groups."""
        self._arrow.keep_only(groups)
