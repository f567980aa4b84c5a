"""Shuffles a window's rows.

This is Fisher and Yates's shuffle, inside out, on SplitMix64. Saved states depend on every detail of it.
"""

import numpy as np

from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.hashes import mix
from rowfeed._kernels.memory import store
from rowfeed._kernels.tables import Array


@helper
def _swapped_with(state: np.uint64, place: int) -> int:
    """Return the place, at or before `place`, that row `place` takes when it is added."""
    draw = mix(state + np.uint64(place + 1) * np.uint64(0x9E37_79B9_7F4A_7C15))
    # The top 64 bits of draw * (place + 1), in two halves; a window has under 2^31 rows.
    choices, half = np.uint64(place + 1), np.uint64(32)
    return int(np.int64(((draw >> half) * choices + (((draw & np.uint64(0xFFFF_FFFF)) * choices) >> half)) >> half))


@kernel
def shuffle(order: Array, first: int, state: np.uint64, flag: int) -> None:
    """Fill `order` with a uniform permutation of the numbers from `first` on."""
    store(flag, 0, np.uint8, 0)
    for place in range(len(order)):
        other = _swapped_with(state, place)
        order[place] = order[other]
        order[other] = first + place
    store(flag, 0, np.uint8, 1)


@kernel
def shuffle_part(
    order: Array, first: int, state: np.uint64, start: int, rows: int, picks: Array, places: Array, heads: Array
) -> None:
    """Find the rows that a shuffle of `rows` rows puts at `len(order)` places from `start` on.

    `picks` gets those rows in ascending order, and `order` each place's number among them, plus `first`.
    The swaps are undone from the last to the first, so the memory needed does not grow with `rows`.
    `places` and `heads`, whose length is a power of two, are a hash table whose chains run through `order`.
    """
    mask, left = len(heads) - 1, len(order)
    for bucket in range(len(heads)):
        heads[bucket] = -1
    for index in range(left):
        places[index], order[index] = start + index, heads[(start + index) & mask]
        heads[(start + index) & mask] = index
    for row in range(rows - 1, -1, -1):
        other = _swapped_with(state, row)
        index = _take_out(order, places, heads, other)
        if index >= 0:
            left -= 1
            picks[left], order[index] = row, first + left
        index = _take_out(order, places, heads, row)
        if index >= 0:
            places[index], order[index] = other, heads[other & mask]
            heads[other & mask] = index


@helper
def _take_out(following: Array, places: Array, heads: Array, place: int) -> int:
    """Remove the entry for a place from its chain and return it, or -1."""
    bucket, before = place & (len(heads) - 1), -1
    index = int(heads[bucket])
    while index >= 0 and places[index] != place:
        before, index = index, following[index]
    if index >= 0 and before < 0:
        heads[bucket] = following[index]
    elif index >= 0:
        following[before] = following[index]
    return index
