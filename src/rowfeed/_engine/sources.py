"""A dataset together with its chosen columns: all that the engine knows of where rows come from."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rowfeed._columns.choose import Columns
from rowfeed._columns.fields import NUMBERS, TEXT, Block
from rowfeed._columns.program import Program
from rowfeed._columns.resolve import BatchOptions, resolve
from rowfeed._datasets.memory_tables import contents_of
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.token_rows import PackedRows
from rowfeed._engine.fill import TableFields, TableFiller
from rowfeed._engine.tasks import TaskPlanner
from rowfeed._engine.token_source import TokenSource
from rowfeed._engine.window import RowRange, Window
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError
from rowfeed._kernels.tables import LEVELS, Array
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._runtime.threads import Task


class Filler(Protocol):
    """Fills one lane's windows, one after the other."""

    @property
    def held(self) -> int:
        """The bytes that it keeps from one window to the next."""

    def plan(self, window: Window, planned: list[RowRange]) -> Sequence[Task]:
        """Return tasks that may run side by side. It or they raise `Full` to ask for a smaller window."""

    def close(self) -> None: ...


class Source(Protocol):
    group_rows: Array  # [groups]: the units that the plan permutes
    is_local: bool
    # Bytes per row and columns, from which the default window follows. Saved states depend on them.
    nominal_size: tuple[int, int]
    window_row_bytes: float  # what a row is expected to take in a window
    heap_row_bytes: float  # the part of that which lies in the heap

    @property
    def program(self) -> Program: ...

    @property
    def description(self) -> Any:
        """All that the bytes of the decoded rows depend on, as JSON. Stores on disk are named after it."""

    def file_row(self, group: int, row: int) -> int:
        """Return the number in its row group of a row that the plan numbers so."""

    def filler(self, workspace: Workspace, cache_bytes: int) -> Filler: ...

    def error(self, group: int, row: int, place: int, column: str, problem: str) -> DataError:
        """Make the error for a problem at a place in a row."""


def open_source(rows: Selection | PackedRows, columns: Columns, options: BatchOptions) -> Source:
    return TableSource(rows, columns, options) if isinstance(rows, Selection) else TokenSource(rows, columns, options)


class TableSource:
    def __init__(self, selection: Selection, columns: Columns, options: BatchOptions) -> None:
        self.selection, self._table, table = selection, selection.table, selection.table
        self.program, self.group_rows = resolve(table, columns, options), selection.group_rows
        self.is_local, self._rows = table.index.is_local, max(table.rows, 1)
        blocks = self.program.blocks
        fields = [field for block in blocks for field in block.fields]
        self.columns = list(dict.fromkeys(field.column for field in fields if field.column))
        # The order follows from this. It must not depend on how windows are laid out, or on `output`.
        counted = {leaf.path: leaf for field in fields if field.column for leaf in table.catalog.leaves(field.column)}
        row_bytes = 16 + sum(-(-table.extent(leaf).bytes // self._rows) + 1 for leaf in counted.values())
        self.nominal_size = row_bytes, len(counted)
        self.leaves = DirectLeaves(
            table.index, [field.request(block.marks) for block in blocks for field in block.fields]
        )
        sizes = [block.stride + block.marks_stride + self._heap_bytes(block) / self._rows for block in blocks]
        self.heap_row_bytes = sum(sizes) - sum(self.program.strides)
        is_filtered = not np.array_equal(selection.group_rows, table.index.rows)
        self.window_row_bytes = 4.0 + 8 * is_filtered + sum(sizes)
        planner, names = TaskPlanner(table.index, blocks, sizes), tuple(field.name for field in fields)
        self._fields = TableFields(selection, blocks, self.leaves, planner, names)

    @property
    def description(self) -> Any:
        index, fields = self._table.index, [field for block in self.program.blocks for field in block.fields]
        # Row numbers count the files that a filter has left out, too.
        numbered = index.first_row.tobytes() if any(field.column is None for field in fields) else b""
        return {
            **contents_of(self._table, self.columns),
            **self.selection.identity,
            "int96_unit": index.int96_unit,
            "fields": [field.description for field in fields],
            "row_numbers": hashlib.sha256(numbered).hexdigest(),
        }

    def file_row(self, group: int, row: int) -> int:
        selected = self.selection.selected(group, row, row + 1)
        return row if selected is None else int(selected[0])

    def filler(self, workspace: Workspace, cache_bytes: int) -> Filler:
        return TableFiller(self._fields, workspace, cache_bytes)

    def error(self, group: int, row: int, place: int, column: str, problem: str) -> DataError:
        return self._table.index.error(group, column, problem, row)

    def _heap_bytes(self, block: Block) -> float:
        """Estimate from the footers what all of the table's rows would take in a window's heap."""
        if block.marks == LEVELS:
            chunks = self.leaves.chunks[:, block.first_field]
            return int(chunks["values"].sum()) * (block.width + 1) + int(chunks["raw_size"].sum()) * (
                block.fields[0].holds == TEXT
            )
        fields = [field for field in block.fields if field.is_list or field.holds != NUMBERS]
        size = sum(self._table.extent(field.column).bytes for field in fields if field.column)
        return size * (1 + bool(block.marks) / block.width)
