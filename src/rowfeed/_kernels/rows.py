"""Rearranges decoded rows: picked rows together, and the shuffle."""

from typing import Any

import numpy as np

from rowfeed._kernels.compiler import kernel
from rowfeed._kernels.hashes import mix
from rowfeed._kernels.memory import byte_width, load, move, store
from rowfeed._kernels.tables import SPAN_BYTES, SPAN_LENGTH, SPAN_PRESENCE, Array


@kernel
def compact(columns: Array, stride: int, count: int, picks: Array, kind: Any) -> None:
    """Move the picked rows, which ascend, to the front of each column."""
    width = byte_width(kind)
    for start in range(0, count * stride, stride):
        for place in range(len(picks)):
            store(columns, start + place * width, kind, load(columns, start + picks[place] * width, kind))


@kernel
def copy_lists(target: Array, spans: int, heap: int, presence: int, source: Array, picked: Array, width: int) -> None:
    """Copy the lists that the spans `picked` find in `source`, back to back, with new spans."""
    for row in range(len(picked)):
        start, length, marks = picked[row, 0], picked[row, 1], picked[row, 2]
        span = spans + row * SPAN_BYTES
        store(target, span, np.int64, heap)
        store(target, span + SPAN_LENGTH, np.int64, length)
        store(target, span + SPAN_PRESENCE, np.int64, presence if marks >= 0 else -1)
        if length > 0:
            move(target, heap, source, start, length * width)
            heap += length * width
            if marks >= 0:
                move(target, presence, source, marks, length)
                presence += length


@kernel
def shuffle(order: Array, first: int, state: np.uint64, flag: int) -> None:
    """Fill `order` with a uniform permutation of the numbers from `first` on.

    This is Fisher and Yates's shuffle, inside out, on SplitMix64. Saved states depend on every
    detail of it.
    """
    store(flag, 0, np.uint8, 0)
    for place in range(len(order)):
        state += np.uint64(0x9E37_79B9_7F4A_7C15)
        draw = mix(state)
        # The top 64 bits of draw * (place + 1), in two halves; a window has under 2^31 rows.
        choices, half = np.uint64(place + 1), np.uint64(32)
        other = ((draw >> half) * choices + (((draw & np.uint64(0xFFFF_FFFF)) * choices) >> half)) >> half
        order[place] = order[other]
        order[other] = first + place
    store(flag, 0, np.uint8, 1)
