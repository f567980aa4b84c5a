"""Parquet files, where they lie, as shuffled training batches."""

import importlib as _importlib
import typing as _typing

from rowfeed._errors import DataError, Error, JobError, RowfeedWarning, StateError

__version__ = "0.2.0"

__all__ = [
    "Audio",
    "ByLength",
    "Category",
    "Column",
    "DataError",
    "Error",
    "Features",
    "Groups",
    "Image",
    "JobError",
    "Loader",
    "MapDataset",
    "Mix",
    "Padded",
    "ParquetDataset",
    "Ragged",
    "RowIndex",
    "RowfeedWarning",
    "Sliding",
    "SourceIndex",
    "Stack",
    "StateError",
    "TokenDataset",
    "Tokens",
    "get_worker_assignment",
    "preprocess",
    "register_dataset",
    "reshard",
    "tokenize",
    "tokenize_chat",
]

# Names are imported at first use, so that a worker process loads only what its task needs.
_HOMES = {
    **dict.fromkeys(
        ["Category", "Column", "Padded", "Ragged", "RowIndex", "Sliding", "SourceIndex", "Stack", "Tokens"],
        "_columns.specs",
    ),
    "Features": "_features.features",
    "Groups": "_tables.groups",
    "ByLength": "_loader.by_length",
    **dict.fromkeys(["Audio", "Image"], "_columns.media_specs"),
    "Loader": "_loader.loader",
    "MapDataset": "_loader.map_dataset",
    "Mix": "_mix",
    "ParquetDataset": "_tables.dataset",
    "TokenDataset": "_tokens.token_dataset",
    "get_worker_assignment": "_jobs.assignment",
    "preprocess": "_jobs.preprocess.job",
    "register_dataset": "_jobs.preprocess.registry",
    "reshard": "_jobs.reshard.arguments",
    "tokenize": "_jobs.tokenize.text",
    "tokenize_chat": "_jobs.tokenize.chat",
}
_ADAPTERS = ("ray", "tensorflow", "torch", "transformers")

if _typing.TYPE_CHECKING:
    from rowfeed._columns.media_specs import Audio, Image
    from rowfeed._columns.specs import Category, Column, Padded, Ragged, RowIndex, Sliding, SourceIndex, Stack, Tokens
    from rowfeed._features.features import Features
    from rowfeed._jobs.assignment import get_worker_assignment
    from rowfeed._jobs.preprocess.job import preprocess
    from rowfeed._jobs.preprocess.registry import register_dataset
    from rowfeed._jobs.reshard.arguments import reshard
    from rowfeed._jobs.tokenize.chat import tokenize_chat
    from rowfeed._jobs.tokenize.text import tokenize
    from rowfeed._loader.by_length import ByLength
    from rowfeed._loader.loader import Loader
    from rowfeed._loader.map_dataset import MapDataset
    from rowfeed._mix import Mix
    from rowfeed._tables.dataset import ParquetDataset
    from rowfeed._tables.groups import Groups
    from rowfeed._tokens.token_dataset import TokenDataset
else:

    def __getattr__(name: str) -> object:
        if name in _ADAPTERS:
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
