"""A ParquetDataset with its chosen columns, as `Rows`."""

from collections.abc import Sequence
from typing import Any

from rowfeed._columns.choose import Columns
from rowfeed._columns.resolve import Wishes, resolve
from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.tally import Tally
from rowfeed._windows.fields import OBJECT, SCALAR
from rowfeed._windows.fill import Filler
from rowfeed._windows.window import Segment
from rowfeed._windows.workspaces import Workspaces


class ParquetRows:
    def __init__(self, dataset: ParquetDataset, columns: Columns, wishes: Wishes) -> None:
        self.dataset, table = dataset, dataset._table
        self._arguments = dataset, columns, wishes
        self.program = resolve(table, columns, wishes)
        self.keys = self.program.keys
        self.group_rows, self.identity = dataset._group_rows, dataset._identity
        rows = max(table.rows, 1)

        # The default window follows from this, and so does the order. It must not depend on how
        # windows are laid out, or on `output`, and changing it needs a new state version.
        leaves = {
            leaf.path: leaf
            for block in self.program.blocks
            for field in block.fields
            if field.column
            for leaf in table.catalog.leaves(field.column)
        }
        row_bytes = 16 + sum(-(-table.extent(leaf).bytes // rows) + 1 for leaf in leaves.values())
        self.nominal_size = row_bytes, len(leaves)

        self.window_row_bytes = 4.0
        for block in self.program.blocks:
            self.window_row_bytes += block.stride + block.presence_stride
            if block.form != SCALAR and (column := block.fields[0].column):
                size = table.extent(column).bytes / rows
                self.window_row_bytes += size * (1 + (block.presence and block.form != OBJECT) / block.width)

    def __reduce__(self) -> tuple[Any, ...]:
        # A program holds addresses, which mean nothing in a copy.
        return ParquetRows, self._arguments

    def filler(self, workspaces: Workspaces, tally: Tally) -> Filler:
        return Filler(self.dataset, self.program.blocks, workspaces, tally)

    def gather(
        self, segments: Sequence[Segment], bounds: list[int], pool: BufferPool
    ) -> tuple[list[Sequence[Any]], int]:
        return self.program.gather(segments, bounds, pool)
