"""ParquetDataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from rowfeed._kernels.tables import Array
from rowfeed._sources.catalog import usable
from rowfeed._sources.table import FileTable
from rowfeed._storage.listing import Listing, Paths, list_paths


class ParquetDataset:
    """Parquet files and their footers. Open it once to share it among loaders.

    Args:
        paths: A file, folder or glob pattern, or a list of them. A repeated path is read again.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Any = None,
    ) -> None:
        self._open(list_paths(paths, filesystem, storage_options, cache))
        for column in self._table.catalog.flattened(self._table.catalog.top_level):
            usable(column, absent_is_null=True)

    def _open(self, listings: Sequence[Listing]) -> None:
        self._table = FileTable(listings)

    @classmethod
    def _of(cls, source: "ParquetDataset | Paths") -> "ParquetDataset":
        """The dataset for a source argument. Files may conflict in columns that are never read."""
        if isinstance(source, ParquetDataset):
            return source
        dataset = cls.__new__(cls)
        dataset._open(list_paths(source))
        return dataset

    def __len__(self) -> int:
        return int(self._group_rows.sum())

    @property
    def schema(self) -> pa.Schema:
        """The columns' types over all files, with partition keys last."""
        return pa.schema(
            pa.field(column.name, column.type, column.nullable) for column in self._table.catalog.top_level
        )

    def __repr__(self) -> str:
        index = self._table.index
        return f"ParquetDataset({len(self):,} rows, {len(index.rows):,} row groups, {len(index.files):,} files)"

    @property
    def _group_rows(self) -> Array:
        """[groups]: how many rows of each row group are selected."""
        return self._table.index.rows

    def _selected(self, group: int, start: int, stop: int) -> Array | None:
        """The row numbers of a row group's selected rows `start` to `stop`. None if all are selected."""
        return None

    @property
    def _identity(self) -> dict[str, Any]:
        return {"rows": len(self), "data": self._table.fingerprint, "selection": "all rows"}
