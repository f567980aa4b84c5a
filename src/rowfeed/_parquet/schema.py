"""One file's schema: its columns as Arrow types, tied to the leaves that store them."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._arrays import Array
from rowfeed._core import Damaged
from rowfeed._parquet import types
from rowfeed._parquet.labels import label_names

BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE, BYTE_ARRAY, FIXED_LEN_BYTE_ARRAY = range(8)
_OPTIONAL, _REPEATED = 1, 2
_WIDTHS = {BOOLEAN: 1, INT32: 4, INT64: 8, INT96: 12, FLOAT: 4, DOUBLE: 8}
_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
MAX_NESTING = 64
_NOT_ARROW = "its schema is not one that Arrow can describe"

ColumnPath = tuple[str, ...]


@dataclass(frozen=True)
class Leaf:
    """A Parquet column: the innermost values of one field, with their levels."""

    physical: int
    width: int  # bytes per value; 0 where that varies
    max_level: int  # the definition level of a value that is present
    # For each list that it lies in, outermost first, the lowest definition level of an element of that list.
    list_levels: tuple[int, ...]
    unit: str | None  # of a time or timestamp, as stored

    @property
    def lists(self) -> int:
        return len(self.list_levels)

    @property
    def element_level(self) -> int:
        return self.list_levels[-1] if self.list_levels else 0


@dataclass(frozen=True)
class Node:
    """A top-level column, or a field of a struct."""

    type: pa.DataType
    nullable: bool
    leaves: range

    def leaves_of(self, field_path: ColumnPath) -> range:
        """Return the leaves of one field of a list of structs, or without a path all leaves."""
        if not field_path:
            return self.leaves
        kind, first = self.type.value_type if types.is_list(self.type) else pa.null(), self.leaves.start
        for name in field_path:
            if not pa.types.is_struct(kind) or (place := kind.get_field_index(name)) < 0:
                return range(0)
            first += sum(count_leaves(kind.field(before).type) for before in range(place))
            kind = kind.field(place).type
        return range(first, first + count_leaves(kind))


class FileSchema:
    """The columns of all files whose footers describe them alike."""

    def __init__(self, arrow: pa.Schema, parquet: pq.ParquetSchema, elements: Array) -> None:
        self.pandas_indexes, self.label_names = pandas_indexes(arrow), label_names(arrow)
        levels = list(_leaf_levels(elements))
        if len(levels) > len(parquet):
            raise Damaged(_NOT_ARROW)
        self.leaves = [
            _leaf(physical, parquet.column(number), max_level, list_levels)
            for number, (physical, max_level, list_levels) in enumerate(levels)
        ]
        # Text that is JSON is read as any text is.
        self.json_leaves = {
            number for number in range(len(levels)) if parquet.column(number).logical_type.type == "JSON"
        }
        self.nodes: dict[ColumnPath, Node] = {}
        self.repeated_names: set[ColumnPath] = set()
        if self._add_nodes((), list(arrow), 0, nullable=False) != len(self.leaves):
            raise Damaged(_NOT_ARROW)

    def renamed(self, names: Mapping[str, str]) -> "FileSchema":
        """Return a schema of only the top-level columns that are keys of `names`, under its values."""
        result = copy.copy(self)
        result.nodes = {(names[path[0]], *path[1:]): node for path, node in self.nodes.items() if path[0] in names}
        return result

    def _add_nodes(self, parent: ColumnPath, fields: list[pa.Field], first_leaf: int, nullable: bool) -> int:
        for field in fields:
            path, stop = (*parent, field.name), first_leaf + count_leaves(field.type)
            if path in self.nodes:
                self.repeated_names.add(path)
            self.nodes[path] = Node(field.type, nullable or field.nullable, range(first_leaf, stop))
            if pa.types.is_struct(field.type):
                self._add_nodes(path, list(field.type), first_leaf, nullable or field.nullable)
            first_leaf = stop
        return first_leaf


def count_leaves(kind: pa.DataType) -> int:
    return len(types.leaf_types(kind))


def pandas_indexes(schema: pa.Schema) -> list[str]:
    """Return the names of the columns in which pandas saved a frame's index."""
    try:
        return [name for name in schema.pandas_metadata["index_columns"] if isinstance(name, str)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []


def stores_as_is(leaf: Leaf, kind: pa.DataType, dtype: np.dtype[Any] | None) -> bool:
    """Return whether the leaf's plain bytes are values of Arrow type `kind`, as `dtype` or else as text."""
    if dtype is None:
        return leaf.physical == BYTE_ARRAY and types.is_text(kind)
    if types.stored_dtype(kind) != dtype or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return False
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        return leaf.unit == kind.unit and leaf.width == dtype.itemsize
    wanted = {"b": (BOOLEAN,), "f": (FLOAT, DOUBLE, FIXED_LEN_BYTE_ARRAY)}.get(dtype.kind, (INT32, INT64))
    return leaf.physical in wanted and leaf.width == dtype.itemsize


def _leaf(physical: int, column: Any, max_level: int, list_levels: tuple[int, ...]) -> Leaf:
    width = column.length if physical == FIXED_LEN_BYTE_ARRAY else _WIDTHS.get(physical, 0)
    timed = column.logical_type.type in ("TIME", "TIMESTAMP")
    unit = _UNITS.get(json.loads(column.logical_type.to_json())["timeUnit"]) if timed else None
    return Leaf(physical, width, max_level, list_levels, unit)


def _leaf_levels(elements: Array) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """Yield each leaf's type and levels, from the schema's tree, which is listed depth first."""
    root, *rest = elements.tolist()
    # For each open group: its children still to come, and its levels.
    groups: list[list[Any]] = [[root[2], 0, ()]]
    for physical, repetition, children in rest:
        while len(groups) > 1 and groups[-1][0] <= 0:
            groups.pop()
        groups[-1][0] -= 1
        _, max_level, list_levels = groups[-1]
        if repetition in (_OPTIONAL, _REPEATED):
            max_level += 1
        if repetition == _REPEATED:
            list_levels = (*list_levels, max_level)
        if physical >= 0 and children <= 0:
            yield physical, max_level, list_levels
        else:
            groups.append([children, max_level, list_levels])
        if len(groups) > MAX_NESTING:
            raise Damaged(f"its schema nests deeper than the limit of {MAX_NESTING} levels")


def check_nesting(elements: Array) -> None:
    """Refuse a schema that nests too deeply, before PyArrow's parser recurses into it."""
    for _ in _leaf_levels(elements):
        pass
