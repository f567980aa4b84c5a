"""Copies values from windows to batches with a cast, as C functions for the gather to call.

One is compiled for each pair of types that is used, such as "i4" to "f8". Each returns -1, or the
first row in which the cast changes a value.
"""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import routine
from rowfeed._kernels.memory import load, prefetch
from rowfeed._kernels.vectors import LANES, LINE, convert_eight, convert_four, convert_one, stream_sixteen

# The int64 arguments of a cast of scalars, which lie at the address that it is given. TARGET is the
# address of each row's address, and COLUMN the offset in a row.
TARGET, COLUMN, SOURCE, SOURCE_STRIDE, COUNT = range(0, 40, 8)
# For a cast of lists, each row has a TARGET, a SOURCE and a COUNT in this many bytes.
MOVE_BYTES = 40
# A shorter copy gains nothing from non-temporal stores.
STREAM_BYTES = 512


@functools.cache
def scalar_cast(old: str, new: str) -> Any:
    old_width, new_width = int(old[1]), int(new[1])

    def cast(arguments: int, rows: int, order: int, ahead: int) -> int:
        """Cast the same columns of `rows` rows, and prefetch them for the `ahead` rows that follow."""
        places, column = load(arguments, TARGET, np.int64), load(arguments, COLUMN, np.int64)
        source, source_stride = load(arguments, SOURCE, np.int64), load(arguments, SOURCE_STRIDE, np.int64)
        count = load(arguments, COUNT, np.int64)
        for row in range(rows):
            if row < ahead:
                following = source + load(order, (rows + row) * 4, np.int32) * source_stride
                prefetch(following)
                prefetch(following + count * old_width - 1)
            to = load(places, row * 8, np.int64) + column
            start = source + load(order, row * 4, np.int32) * source_stride
            # The last values overlap those before them, which is faster than a loop over the rest.
            if count >= LANES:
                place = count - LANES
                changed = convert_eight(to + place * new_width, start + place * old_width, old, new)
                while place > 0:
                    place = max(place - LANES, 0)
                    changed |= convert_eight(to + place * new_width, start + place * old_width, old, new)
            elif count >= 4:
                changed = convert_four(to, start, old, new)
                changed |= convert_four(to + (count - 4) * new_width, start + (count - 4) * old_width, old, new)
            else:
                changed = convert_one(to, start, old, new)
                if count > 1:
                    changed |= convert_one(to + new_width, start + old_width, old, new)
                    changed |= convert_one(to + (count - 1) * new_width, start + (count - 1) * old_width, old, new)
            if changed:
                return row
        return -1

    return routine(cast, f"scalars_{old}_{new}")


@functools.cache
def list_cast(old: str, new: str) -> Any:
    old_width, new_width = int(old[1]), int(new[1])

    def cast(moves: int, rows: int, streaming: int, _: int) -> int:
        for row in range(rows):
            move, following = moves + row * MOVE_BYTES, moves + min(row + 1, rows - 1) * MOVE_BYTES
            target, source = load(move, TARGET, np.int64), load(move, SOURCE, np.int64)
            count, coming = load(move, COUNT, np.int64), load(following, SOURCE, np.int64)
            first_line = -target % LINE // new_width if streaming and count * new_width >= STREAM_BYTES else count
            place = changed = 0
            while place < count:
                if place == first_line:
                    while place + 16 <= count:
                        prefetch(coming + place * old_width)
                        changed |= stream_sixteen(target + place * new_width, source + place * old_width, old, new)
                        place += 16
                    first_line = count
                elif place + LANES <= first_line:
                    prefetch(coming + place * old_width)
                    changed |= convert_eight(target + place * new_width, source + place * old_width, old, new)
                    place += LANES
                else:
                    changed |= convert_one(target + place * new_width, source + place * old_width, old, new)
                    place += 1
            if changed:
                return row
        return -1

    return routine(cast, f"lists_{old}_{new}")
