"""The rules that keep some of a table's rows: deletion vectors, filters and splits."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array
from rowfeed._errors import printable
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.filters import bitmaps, expressions
from rowfeed._tables.filters.long_sets import ShortenedFilter
from rowfeed._tables.filters.pruning import Pruner
from rowfeed._tables.filters.split_hash import SplitSide
from rowfeed._tables.filters.split_keys import ByPosition, SplitKey
from rowfeed._tables.scan import scan_run
from rowfeed._tables.table import STEP_ROWS, ColumnReader, FileTable
from rowfeed._tables.value_hashes import can_hash


class Rule(Protocol):
    """A condition on a table's rows."""

    columns: Sequence[SourceColumn]  # what it reads
    # [groups] of bool: what is known without reading.
    keeps_none: Array
    keeps_all: Array

    def bits(self, reader: ColumnReader, run: Sequence[int]) -> list[Array]:
        """Return a bitmap for each row group of a run, with a one for each row that is kept."""


class NotDeleted:
    """Keeps the rows that are in no deletion vector of a Delta table."""

    def __init__(self, table: FileTable) -> None:
        self._live = table.live_rows
        self.columns: Sequence[SourceColumn] = ()
        self.keeps_none = np.zeros(len(table.index.rows), bool)
        self.keeps_all = ~np.isin(np.arange(len(table.index.rows)), list(self._live))

    def bits(self, reader: ColumnReader, run: Sequence[int]) -> list[Array]:
        return [bitmaps.expand(self._live[group]) for group in run]


class Where:
    """Keeps the rows for which an expression is true."""

    def __init__(self, table: FileTable, expression: pc.Expression, reader: ColumnReader) -> None:
        tree = expressions.parse(expression)
        self.text, self.given = expressions.text(tree), expression
        found = {path: usable(table.catalog.at(path), absent_is_null=True) for path in expressions.references(tree)}
        self._columns = expressions.with_keys_as_times(tree, found)
        unsigned = {path for path, column in self._columns.items() if column.type == pa.uint64()}
        if unsigned and (rebuilt := expressions.rebuild(expressions.compare_unsigned(tree, unsigned))) is not None:
            tree, expression = expressions.parse(rebuilt), rebuilt
        self._table = table
        self.columns: Sequence[SourceColumn] = list(self._columns.values())
        try:
            nothing = {path: pa.nulls(0, column.type) for path, column in self._columns.items()}
            kind = expressions.evaluate(expression, nothing or {("",): pa.nulls(0)}).type
            if not pa.types.is_boolean(kind):
                raise ValueError(f"where must be a condition, but {printable(self.text)} gives {kind}.")
            self._filter = ShortenedFilter(tree, expression, nothing)
            outcomes = Pruner(table, self._columns, reader).outcomes(tree, expression)
        except pa.ArrowException as error:
            kinds = ", ".join(f"{column.name!r} is {column.type}" for column in self._columns.values())
            raise ValueError(printable(f"where={self.text} does not fit its columns ({kinds}): {error}")) from None
        self.keeps_none, self.keeps_all = ~outcomes.true, ~outcomes.false & ~outcomes.null

    def bits(self, reader: ColumnReader, run: Sequence[int]) -> list[Array]:
        steps = (dict(zip(self._columns, step, strict=True)) for step in scan_run(reader, run, self.columns))
        masks = (self._filter.evaluate(step).fill_null(False).to_numpy() for step in steps)
        try:
            return bitmaps.pack_each(masks, self._table.index.rows[run].tolist())
        except pa.ArrowException as error:
            if len(run) > 1:
                return [self.bits(reader, [group])[0] for group in run]  # to name the row group at fault
            names = ", ".join(column.name for column in self.columns)
            raise self._table.index.error(run[0], names, f"where={self.text} fails on its values: {error}") from None


class Split:
    """Keeps the rows on one side of a split, by their numbers or by their values in some columns."""

    def __init__(self, table: FileTable, fraction: float, by: SplitKey, seed: int, depth: int) -> None:
        # Tables in memory have no names.
        by = ByPosition() if by is None and table.index.in_memory else by
        self._table, self.side = table, SplitSide(fraction, by, seed, depth)
        # [groups]: the rows before each that lie in files which count as absent.
        self._absent_rows = np.zeros_like(table.index.rows)
        self.columns: Sequence[SourceColumn] = [self._key_column(table, name) for name in self.side.columns]
        self.text = self.side.call
        self.given = fraction, self.side.columns or by, seed
        if self.side.by_position and table.listed:
            # Positions depend on the excluded files too, which the table's fingerprint leaves out.
            self.text += f"[{zlib.crc32(table.index.first_row.astype('<i8').tobytes()):08x}]"
        self.keeps_none = self.keeps_all = np.zeros(len(table.index.rows), bool)
        if self.columns and all(column.by_file is not None for column in self.columns):
            self.keeps_all = self.side.keeps([column.by_file for column in self.columns])[table.index.file]
            self.keeps_none = ~self.keeps_all

    def opposite(self) -> "Split":
        other = copy.copy(self)
        other.side, other.keeps_none, other.keeps_all = self.side.other(), self.keeps_all, self.keeps_none
        return other

    def without(self, absent_rows: Array) -> "Split":
        """Return the split as it falls when so many rows before each row group take up no positions."""
        other = copy.copy(self)
        other._absent_rows = absent_rows
        return other

    def bits(self, reader: ColumnReader, run: Sequence[int]) -> list[Array]:
        masks = map(self.side.keeps, scan_run(reader, run, self.columns)) if self.columns else self._by_number(run)
        return bitmaps.pack_each(masks, self._table.index.rows[run].tolist())

    def _by_number(self, run: Sequence[int]) -> Iterator[Array]:
        index = self._table.index
        if self.side.by_position:
            firsts = index.first_row[run] - self._absent_rows[run]
        else:
            firsts = np.array([index.first_row_in_file(group) for group in run])
        rows = index.rows[run]
        shifts = firsts - (np.cumsum(rows) - rows)
        for start in range(0, rows.sum(), STEP_ROWS):
            places = np.arange(start, min(start + STEP_ROWS, rows.sum()))
            numbers = places + (shifts if len(run) == 1 else shifts.repeat(rows)[places])
            yield self.side.keeps_rows(index.file_of(run[0]), numbers)

    @staticmethod
    def _key_column(table: FileTable, name: str) -> SourceColumn:
        column = usable(table.catalog.find(name), absent_is_null=True)
        if not can_hash(column.type) and not pa.types.is_null(column.type):
            raise ValueError(f"by takes columns of strings, bytes or numbers, but {name!r} holds {column.type}.")
        return column
