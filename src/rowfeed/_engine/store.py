"""A row store: all rows of one source, decoded once and laid out as one window, from which any row can be gathered."""

import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from typing import BinaryIO

import numpy as np

from rowfeed._engine.sources import Filler, Source
from rowfeed._engine.window import RowRange, Window, in_slots
from rowfeed._engine.workspace import Workspace
from rowfeed._kernels.arena import HEADER_BYTES
from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.tables import Array, Full, address_of
from rowfeed._order.windows import EpochOrder, Part
from rowfeed._runtime.arena import Arena
from rowfeed._runtime.pages import ALIGNMENT, Bytes
from rowfeed._runtime.threads import ThreadPool

# Of decoded rows, between two reports of progress.
_FILL_BYTES = 256 << 20
# The first fills show how large the rows really are, for the error if they do not fit.
_LEAST_FILLS, _LEAST_FILL_ROWS = 16, 256


class StoreLayout:
    """Where a source's rows lie in a store. After a header come its blocks, each for all rows, and then the heap."""

    def __init__(self, source: Source) -> None:
        self.rows, self.strides = int(source.group_rows.sum()), np.array(source.program.strides, np.int64)
        sizes = -(-self.strides * self.rows // ALIGNMENT) * ALIGNMENT
        self.blocks: Array = np.cumsum(sizes) - sizes + HEADER_BYTES
        self.heap_start = HEADER_BYTES + int(sizes.sum())
        self.heap_row_bytes = source.heap_row_bytes

    @property
    def expected_size(self) -> int:
        return self.size_with(self.heap_row_bytes)

    def size_with(self, heap_row_bytes: float) -> int:
        return self.heap_start + int(heap_row_bytes * self.rows) + SLACK


class Outgrown(Exception):
    """The rows need more room than they may have. `size` is what all of them are now expected to take."""

    def __init__(self, size: int) -> None:
        self.size = size


class RowStore:
    """Reads `memory`, in which `fill_store` has put a source's rows. `file` is what that memory maps, if anything."""

    def __init__(self, source: Source, memory: Bytes, file: BinaryIO | None) -> None:
        self.source, self.memory, self.file, self.blocks = source, memory, file, StoreLayout(source).blocks
        if file:
            weakref.finalize(self, file.close)
        self.addresses = memory.ctypes.data, address_of(self.blocks)

    def view(
        self, find_order: Callable[[], Array], place: Callable[[int], int], is_earlier: bool = False
    ) -> "StoreView":
        return StoreView(self, find_order, place, is_earlier)


class StoreView:
    """Some rows of a store, as a gather reads them. They are chosen at first use, so that a worker does it."""

    def __init__(
        self, store: RowStore, find_order: Callable[[], Array], place: Callable[[int], int], is_earlier: bool
    ) -> None:
        self._store, self._find_order, self.place, self.is_earlier = store, find_order, place, is_earlier
        self.memory, self.blocks = store.memory, store.blocks
        self._order: Array | None = None

    @property
    def order(self) -> Array:
        if self._order is None:
            self._order = self._find_order()
        return self._order

    @property
    def addresses(self) -> tuple[int, int, int]:
        return *self._store.addresses, address_of(self.order)

    def raise_failure(self, start: int, stop: int) -> None:
        """A store has every row."""

    def origin(self, slot: int) -> tuple[int, int]:
        source = self._store.source
        ends = np.cumsum(source.group_rows)
        group = int(np.searchsorted(ends, slot, "right"))
        return group, source.file_row(group, slot - int(ends[group] - source.group_rows[group]))


class _StoreWindow(Window):
    """Consecutive rows, which are decoded straight to their places in a store."""

    def __init__(self, part: Part, arena: Arena, layout: StoreLayout) -> None:
        super().__init__([part], arena)
        self.blocks = layout.blocks + layout.strides * part.first_place
        self.addresses = arena.address, address_of(self.blocks), 0

    def new_picks(self, count: int) -> Array:
        return np.empty(count, np.int64)


def fill_store(
    source: Source,
    workspace: Workspace,
    pool: ThreadPool,
    room: Callable[[int], Bytes],
    on_rows: Callable[[int], None] = lambda _: None,
) -> int:
    """Decode all rows, and return the bytes that they take. Raises `CancelledError` if the pool is closed.

    `room` is asked for memory of some size that keeps what was written. It gives less if there is no more.
    """
    layout = StoreLayout(source)
    # A filter's picks lie outside the store, at 8 bytes a row.
    fill_rows = max(1, int(min(_FILL_BYTES / source.window_row_bytes, workspace.cache_bytes // 16)))
    fill_rows = min(fill_rows, max(layout.rows // _LEAST_FILLS, _LEAST_FILL_ROWS))
    used = layout.heap_start
    with closing(source.filler(workspace, workspace.cache_bytes)) as filler:
        for part in EpochOrder(source.group_rows, None, 0, fill_rows).parts([(0, layout.rows)], ()):
            heap_bytes = int(layout.heap_row_bytes * part.rows * 9 / 8) + (1 << 16)
            while True:
                memory = room(used + heap_bytes + SLACK)
                arena = Arena.over(memory, used)
                if _fill(filler, _StoreWindow(part, arena, layout), pool):
                    break
                if len(memory) < used + heap_bytes + SLACK:
                    measured = (used - layout.heap_start) / max(part.first_place, 1)
                    least = (len(memory) - layout.heap_start) / (part.first_place + part.rows)
                    raise Outgrown(max(layout.size_with(measured), layout.size_with(least), layout.expected_size))
                heap_bytes = 2 * (len(memory) - used)
            used = HEADER_BYTES + arena.used
            on_rows(part.rows)
    return used + SLACK


def _fill(filler: Filler, window: Window, pool: ThreadPool) -> bool:
    """Returns False if the rows do not fit the window's arena."""
    ranges: list[RowRange] = list(in_slots(window.parts[0].pieces, 0))
    pool.wait(filled := pool.submit_group(partial(filler.plan, window, ranges)))
    if pool.closed:
        raise CancelledError
    if isinstance(error := filled.exception(), Full):
        # The traceback would keep the memory alive until the next garbage collection.
        error.__traceback__ = None
        return False
    filled.result()
    if window.failures:
        raise min(window.failures, key=lambda failure: (failure[0].slot, str(failure[1])))[1]
    return True
