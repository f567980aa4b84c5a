"""Reads all rows of a source, in order, straight into arrays that hold them all.

With no batches to hand over, nothing need be scheduled: each thread takes a lane of its own, fills
one window at a time, and gathers it into its place. That takes less memory than a stream, and no copy.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowfeed._columns.rows import Rows
from rowfeed._loader.feed import Feed
from rowfeed._order.windows import Part, Piece
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.parallel import FOREVER
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import ThreadPool
from rowfeed._windows.fields import BAND_BYTES
from rowfeed._windows.window import Segment
from rowfeed._windows.workspaces import Workspaces

_LEAST_THREAD_BYTES, _MOST_THREAD_BYTES = 6 << 20, 96 << 20
# Small row groups share a window up to this size, since each fill has a fixed cost.
_JOINED_BYTES = 8 << 20

# Called on any thread, with the number of a first row and each key's values from there on.
Visit = Callable[[int, list[NDArray[Any]]], None]


def read_whole(rows: Rows, memory: int, visit: Visit, into: Sequence[NDArray[Any]] = ()) -> None:
    """Visit all rows, using about `memory` bytes. `into`, if given, has an array for each key, which is filled."""
    threads = max(1, min(share_of_cores(), memory // _LEAST_THREAD_BYTES))
    row_bytes = rows.window_row_bytes * (1 if into else 3) + BAND_BYTES
    most_rows = max(1, int(min(memory // threads, _MOST_THREAD_BYTES) / row_bytes))
    parts = list(_parts(rows.group_rows.tolist(), most_rows, min(most_rows, int(_JOINED_BYTES / row_bytes))))
    starts = np.array([part.first_place for part in parts])
    edges = np.searchsorted(starts, np.linspace(0, rows.group_rows.sum(), threads + 1))
    stopped = threading.Event()

    def read_lane(lane: Sequence[Part]) -> None:
        pool, window_bytes = ThreadPool(0), int(most_rows * rows.window_row_bytes) + (1 << 20)
        filler = rows.filler(Workspaces(max(most_rows * (BAND_BYTES + 16), 1 << 20)), Tally())
        with closing(Feed(filler, pool, window_bytes, rows.window_row_bytes, batch=1)) as feed:
            for part in lane:
                # Given one part at a time, the feed never needs a second window.
                feed.add_epoch(iter([part]))
                start = part.first_place
                while start < part.first_place + part.rows and not stopped.is_set():
                    feed.advance()
                    if feed.available:
                        start += _gather(rows, feed, start, visit, into)
                    elif feed.filled:
                        pool.wait(feed.filled)

    with ThreadPoolExecutor(threads, "rowfeed-whole") as executor:
        try:
            lanes = [parts[low:high] for low, high in pairwise(edges) if low < high]
            list(executor.map(read_lane, lanes, timeout=FOREVER))
        finally:
            stopped.set()


def _parts(group_rows: Sequence[int], most_rows: int, joined_rows: int) -> Iterator[Part]:
    pieces, done, rows = list[Piece](), 0, 0
    for group, size in enumerate(group_rows):
        count = -(-size // most_rows)
        for number in range(count):
            piece = Piece(group, size * number // count, size * (number + 1) // count)
            if pieces and rows + piece.rows > joined_rows:
                yield Part(pieces, None, done, 0, rows)
                pieces, done, rows = [], done + rows, 0
            pieces.append(piece)
            rows += piece.rows
    if pieces:
        yield Part(pieces, None, done, 0, rows)


def _gather(rows: Rows, feed: Feed, start: int, visit: Visit, into: Sequence[NDArray[Any]]) -> int:
    """Gather all that the feed has, and return how many rows that was."""
    count, segments = feed.available, list[Segment]()
    used_up = feed.take(count, segments)
    places = [array[start : start + count] for array in into]
    values = [batches[0] for batches in rows.gather(segments, [0, count], _Places(places))[0]]
    for place, gathered in zip(places, values, strict=False):
        if not np.may_share_memory(place, gathered):
            place[...] = gathered
    for window in used_up:
        feed.release(window)
    visit(start, values)
    return count


class _Places(BufferPool):
    """Lends the places where the values belong. A buffer of another type, as for float16, is a temporary one."""

    def __init__(self, places: Sequence[NDArray[Any]]) -> None:
        super().__init__(idle_limit=0)
        self._places = iter(places)

    def lend(self, size: int, dtype: np.dtype[Any]) -> tuple[NDArray[Any], int]:
        place = next(self._places, None)
        if place is None or (place.nbytes, place.dtype) != (size, dtype):
            return super().lend(size, dtype)
        return place.reshape(-1), place.ctypes.data
