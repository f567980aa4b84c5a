"""Makes `input_ids`, `labels` and `position_ids` of rows of packed tokens.

A window holds each row with the token that follows it, and a bit for each of those at which a
document starts. Masking the labels at these bits serves both conventions: shifted labels are the
same array, read from its second value on. Rows are put together in scratch, and then written with
non-temporal stores, since they are up to twelve times as large as in the window.
"""

import numpy as np

from rowfeed._kernels.casts import COUNT, MOVE_BYTES, SOURCE, TARGET
from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.memory import call, load, move, prefetch, store
from rowfeed._kernels.tables import Array, record
from rowfeed._kernels.vectors import LANES, LINE, convert_eight, stream

# The blocks of a window.
TOKENS, LABELS, STARTS, ROW_NUMBERS = range(4)
# What a key can show.
INPUT_IDS, LABEL_IDS, POSITION_IDS, ROW_INDEX = range(4)
IGNORED = -100

# A key: what it shows, the number of its buffer, and a C function that casts lists of int64 to its type, or 0.
OUTPUT = record("kind", "buffer", "cast")

# The processor's own prefetching takes over from there.
_PREFETCHED_BYTES = 8 * LINE


def scratch_bytes(seq_len: int) -> int:
    return MOVE_BYTES + 3 * (seq_len + LANES) * 8


@helper
def _widen(target: int, source: int, count: int, width: int) -> None:
    """Convert to int64, in whole vectors: up to seven values more are read and written."""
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
    outputs: Array, segments: Array, buffers: Array, strides: Array, ramp: Array, shift: int, scratch: int, flag: int
) -> tuple[int, int]:
    """Write the segments' rows to the buffers. Returns -1, or an output whose cast changes a value, and its row.

    `strides` has each block's bytes per row, and `ramp` the numbers from 0 to `seq_len - 1`. After a
    fault, `scratch` starts with the arguments of the cast.
    """
    seq_len = len(ramp)
    width, room = strides[TOKENS] // (seq_len + 1), (seq_len + LANES) * 8
    tokens = scratch + MOVE_BYTES
    labels, positions = tokens + room, tokens + 2 * room
    store(flag, 0, np.uint8, 0)
    for segment in segments:
        window, blocks, order, rows = segment["window"], segment["blocks"], segment["order"], segment["rows"]
        for row in range(rows):
            slot, following = load(order, row * 4, np.int32), load(order, min(row + 1, rows - 1) * 4, np.int32)
            for block in range(len(strides)):
                for at in range(0, min(strides[block], _PREFETCHED_BYTES), LINE):
                    prefetch(_place(window, blocks, strides, block, following) + at)
            _widen(tokens, _place(window, blocks, strides, TOKENS, slot), seq_len + 1, width)
            _widen(
                labels, _place(window, blocks, strides, LABELS if strides[LABELS] else TOKENS, slot), seq_len + 1, width
            )
            _mark_documents(labels, positions, ramp.ctypes.data, _place(window, blocks, strides, STARTS, slot), seq_len)
            target = load(segment["targets"], row * 8, np.int64)
            for number in range(len(outputs)):
                kind, buffer, count = outputs[number]["kind"], buffers[outputs[number]["buffer"]], seq_len
                source = tokens + kind * room + (kind == LABEL_IDS) * shift * 8
                if kind == ROW_INDEX:
                    source, count = _place(window, blocks, strides, ROW_NUMBERS, slot), 1
                to = buffer["address"] + target * buffer["row_bytes"]
                if not outputs[number]["cast"]:
                    stream(to, source, count * 8)
                    continue
                store(scratch, TARGET, np.int64, to)
                store(scratch, SOURCE, np.int64, source)
                store(scratch, COUNT, np.int64, count)
                if call(outputs[number]["cast"], scratch, 1, 1, 0) >= 0:
                    return number, target
    store(flag, 0, np.uint8, 1)
    return -1, 0


@helper
def _place(window: int, blocks: int, strides: Array, block: int, slot: int) -> int:
    place: int = window + load(blocks, block * 8, np.int64) + slot * strides[block]
    return place
