"""Turns decoded columns into row-major bands."""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import routine
from rowfeed._kernels.memory import load, store
from rowfeed._kernels.tables import record
from rowfeed._kernels.vectors import LANES, LINE, stream, transpose_tile

# `count` columns of `rows` values, which lie `stride` bytes apart from offset `source` of a scratch on.
MOVE = record("function", "target", "source", "stride", "count", "rows")
MOVE_BYTES = MOVE.itemsize
_TARGET, _SOURCE, _STRIDE, _COUNT, _ROWS = range(8, MOVE_BYTES, 8)

# Rows are put together at the start of the scratch, this many at a time, and written out in whole cache lines.
_STAGE_ROWS = 64
STAGE_BYTES = _STAGE_ROWS * LINE
INTEGERS = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}


@functools.cache
def transposer(width: int) -> Any:
    kind = INTEGERS[width]

    def transpose(move: int, scratch: int, _: int, __: int) -> int:
        """Up to seven rows more are read."""
        target, source = load(move, _TARGET, np.int64), scratch + load(move, _SOURCE, np.int64)
        stride, count = load(move, _STRIDE, np.int64), load(move, _COUNT, np.int64)
        rows, row_bytes = load(move, _ROWS, np.int64), count * width
        for first in range(0, rows, _STAGE_ROWS):
            size, start = min(_STAGE_ROWS, rows - first), source + first * width
            for tile in range(0, count if count >= LANES else 0, LANES):
                # The last tile overlaps the one before it.
                column = min(tile, count - LANES)
                for row in range(0, size, LANES):
                    to = scratch + row * row_bytes + column * width
                    transpose_tile(to, row_bytes, start + column * stride + row * width, stride, kind)
            for column in range(count if 1 < count < LANES else 0):
                for row in range(size):
                    value = load(start, column * stride + row * width, kind)
                    store(scratch, row * row_bytes + column * width, kind, value)
            stream(target + first * row_bytes, scratch if count > 1 else start, size * row_bytes)
        return 0

    return routine(transpose, f"transpose_{width}")
