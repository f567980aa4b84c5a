"""Makes `input_ids`, `labels` and `position_ids` of rows of packed tokens.

A window holds each row with the token that follows it, and a bit for each of those at which a
document starts. Masking the labels at these bits serves both conventions: shifted labels are the
same array, read from its second value on. Rows are put together in scratch, and then written past
the caches, since they are up to twelve times as large as in the window.
"""

import numpy as np

from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.memory import load, move, prefetch, store
from rowfeed._kernels.tables import Array
from rowfeed._kernels.vectors import LANES, LINE, convert_eight, stream

# The blocks of a window.
TOKENS, LABELS, STARTS, ROW_NUMBERS = range(4)
# The outputs.
INPUT_IDS, LABEL_IDS, POSITION_IDS, ROW_INDEX = range(4)

IGNORED = -100
# The processor's own prefetching takes over from there.
_PREFETCHED_BYTES = 8 * LINE


@helper
def _widen(target: int, source: int, count: int, width: int) -> None:
    """To int64, in whole vectors: up to seven values more are read and written."""
    if width == 2:
        for at in range(0, count, LANES):
            convert_eight(target + at * 8, source + at * 2, "u2", "i8")
    elif width == 4:
        for at in range(0, count, LANES):
            convert_eight(target + at * 8, source + at * 4, "i4", "i8")
    else:
        move(target, 0, source, 0, count * 8)


@helper
def _mark_documents(labels: int, positions: int, ramp: int, starts: int, seq_len: int) -> None:
    begun = 0
    for first in range(0, seq_len + 1, 64):
        word = load(starts, first // 8, np.int64)
        for bit in range(64 if word else 0):
            if word >> bit & 1:
                store(labels, (first + bit) * 8, np.int64, IGNORED)
                move(positions, begun * 8, ramp, 0, (first + bit - begun) * 8)
                begun = first + bit
    move(positions, begun * 8, ramp, 0, (seq_len - begun) * 8)


@kernel
def pack(
    segments: Array, strides: Array, outputs: Array, seq_len: int, shift: int, ramp: int, scratch: int, flag: int
) -> None:
    """Write the segments' rows to the addresses in `outputs` that are not 0. Rows of padding are passed over.

    `strides` has each block's bytes per row, and `ramp` is the address of 0, 1, 2, ... as int64.
    `scratch` has room for two rows, and a vector after each.
    """
    width, row_bytes = strides[TOKENS] // (seq_len + 1), seq_len * 8
    staged, positions = scratch, scratch + row_bytes + LANES * 8
    store(flag, 0, np.uint8, 0)
    first = 0
    for segment in segments:
        window, blocks, order, rows = segment["window"], segment["blocks"], segment["order"], segment["rows"]
        for row in range(rows if order else 0):
            slot, following = load(order, row * 4, np.int32), load(order, min(row + 1, rows - 1) * 4, np.int32)
            for block in range(len(strides)):
                for at in range(0, min(strides[block], _PREFETCHED_BYTES), LINE):
                    prefetch(window + load(blocks, block * 8, np.int64) + following * strides[block] + at)
            out = (first + row) * row_bytes
            _widen(staged, _place(window, blocks, strides, TOKENS, slot), seq_len + 1, width)
            if outputs[INPUT_IDS]:
                stream(outputs[INPUT_IDS] + out, staged, row_bytes)
            if strides[LABELS]:
                _widen(staged, _place(window, blocks, strides, LABELS, slot), seq_len + 1, width)
            _mark_documents(staged, positions, ramp, _place(window, blocks, strides, STARTS, slot), seq_len)
            if outputs[LABEL_IDS]:
                stream(outputs[LABEL_IDS] + out, staged + shift * 8, row_bytes)
            if outputs[POSITION_IDS]:
                stream(outputs[POSITION_IDS] + out, positions, row_bytes)
            if outputs[ROW_INDEX]:
                move(outputs[ROW_INDEX], (first + row) * 8, _place(window, blocks, strides, ROW_NUMBERS, slot), 0, 8)
        first += rows
    store(flag, 0, np.uint8, 1)


@helper
def _place(window: int, blocks: int, strides: Array, block: int, slot: int) -> int:
    place: int = window + load(blocks, block * 8, np.int64) + slot * strides[block]
    return place
