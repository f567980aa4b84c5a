"""Parquet files, where they lie, as shuffled training batches."""

from rowfeed._columns.specs import Category, Column, Padded, Ragged, RowIndex, Stack
from rowfeed._errors import DataError, Error, JobError, RowfeedWarning, StateError
from rowfeed._loader.loader import Loader
from rowfeed._sources.dataset import ParquetDataset

__version__ = "0.1.0"

__all__ = [
    "Category",
    "Column",
    "DataError",
    "Error",
    "JobError",
    "Loader",
    "Padded",
    "ParquetDataset",
    "Ragged",
    "RowIndex",
    "RowfeedWarning",
    "Stack",
    "StateError",
]
