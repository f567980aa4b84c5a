"""Works out what a column holds: its elements, and for lists whether they share one shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns import arrow_values
from rowfeed._core import NULL_LENGTH
from rowfeed._parquet import types
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.list_lengths import sample_lengths, sample_values
from rowfeed._tables.table import FileTable

_MOST_SAMPLED_GROUPS = 64

_Finder = Callable[[FileTable, SourceColumn], Any]


@dataclass(frozen=True)
class Structure:
    element: pa.DataType
    # The length of each level of lists, outermost first; None where the type does not fix it.
    sizes: tuple[int | None, ...] = ()
    is_vector: bool = False
    is_tensor: bool = False

    @property
    def depth(self) -> int:
        return 1 if self.is_tensor else len(self.sizes)

    @property
    def is_fixed(self) -> bool:
        return None not in self.sizes

    def flattener(self, shape: tuple[int, ...]) -> Callable[[pa.Array], pa.Array] | None:
        """Return a function that makes plain lists of the column's values, or None if they are that already."""
        if self.is_vector:
            return arrow_values.densify_vectors
        return partial(arrow_values.flatten_nested, sizes=shape[1:]) if self.depth > 1 else None


def _remembered(question: str) -> Callable[[_Finder], _Finder]:
    """Keep what a function finds in a column's rows among the table's `findings`, which `Features` save."""

    def decorate(find: _Finder) -> _Finder:
        def found(table: FileTable, column: SourceColumn) -> Any:
            answers = table.findings.setdefault(question, {})
            if column.name not in answers and not table.stands_in:
                answers[column.name] = find(table, column)
            answer = answers[column.name]
            return tuple(answer) if isinstance(answer, list) else answer

        return found

    return decorate


def structure(kind: pa.DataType) -> Structure:
    if types.is_spark_vector(kind):
        return Structure(pa.float64(), (None,), is_vector=True)
    if isinstance(kind, pa.FixedShapeTensorType) and sorted(kind.permutation or []) == (kind.permutation or []):
        return Structure(kind.value_type, tuple(kind.shape), is_tensor=True)
    sizes = []
    while types.is_list(kind):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return Structure(types.plain(kind), tuple(sizes))


def is_dense(table: FileTable, column: SourceColumn) -> bool:
    """Whether a column with no spec becomes an array whose rows all have one shape."""
    form = structure(column.type)
    if (dtype := types.number_dtype(form.element)) is None:
        return False
    may_be_vectors = form.depth == 1 and dtype.kind == "f" and not column.whole
    return form.is_fixed or form.is_vector or (may_be_vectors and has_one_length(table, column))


@_remembered("one_length")
def has_one_length(table: FileTable, column: SourceColumn) -> bool:
    """Whether the footers and the start of the first row group show lists of one length."""
    filled = table.index.rows > 0
    chunks, rows = table.index.chunks(column.path)[filled], table.index.rows[filled]
    values = chunks["values"]
    if not len(rows) or np.any(values != rows * (values[0] // rows[0])):
        return False
    # A footer counts an empty list as one null value, so with lists of one value a later row group may differ.
    suspects = np.flatnonzero((chunks["nulls"] != 0) & (values == rows))[:1].tolist()
    lengths = (sample_lengths(table, column, skipped) for skipped in {0, *suspects})
    return all(np.all(each == values[0] // rows[0]) for each in lengths)


def dense_shape(table: FileTable, column: SourceColumn, asked: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the shape of one row: as asked, as the type fixes it, or that of the first list."""
    form = structure(column.type)
    if asked is not None and -1 not in asked and not form.is_fixed and form.depth in (1, len(asked)):
        return asked
    found = tuple(size or 0 for size in form.sizes) if form.is_fixed else _first_shape(table, column)
    if asked is None:
        return found
    rest = math.prod(size for size in asked if size != -1)
    shape = tuple(math.prod(found) // max(rest, 1) if size == -1 else size for size in asked)
    if asked.count(-1) > 1 or math.prod(shape) != math.prod(found) or (form.depth > 1 and shape != found):
        raise ValueError(f"Column {column.name!r} has rows of shape {found}, which do not fit shape={asked}.")
    return shape


def element_shape(table: FileTable, column: SourceColumn, asked: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the shape of the elements of a column's lists: as asked, as the type fixes it, or that of the first."""
    sizes = structure(column.type).sizes[1:]
    if asked is not None and len(asked) == len(sizes) and min(asked, default=0) > 0:
        return asked
    return _first_element_shape(table, column) if None in sizes else tuple(size or 0 for size in sizes)


@_remembered("element_shape")
def _first_element_shape(table: FileTable, column: SourceColumn) -> tuple[int, ...]:
    sizes = structure(column.type).sizes[1:]
    if not table.rows:
        return tuple(size or 0 for size in sizes)
    for skipped in range(min(int(np.count_nonzero(table.index.rows)), _MOST_SAMPLED_GROUPS)):
        if len(elements := sample_values(table, column, skipped).flatten().drop_null()):
            return _shape_of(elements, len(sizes))
    raise ValueError(
        f"Column {column.name!r} starts with empty lists only, so the length of its vectors is unknown. "
        f"Give it as in Stack([Column({column.name!r}, shape=4)])."
    )


def _shape_of(lists: pa.Array, depth: int) -> tuple[int, ...]:
    """Return the lengths of the first list at each depth."""
    shape = []
    for _ in range(depth):
        lists = lists.drop_null()[:1].flatten()
        shape.append(len(lists))
    return tuple(shape)


@_remembered("row_shape")
def _first_shape(table: FileTable, column: SourceColumn) -> tuple[int, ...]:
    form = structure(column.type)
    if not table.rows:
        return (0,) * form.depth
    if form.depth == 1 and types.is_list(column.type) and (lengths := sample_lengths(table, column))[0] != NULL_LENGTH:
        return (int(lengths[0]),)
    for skipped in range(min(int(np.count_nonzero(table.index.rows)), _MOST_SAMPLED_GROUPS)):
        lists = sample_values(table, column, skipped).drop_null()[:1]
        if len(lists):
            return _shape_of(arrow_values.densify_vectors(lists) if form.is_vector else lists, form.depth)
    raise ValueError(f"Column {column.name!r} starts with null lists only, so their length is unknown. Give shape=.")
