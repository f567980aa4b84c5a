"""Joins a loader's `source` and `columns`."""

from rowfeed._columns.choose import Columns
from rowfeed._columns.parquet_rows import ParquetRows
from rowfeed._columns.resolve import Wishes
from rowfeed._columns.rows import Rows
from rowfeed._columns.token_rows import TokenRows
from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._datasets.tokens import TokenDataset
from rowfeed._storage.listing import Paths

Source = ParquetDataset | TokenDataset | Paths


def open_rows(source: Source, columns: Columns, wishes: Wishes) -> Rows:
    if isinstance(source, TokenDataset):
        return TokenRows(source, columns, wishes)
    return ParquetRows(ParquetDataset._of(source), columns, wishes)
