"""Says from which source each row of a lane is drawn, in a mix.

The sources are halved, the halves are halved again, and so on. At each fork, rows go to the two
halves as the pixels of a straight line go right or up: evenly, and with exact totals. So the count
of a source among any rows of a lane is a few divisions, however many rows came before.

Saved states stand for this order: any change to it needs a new state version.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowfeed._order.lanes import Cut

# int64, or Python's integers where products would overflow that.
Integers = NDArray[Any]


def quotas(weights: Sequence[int], rows: int) -> list[int]:
    """Each source's part of the first `rows` rows of a mix. No part ever falls as `rows` grows."""
    if len(weights) == 1:
        return [rows]
    low, high = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    first = (2 * rows * sum(low) + sum(weights)) // (2 * sum(weights))
    return quotas(low, first) + quotas(high, rows - first)


class Interleaving:
    """Spreads `totals[s]` rows of each source s over lanes of these sizes, which add up to as many."""

    def __init__(self, sizes: Sequence[int], totals: Sequence[int], epoch: int, depth: int = 0) -> None:
        self.sizes: Integers = np.array(sizes, np.int64 if max(sizes) < 1 << 31 else object)
        self._sources, self._half = len(totals), len(totals) // 2
        if not self._half:
            return
        rows, first = max(sum(totals), 1), sum(totals[: self._half])
        # What does not divide evenly goes to other lanes in each epoch, so that a rank's roundings cancel.
        offset = _spread(epoch, depth, rows)
        edges = [(edge * first + offset) // rows for edge in accumulate(sizes, initial=0)]
        firsts = [high - low for low, high in pairwise(edges)]
        # [3, lanes]: of a lane's first n rows, (n * rise + phase) // run go to the first half.
        self._lines = np.array(
            [firsts, _phases(sizes, firsts, depth), [max(size, 1) for size in sizes]], self.sizes.dtype
        )
        rest = [size - count for size, count in zip(sizes, firsts, strict=True)]
        self._low = Interleaving(firsts, totals[: self._half], epoch, depth + 1)
        self._high = Interleaving(rest, totals[self._half :], epoch, depth + 1)

    @classmethod
    def of(cls, cut: Cut, totals: Sequence[int], epoch: int) -> "Interleaving":
        rows = sum(totals)
        return cls([cut.lane_size(rows, lane) for lane in range(cut.lanes)], totals, epoch)

    def taken(self, cut: Cut, rows: int, steps: int) -> Integers:
        """Return [lanes]: the rows that each has given after these steps."""
        return np.array([cut.taken(rows, lane, steps) for lane in range(cut.lanes)], self.sizes.dtype)

    def drawn(self, source: int, rows: Any, lanes: int | slice = slice(None)) -> Any:
        """How many of the first `rows` rows of these lanes are from a source. Lanes are the last axis."""
        if not self._half:
            return rows
        rise, phase, run = self._lines[:, lanes]
        first = (rows * rise + phase) // run
        if source < self._half:
            return self._low.drawn(source, first, lanes)
        return self._high.drawn(source - self._half, rows - first, lanes)

    def sources(self, lane: int, start: int, stop: int) -> NDArray[np.int32]:
        """The source of each of these rows of a lane."""
        result = np.zeros(stop - start, np.int32)
        if not self._half or start == stop:
            return result
        rise, phase, run = self._lines[:, lane].tolist()
        before, phase = divmod(start * rise + phase, run)
        rows = np.arange(stop - start + 1, dtype=np.int64 if (stop - start + 1) * run < 1 << 63 else object)
        firsts = (rows * rise + phase) // run
        is_low, after = firsts[1:] > firsts[:-1], before + int(firsts[-1])
        if self._sources == 2:
            result[:] = ~is_low
            return result
        result[is_low] = self._low.sources(lane, before, after)
        result[~is_low] = self._high.sources(lane, start - before, stop - after) + self._half
        return result


def _phases(sizes: Sequence[int], firsts: Sequence[int], depth: int) -> list[int]:
    """Return the phase of each lane's line.

    Lanes with the same line get evenly spaced phases. Otherwise all would draw from a rare source in the same step.
    """
    alike, passed = Counter(zip(sizes, firsts, strict=True)), Counter[tuple[int, int]]()
    phases = [0] * len(sizes)
    for lane in sorted(range(len(sizes)), key=lambda lane: _spread(lane, depth, 1 << 64)):
        line = sizes[lane], firsts[lane]
        phases[lane] = (2 * passed[line] + 1) * sizes[lane] // (2 * alike[line])
        passed[line] += 1
    return phases


def _spread(index: int, depth: int, size: int) -> int:
    """Return a number below `size`. Consecutive indexes cover that range evenly, and in another way at each depth."""
    # These are fixed-point numbers with 64 bits of fraction. The square root of 4 * depth + 2 is never rational.
    one = 1 << 64
    step = math.isqrt((4 * depth + 2) * one * one)
    fraction = (index * step + one // 2) % one
    return fraction * size // one
