"""The rules that keep some of a table's rows: deletion vectors, filters and splits."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._datasets import bitmaps, expressions
from rowfeed._datasets.catalog import SourceColumn, usable
from rowfeed._datasets.pruning import Pruner
from rowfeed._datasets.scan import scan
from rowfeed._datasets.table import STEP_ROWS, ColumnReader, FileTable
from rowfeed._datasets.value_hashes import can_hash, hash_values
from rowfeed._errors import printable
from rowfeed._kernels.tables import Array
from rowfeed._order import hashing
from rowfeed._parquet import types
from rowfeed._runtime.arguments import whole_number


class Rule(Protocol):
    # [groups] of bool: what is known without reading.
    keeps_none: Array
    keeps_all: Array

    def bits(self, reader: ColumnReader, group: int) -> Array:
        """A row group's bitmap, with a one for each row that is kept."""


class NotDeleted:
    def __init__(self, table: FileTable) -> None:
        self._live = table.live_rows
        self.keeps_none = np.zeros(len(table.index.rows), bool)
        self.keeps_all = ~np.isin(np.arange(len(table.index.rows)), list(self._live))

    def bits(self, reader: ColumnReader, group: int) -> Array:
        return bitmaps.expand(self._live[group])


class Where:
    def __init__(self, table: FileTable, expression: pc.Expression) -> None:
        tree = expressions.parse(expression)
        self.text = expressions.text(tree)
        self._columns = {
            path: usable(table.catalog.at(path), absent_is_null=True) for path in expressions.references(tree)
        }
        unsigned = {path for path, column in self._columns.items() if column.type == pa.uint64()}
        if unsigned and (rebuilt := expressions.rebuild(expressions.compare_unsigned(tree, unsigned))) is not None:
            tree, expression = expressions.parse(rebuilt), rebuilt
        self._table, self._expression = table, expression
        try:
            nothing = {path: pa.nulls(0, column.type) for path, column in self._columns.items()}
            kind = expressions.evaluate(expression, nothing or {("",): pa.nulls(0)}).type
            if not pa.types.is_boolean(kind):
                raise ValueError(f"where must be a condition, but {printable(self.text)} gives {kind}.")
            outcomes = Pruner(table, self._columns).outcomes(tree, expression)
        except pa.ArrowException as error:
            kinds = ", ".join(f"{column.name!r} is {column.type}" for column in self._columns.values())
            raise ValueError(printable(f"where={self.text} does not fit its columns ({kinds}): {error}")) from None
        self.keeps_none, self.keeps_all = ~outcomes.true, ~outcomes.false & ~outcomes.null

    def bits(self, reader: ColumnReader, group: int) -> Array:
        steps = scan(self._table, reader, group, list(self._columns.values()))
        results = (
            expressions.evaluate(self._expression, dict(zip(self._columns, step, strict=True))) for step in steps
        )
        try:
            return bitmaps.pack((each.fill_null(False).to_numpy() for each in results), self._table.index.rows[group])
        except pa.ArrowException as error:
            names = ", ".join(column.name for column in self._columns.values())
            raise self._table.index.error(group, names, f"where={self.text} fails on its values: {error}") from None


class Split:
    """Keeps the rows whose hash lies below a threshold. Saved splits depend on that hash, so it is frozen."""

    def __init__(
        self, table: FileTable, fraction: float, by: str | Sequence[str] | None, seed: int, depth: int
    ) -> None:
        if isinstance(fraction, bool) or not isinstance(fraction, int | float | np.integer | np.floating):
            raise TypeError(f"fraction must be a number from 0 to 1, not {fraction!r}.")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, not {fraction!r}.")
        names = _names(by)
        self._table, self._columns = table, [self._key_column(table, name) for name in names]
        # With one hash for both, a split of a split would find all its rows on one side.
        self._key = hashing.key(hashing.SPLIT, whole_number("seed", seed), depth)
        self._threshold, self._below = round(float(fraction) * (1 << 53)), True
        self.text = f"split({float(fraction)}, by={names or None}, seed={int(seed)})"
        self.keeps_none = self.keeps_all = np.zeros(len(table.index.rows), bool)
        if self._columns and all(column.by_file is not None for column in self._columns):
            self.keeps_all = self._mask([column.by_file for column in self._columns])[table.index.file]
            self.keeps_none = ~self.keeps_all

    def opposite(self) -> "Split":
        other = copy.copy(self)
        other._below, other.keeps_none, other.keeps_all = not self._below, self.keeps_all, self.keeps_none
        return other

    def bits(self, reader: ColumnReader, group: int) -> Array:
        steps = scan(self._table, reader, group, self._columns) if self._columns else self._positions(group)
        return bitmaps.pack(map(self._mask, steps), self._table.index.rows[group])

    def _positions(self, group: int) -> Iterator[list[pa.Array]]:
        first = int(self._table.index.first_row[group])
        end = first + int(self._table.index.rows[group])
        for start in range(first, end, STEP_ROWS):
            yield [pa.array(np.arange(start, min(start + STEP_ROWS, end)))]

    def _mask(self, arrays: Sequence[pa.Array]) -> Array:
        words = np.full(len(arrays[0]), self._key, np.uint64)
        for array in arrays:
            words = hashing.mix(words + hash_values(array.storage if isinstance(array, pa.ExtensionArray) else array))
        mask: Array = (words >> np.uint64(11) < self._threshold) == self._below
        return mask

    @staticmethod
    def _key_column(table: FileTable, name: str) -> SourceColumn:
        column = usable(table.catalog.find(name), absent_is_null=True)
        if not can_hash(types.storage(column.type)) and not pa.types.is_null(column.type):
            raise ValueError(f"by takes columns of strings, bytes or numbers, but {name!r} holds {column.type}.")
        return column


def _names(by: Any) -> list[str]:
    if by is None:
        return []
    names: list[Any] = [by] if isinstance(by, str | set | frozenset) or not isinstance(by, Iterable) else list(by)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"by must be the name of a column, or a list of names, not {by!r}.")
    return names
