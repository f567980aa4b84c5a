"""Rearranges decoded rows: columns into row-major bands, picked rows together, and the shuffle."""

from typing import Any

import numpy as np

from rowfeed._kernels.compiler import kernel
from rowfeed._kernels.hashes import mix
from rowfeed._kernels.memory import address, byte_width, load, move, store
from rowfeed._kernels.tables import SPAN_BYTES, SPAN_LENGTH, SPAN_PRESENCE, Array
from rowfeed._kernels.vectors import LANES, stream, transpose_tile

# Rows are put together in scratch, this many at a time, and then written out in whole cache lines.
STAGE_ROWS = 64


@kernel
def transpose(band: Array, columns: Array, stride: int, count: int, rows: int, stage: Array, kind: Any) -> None:
    """Interleave `count` columns that start `stride` bytes apart. Up to seven rows more are read."""
    width = byte_width(kind)
    row_bytes = count * width
    source, target = address(columns, 0, count * stride), address(band, 0, rows * row_bytes)
    staged = address(stage, 0, STAGE_ROWS * row_bytes)
    for first in range(0, rows, STAGE_ROWS):
        size, start = min(STAGE_ROWS, rows - first), source + first * width
        for tile in range(0, count if count >= LANES else 0, LANES):
            # The last tile overlaps the one before it.
            column = min(tile, count - LANES)
            for row in range(0, size, LANES):
                to = staged + row * row_bytes + column * width
                transpose_tile(to, row_bytes, start + column * stride + row * width, stride, kind)
        for column in range(count if 1 < count < LANES else 0):
            for row in range(size):
                store(staged, row * row_bytes + column * width, kind, load(start, column * stride + row * width, kind))
        stream(target + first * row_bytes, staged if count > 1 else start, size * row_bytes)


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
def shuffle(order: Array, first: int, state: np.uint64) -> None:
    """Fill `order` with a uniform permutation of the numbers from `first` on.

    This is Fisher and Yates's shuffle, inside out, on SplitMix64. Saved states depend on every
    detail of it.
    """
    for place in range(len(order)):
        state += np.uint64(0x9E37_79B9_7F4A_7C15)
        draw = mix(state)
        # The top 64 bits of draw * (place + 1), in two halves; a window has under 2^31 rows.
        choices, half = np.uint64(place + 1), np.uint64(32)
        other = ((draw >> half) * choices + (((draw & np.uint64(0xFFFF_FFFF)) * choices) >> half)) >> half
        order[place] = order[other]
        order[other] = first + place
