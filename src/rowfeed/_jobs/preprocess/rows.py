"""`preprocess` over Parquet: calls the user's `fn` on batches of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rowfeed._columns import shapes
from rowfeed._errors import DataError, JobError
from rowfeed._jobs.parquet_parts import regrouped
from rowfeed._jobs.preprocess.from_arrow import batch_maker
from rowfeed._jobs.preprocess.to_arrow import columns_table
from rowfeed._jobs.preprocess.work import Failures, RangeWork, error_text, failure, span
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._parquet import types


@dataclass(kw_only=True)
class RowWork(RangeWork):
    source: RowRanges  # of `columns` and `keep`
    columns: list[str]
    keep: list[str]
    fn: Callable[..., Any]
    setup: Callable[..., Any] | None
    batch_format: str
    step: int  # rows to read at a time

    def __post_init__(self) -> None:
        table = self.source.selection.table
        # As in the loader, embeddings in plain lists of floats come as a matrix.
        self._dense = frozenset(
            column.name
            for column in self.source.columns
            if self.batch_format == "numpy" and column.name in self.columns
            if types.is_list(column.type) and pa.types.is_floating(column.type.value_type)
            if shapes.has_one_length(table, column)
        )
        self._state: tuple[Any, ...] = ()

    def run_setup(self, device: tuple[Any, ...]) -> None:
        if self.setup:
            self._state = (self.call_setup(self.setup, device),)

    def tables(self, start: int, stop: int, failed: Failures) -> Iterator[pa.Table]:
        for table in regrouped(self.source.read(start, stop, self.step), self.batch_size):
            yield from self._apply(table, range(start, start + len(table)), failed)
            start += len(table)

    def _apply(self, table: pa.Table, rows: range, failed: Failures) -> Iterator[pa.Table]:
        batch = batch_maker(self.batch_format, self._dense)(table.select(self.columns))
        try:
            with self.watched():
                result = self.fn(batch, *self._state)
        except Exception as error:
            if not self.may_skip(error):
                raise failure(self._name(rows), error, can_skip=not self.skips_errors) from error
            problem = error_text(error)
        else:
            if self.writes:
                yield self._output(result, table, rows)
            return
        if len(rows) == 1:
            failed.append((rows[0], problem))
            return
        # By halves, so that only the rows at fault are lost.
        half = len(rows) // 2
        yield from self._apply(table.slice(0, half), rows[:half], failed)
        yield from self._apply(table.slice(half), rows[half:], failed)

    def _output(self, result: Any, table: pa.Table, rows: range) -> pa.Table:
        try:
            made = columns_table(result)
        except DataError as error:
            raise DataError(f"{self._name(rows)}: {error}") from None
        if self.keep and len(made) != len(table):
            raise JobError(
                f"{self._name(rows)}: fn returned {len(made)} rows for {len(table)}, so keep cannot match them to "
                "the input. Return those columns from fn instead."
            )
        kept = {name: table[name] for name in self.keep}
        return pa.table(kept | dict(zip(made.column_names, made.columns, strict=True)))

    def _name(self, rows: range) -> str:
        return f"{span('Row', rows)} (from {self.source.place(rows[0])})"
