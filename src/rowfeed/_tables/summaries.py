"""`describe` and `vocabulary`: one pass over some columns of the selected rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.scan import computable, map_reads
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader
from rowfeed._tables.value_hashes import can_hash

# Distinct values are merged once this many wait, or as many as were merged before.
_WORTH_MERGING = 1 << 18


class Description(dict[str, dict[str, Any]]):
    """For each column's name, a dict of its count, nulls, nans, min, max, mean and std."""

    @property
    def mean(self) -> dict[str, Any]:
        """The means by column name, for `Stack(mean=)`. A column with no values gets 0."""
        return {name: 0.0 if entry["mean"] is None else entry["mean"] for name, entry in self.items()}

    @property
    def std(self) -> dict[str, Any]:
        """The deviations by column name, for `Stack(std=)`. A column with no values gets 1."""
        return {name: 1.0 if entry["std"] is None else entry["std"] for name, entry in self.items()}


def describe(selection: Selection, columns: str | Iterable[str] | None) -> Description:
    patterns = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else list(columns)
    names = [pattern for pattern in patterns if isinstance(pattern, str)]
    if columns is not None and len(names) < len(patterns):
        raise TypeError(f"describe takes a name, a pattern such as 'x*', or a list of them, not {columns!r}.")
    found = selection.table.catalog.matching(None if columns is None else names, in_lists=True)
    chosen, reader = [usable(column, absent_is_null=True) for column in found], ColumnReader(selection.table)
    totals = [_ColumnSummary() for _ in chosen]

    def summarize(group: int) -> list[_ColumnSummary]:
        summaries = [_ColumnSummary() for _ in chosen]
        for summary, column in zip(summaries, chosen, strict=True):
            try:
                for array in _selected_values(selection, reader, group, column):
                    summary.add(array)
            except pa.ArrowException as error:
                raise selection.table.index.error(group, column.name, str(error)) from None
        return summaries

    # Merged in the files' order, so that every rank gets the same last digit.
    for summaries in map_reads(selection.table, summarize, np.flatnonzero(selection.group_rows).tolist()):
        for total, summary in zip(totals, summaries, strict=True):
            total.merge(summary)
    return Description({column.name: total.report() for column, total in zip(chosen, totals, strict=True)})


def vocabulary(selection: Selection, name: str, min_count: int, max_size: int | None) -> dict[Any, int]:
    """Return a column's distinct values in order, each with its count."""
    if not isinstance(name, str):
        raise TypeError(f"vocabulary takes the name of one column, not {name!r}.")
    column = usable(selection.table.catalog.find(name, in_lists=True), absent_is_null=True)
    element, reader = types.element(column.type), ColumnReader(selection.table)
    if pa.types.is_null(element):
        return {}
    if not can_hash(element):
        raise ValueError(f"vocabulary takes strings, bytes or numbers, but column {name!r} holds {column.type}.")

    def count(group: int) -> list[pa.Table]:
        return _merged(map(_value_counts, _selected_values(selection, reader, group, column)))

    by_group = map_reads(selection.table, count, np.flatnonzero(selection.group_rows).tolist())
    for counts in _merged(table for tables in by_group for table in tables):
        counts = counts.filter(pc.greater_equal(counts["count"], min_count))
        if max_size is not None:
            counts = counts.sort_by([("count", "descending"), ("value", "ascending")])[:max_size]
        counts = counts.sort_by("value")
        try:
            return dict(zip(_as_python(counts["value"]), counts["count"].to_pylist(), strict=True))
        except UnicodeDecodeError:
            raise DataError(f"Column {name!r} holds a string that is not UTF-8. Rewrite it as bytes.") from None
    return {}


