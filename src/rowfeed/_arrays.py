"""The types of arrays, and the arithmetic on runs of numbers that several layers share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
# What the core takes wherever it needs values that lie back to back.
Contiguous = Array | bytes | bytearray | memoryview

NOTHING: Array = np.empty(0, np.int64)


def int64s(data: memoryview) -> Array:
    """Return a view of numbers that the core has made."""
    return np.frombuffer(data, np.int64)


def edges_of(counts: ArrayLike) -> Array:
    """Return where runs of these sizes start if they lie end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def numbers_in(starts: Array, counts: Array) -> Array:
    """Return the numbers of each run in turn."""
    edges = edges_of(counts)
    numbers: Array = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], counts)
    return numbers


def cut_at(edges: Array, starts: Array, stops: Array) -> tuple[Array, Array, Array, Array]:
    """Cut runs, none of which is empty, at ascending edges that enclose them all.

    Returns, for each piece, the number of its run, that of the last edge that it has reached, its start and its stop.
    """
    firsts, lasts = (np.searchsorted(edges, places, "right") - 1 for places in (starts, stops - 1))
    runs, cells = np.repeat(np.arange(len(starts)), lasts - firsts + 1), numbers_in(firsts, lasts - firsts + 1)
    lows, highs = np.maximum(starts[runs], edges[cells]), np.minimum(stops[runs], edges[cells + 1])
    kept = lows < highs  # edges may repeat
    return runs[kept], cells[kept], lows[kept], highs[kept]
