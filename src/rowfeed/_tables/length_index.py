"""Reads the length of each of a dataset's rows, for batches by length."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array, edges_of
from rowfeed._order.length_classes import CLASSES, LengthIndex, classes_of
from rowfeed._parquet import types
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.key_runs import stored_at
from rowfeed._tables.list_lengths import ListLengths
from rowfeed._tables.scan import computable, map_reads, runs_of, scan_run
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader


def index_of(lengths: Iterable[Array], count: int) -> LengthIndex:
    """Return the index of so many samples, whose lengths come in arrays of moderate size."""
    index, done = LengthIndex(np.empty(count, np.uint16), np.zeros(CLASSES)), 0
    for each in lengths:
        classes = classes_of(each)
        index.classes[done : done + len(each)] = classes
        done += len(each)
        np.maximum.at(index.longest, classes, each.astype(np.float64, copy=False))
    return index


def row_lengths(selection: Selection, name: str, budget: float) -> Iterator[Array]:
    """Yield the lengths of the selected rows in order, or raise for the first that no batch can hold."""
    table = selection.table
    found = table.catalog.find(name, in_lists=True)
    # A field of a list of structs has that list's length.
    column, groups = usable(found.whole or found), np.flatnonzero(selection.group_rows)
    kind = types.plain(column.type)
    if types.is_list(kind):
        read = partial(_list_lengths, selection, ListLengths(table, column))
        runs = groups.reshape(-1, 1).tolist()
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        read, runs = partial(_numbers, ColumnReader(table), column), runs_of(table, groups, [column])
    else:
        raise ValueError(
            f"ByLength needs a column of lists or of numbers, but {name!r} is {column.type}. Name a column that holds "
            "each row's length, such as its tokens or its seconds. preprocess() can add one."
        )
    for run, lengths in zip(runs, map_reads(table, read, runs), strict=True):
        for group, its_lengths in zip(run, np.split(lengths, edges_of(table.index.rows[run])[1:-1]), strict=True):
            rows = selection.selected(group, 0, selection.group_rows.item(group))
            kept = its_lengths if rows is None else its_lengths[rows]
            if not (fits := (kept >= 0) & (kept <= budget)).all():
                first = int(fits.argmin())
                problem = _problem(column, kept.item(first), budget)
                raise table.index.error(group, name, problem, first if rows is None else rows.item(first))
            yield kept


def group_lengths(groups: GroupedRows, name: str, budget: float) -> Iterator[Array]:
    """Yield the number of rows in each group, which is the length of any of its columns."""
    table, lengths = groups.selection.table, np.diff(groups.edges)
    table.catalog.find(name, in_lists=True)
    if len(long := np.flatnonzero(lengths > budget)):
        group, row = stored_at(groups.selection, groups.edges.item(long[0]))
        problem = (
            f"the group that begins here has {lengths[long[0]]:,} rows, which is above ByLength's budget of "
            f"{budget:,.12g}. Raise the budget to {lengths.max():,}, or leave such groups out with where=."
        )
        raise table.index.error(group, name, problem, row)
    yield lengths


def _list_lengths(selection: Selection, reader: ListLengths, run: list[int]) -> Array:
    """A null list has no values."""
    lengths: Array = np.maximum(reader.read(run[0], selection.table.index.rows.item(run[0])), 0)
    return lengths


def _numbers(reader: ColumnReader, column: SourceColumn, run: list[int]) -> Array:
    """A null becomes NaN."""
    arrays = (computable(values).cast(pa.float64(), safe=False) for (values,) in scan_run(reader, run, [column]))
    return np.concatenate([array.to_numpy(zero_copy_only=False) for array in arrays])


def _problem(column: SourceColumn, length: float, budget: float) -> str:
    field = f"pc.field({', '.join(map(repr, column.path))})"
    measure = f"pc.list_value_length({field})" if types.is_list(types.plain(column.type)) else field
    if length > budget:
        return (
            f"its length, {length:,.12g}, is above ByLength's budget of {budget:,.12g}. Raise the budget, or leave "
            f"such rows out with ParquetDataset(..., where={measure} <= {budget:.12g})."
        )
    found = "null or NaN" if np.isnan(length) else f"{length:,.12g}"
    return f"its length is {found}. Leave such rows out with ParquetDataset(..., where={measure} >= 0)."