def _as_python(values: pa.ChunkedArray) -> list[Any]:
    """Return the values, as integers if they are all whole floats, such as the ids that pandas wrote beside a null."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        # Beyond this, a float stands for several integers.
        exact = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        if ((np.abs(numbers) <= exact) & (numbers == np.floor(numbers))).all():
            return list(numbers.astype(np.int64).tolist())
    return list(values.to_pylist())


def _selected_values(selection: Selection, reader: ColumnReader, group: int, column: SourceColumn) -> Iterator[Any]:
    for table in selection.read(range(*selection.edges[group : group + 2]), [column], reader=reader, encoded=True):
        for array in table.column(0).chunks:
            yield array if pa.types.is_dictionary(array.type) else computable(array)


def _elements(array: pa.Array) -> pa.Array:
    while types.is_list(array.type):
        array = array.flatten()
    return array


def _value_counts(array: pa.Array) -> pa.Table:
    values, counts = _elements(array).value_counts().flatten()
    values = computable(values)
    present = ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if pa.types.is_floating(values.type):
        values = pc.add(values, pa.scalar(0.0, values.type))  # -0.0 becomes 0.0
    elif types.is_text(values.type):
        values = values.cast(pa.large_string() if types.is_string(values.type) else pa.large_binary())
    return pa.table({"value": values, "count": counts}).filter(present)


def _merged(tables: Iterable[pa.Table]) -> list[pa.Table]:
    """Return the sum of tables of counts, in a list that is empty if there were none."""

    def total(parts: Sequence[pa.Table]) -> pa.Table:
        sums = pa.concat_tables(parts).group_by("value", use_threads=False).aggregate([("count", "sum")])
        return sums.rename_columns({"count_sum": "count"}).select(["value", "count"])

    held, waiting = list[pa.Table](), 0
    for table in tables:
        held.append(table)
        waiting += len(table) + 100
        if waiting > max(_WORTH_MERGING, 2 * len(held[0])):
            held, waiting = [total(held)], 0
    return [total(held)] if held else []


@dataclass(frozen=True)
class _Moments:
    """The mean and spread of finite values, with one entry for all of them, or one for each place of a list."""

    count: Array
    mean: Array
    squares: Array  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: Array) -> "_Moments":
        """Return the moments of each column of a matrix."""
        finite = np.isfinite(values)
        count = finite.sum(axis=0)
        # Measured from one of the values, a constant column has no spread at all, whatever is rounded.
        origin = np.where(count, values[finite.argmax(axis=0), np.arange(values.shape[1])], 0)
        distances = np.where(finite, values - origin, 0)
        mean = distances.sum(axis=0) / np.maximum(count, 1)
        return cls(count, origin + mean, np.square(np.where(finite, distances - mean, 0)).sum(axis=0))

    def __add__(self, other: "_Moments") -> "_Moments":
        # Chan, Golub and LeVeque's update, which stays exact where a sum of squares would cancel.
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return _Moments(count, self.mean + gap * share, self.squares + other.squares + gap * self.count * share * gap)

    def pooled(self) -> "_Moments":
        count = self.count.sum(keepdims=True)
        mean = (self.count * self.mean).sum(keepdims=True) / np.maximum(count, 1)
        return _Moments(count, mean, (self.squares + self.count * (self.mean - mean) ** 2).sum(keepdims=True))


class _ColumnSummary:
    def __init__(self) -> None:
        self._counts = {"count": 0, "nulls": 0, "nans": 0}
        self._extremes: list[Any] = []
        self._moments: _Moments | None = None
        self._length: int | None = None  # of every list so far, if they have one

    def add(self, array: pa.Array) -> None:
        array = computable(array)
        self._counts["nulls"] += array.null_count
        self._counts["count"] += len(array) - array.null_count
        rows = array.drop_null()
        values = computable(_elements(rows))
        if not len(values):
            if len(rows) and types.is_list(rows.type):
                self._add_moments(_Moments.of(np.full((1, 1), np.nan)), None)
        elif types.is_text(values.type):
            self._add_extremes(extreme.as_py() for extreme in pc.min_max(values).values())
        elif (dtype := types.number_dtype(values.type)) is not None:
            self._add_numbers(rows, values.view(pa.from_numpy_dtype(dtype)) if dtype.kind == "i" else values)

    def _add_numbers(self, rows: pa.Array, values: pa.Array) -> None:
        if pa.types.is_decimal(values.type):
            values = types.decimals_as_floats(values)
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        nans = int(np.isnan(numbers).sum()) - values.null_count
        # Of nothing but NaN, PyArrow before 23 gives infinite extremes.
        if nans + values.null_count < len(values):
            self._add_extremes(extreme.as_py() for extreme in pc.min_max(values).values())
        self._counts["nans"] += nans
        self._counts["count"] -= 0 if types.is_list(rows.type) else nans
        length = len(values) // len(rows) if types.is_list(rows.type) and _is_dense(rows) else None
        with np.errstate(over="ignore", invalid="ignore"):
            self._add_moments(_Moments.of(numbers.reshape(-1, length or 1)), length)

    def merge(self, other: "_ColumnSummary") -> None:
        self._counts = {name: count + other._counts[name] for name, count in self._counts.items()}
        self._add_extremes(other._extremes)
        if other._moments:
            self._add_moments(other._moments, other._length)

    def _add_extremes(self, values: Iterable[Any]) -> None:
        known = [
            value for value in values if value is not None and not (isinstance(value, float) and math.isnan(value))
        ]
        known += self._extremes
        self._extremes = [min(known), max(known)] if known else []

    def _add_moments(self, moments: _Moments, length: int | None) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            if self._moments is None:
                self._moments, self._length = moments, length
            elif length == self._length:
                self._moments += moments
            else:
                self._moments, self._length = self._moments.pooled() + moments.pooled(), None

    def report(self) -> dict[str, Any]:
        low, high = self._extremes or (None, None)
        mean = std = None
        if self._moments and self._moments.count.any():
            mean = self._moments.mean.tolist()
            std = np.sqrt(self._moments.squares / np.maximum(self._moments.count, 1)).tolist()
            if self._length is None:
                (mean,), (std,) = mean, std
        return {**self._counts, "min": low, "max": high, "mean": mean, "std": std}


def _is_dense(lists: pa.Array) -> bool:
    """Return whether, at each depth, all lists have one length."""
    while types.is_list(lists.type):
        if lists.null_count or len(lists.value_lengths().unique()) > 1:
            return False
        lists = lists.flatten()
    return True
