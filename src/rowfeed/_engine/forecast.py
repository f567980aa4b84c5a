"""Foresees which bytes of remote files a window's tasks will read, and has them fetched.

A whole chunk's range is in the footer. For a slice of one, the footer does not say where the pages
lie. The slice starts at the cursor that the last window left, and its end is guessed from the rows
and bytes that remain, with a page to spare. A wrong guess costs a round trip, never a value.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rowfeed._columns.fields import Block
from rowfeed._engine.cursors import Cursors
from rowfeed._engine.window import RowRange
from rowfeed._kernels.pages import HEADER_GUESS
from rowfeed._kernels.tables import Array
from rowfeed._parquet.footer import FIRST_READ
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._storage.files import ByteRange
from rowfeed._storage.prefetch import FileRange, Prefetcher, Ticket

# Most writers end a page once it has 1 MiB.
_USUAL_PAGE = 1 << 20
# How far the rows' sizes may stray from their mean.
_DRIFT = 0.02


class Forecast:
    """Serves one lane."""

    def __init__(self, leaves: DirectLeaves, cursors: Cursors, prefetcher: Prefetcher) -> None:
        self._direct, self._index, self._cursors, self._prefetcher = leaves, leaves.index, cursors, prefetcher
        self._leaves: dict[tuple[int, int], dict[int, int]] = {}  # by schema and block: each leaf's field
        self._page_sizes: dict[tuple[int, int], int] = {}  # the largest so far, by schema and leaf
        self._reached: dict[tuple[int, int], int] = {}  # the row at which reading stops, by group and block

    def most_rows(self, group: int, blocks: Sequence[Block]) -> int:
        """Return how many rows of a row group one task may read, for its bytes to fit a ticket."""
        sizes = self._index.chunks_of(group)["size"]
        largest = max(int(sizes[list(self._leaves_of(block, group))].sum()) for block in blocks)
        return max(1, self._prefetcher.ticket_bytes * int(self._index.rows[group]) // max(largest, 1))

    def needs(self, work: Sequence[tuple[RowRange, Block]], continued: Collection[int]) -> list[list[FileRange]]:
        """Return the byte ranges that each task will read. The tasks are in running order."""
        self._reached = {key: row for key, row in self._reached.items() if key[0] in continued}
        footers = set[int]()  # the files whose footer PyArrow will have
        return [self._ranges(rows, block, footers) for rows, block in work]

    def shares(self, needs: Sequence[Sequence[FileRange]]) -> Array:
        """Return the share of one ticket's bytes that each task needs."""
        sizes = [sum(stop - start for _, start, stop in each) for each in needs]
        return np.array([size / self._prefetcher.ticket_bytes for size in sizes])

    def fetch(self, needs: Sequence[Sequence[FileRange]], calls: Sequence[slice]) -> list[Ticket]:
        """Return a ticket for each of some calls that follow each other. Where they overlap, they share requests."""
        return self._prefetcher.plan([[wanted for each in needs[call] for wanted in each] for call in calls])

    def learn(self, ranges: Collection[tuple[Any, ...]], reads: Sequence[FileRange]) -> None:
        """Note the sizes of the data pages that were read for slices, given each range's group, start and stop."""
        for group in {group for group, start, stop in ranges if stop - start < self._index.rows[group]}:
            file, chunks = self._index.file_of(group), self._index.chunks_of(group)
            starts, stops = np.array([read[1:] for read in reads if read[0] is file], int).reshape(-1, 2).T
            order = np.argsort(chunks["start"], kind="stable")
            leaves = order[np.searchsorted(chunks["start"][order], starts, side="right") - 1]
            read = chunks[leaves]
            is_page = (read["data_start"] <= starts) & (stops <= read["start"] + read["size"])
            for leaf, size in zip(leaves[is_page].tolist(), (stops - starts)[is_page].tolist(), strict=True):
                key = int(self._index.schema[group]), leaf
                self._page_sizes[key] = max(self._page_sizes.get(key, 0), size)

    def _ranges(self, rows: RowRange, block: Block, footers: set[int]) -> list[FileRange]:
        group, file = rows.group, self._index.file_of(rows.group)
        leaves, ranges = self._leaves_of(block, group), list[ByteRange]()
        if not leaves or file.store.is_local:
            return []
        chunks = self._index.chunks_of(group)[list(leaves)][["start", "size", "data_start"]].tolist()
        if rows.stop - rows.start == self._index.rows[group]:
            ranges += [(start, start + size) for start, size, _ in chunks]
        else:
            reached, cursors = self._reached.get((group, block.number), 0), self._cursors.of(group)
            for (leaf, field), chunk in zip(leaves.items(), chunks, strict=True):
                ranges += self._slice(rows, reached, leaf, cursors[field], *chunk)
            self._reached[group, block.number] = rows.stop
        if self._index.file[group] not in footers and not self._direct.possible[group, list(leaves.values())].all():
            footers.add(self._index.file[group])
            ranges.append((max(0, file.size - FIRST_READ), file.size))
        return [(file, start, stop) for start, stop in ranges if start < stop]

    def _slice(
        self, rows: RowRange, reached: int, leaf: int, cursor: Any, start: int, size: int, data: int
    ) -> list[ByteRange]:
        """Return a chunk's dictionary, and its pages from where reading stopped to the end of the rows."""
        group, end = rows.group, start + size
        data, all_rows = min(max(data, start), end), int(self._index.rows[group])
        known_at, known_row = int(cursor["page_at"]), int(cursor["page_row"])
        if not known_at or known_row > rows.start:
            known_at, known_row = data, 0
        page = self._page_sizes.get((int(self._index.schema[group]), leaf), _USUAL_PAGE)

        def beside(row: int, side: int) -> int:
            distance = (end - known_at) * (row - known_row) / (all_rows - known_row)
            place = known_at + distance + side * (1.1 * page + _DRIFT * distance + 2 * HEADER_GUESS)
            return min(max(int(place), known_at), end)

        low, near = beside(reached if reached <= rows.start else 0, -1), beside(rows.start, -1)
        # The pages before the rows are walked through. Too many to hold are fetched as they are reached.
        low = low if near - low <= self._prefetcher.ticket_bytes else near
        # Of a dictionary that was kept, only the header is read.
        dictionary_end = (start if cursor["dictionary_size"] else data) + 2 * HEADER_GUESS
        return [(start, min(dictionary_end, end)), (low, beside(rows.stop, 1))]

    def _leaves_of(self, block: Block, group: int) -> dict[int, int]:
        schema = int(self._index.schema[group])
        if (schema, block.number) not in self._leaves:
            nodes, leaves = self._index.schemas[schema].nodes, dict[int, int]()
            for number, field in enumerate(block.fields, block.first_field):
                if (leaf := self._direct.numbers[schema][number]) is not None:
                    leaves[leaf] = number
                elif field.column and field.column.path in nodes:
                    leaves |= dict.fromkeys(nodes[field.column.path].leaves, number)
            self._leaves[schema, block.number] = leaves
        return self._leaves[schema, block.number]
