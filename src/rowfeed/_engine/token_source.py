"""A `TokenDataset` together with its chosen columns, as a source for the engine."""

from typing import Any

import numpy as np

from rowfeed._columns.choose import Columns
from rowfeed._columns.packing import PackingProgram
from rowfeed._columns.resolve import BatchOptions
from rowfeed._datasets.token_rows import PackedRows
from rowfeed._engine.token_fill import TokenFiller
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError


class TokenSource:
    heap_row_bytes = 0.0

    def __init__(self, rows: PackedRows, columns: Columns, options: BatchOptions) -> None:
        self._rows, self.program = rows, PackingProgram(rows, columns, options)
        self.group_rows, self.is_local = rows.group_rows, True
        self.window_row_bytes = 4.0 + sum(self.program.strides)
        lists = 1 + rows.stream.has_labels
        self.nominal_size = 32 + rows.seq_len * lists * rows.stream.dtype.itemsize * 9 // 8, lists

    @property
    def description(self) -> Any:
        stream = self._rows.stream
        return {**self._rows.identity, **stream.description, "dtype": stream.dtype.str, "strides": self.program.strides}

    def file_row(self, group: int, row: int) -> int:
        return row

    def filler(self, workspace: Workspace, cache_bytes: int) -> TokenFiller:
        return TokenFiller(self._rows, self.program.strides, workspace, cache_bytes)

    def error(self, group: int, row: int, place: int, column: str, problem: str) -> DataError:
        token = self._rows.token_at(int(self._rows.group_starts[group]) + row, place)
        unit = int(np.searchsorted(self._rows.unit_starts, token, "right")) - 1
        return DataError(f"{self._rows.stream.name(unit)}: {problem}")
