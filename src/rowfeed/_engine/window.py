"""A window: decoded rows, the order in which to serve them, and where each came from."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from rowfeed._kernels.shuffle import shuffle, shuffle_part
from rowfeed._kernels.tables import Array, address_of
from rowfeed._order.windows import Part, Piece
from rowfeed._runtime.arena import Arena
from rowfeed._runtime.turns import own_flag

# What a row takes besides its values when a window holds only a part of a shuffle. See `shuffle_part`.
PICKED_ROW_BYTES = 20


class RowRange(NamedTuple):
    """Rows `start` to `stop` of a row group, of which the picked ones go to a window's slots from `slot` on."""

    group: int
    start: int
    stop: int
    slot: int
    picks: Array | None = None  # ascending row numbers, as int64; None for all

    @property
    def rows(self) -> int:
        return self.stop - self.start if self.picks is None else len(self.picks)

    @classmethod
    def of(cls, group: int, picks: Array, slot: int) -> "RowRange":
        start, stop = int(picks[0]), int(picks[-1]) + 1
        return cls(group, start, stop, slot, None if len(picks) == stop - start else picks)

    def split(self, most: int) -> Iterator["RowRange"]:
        """Yield ranges of equal size that each cover at most `most` rows of the row group."""
        count, done = -(-(self.stop - self.start) // most), 0
        if count == 1:
            yield self
            return
        for index in range(count):
            start, stop = (self.start + (self.stop - self.start) * edge // count for edge in (index, index + 1))
            if self.picks is None:
                yield RowRange(self.group, start, stop, self.slot + start - self.start)
            elif (end := int(np.searchsorted(self.picks, stop))) > done:
                yield RowRange.of(self.group, self.picks[done:end], self.slot + done)
                done = end


class DecodedRows(Protocol):
    """What a gather reads: a window, or a view of a store. `Window` describes each of these."""

    blocks: Array
    is_earlier: bool

    @property
    def memory(self) -> Array: ...

    @property
    def order(self) -> Array: ...

    @property
    def addresses(self) -> tuple[int, int, int]: ...

    @property
    def place(self) -> Callable[[int], int]: ...

    def origin(self, slot: int) -> tuple[int, int]: ...

    def raise_failure(self, start: int, stop: int) -> None: ...


class Window:
    """Holds the rows of consecutive parts of an epoch, in file order, in slots 0 to `rows - 1`."""

    def __init__(self, parts: Sequence[Part], arena: Arena) -> None:
        self.parts, self.arena, self.memory = parts, arena, arena.bytes
        self.rows, self.is_earlier = sum(part.rows for part in parts), parts[0].is_earlier
        self.ranges: list[RowRange] = []
        self.order: Array = np.empty(0, np.int32)  # [rows]: the slots, as they are served
        self.blocks: Array = np.empty(0, np.int64)  # each block's offset in the arena
        self.addresses = (0, 0, 0)  # of the arena, the blocks' offsets and the order, for kernels
        # What could not be read. It is raised with the first batch that needs one of its rows.
        self.failures: list[tuple[RowRange, Exception]] = []

    def arrange(self, strides: Sequence[int]) -> tuple[list[RowRange], list[Callable[[], None]]]:
        """Claim blocks with these bytes per row, and decide which row goes to which slot.

        Returns the rows, numbered as the plan numbers them, and the work that is left to fill `order`.
        """
        sizes = (np.array([4, *strides]) * self.rows + 63) // 64 * 64
        offsets = np.cumsum(sizes) - sizes + self.arena.claim(int(sizes.sum()))
        self.order, self.blocks = self.arena.array(offsets[0], self.rows, np.int32), offsets[1:]
        self.addresses = self.arena.address, address_of(self.blocks), address_of(self.order)
        ranges, shuffles, slot = list[RowRange](), list[Callable[[], None]](), 0
        for part in self.parts:
            order = self.order[slot : slot + part.rows]
            if part.key is None:
                order[:] = np.arange(slot, slot + part.rows, dtype=np.int32)
                ranges += in_slots(_trimmed(part), slot)
            elif part.rows == part.window_rows:
                shuffles.append(partial(_shuffle, order, slot, part.key))
                ranges += in_slots(part.pieces, slot)
            else:
                ranges += self._picked(part, part.key, order, slot)
            slot += part.rows
        return ranges, shuffles

    def new_picks(self, count: int) -> Array:
        return self.arena.new_array(count, np.int64)

    def origin(self, slot: int) -> tuple[int, int]:
        """Return the row group and the row that a slot holds."""
        held = self.ranges[bisect_right(self.ranges, slot, key=lambda each: each.slot) - 1]
        offset = slot - held.slot
        return held.group, held.start + offset if held.picks is None else int(held.picks[offset])

    def place(self, position: int) -> int:
        """Return the place in the epoch of the row that is served at `position`."""
        for part in self.parts:
            if position < part.rows:
                break
            position -= part.rows
        return part.first_place + part.start + position

    def raise_failure(self, start: int, stop: int) -> None:
        """Raise the error of any row that could not be read, among those that are served from `start` to `stop`."""
        for failed, error in sorted(self.failures, key=lambda failure: (failure[0].slot, str(failure[1]))):
            slots = self.order[start:stop]
            if np.any((slots >= failed.slot) & (slots < failed.slot + failed.rows)):
                raise error

    def _picked(self, part: Part, key: int, order: Array, slot: int) -> Iterator[RowRange]:
        """Hold only the rows that the whole shuffle puts in this part, and keep their order."""
        picks, places = self.new_picks(part.rows), self.arena.new_array(part.rows, np.int32)
        heads = self.arena.new_array(1 << (part.rows - 1).bit_length(), np.int32)
        shuffle_part(order, slot, np.uint64(key), part.start, part.window_rows, picks, places, heads)
        ends = np.searchsorted(picks, np.cumsum([piece.rows for piece in part.pieces])).tolist()
        passed = done = 0
        for piece, end in zip(part.pieces, ends, strict=True):
            if end > done:
                picks[done:end] += piece.start - passed
                yield RowRange.of(piece.group, picks[done:end], slot + done)
            passed, done = passed + piece.rows, end


def _shuffle(order: Array, first: int, key: int) -> None:
    shuffle(order, first, np.uint64(key), own_flag())


def in_slots(pieces: Sequence[Piece], slot: int) -> Iterator[RowRange]:
    for group, start, stop in pieces:
        yield RowRange(group, start, stop, slot)
        slot += stop - start


def _trimmed(part: Part) -> list[Piece]:
    passed, pieces = 0, []
    for piece in part.pieces:
        start, stop = max(part.start - passed, 0), min(part.stop - passed, piece.rows)
        if start < stop:
            pieces.append(Piece(piece.group, piece.start + start, piece.start + stop))
        passed += piece.rows
    return pieces
