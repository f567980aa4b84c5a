"""Cuts rows of like length into batches.

Lengths are rounded up to *classes*, sixteen for each doubling, and a class counts as the longest length in it. So the
sizes of the batches follow from the number of rows in each class. Which of a class's rows goes to which batch is
left to chance, and that makes the batches differ from epoch to epoch at a cost of about 2% in padding.

Saved states stand for these batches: any change to them needs a new state version.
"""

import heapq
from typing import NamedTuple

import numpy as np

from rowfeed._arrays import Array
from rowfeed._order.windows import MAX_WINDOW_ROWS, Counts

# A class is a float32's exponent and the first four bits of its fraction.
_DROPPED_BITS = 19
CLASSES = 1 << (31 - _DROPPED_BITS)
MAX_LENGTH = float(np.finfo(np.float32).max)


class LengthIndex(NamedTuple):
    classes: Array  # [samples], as uint16
    longest: Array  # [CLASSES]: the greatest length in each, or 0


class Histogram(NamedTuple):
    """The classes that some rows have, from the longest down, and how many rows each has."""

    classes: Counts
    counts: Counts

    @classmethod
    def of(cls, classes: Array) -> "Histogram":
        # In slices, since NumPy makes a copy of four times the size.
        counts = np.zeros(CLASSES, np.int64)
        for start in range(0, len(classes), 1 << 20):
            counts += np.bincount(classes[start : start + (1 << 20)], minlength=CLASSES)
        found = np.flatnonzero(counts)[::-1]
        return cls(found, counts[found])


def classes_of(lengths: Array) -> Array:
    """Return the class of each length, none of which is negative."""
    bits = np.abs(lengths.astype(np.float32)).view(np.uint32)  # -0.0 has a sign
    classes: Array = ((bits + np.uint32((1 << _DROPPED_BITS) - 1)) >> _DROPPED_BITS).astype(np.uint16)
    return classes


def capacities(longest: Array, budget: float, max_rows: int | None) -> Counts:
    """Return [CLASSES]: the most rows in a batch whose longest is of each class."""
    # Rows of no length count as the shortest others do, or one batch would take them all.
    shortest = longest[longest > 0].min() if longest.any() else min(budget, 1)
    lengths = np.where(longest > 0, longest, shortest)
    with np.errstate(over="ignore"):
        rows = np.minimum(np.floor(budget / lengths), min(max_rows or MAX_WINDOW_ROWS, MAX_WINDOW_ROWS))
    rows[rows * lengths > budget] -= 1  # the division was rounded up
    result: Counts = np.maximum(rows, 1).astype(np.int64)
    return result


def batch_sizes(histogram: Histogram, capacity: Counts) -> Counts:
    """Return the sizes of the fewest batches that take the rows in turn, from the longest down."""
    sizes, repeats, taken, rows = [], [], 0, 0
    for count, size in zip(histogram.counts.tolist(), capacity[histogram.classes].tolist(), strict=True):
        rows += count
        # The last batch of the longer classes may have had room for all rows of this one.
        if taken < rows:
            batches = -(-(rows - taken) // size)
            sizes.append(size)
            repeats.append(batches)
            taken += size * batches
    result = np.repeat(np.array(sizes, np.int64), repeats)
    result[-1:] -= taken - rows  # the last batch has only the rows that are left
    return result


def split_batches(sizes: Counts, count: int) -> Counts:
    """Split the batches with the most rows until there are `count`, which is at most the number of rows."""
    parts, more = np.ones_like(sizes), count - len(sizes)
    heap = [(-float(sizes[batch]), batch) for batch in np.argsort(-sizes, kind="stable")[:more].tolist()]
    for _ in range(more):
        batch = heap[0][1]
        parts[batch] += 1
        heapq.heapreplace(heap, (-sizes.item(batch) / parts.item(batch), batch))
    wholes, shares = np.repeat(sizes, parts), np.repeat(parts, parts)
    numbers = np.arange(count) - np.repeat(np.cumsum(parts) - parts, parts)
    return (wholes + numbers) // shares
