"""Says which rows stand at an epoch's places.

The row groups are permuted and laid end to end, and that stream is cut into the lanes with which
the epoch began. Each lane is divided into windows, whose rows are then shuffled together. A resize
keeps these windows, so a place means the same row all epoch long.

Saved states stand for this order: any change to it needs a new state version.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowfeed._arrays import edges_of
from rowfeed._order import hashing
from rowfeed._order.lanes import Range

Counts = NDArray[np.int64]

GROUPS_PER_WINDOW = 8
MAX_WINDOW_ROWS = 1 << 30
_WINDOW_BYTES_PER_COLUMN = 16 << 20


class Piece(NamedTuple):
    """Consecutive rows of one row group."""

    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Part:
    """Places `start` to `stop` of one window, counted after its shuffle."""

    pieces: list[Piece]
    key: int | None  # of the shuffle; None leaves the rows in order
    first_place: int  # of the window, in the epoch
    start: int
    stop: int
    is_earlier: bool  # its row groups are those that the source had before it gained files
    # If set, it stands for the pieces and their shuffle: the source's samples, as they are served.
    samples: Counts | None = None

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def window_rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def split(self, rows: int) -> tuple["Part", "Part"]:
        middle = self.start + rows
        return replace(self, stop=middle), replace(self, start=middle)


def default_window_rows(memory: int, row_bytes: int, columns: int, lanes: int) -> int:
    """Return the rows of a window that takes from an eighth of `memory` to a quarter, the most that two can each have.

    A window that takes only slices of its row groups reads a dictionary and a page twice for each
    column, so more columns get more. Few columns get less, since fresh memory is slow to fault in.
    """
    size = min(memory // 4, max(memory // 8, columns * lanes * _WINDOW_BYTES_PER_COLUMN))
    return min(max(1, size // (lanes * row_bytes)), MAX_WINDOW_ROWS)


class EpochOrder:
    """The order of one epoch. `window_rows` also sizes the reads of an unshuffled epoch."""

    def __init__(
        self, group_rows: Counts, seed: int | None, epoch: int, window_rows: int, is_earlier: bool = False
    ) -> None:
        self._seed, self._epoch, self._window_rows, self._is_earlier = seed, epoch, window_rows, is_earlier
        groups = np.flatnonzero(group_rows)
        if seed is not None:
            groups = groups[hashing.permutation(hashing.key(hashing.GROUPS, seed, epoch), len(groups))]
        self._groups = groups
        # [groups + 1]: each group's first place, were the windows not shuffled.
        self._bounds = edges_of(group_rows[groups])

    def parts(self, ranges: Iterable[Range], lane_edges: Sequence[int]) -> Iterator[Part]:
        """The parts of windows that hold these places, in order. No window crosses a lane's edge."""
        for start, stop in ranges:
            if self._seed is None:
                yield from self._unshuffled(start, stop)
                continue
            for lane in pairwise(lane_edges[bisect_right(lane_edges, start) - 1 : bisect_left(lane_edges, stop) + 1]):
                yield from self._shuffled(self._seed, lane, start, stop)

    def sets(self, start: int, stop: int) -> Iterator[Range]:
        """Divide a lane's places into sets of row groups. A set has as many as fit a window, and at least eight."""
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right")
        edges = [start, *self._bounds[first:last].tolist(), stop]
        at, groups = 0, len(edges) - 1
        while at < groups:
            end = at + GROUPS_PER_WINDOW
            if end < groups and edges[end] < edges[at] + self._window_rows:
                end = bisect_right(edges, edges[at] + self._window_rows, end) - 1
            if groups - end < GROUPS_PER_WINDOW:
                # Too few would be left for a set. Leave eight if this set can spare them, else take all.
                can_spare = end < groups and groups - at >= 2 * GROUPS_PER_WINDOW
                end = groups - GROUPS_PER_WINDOW if can_spare else groups
            yield edges[at], edges[end]
            at = end

    def _pieces(self, start: int, stop: int) -> list[Piece]:
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        bounds = self._bounds[first : last + 2].tolist()
        return [
            Piece(group, max(start, low) - low, min(stop, high) - low)
            for group, low, high in zip(self._groups[first : last + 1].tolist(), bounds, bounds[1:], strict=False)
        ]

    def _unshuffled(self, start: int, stop: int) -> Iterator[Part]:
        while start < stop:
            end = min(start + self._window_rows, stop)
            # End with a row group where one ends in reach, so that no page is decoded twice.
            edge = int(self._bounds[np.searchsorted(self._bounds, end, side="right") - 1])
            if start < edge and end < stop:
                end = edge
            yield Part(self._pieces(start, end), None, start, 0, end - start, self._is_earlier)
            start = end

    def _shuffled(self, seed: int, lane: Range, start: int, stop: int) -> Iterator[Part]:
        for low, high in self.sets(*lane):
            if high <= start:
                continue
            if low >= stop:
                return
            pieces, rows = self._pieces(low, high), high - low
            slices = -(-rows // self._window_rows)
            rows_before = partial(_share_before, rows, slices)
            first = bisect_right(range(slices), max(start - low, 0), key=rows_before) - 1
            for index in range(first, slices):
                place, end = low + rows_before(index), low + rows_before(index + 1)
                if place >= stop:
                    return
                key = hashing.key(hashing.WINDOW, seed, self._epoch, place)
                wanted = max(start - place, 0), min(stop, end) - place
                yield Part(_slice(pieces, slices, index), key, place, *wanted, self._is_earlier)


def _share_before(rows: int, slices: int, index: int) -> int:
    """Return how many rows go to the slices before `index`, if the rows are given to all slices in turn."""
    return rows // slices * index + min(rows % slices, index)


def _slice(pieces: list[Piece], slices: int, index: int) -> list[Piece]:
    """Return a consecutive slice of each piece. Counting over all pieces keeps the windows' sizes equal."""
    result, before = [], 0
    for piece in pieces:
        after = before + piece.rows
        start, stop = (
            piece.start + _share_before(after, slices, edge) - _share_before(before, slices, edge)
            for edge in (index, index + 1)
        )
        if start < stop:
            result.append(Piece(piece.group, start, stop))
        before = after
    return result
