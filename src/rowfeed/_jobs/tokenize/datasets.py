"""Parquet that takes a ParquetDataset to read: filtered, partitioned, in a Delta table, or of several schemas."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._jobs.tokenize.parquet import arrow_batch, block_rows, with_arrow_types
from rowfeed._jobs.tokenize.records import missing_column
from rowfeed._jobs.tokenize.spans import Block, Columns, Source, part_bytes


@dataclass(frozen=True)
class RowSpan:
    start: int
    stop: int
    size: int

    def blocks(self, columns: Columns) -> Iterator[Block]:
        ranges, start, rows = columns.ranges, self.start, self.stop - self.start
        assert ranges
        for table in ranges.read(start, self.stop, block_rows(rows, self.size)):
            place = partial(_place, ranges.place(start), start)
            yield Block(partial(arrow_batch, table, place), table.nbytes, self.size * len(table) // rows)
            start += len(table)


def dataset_source(dataset: ParquetDataset, columns: Columns) -> Source:
    catalog, first_file = dataset._table.catalog, str(dataset._table.index.files[0])
    for name in columns.names:
        try:
            catalog.find(name)
        except ValueError:
            raise missing_column(first_file, name, [column.name for column in catalog.top_level], columns) from None
    ranges = RowRanges(dataset, columns.names)
    columns = replace(with_arrow_types(first_file, ranges.schema, columns), ranges=ranges)
    row_bytes = ranges.row_bytes()
    total = int(np.dot(row_bytes, dataset._group_rows))
    cuts = ranges.cuts(row_bytes, part_bytes(total))
    spans = [RowSpan(start, stop, min(total, part_bytes(total))) for start, stop in pairwise(cuts)]
    return Source(columns, {"source": "Parquet dataset", **ranges.identity()}, spans)


def _place(group: str, start: int, row: int) -> str:
    return f"Row {start + row:,} of the dataset, in {group},"
