"""Foresees which bytes of remote files a window's tasks will read, and has them fetched.

A whole chunk's range is in the footer. For a slice of one, the footer does not say where the pages
lie. The slice starts at the bookmark that the last window left, and its end is guessed from the rows
and bytes that remain, with a page to spare. A wrong guess costs a round trip, never a value.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rowfeed._arrays import Array
from rowfeed._columns.fields import Block
from rowfeed._core import HEADER_GUESS, Bookmarks
from rowfeed._engine.ranges import RowRange
from rowfeed._parquet.footer import FIRST_READ
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._storage.files import ByteRange
from rowfeed._storage.prefetch import FileRange, Prefetcher, Ticket

# Most writers end a page once it has 1 MiB.
_USUAL_PAGE = 1 << 20
# How far the rows' sizes may stray from their mean.
_DRIFT = 0.02
# A window's work is cut into about this many calls for each thread, but none fetches less than this.
_CALLS_PER_THREAD, _LEAST_CALL_BYTES = 3, 256 << 10
_FILES_PER_CALL = 16


class DecodeCall(NamedTuple):
    """What one thread decodes in one go, as the numbers of ranges and blocks, and the bytes for that."""

    work: list[tuple[int, int]]
    ticket: Ticket


class Forecast:
    """Serves one lane. `rows` has those of each row group, as the decoder counts them."""

    def __init__(
        self, leaves: DirectLeaves, rows: Array, blocks: Sequence[Block], bookmarks: Bookmarks, prefetcher: Prefetcher
    ) -> None:
        self._direct, self._index, self._rows, self._blocks = leaves, leaves.index, rows, blocks
        self._bookmarks, self._prefetcher = bookmarks, prefetcher
        self._leaves: dict[tuple[int, int], dict[int, int]] = {}  # by schema and block: each leaf's field
        self._page_sizes: dict[tuple[int, int], int] = {}  # the largest so far, by schema and leaf
        self._reached: dict[tuple[int, int], int] = {}  # the row at which reading stops, by group and block

    def most_rows(self, group: int) -> int:
        """Return how many rows of a row group one task may read, for its bytes to fit a ticket."""
        sizes = self._index.chunks_of(group)["size"]
        largest = max(int(sizes[list(self._leaves_of(block, group))].sum()) for block in self._blocks)
        return max(1, self._prefetcher.ticket_bytes * int(self._rows[group]) // max(largest, 1))

    def calls(self, ranges: Sequence[RowRange], threads: int) -> list[list[DecodeCall]]:
        """Start to fetch a window's bytes, and return its work in lists whose calls must follow each other.

        The ranges of one row group and block share their bookmarks, so they are in one list.
        """
        continued = {each.group for each in ranges if each.start}
        self._reached = {key: row for key, row in self._reached.items() if key[0] in continued}
        work = [(number, block) for number in range(len(ranges)) for block in range(len(self._blocks))]
        turns = {group: turn for turn, group in enumerate(dict.fromkeys(each.group for each in ranges))}
        work.sort(key=lambda each: (turns[ranges[each[0]].group], each[1], ranges[each[0]].start))
        footers = set[int]()  # the files whose footer PyArrow will have
        needs = {each: self._ranges(ranges[each[0]], self._blocks[each[1]], footers) for each in work}
        sizes = {each: sum(stop - start for _, start, stop in needed) for each, needed in needs.items()}
        most = min(
            max(sum(sizes.values()) / (_CALLS_PER_THREAD * threads), _LEAST_CALL_BYTES), self._prefetcher.ticket_bytes
        )

        lists: list[list[list[tuple[int, int]]]] = []
        size, files = most, set[int]()
        for (group, _), chain in groupby(work, lambda each: (ranges[each[0]].group, each[1])):
            if size >= most or len(files) == _FILES_PER_CALL or (lists and len(lists[-1]) > 1):
                lists.append([[]])
                size, files = 0, set()
            files.add(self._index.file[group])
            for each in chain:
                if size >= most:
                    lists[-1].append([])
                    size = 0
                lists[-1][-1].append(each)
                size += sizes[each]
        # The calls of a list share requests where they overlap.
        reads = [[[wanted for each in call for wanted in needs[each]] for call in calls] for calls in lists]
        return [
            list(map(DecodeCall, calls, self._prefetcher.plan(its))) for calls, its in zip(lists, reads, strict=True)
        ]

    def learn(self, ranges: Sequence[RowRange], reads: Sequence[FileRange]) -> None:
        """Note the sizes of the data pages that were read for slices."""
        for group in {each.group for each in ranges if each.stop - each.start < self._rows[each.group]}:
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
        if rows.stop - rows.start == self._rows[group]:
            ranges += [(start, start + size) for start, size, _ in chunks]
        else:
            reached = self._reached.get((group, block.number), 0)
            for (leaf, field), chunk in zip(leaves.items(), chunks, strict=True):
                ranges += self._slice(rows, reached, leaf, field, *chunk)
            self._reached[group, block.number] = rows.stop
        if self._index.file[group] not in footers and not self._direct.possible[group, list(leaves.values())].all():
            footers.add(self._index.file[group])
            ranges.append((max(0, file.size - FIRST_READ), file.size))
        return [(file, start, stop) for start, stop in ranges if start < stop]

    def _slice(
        self, rows: RowRange, reached: int, leaf: int, field: int, start: int, size: int, data: int
    ) -> list[ByteRange]:
        """Return a chunk's dictionary, and its pages from where reading stopped to the end of the rows."""
        group, end = rows.group, start + size
        data, all_rows = min(max(data, start), end), int(self._rows[group])
        known_at, known_row = self._bookmarks.page_before(group, field, rows.start) or (data, 0)
        page = self._page_sizes.get((int(self._index.schema[group]), leaf), _USUAL_PAGE)

        def beside(row: int, side: int) -> int:
            distance = (end - known_at) * (row - known_row) / (all_rows - known_row)
            place = known_at + distance + side * (1.1 * page + _DRIFT * distance + 2 * HEADER_GUESS)
            return min(max(int(place), known_at), end)

        low, near = beside(reached if reached <= rows.start else 0, -1), beside(rows.start, -1)
        # The pages before the rows are walked through. Too many to hold are fetched as they are reached.
        low = low if near - low <= self._prefetcher.ticket_bytes else near
        # Of a dictionary that was kept, only the header is read.
        dictionary_end = (start if self._bookmarks.has_dictionary(group, field) else data) + 2 * HEADER_GUESS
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
