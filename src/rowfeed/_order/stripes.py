"""The order for sorted data, in which every window takes a thin slice from all over the dataset.

The rows, as they are stored, are cut into equal stripes. An epoch's places are dealt to the stripes in turn, as
cards are to players. So any range of places, be it a lane or a window, has as many consecutive rows of one stripe
as of another, and the next range goes on where it stopped. Each stripe starts at a random row and wraps around,
or else files that are sorted alike would all show the same classes at the same time.

Saved states stand for this order: any change to it needs a new state version.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rowfeed._arrays import cut_at, edges_of
from rowfeed._order import hashing
from rowfeed._order.lanes import Range
from rowfeed._order.windows import Counts, EpochOrder, Piece


def epoch_order(
    group_rows: Counts, seed: int | None, epoch: int, window_rows: int, is_earlier: bool, stripes: int
) -> EpochOrder:
    """Return the order of one epoch. Without stripes, windows are made of row groups."""
    if seed is None or not stripes:
        return EpochOrder(group_rows, seed, epoch, window_rows, is_earlier)
    return _StripedOrder(group_rows, seed, epoch, window_rows, is_earlier, stripes)


class _StripedOrder(EpochOrder):
    def __init__(
        self, group_rows: Counts, seed: int, epoch: int, window_rows: int, is_earlier: bool, stripes: int
    ) -> None:
        super().__init__(group_rows, seed, epoch, window_rows, is_earlier)
        self._group_edges = edges_of(group_rows)
        self._rows, key = int(self._group_edges[-1]), hashing.key(hashing.STRIPES, seed, epoch)
        count = max(min(stripes, self._rows), 1)
        # All of these are [stripes], in stored order.
        self._turns = hashing.permutation(key, count)
        self._sizes = self._dealt(self._rows)
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self._offsets = (hashing.draws(key, np.arange(count, 2 * count)) >> np.uint64(1)).astype(np.int64)
        self._offsets %= np.maximum(self._sizes, 1)

    def sets(self, start: int, stop: int) -> Iterator[Range]:
        """Divide a lane's places into windows of equal size."""
        windows = max(-(-(stop - start) // self._window_rows), 1)
        return pairwise(start + (stop - start) * index // windows for index in range(windows + 1))

    def _dealt(self, places: int) -> Counts:
        """Return [stripes]: how many of the epoch's first places each one has."""
        rounds, rest = divmod(places, len(self._turns))
        return np.where(self._turns < rest, rounds + 1, rounds)

    def _pieces(self, start: int, stop: int) -> list[Piece]:
        if stop - start == self._rows:
            # One window holds all rows, so stripes would change nothing but the cost.
            return super()._pieces(start, stop)
        low, high = (self._offsets + self._dealt(place) for place in (start, stop))
        # [stripes, 2]: the rows past each one's end, which wrap around to its start, and those before its end.
        starts, stops = (
            np.column_stack([np.maximum(edge - self._sizes, 0), np.minimum(edge, self._sizes)]) + self._firsts[:, None]
            for edge in (low, high)
        )
        has_rows = starts < stops
        _, groups, starts, stops = cut_at(self._group_edges, starts[has_rows], stops[has_rows])
        firsts = self._group_edges[groups]
        return list(map(Piece, groups.tolist(), (starts - firsts).tolist(), (stops - firsts).tolist()))
