"""Turns decoded columns into the rows of a window's band."""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import routine
from rowfeed._kernels.decoder import TASK
from rowfeed._kernels.memory import load, move, store
from rowfeed._kernels.vectors import LANES, LINE, stream, transpose_tile

# Rows are put together at the start of the scratch, this many at a time, and written out in whole cache lines.
_STAGE_ROWS = 64
# The picked ones among them wait beside those, until they are as many.
_PICKED_AT = _STAGE_ROWS * LINE
STAGE_BYTES = 3 * _STAGE_ROWS * LINE + LINE

_INTEGERS = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}
_FIRST_ROW, _STOP_ROW, _PICKS, _PICK_COUNT, _FIELDS, _STRIDE, _BAND = (
    8 * (TASK.names or ()).index(name)
    for name in ("first_row", "stop_row", "picks", "pick_count", "fields", "stride", "band")
)


@functools.cache
def transposer(width: int) -> Any:
    """Return a C function of (task, scratch, 1 for the marks or else 0). It reads up to seven rows too many."""
    kind = _INTEGERS[width]

    def transpose(task: int, scratch: int, of_marks: int, _: int) -> int:
        count, first_row = load(task, _FIELDS, np.int64), load(task, _FIRST_ROW, np.int64)
        source = scratch + STAGE_BYTES + of_marks * count * load(task, _STRIDE, np.int64)
        target, stride = load(task, _BAND + 8 * of_marks, np.int64), load(task, _STRIDE + 8 * of_marks, np.int64)
        rows, row_bytes = load(task, _STOP_ROW, np.int64) - first_row, count * width
        picks = load(task, _PICKS, np.int64)
        picks_end, waiting = picks + 8 * load(task, _PICK_COUNT, np.int64), 0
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
            staged, size = scratch if count > 1 else start, size * row_bytes
            if picks:
                while picks < picks_end:
                    row = load(picks, 0, np.int64) - first_row - first
                    if row >= _STAGE_ROWS:
                        break
                    move(scratch, _PICKED_AT + waiting, staged, row * row_bytes, LINE)
                    picks, waiting = picks + 8, waiting + row_bytes
                staged, size = scratch + _PICKED_AT, waiting if first + _STAGE_ROWS >= rows else 0
                if not size and waiting >= _STAGE_ROWS * row_bytes:
                    size = waiting - (target + waiting) % LINE
            stream(target, staged, size)
            target += size
            if picks and size:
                waiting -= size
                move(staged, 0, staged, size, LINE)
        return 0

    return routine(transpose, f"transpose_{width}")
