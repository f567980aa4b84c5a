"""`preprocess` over Parquet: calls the user's `fn` on batches of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rowfeed._columns import shapes
from rowfeed._errors import DataError, JobError
from rowfeed._jobs.parquet_parts import regrouped
from rowfeed._jobs.preprocess.from_arrow import batch_maker
from rowfeed._jobs.preprocess.to_arrow import columns_table
from rowfeed._jobs.preprocess.work import Failures, RangeWork, error_text, failure, span
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._parquet import types

if TYPE_CHECKING:
    from rowfeed._jobs.preprocess.spec_batches import SpecBatches


@dataclass(kw_only=True)
class RowWork(RangeWork):
    source: RowRanges  # of `columns` and `keep`
    columns: list[str]
    keep: list[str]
    fn: Callable[..., Any]
    setup: Callable[..., Any] | None
    batch_format: str
    step: int  # rows to read at a time
    specs: "SpecBatches | None" = None  # makes the batch, if `columns` had any

    def __post_init__(self) -> None:
        table = self.source.selection.table
        # As in the loader, embeddings in plain lists of floats come as a matrix.
        self._dense = frozenset(
            column.name
            for column in self.source.columns
            if self.batch_format == "numpy" and not self.specs and column.name in self.columns
            if types.is_list(column.type) and pa.types.is_floating(column.type.value_type)
            if shapes.has_one_length(table, column)
        )
        self._state: tuple[Any, ...] = ()

    def run_setup(self, device: tuple[Any, ...]) -> None:
        if self.setup:
            self._state = (self.call_setup(self.setup, device),)

    def tables(self, start: int, stop: int, failed: Failures) -> Iterator[pa.Table]:
        read = self._with_neighbours(range(start, stop))
        tables = regrouped(self.source.read(read.start, read.stop, self.step), self.batch_size)
        held, first = list[pa.Table](), read.start
        for at in range(start, stop, self.batch_size):
            rows = range(at, min(at + self.batch_size, stop))
            needed = self._with_neighbours(rows)
            while held and first + len(held[0]) <= needed.start:
                first += len(held.pop(0))
            while first + sum(map(len, held)) < needed.stop:
                held.append(next(tables))
            yield from self._apply(pa.concat_tables(held), first, rows, failed)

    def _with_neighbours(self, rows: range) -> range:
        """Return the rows that a batch of these shows, which with `Sliding` are more."""
        before, after = (self.specs.before, self.specs.after) if self.specs else (0, 0)
        return range(max(rows.start - before, 0), min(rows.stop + after, self.source.rows))

    def _apply(self, held: pa.Table, first: int, rows: range, failed: Failures) -> Iterator[pa.Table]:
        """Call `fn` on some of the rows in `held`, which begins with row `first`."""
        try:
            batch = self._batch(held, first, rows)
            with self.watched():
                result = self.fn(batch, *self._state)
        except Exception as error:
            if not self.may_skip(error):
                raise failure(self._name(rows), error, can_skip=not self.skips_errors) from error
            problem = error_text(error)
        else:
            if self.writes:
                yield self._output(result, held.slice(rows.start - first, len(rows)), rows)
            return
        if len(rows) == 1:
            failed.append((rows[0], problem))
            return
        # By halves, so that only the rows at fault are lost.
        half = len(rows) // 2
        yield from self._apply(held, first, rows[:half], failed)
        yield from self._apply(held, first, rows[half:], failed)

    def _batch(self, held: pa.Table, first: int, rows: range) -> Any:
        shown = self._with_neighbours(rows)
        table, skipped = held.slice(shown.start - first, len(shown)), rows.start - shown.start
        if self.specs:
            return self.specs(table, *self.source.origins(shown), range(skipped, skipped + len(rows)))
        return batch_maker(self.batch_format, self._dense)(table.select(self.columns))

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
