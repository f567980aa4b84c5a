"""Recognises tables in memory. A library that was never imported can have made none, so this imports no library."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class TableLike(Protocol):
    """A pandas or Polars frame, an Arrow table or record batch, or a Hugging Face `Dataset`."""

    @property
    def shape(self) -> tuple[int, int]: ...


Tables = TableLike | Sequence[TableLike] | Mapping[str, Any]

_TABLES = ("pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch", "datasets.Dataset")
# What is easily taken for a table, and how to get one from it.
_NEAR_MISSES = {
    "datasets.DatasetDict": "Choose one of its splits, such as source['train']",
    "datasets.IterableDatasetDict": "Load it without streaming=True, or give the hf:// path of its Parquet files",
    "datasets.IterableDataset": "Load it without streaming=True, or give the hf:// path of its Parquet files",
    "polars.LazyFrame": "Give source.collect()",
    "pyarrow.RecordBatchReader": "Give source.read_all()",
    "pyarrow.dataset.Dataset": "Give the paths of its files, or source.to_table()",
}


def is_instance(value: Any, name: str) -> bool:
    """Return whether a value is of the class with this dotted name."""
    module, _, attribute = name.rpartition(".")
    # A user's own module may be called `datasets`, and have any `Dataset`.
    if module == "datasets" and "datasets.arrow_dataset" not in sys.modules:
        return False
    kind = getattr(sys.modules.get(module), attribute, None)
    return isinstance(kind, type) and isinstance(value, kind)


def is_table(value: Any) -> bool:
    return any(is_instance(value, name) for name in _TABLES)


def holds_tables(source: Any) -> bool:
    """Return whether a source is a table in memory, a list that starts with one, or a dict of arrays."""
    return _is_dict_of_arrays(source) or is_table(source[0] if isinstance(source, list | tuple) and source else source)


def _is_dict_of_arrays(source: Any) -> bool:
    if not isinstance(source, Mapping) or not source:
        return False
    return all(
        isinstance(each, list | range) or (hasattr(each, "__array__") and not is_table(each))
        for each in source.values()
    )


def tables_in(source: Any) -> list[Any]:
    """Return the tables that a source stands for, or none if it may be paths."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    items = [item for item in items if not isinstance(item, str)]
    for name, repair in _NEAR_MISSES.items():
        if items and is_instance(items[0], name):
            raise TypeError(f"The source is a {name}, which is not one table in memory. {repair}.")
    if _is_dict_of_arrays(source):
        return [source]
    tables = list(filter(is_table, items))
    if tables and isinstance(source, list | tuple) and len(tables) < len(source):
        raise TypeError("A list of sources must hold only tables or only paths. To read both, use a Mix.")
    return tables


def has_own_format(dataset: Any) -> bool:
    """Return whether a Hugging Face dataset's items differ from its plain rows, through `with_format` or the like."""
    return dataset.format["type"] is not None or dataset.format["columns"] != dataset.column_names
