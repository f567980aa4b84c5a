"""A window: decoded rows, the order in which to serve them, and where each came from."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowfeed._kernels.rows import shuffle
from rowfeed._kernels.tables import Array, address_of
from rowfeed._order.windows import Part, Piece
from rowfeed._runtime.buffers import Arena
from rowfeed._runtime.turns import own_flag
from rowfeed._windows.fields import Field


@dataclass(frozen=True)
class Stretch:
    """Rows `start` to `stop` of a row group, of which the picked ones go to slots from `slot` on."""

    group: int
    start: int
    stop: int
    slot: int
    picks: Array | None = None  # ascending row numbers; None for all

    @property
    def rows(self) -> int:
        return self.stop - self.start if self.picks is None else len(self.picks)

    @classmethod
    def of(cls, group: int, picks: Array, slot: int) -> "Stretch":
        start, stop = int(picks[0]), int(picks[-1]) + 1
        return cls(group, start, stop, slot, None if len(picks) == stop - start else picks)

    def split(self, most: int) -> Iterator["Stretch"]:
        """Stretches of equal size that each cover at most `most` rows of the file."""
        count, done = -(-(self.stop - self.start) // most), 0
        for index in range(count):
            start, stop = (self.start + (self.stop - self.start) * edge // count for edge in (index, index + 1))
            if self.picks is None:
                yield Stretch(self.group, start, stop, self.slot + start - self.start)
            elif (end := int(np.searchsorted(self.picks, stop))) > done:
                yield Stretch.of(self.group, self.picks[done:end], self.slot + done)
                done = end


class Window:
    """Holds the rows of consecutive parts of an epoch, in file order, in slots 0 to `rows - 1`."""

    def __init__(self, parts: Sequence[Part], arena: Arena) -> None:
        self.parts, self.arena = parts, arena
        self.rows = sum(part.rows for part in parts)
        self.stretches: list[Stretch] = []
        self.order: Array = np.empty(0, np.int32)  # [rows]: the slots, as they are served
        self.blocks: Array = np.empty(0, np.int64)  # each block's offset in the arena
        self.addresses = (0, 0, 0)  # of those three, for kernels
        self.objects: dict[Field, dict[int, pa.Array]] = {}  # by first slot
        # What could not be read. It is raised with the first batch that needs one of its rows.
        self.failures: list[tuple[Stretch, Exception]] = []

    def allocate(self, strides: Sequence[int]) -> None:
        """Claim the order, and blocks with these bytes per row."""
        start = self.arena.claim(4 * self.rows)
        self.order = self.arena.bytes[start : start + 4 * self.rows].view(np.int32)
        self.blocks = np.array([self.arena.claim(stride * self.rows) for stride in strides], np.int64)
        self.addresses = address_of(self.arena.bytes), address_of(self.blocks), address_of(self.order)

    def arrange(self) -> tuple[list[tuple[Piece, Array | None]], list[Callable[[], None]]]:
        """Returns the pieces to hold, with the rows of each that are needed, and the work that is
        left to fill `order`."""
        pieces: list[tuple[Piece, Array | None]] = []
        tasks: list[Callable[[], None]] = []
        slot = 0
        for part in self.parts:
            order = self.order[slot : slot + part.rows]
            if part.key is None:
                order[:] = np.arange(slot, slot + part.rows, dtype=np.int32)
                pieces += [(piece, None) for piece in _trimmed(part)]
            elif part.rows == part.window_rows:
                tasks.append(partial(_shuffle, order, slot, part.key))
                pieces += [(piece, None) for piece in part.pieces]
            else:
                pieces += _picked(part, order, slot)
            slot += part.rows
        return pieces, tasks

    def origin(self, slot: int) -> tuple[int, int]:
        """The row group and row that a slot holds."""
        stretch = self.stretches[bisect_right(self.stretches, slot, key=lambda stretch: stretch.slot) - 1]
        offset = slot - stretch.slot
        return stretch.group, stretch.start + offset if stretch.picks is None else int(stretch.picks[offset])

    def place(self, position: int) -> int:
        """The place in the epoch of the row that is served at `position`."""
        for part in self.parts:
            if position < part.rows:
                break
            position -= part.rows
        return part.first_place + part.start + position


class Segment(NamedTuple):
    """Positions `start` to `stop` of a window's order. Without a window, that many rows of padding."""

    window: Window | None
    start: int
    stop: int


def _shuffle(order: Array, first: int, key: int) -> None:
    shuffle(order, first, np.uint64(key), own_flag())


def _trimmed(part: Part) -> Iterator[Piece]:
    passed = 0
    for piece in part.pieces:
        start, stop = max(part.start - passed, 0), min(part.stop - passed, piece.rows)
        if start < stop:
            yield Piece(piece.group, piece.start + start, piece.start + stop)
        passed += piece.rows


def _picked(part: Part, order: Array, slot: int) -> Iterator[tuple[Piece, Array]]:
    """Hold only the rows that the whole window's shuffle puts in this part, and keep their order."""
    whole = np.empty(part.window_rows, np.int32)
    _shuffle(whole, 0, part.key or 0)
    order[:] = whole[part.start : part.stop]
    needed = np.zeros(len(whole), bool)
    needed[order] = True
    slots = np.cumsum(needed, out=whole)
    order[:] = slots[order] + (slot - 1)
    passed = 0
    for piece in part.pieces:
        picks = np.flatnonzero(needed[passed : passed + piece.rows])
        if len(picks):
            yield piece, picks
        passed += piece.rows
