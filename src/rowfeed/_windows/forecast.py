"""Foresees which bytes of remote files a window's bundles will read, and has them fetched.

A whole chunk's range is in the footer. For a slice of one, the footer does not say where the pages
lie. The slice starts at the bookmark that the last window left, and its end is guessed from the rows
and bytes that remain, with a page to spare. A wrong guess costs a round trip, never a value.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rowfeed._kernels.pages import HEADER_GUESS
from rowfeed._parquet.direct import Bookmarks
from rowfeed._parquet.footer import FIRST_READ
from rowfeed._parquet.index import Index
from rowfeed._storage.files import ByteRange
from rowfeed._storage.prefetch import FileRange, Ticket
from rowfeed._windows.dealing import Bundle, deal
from rowfeed._windows.fields import Block
from rowfeed._windows.window import Stretch
from rowfeed._windows.workspaces import Workspaces

# A block's bundles, which are decoded one after the other.
Chain = tuple[Block, list[tuple[Bundle, Ticket]]]

# Most writers end a page once it has 1 MiB.
_USUAL_PAGE = 1 << 20
# How far the rows' sizes may stray from their mean.
_DRIFT = 0.02


class Forecast:
    def __init__(self, index: Index, blocks: Sequence[Block], workspaces: Workspaces) -> None:
        self._index, self._blocks = index, blocks
        self._prefetcher, self._scratch_bytes = workspaces.prefetcher, workspaces.scratch_bytes
        self._leaves: dict[tuple[int, int], list[int]] = {}  # by schema and block
        self._page_sizes: dict[tuple[int, int], int] = {}  # the largest so far, by schema and leaf
        self._reached: dict[tuple[int, int], int] = {}  # the row at which reading stops, by group and block
        self._footers: set[int] = set()  # the files whose footer PyArrow will have
        self._bookmarks: Bookmarks = {}

    def fetch(self, stretches: Sequence[Stretch], bookmarks: Bookmarks) -> list[Chain]:
        groups = {stretch.group for stretch in stretches if stretch.start}
        self._reached = {key: row for key, row in self._reached.items() if key[0] in groups}
        self._bookmarks, self._footers = bookmarks, set()
        chains: list[Chain] = []
        for leg, is_small in self._legs(stretches):
            # The blocks of a small leg share requests. In a large one, that would hold too much too long.
            for blocks in [self._blocks] if is_small else [[block] for block in self._blocks]:
                dealt = [(block, self._bundles(block, leg)) for block in blocks]
                steps = [self._ranges(block, bundle) for block, bundles in dealt for bundle in bundles]
                tickets = iter(self._prefetcher.plan(steps))
                chains += [(block, [(bundle, next(tickets)) for bundle in bundles]) for block, bundles in dealt]
        return chains

    def learn(self, bundle: Bundle, reads: Sequence[FileRange]) -> None:
        """Note the sizes of the data pages that were read for slices."""
        for stretch in bundle:
            if stretch.stop - stretch.start < self._index.rows[stretch.group]:
                file, chunks = self._index.file_of(stretch.group), self._index.chunks_of(stretch.group)
                starts, stops = np.array([read[1:] for read in reads if read[0] is file], int).reshape(-1, 2).T
                order = np.argsort(chunks["start"], kind="stable")
                leaves = order[np.searchsorted(chunks["start"][order], starts, side="right") - 1]
                read = chunks[leaves]
                is_page = (read["data_start"] <= starts) & (stops <= read["start"] + read["size"])
                for leaf, size in zip(leaves[is_page].tolist(), (stops - starts)[is_page].tolist(), strict=True):
                    key = int(self._index.schema[stretch.group]), leaf
                    self._page_sizes[key] = max(self._page_sizes.get(key, 0), size)

    def _legs(self, stretches: Sequence[Stretch]) -> Iterator[tuple[list[Stretch], bool]]:
        """Runs of stretches that together take at most a step's bytes, and single ones that take more."""
        leg, load = list[Stretch](), 0
        for stretch in stretches:
            size = sum(self._most_bytes(block, stretch) for block in self._blocks)
            if leg and load + size > self._prefetcher.step_bytes:
                yield leg, load <= self._prefetcher.step_bytes
                leg, load = [], 0
            leg.append(stretch)
            load += size
        if leg:
            yield leg, load <= self._prefetcher.step_bytes

    def _most_bytes(self, block: Block, stretch: Stretch) -> int:
        sizes = self._index.chunks_of(stretch.group)["size"][self._leaves_of(block, stretch.group)]
        share = (stretch.stop - stretch.start) / self._index.rows[stretch.group]
        return int(np.minimum(sizes, sizes * share + 3 * _USUAL_PAGE).sum())

    def _bundles(self, block: Block, leg: list[Stretch]) -> list[Bundle]:
        parts = [leg]
        if len(leg) == 1:
            whole, rows = leg[0], self._index.rows[leg[0].group]
            size = self._index.chunks_of(whole.group)["size"][self._leaves_of(block, whole.group)].sum()
            parts = [[part] for part in whole.split(max(1, int(self._prefetcher.step_bytes / max(size, 1) * rows)))]
        return [
            bundle for part in parts for task in deal(self._index, block, part, self._scratch_bytes) for bundle in task
        ]

    def _ranges(self, block: Block, bundle: Bundle) -> list[FileRange]:
        ranges: list[FileRange] = []
        for stretch in bundle:
            group, file = stretch.group, self._index.file_of(stretch.group)
            leaves = self._leaves_of(block, group)
            if not leaves or file.store.is_local:
                continue
            chunks = self._index.chunks_of(group)[leaves][["start", "size", "data_start"]].tolist()
            if stretch.stop - stretch.start == self._index.rows[group]:
                ranges += [(file, start, start + size) for start, size, _ in chunks]
            else:
                reached = self._reached.get((group, block.number), 0)
                for leaf, chunk in zip(leaves, chunks, strict=True):
                    ranges += [(file, *part) for part in self._slice(stretch, reached, leaf, *chunk)]
                self._reached[group, block.number] = stretch.stop
            if self._index.file[group] not in self._footers and not block.direct.possible[group].all():
                self._footers.add(self._index.file[group])
                ranges.append((file, max(0, file.size - FIRST_READ), file.size))
        return [(file, start, stop) for file, start, stop in ranges if start < stop]

    def _slice(self, stretch: Stretch, reached: int, leaf: int, start: int, size: int, data: int) -> list[ByteRange]:
        """A chunk's dictionary, and its pages from where reading stopped to the end of the stretch."""
        group, end = stretch.group, start + size
        data, rows = min(max(data, start), end), int(self._index.rows[group])
        known_at, known_row, *_ = self._bookmarks.get((int(self._index.file[group]), start), (data, 0, 0))
        if known_row > stretch.start:
            known_at, known_row = data, 0
        page = self._page_sizes.get((int(self._index.schema[group]), leaf), _USUAL_PAGE)

        def beside(row: int, side: int) -> int:
            distance = (end - known_at) * (row - known_row) / (rows - known_row)
            place = known_at + distance + side * (1.1 * page + _DRIFT * distance + 2 * HEADER_GUESS)
            return min(max(int(place), known_at), end)

        low, near = beside(reached if reached <= stretch.start else 0, -1), beside(stretch.start, -1)
        # The pages before the stretch are walked through. Too many to hold are fetched as they are reached.
        low = low if near - low <= self._prefetcher.step_bytes else near
        return [(start, min(data + 2 * HEADER_GUESS, end)), (low, beside(stretch.stop, 1))]

    def _leaves_of(self, block: Block, group: int) -> list[int]:
        key = int(self._index.schema[group]), block.number
        if key not in self._leaves:
            nodes = self._index.schemas[key[0]].nodes
            paths = [field.column.path for field in block.fields if field.column and field.column.path in nodes]
            self._leaves[key] = [leaf for path in paths for leaf in nodes[path].leaves]
        return self._leaves[key]
