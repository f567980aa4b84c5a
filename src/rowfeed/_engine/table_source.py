"""A table together with its chosen columns, as a source for the engine."""

import hashlib
from collections.abc import Iterable
from typing import Any

from rowfeed import _core
from rowfeed._arrays import edges_of
from rowfeed._columns.choose import Columns
from rowfeed._columns.fields import NUMBERS, TEXT, Block
from rowfeed._columns.program import Buffer
from rowfeed._columns.resolve import BatchOptions, resolve
from rowfeed._engine.fallback import ArrowFallback
from rowfeed._engine.planners import GroupPlanner, NeighbourPlanner
from rowfeed._engine.ranges import Contents, RowRange
from rowfeed._errors import DataError
from rowfeed._parquet.fallback import Allowance
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.files import StoredFile
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.memory.as_files import contents_of, values_in_memory
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader

# All bytes between the runs of one range are fetched from a server.
_MOST_GAP_BYTES = 1 << 20
# Finding the picked rows under a filter takes 8 bytes for each row among which they lie.
_MOST_FILTERED_ROWS = 1 << 16


class TableSource:
    def __init__(self, rows: Selection | GroupedRows, columns: Columns, options: BatchOptions) -> None:
        selection, groups = (rows.selection, rows) if isinstance(rows, GroupedRows) else (rows, None)
        self.selection, self._table, table = selection, selection.table, selection.table
        self.program, self.group_rows = resolve(table, columns, options, groups), rows.group_rows
        self.is_local, self._rows = table.index.is_local, max(table.rows, 1)
        blocks, fields, self.stored_rows = self.program.blocks, self.program.fields, table.index.rows
        self.columns = list(dict.fromkeys(field.column for field in fields if field.column))
        # The order follows from this. It must not depend on how windows are laid out, or on `output`.
        counted = {leaf for field in fields if field.column for leaf in table.catalog.leaves(field.column)}
        row_bytes = 16 + sum(-(-table.extent(leaf).bytes // self._rows) + 1 for leaf in counted)
        self.nominal_size = row_bytes, len(counted)
        self.leaves = DirectLeaves(
            table.index, [field.request(block.marks) for block in blocks for field in block.fields]
        )
        sizes = [block.stride + block.marks_stride + self._heap_bytes(block) / self._rows for block in blocks]
        self.heap_row_bytes = sum(sizes) - sum(self.program.strides)
        # Each run of rows that a filter leaves takes 16 bytes.
        self.window_row_bytes = 4 + 16 * (1 - selection.group_rows.sum() / self._rows) + sum(sizes)

        reaches = self.program.draft.reaches
        self._planner: GroupPlanner | NeighbourPlanner | None = None
        if groups:
            self._planner = GroupPlanner(groups)
        elif reaches:
            self._planner = NeighbourPlanner(selection, reaches)
        self.has_ranges = self._planner is not None
        self.group_size = groups.mean_size if groups else 1.0
        self._most_gap = _MOST_GAP_BYTES // row_bytes
        if self._planner:
            held_rows, extra = self._planner.rows_per_sample, self._planner.sample_bytes
            self.nominal_size = int(row_bytes * held_rows) + extra, len(counted)
            self.window_row_bytes = self.window_row_bytes * held_rows + extra
            self.heap_row_bytes *= held_rows

    @cached_property
    def table(self) -> _core.Table:
        held = {
            number: values
            for number, field in enumerate(self.program.fields)
            if field.column and field.holds == NUMBERS and not (field.is_list or field.prepare)
            if (values := values_in_memory(self._table, field.column, field.dtype))
        }
        return self.leaves.for_core(
            [block.for_core() for block in self.program.blocks], edges_of(self.stored_rows), held=held
        )

    @property
    def description(self) -> Any:
        index, fields = self._table.index, self.program.fields
        # Row numbers count the files that a filter has left out, too.
        numbered = index.first_row.tobytes() if any(field.column is None for field in fields) else b""
        return {
            **contents_of(self._table, self.columns),
            **self.selection.identity,
            "int96_unit": index.int96_unit,
            "fields": [field.description for field in fields],
            "row_numbers": hashlib.sha256(numbered).hexdigest(),
        }

    def contents(self, planned: list[RowRange]) -> Contents:
        if self._planner:
            contents = self._planner.contents(planned, self._most_gap)
        else:
            contents = Contents(planned, planned[-1].slot + planned[-1].rows)
        # So far, only the selected rows are counted.
        wanted, contents.ranges = contents.ranges, []
        for each in (part for whole in wanted for part in self._in_parts(whole)):
            try:
                selected = self.selection.selected(each.group, each.start, each.stop)
            except DataError as error:
                contents.note_failure(each, error)
                continue
            if selected is not None:
                rows = selected if each.picks is None else selected[each.numbers() - each.start]
                each = RowRange.of_rows(each.group, rows, each.slot)
            contents.ranges.append(each)
        return contents

    def file_of(self, group: int) -> StoredFile:
        return self._table.index.file_of(group)

    def fallback(self, allowance: Allowance) -> ArrowFallback:
        return ArrowFallback(ColumnReader(self._table, allowance))

    def error(self, group: int, row: int, column: str, problem: str) -> DataError:
        return self._table.index.error(group, column, problem, row)

    def explain(self, fault: _core.Fault, buffer: Buffer, group: int, row: int) -> DataError:
        return self.error(group, row, self.program.fields[fault.field].name, self.program.explain(fault, buffer))

    def _in_parts(self, rows: RowRange) -> Iterable[RowRange]:
        if rows.picks is None or self.selection.group_rows[rows.group] == self.stored_rows[rows.group]:
            return (rows,)
        return rows.split(_MOST_FILTERED_ROWS)

    def _heap_bytes(self, block: Block) -> float:
        """Estimate from the footers what all of the table's rows would take in a window's heap."""
        if block.marks == _core.Marks.LEVELS:
            chunks = self.leaves.chunks[:, block.first_field]
            text_bytes = int(chunks["raw_size"].sum()) if block.fields[0].holds == TEXT else 0
            return int(chunks["values"].sum()) * (block.width + 1) + text_bytes
        fields = [field for field in block.fields if field.is_list or field.holds != NUMBERS]
        size = sum(self._table.extent(field.column).bytes for field in fields if field.column)
        # A mark is one more byte for each value.
        return size * (1 + 1 / block.width) if block.marks else size
