"""Parquet files, where they lie, as shuffled training batches."""

import importlib as _importlib
import typing as _typing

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

# Imported at first use, which keeps `import rowfeed` quick.
_LAZY = {
    "Mix": "_sources.mix",
    "TokenDataset": "_sources.tokens",
    "get_worker_assignment": "_jobs.assignment",
    "preprocess": "_jobs.preprocess",
    "register_dataset": "_jobs.registry",
    "reshard": "_jobs.reshard",
    "tokenize": "_jobs.tokenize",
}
_ADAPTERS = ("ray", "tensorflow", "torch", "transformers")


def __getattr__(name: str) -> _typing.Any:
    if name in _ADAPTERS:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY:
        return getattr(_importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
