"""A row store: all rows of one source, decoded once and laid out as one window, to gather any sample from."""

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from typing import BinaryIO

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, edges_of
from rowfeed._core import ARENA_HEADER, SLACK
from rowfeed._engine.fill import Filler
from rowfeed._engine.ranges import Contents, RowRange
from rowfeed._engine.source import Source
from rowfeed._engine.window import in_slots
from rowfeed._engine.workspace import Workspace
from rowfeed._order.windows import EpochOrder, Piece
from rowfeed._runtime.pages import ALIGNMENT, Bytes
from rowfeed._runtime.threads import TaskGroup, ThreadPool

# Of decoded rows, between two reports of progress.
_FILL_BYTES = 256 << 20
# The first fills show how large the rows really are, for the error if they do not fit.
_LEAST_FILLS, _LEAST_FILL_ROWS = 16, 256


class StoreLayout:
    """Where a source's rows lie in a store. After a header come its blocks, each for all rows, and then the heap."""

    def __init__(self, source: Source) -> None:
        self.source, self.rows = source, int(source.group_rows.sum())
        # The ranges of all samples are an index, which is worked out again whenever the store is opened.
        self.contents: Contents | None = None
        if source.has_ranges and self.rows:
            pieces = [Piece(group, 0, rows) for group, rows in enumerate(source.group_rows.tolist()) if rows]
            self.contents = source.contents(list(in_slots(pieces, 0)))
            _raise_first_failure(self.contents)
            self.rows = self.contents.slots
        sizes = -(-np.array(source.program.strides, np.int64) * self.rows // ALIGNMENT) * ALIGNMENT
        *self.blocks, self.heap_start = (edges_of(sizes) + ARENA_HEADER).tolist()
        self.heap_row_bytes = source.heap_row_bytes * source.group_rows.sum() / max(self.rows, 1)

    def size_with(self, heap_row_bytes: float) -> int:
        return int(self.heap_start + heap_row_bytes * self.rows + SLACK)

    def fills(self, rows: int) -> Iterator[tuple[Contents, list[RowRange]]]:
        """Yield all ranges, about `rows` rows at a time."""
        if self.contents is None:
            for part in EpochOrder(self.source.group_rows, None, 0, rows).parts([(0, self.rows)], ()):
                contents = self.source.contents(list(in_slots(part.pieces, part.first_place)))
                _raise_first_failure(contents)
                yield contents, contents.ranges
            return
        ranges = list[RowRange]()
        for each in (part for whole in self.contents.ranges for part in whole.split(rows)):
            if ranges and each.slot - ranges[0].slot >= rows:
                yield self.contents, ranges
                ranges = []
            ranges.append(each)
        yield self.contents, ranges


def expected_size(source: Source, heap_share: float = 1) -> int:
    """Return about how large a source's store will be, if its heap is this share of what the footers suggest."""
    fixed = source.window_row_bytes - source.heap_row_bytes if source.has_ranges else sum(source.program.strides)
    return int((fixed + source.heap_row_bytes * heap_share) * int(source.group_rows.sum())) + ARENA_HEADER + SLACK


class Outgrown(Exception):
    """The rows need more room than they may have. `size` is what all of them are now expected to take."""

    def __init__(self, size: int) -> None:
        self.size = size


class RowStore:
    """Reads `memory`, in which `fill_store` has put a source's rows. `file` is what that memory maps, if anything."""

    def __init__(self, layout: StoreLayout, memory: Bytes, file: BinaryIO | None) -> None:
        self.layout, self.memory, self.file = layout, memory, file
        self.for_core = (layout.contents or Contents([], layout.rows)).for_core(memory, layout.blocks)
        if file:
            weakref.finalize(self, file.close)


class StoreView:
    """Some samples of a store, as a gather reads them."""

    def __init__(
        self, store: RowStore, order: Array | _core.Permutation, place: Callable[[int], int], is_earlier: bool = False
    ) -> None:
        self._layout, self._order, self.place, self.is_earlier = store.layout, order, place, is_earlier
        self.memory, self.for_core = store.memory.data, store.for_core

    def served(self, start: int, stop: int) -> Array | _core.Permutation:
        """A whole permutation is left to the core, so that a worker works it out."""
        return self._order if (start, stop) == (0, len(self._order)) else self._samples()[start:stop]

    def first_slot(self, position: int) -> int:
        sample, contents = int(self._samples()[position]), self._layout.contents
        return contents.first_slot(sample) if contents else sample

    def origin(self, slot: int) -> tuple[int, int]:
        if self._layout.contents:
            return self._layout.contents.origin(slot)
        edges = edges_of(self._layout.source.group_rows)
        group = int(np.searchsorted(edges, slot, "right")) - 1
        row = slot - edges.item(group)
        return self._layout.source.contents([RowRange(group, row, row + 1, 0)]).origin(0)

    def _samples(self) -> Array:
        if isinstance(self._order, _core.Permutation):
            self._order = np.frombuffer(self._order.evaluate(), np.int32)
        return self._order


def fill_store(
    layout: StoreLayout,
    workspace: Workspace,
    pool: ThreadPool,
    room: Callable[[int], Bytes],
    on_rows: Callable[[int], None] = lambda _: None,
) -> int:
    """Decode all rows, and return the bytes that they take. Raises `CancelledError` if the pool is closed.

    `room` is asked for memory of some size that keeps what was written. It gives less if there is no more.
    """
    source, used = layout.source, layout.heap_start
    # A filter's picks lie outside the store, at up to 16 bytes a row.
    row_bytes = sum(source.program.strides) + layout.heap_row_bytes
    fill_rows = max(1, int(min(_FILL_BYTES / max(row_bytes, 1), workspace.cache_bytes // 16)))
    fill_rows = min(fill_rows, max(layout.rows // _LEAST_FILLS, _LEAST_FILL_ROWS))
    with closing(Filler(source, workspace, workspace.cache_bytes)) as filler:
        for contents, ranges in layout.fills(fill_rows):
            first, stop = ranges[0].slot, ranges[-1].slot + ranges[-1].rows
            heap_bytes = int(layout.heap_row_bytes * (stop - first) * 9 / 8) + (1 << 16)
            while True:
                memory = room(used + heap_bytes + SLACK)
                if len(memory) >= used + SLACK:
                    arena = _core.Arena(memory, used)
                    if _fill(filler, contents, ranges, arena, layout.blocks, pool):
                        break
                if len(memory) < used + heap_bytes + SLACK:
                    # Heap bytes for each row: what the rows so far took, and what these have shown to be too little.
                    measured = (used - layout.heap_start) / max(first, 1)
                    least = (len(memory) - layout.heap_start) / stop
                    raise Outgrown(layout.size_with(max(measured, least, layout.heap_row_bytes)))
                heap_bytes = 2 * (len(memory) - used)
            used = ARENA_HEADER + arena.used
            on_rows(stop - first)
    return int(used + SLACK)


def _fill(
    filler: Filler, contents: Contents, ranges: list[RowRange], arena: _core.Arena, blocks: list[int], pool: ThreadPool
) -> bool:
    """Decode these ranges into the arena, and return whether they fit."""
    tasks = TaskGroup(pool)
    fill = filler.start(contents, ranges, arena, blocks, tasks)
    pool.wait(tasks)
    if pool.closed:
        raise CancelledError
    filler.note_done(fill)
    try:
        tasks.check()
    except _core.Full:
        return False
    _raise_first_failure(contents)
    return True


def _raise_first_failure(contents: Contents) -> None:
    if contents.failures:
        raise min(contents.failures, key=lambda failure: (failure.start, str(failure.error))).error
