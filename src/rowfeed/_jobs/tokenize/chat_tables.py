"""Undoes what a table does to conversations, whose shape varies from row to row.

A struct has the fields of all rows, so one tool's call would get the others' arguments, as nulls. A field has one type
for all rows, so 3 may become 3.0, or the table may hold JSON text in its place.
"""

import json
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._jobs.tokenize.records import chat_as_json
from rowfeed._jobs.tokenize.spans import Columns
from rowfeed._tables.memory.frames import is_instance
from rowfeed._text.chat.rows import SYSTEM_COLUMNS

FieldPath = tuple[str, ...]  # a column's name and those of fields in it; a list adds nothing


def chats_in_table(rows: pa.Table, as_json: set[FieldPath]) -> list[dict[str, Any] | str]:
    """Return each row as plain values, or why it cannot be read."""
    try:
        # Without this option, PyArrow takes a much quicker way.
        records = rows.to_pylist(maps_as_pydicts="lossy" if "map<" in str(rows.schema.types) else None)
        for name in rows.column_names:
            if any(path[0] == name for path in as_json) or any(map(_has_null_fields, rows[name].chunks)):
                for record in records:
                    record[name] = _restored(record[name], (name,), as_json)
    except ValueError as error:
        if len(rows) > 1:
            return [chat for row in range(len(rows)) for chat in chats_in_table(rows.slice(row, 1), as_json)]
        kind = "UTF-8" if isinstance(error, UnicodeError) else "JSON in a field of that type"
        return [f"is not valid {kind}. Repair it, or remove the row."]
    return list(records)


def with_objects_as_json(source: Any, columns: Columns) -> Any:
    """Return pandas frames with their conversations as JSON text, which Arrow cannot change. Other sources pass."""
    if isinstance(source, list | tuple) and source and is_instance(source[0], "pandas.DataFrame"):
        return [with_objects_as_json(frame, columns) for frame in source]
    if not is_instance(source, "pandas.DataFrame") or not (names := columns.document_columns(source.columns)):
        return source
    objects = [name for name in names if source[name].dtype == object and name not in (*columns.keep, *SYSTEM_COLUMNS)]
    frame = source[[name for name in columns.names(source.columns) if name in source.columns]]
    return frame.assign(**{name: frame[name].map(_cell_as_text, na_action="ignore") for name in objects})


def comes_from_arrow(source: Any) -> bool:
    datasets = ("datasets.Dataset", "datasets.IterableDataset")
    return hasattr(source, "__arrow_c_stream__") or any(is_instance(source, name) for name in datasets)


@dataclass(frozen=True)
class RowsWithoutNulls:
    """The rows of a table that is read as Python values."""

    rows: Iterable[Any]
    columns: Columns

    def __iter__(self) -> Iterator[Any]:
        for row in self.rows:
            if isinstance(row, Mapping):
                yield {**row, **{name: _restored(row[name]) for name in self.columns.document_columns(row)}}
            else:
                yield _restored(row)


def _cell_as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, np.ndarray):  # the frame came from Arrow, or it would have a list
        value = _restored(value)
    return chat_as_json([value] if isinstance(value, dict) and "role" in value else value)


def _has_null_fields(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(field.null_count or _has_null_fields(field) for field in array.flatten())
    return hasattr(array, "flatten") and not pa.types.is_map(array.type) and _has_null_fields(array.flatten())


def _restored(value: Any, path: FieldPath = (), as_json: Container[FieldPath] = ()) -> Any:
    """Drop null fields, and parse those that hold JSON, in which a null is the data's own."""
    if isinstance(value, dict):
        return {key: _restored(item, (*path, key), as_json) for key, item in value.items() if item is not None}
    if isinstance(value, list | np.ndarray):
        return [_restored(item, path, as_json) for item in value]
    return json.loads(value) if path in as_json and value is not None else value
