"""A window: decoded rows, the order in which to serve its samples, and where each came from."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, edges_of
from rowfeed._engine.ranges import Contents, RowRange
from rowfeed._order.windows import Part, Piece
from rowfeed._runtime.pages import reserve

# What a sample takes besides its values when a window holds only a part of a shuffle. See `shuffle_part`.
PICKED_ROW_BYTES = 16
# Listed samples that lie further apart are read apart, as the slices of a shuffle are.
_MOST_GAP_SAMPLES = 1 << 12


class DecodedRows(Protocol):
    """What a gather reads: a window, or a view of a store. `Window` describes each of these."""

    is_earlier: bool

    @property
    def memory(self) -> memoryview: ...

    @property
    def for_core(self) -> _core.Window: ...

    @property
    def place(self) -> Callable[[int], int]: ...

    def served(self, start: int, stop: int) -> Array | _core.Permutation: ...

    def origin(self, slot: int) -> tuple[int, int]: ...

    def first_slot(self, position: int) -> int: ...


class Window:
    """Holds the samples of consecutive parts of an epoch, numbered from 0 in file order."""

    for_core: _core.Window  # once it has its contents

    def __init__(self, parts: Sequence[Part], arena: _core.Arena) -> None:
        self.parts, self.arena, self.memory = parts, arena, arena.memory
        self.rows, self.is_earlier = sum(part.rows for part in parts), parts[0].is_earlier
        self.contents = Contents([], 0)
        self.order: Array = np.empty(0, np.int32)  # the samples, as they are served
        self.blocks: list[int] = []  # each block's offset in the arena

    def arrange(self, group_rows: Array) -> tuple[list[RowRange], list[_core.Shuffle]]:
        """Number the samples. Returns them as the plan knows them, and the work that is left to fill `order`."""
        self.order = self._new_array(self.rows, np.int32)
        if self.parts[0].samples is not None:
            return _listed(self.parts, group_rows, self.order), []
        ranges, shuffles, first = list[RowRange](), list[_core.Shuffle](), 0
        for part in self.parts:
            order = self.order[first : first + part.rows]
            if part.key is None:
                order[:] = np.arange(first, first + part.rows, dtype=np.int32)
                ranges += in_slots(_trimmed(part), first)
            elif part.rows == part.window_rows:
                shuffles.append(_core.Shuffle(order, first, part.key))
                ranges += in_slots(part.pieces, first)
            else:
                ranges += _picked(part, part.key, order, first)
            first += part.rows
        return ranges, shuffles

    def hold(self, contents: Contents, strides: Sequence[int]) -> None:
        """Claim blocks with these bytes for each slot."""
        self.blocks = [self.arena.claim(stride * contents.slots) for stride in strides]
        # These lie outside the arena, and a claim that is never written counts them.
        self.arena.claim(contents.size)
        self.contents, self.for_core = contents, contents.for_core(self.memory, self.blocks)

    def served(self, start: int, stop: int) -> Array:
        """Return the samples at these positions, or raise the error of one that could not be read."""
        samples = self.order[start:stop]
        for first, end, error in sorted(self.contents.failures, key=lambda each: (each.start, str(each.error))):
            if np.any((samples >= first) & (samples < end)):
                raise error
        own_slots = self.contents.own_slots
        return samples if own_slots is None else own_slots.take(samples)

    def origin(self, slot: int) -> tuple[int, int]:
        """Return the row group and the row that a slot holds."""
        return self.contents.origin(slot)

    def first_slot(self, position: int) -> int:
        return self.contents.first_slot(self.order.item(position))

    def place(self, position: int) -> int:
        """Return the place in the epoch of the sample that is served at `position`."""
        for part in self.parts:
            if position < part.rows:
                break
            position -= part.rows
        return part.first_place + part.start + position

    def _new_array(self, count: int, dtype: type[np.generic]) -> Array:
        return np.frombuffer(self.memory, dtype, count, self.arena.claim(count * np.dtype(dtype).itemsize))


def in_slots(pieces: Sequence[Piece], slot: int) -> Iterator[RowRange]:
    for group, start, stop in pieces:
        yield RowRange(group, start, stop, slot)
        slot += stop - start


def _picked(part: Part, key: int, order: Array, first: int) -> Iterator[RowRange]:
    """Hold only the samples that the whole shuffle puts in this part, and keep their order."""
    picks = reserve(8 * part.rows).view(np.int64)
    _core.shuffle_part(order, first, key, part.start, part.window_rows, picks)
    ends = np.searchsorted(picks, np.cumsum([piece.rows for piece in part.pieces])).tolist()
    passed = done = 0
    for piece, end in zip(part.pieces, ends, strict=True):
        if end > done:
            picks[done:end] += piece.start - passed
            yield RowRange.of_rows(piece.group, picks[done:end], first + done)
        passed, done = passed + piece.rows, end


def _listed(parts: Sequence[Part], group_rows: Array, order: Array) -> list[RowRange]:
    """Hold each sample that the parts list, once."""
    listed = [part.samples[part.start : part.stop] for part in parts if part.samples is not None]
    held, order[:] = np.unique(np.concatenate(listed), return_inverse=True)
    edges = edges_of(group_rows)
    groups = np.searchsorted(edges, held, "right") - 1
    ends_range = (np.diff(groups) > 0) | (np.diff(held) > _MOST_GAP_SAMPLES)
    firsts = [0, *(np.flatnonzero(ends_range) + 1).tolist()]
    return [
        RowRange.of_rows(groups.item(first), held[first:stop] - edges[groups[first]], first)
        for first, stop in zip(firsts, [*firsts[1:], len(held)], strict=True)
    ]


def _trimmed(part: Part) -> list[Piece]:
    passed, pieces = 0, []
    for piece in part.pieces:
        start, stop = max(part.start - passed, 0), min(part.stop - passed, piece.rows)
        if start < stop:
            pieces.append(Piece(piece.group, piece.start + start, piece.start + stop))
        passed += piece.rows
    return pieces
