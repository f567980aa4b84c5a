"""Makes `input_ids`, `labels` and `position_ids` of rows of packed tokens.

A window holds each row with the token that follows it, and a bit for each of those at which a
document starts. Masking the labels at these bits serves both conventions: shifted labels are the
same array, read from its second value on. Rows are put together in scratch, and then written with
non-temporal stores, since they are up to twelve times as large as in the window.

`copy_passages` makes the rows of a window, from passages of the stream.
"""

import numpy as np

from rowfeed._kernels.casts import COUNT, MOVE_BYTES, SOURCE, TARGET
from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.memory import call, load, move, prefetch, set_bytes, store
from rowfeed._kernels.tables import Array, record
from rowfeed._kernels.vectors import LANES, LINE, convert_eight, stream

# The blocks of a window.
TOKENS, LABELS, STARTS, HEADERS = range(4)
# A row's header has its number, and how many of its values are tokens. The others are padding, and are not written.
ROW_NUMBER, FILLED, HEADER_BYTES = 0, 8, 16
# What a key can show.
INPUT_IDS, LABEL_IDS, POSITION_IDS, ROW_INDEX, START_BITS = range(5)
IGNORED = -100

# A key: what it shows, the number of its buffer, and a C function that casts lists of int64 to its type, or 0.
OUTPUT = record("kind", "buffer", "cast")

# Consecutive tokens of a row: their place in the stream, their number, the row, and their place there.
PASSAGE = record("start", "count", "row", "offset")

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
                    prefetch(_address(window, blocks, strides, block, following) + at)
            _widen(tokens, _address(window, blocks, strides, TOKENS, slot), seq_len + 1, width)
            _widen(
                labels,
                _address(window, blocks, strides, LABELS if strides[LABELS] else TOKENS, slot),
                seq_len + 1,
                width,
            )
            header = _address(window, blocks, strides, HEADERS, slot)
            for padding in range(load(header, FILLED, np.int64), seq_len + 1):
                store(tokens, padding * 8, np.int64, 0)
                store(labels, padding * 8, np.int64, IGNORED)
            _mark_documents(
                labels, positions, ramp.ctypes.data, _address(window, blocks, strides, STARTS, slot), seq_len
            )
            target = load(segment["targets"], row * 8, np.int64)
            for number in range(len(outputs)):
                kind, buffer, count = outputs[number]["kind"], buffers[outputs[number]["buffer"]], seq_len
                source = tokens + kind * room + (kind == LABEL_IDS) * shift * 8
                if kind == ROW_INDEX:
                    source, count = header + ROW_NUMBER, 1
                elif kind == START_BITS:
                    source, count = _address(window, blocks, strides, STARTS, slot), strides[STARTS] // 8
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


@kernel
def clear_rows(slots: Array, first_row: int, window: int, blocks: int, strides: Array) -> None:
    """Make empty rows, for those from `first_row` on whose slots are not -1."""
    for row in range(len(slots)):
        if slots[row] >= 0:
            set_bytes(_address(window, blocks, strides, STARTS, slots[row]), 0, strides[STARTS], 0)
            header = _address(window, blocks, strides, HEADERS, slots[row])
            store(header, ROW_NUMBER, np.int64, first_row + row)
            store(header, FILLED, np.int64, 0)


@kernel
def copy_passages(
    passages: Array,
    slots: Array,
    excerpt: tuple[int, int, int, int, int],
    window: int,
    blocks: int,
    strides: Array,
    seq_len: int,
    are_documents: bool,
) -> None:
    """Copy what an excerpt has of each passage to the passage's row, unless the slot of that row is -1.

    `excerpt` has its first token's place in the stream, its length, and the addresses of its three arrays.
    With `are_documents`, each passage is set apart from what comes before and after it in its row.
    """
    first, length, tokens, labels, is_start = excerpt
    width = strides[TOKENS] // (seq_len + 1)
    for passage in passages:
        slot, start, count, offset = (
            slots[passage["row"]],
            passage["start"] - first,
            passage["count"],
            passage["offset"],
        )
        low, high = max(start, 0), min(start + count, length)
        if slot < 0 or low >= high:
            continue
        shift, size = offset - start, (high - low) * width
        move(_address(window, blocks, strides, TOKENS, slot), (low + shift) * width, tokens, low * width, size)
        if strides[LABELS]:
            move(_address(window, blocks, strides, LABELS, slot), (low + shift) * width, labels, low * width, size)
        bits, header = _address(window, blocks, strides, STARTS, slot), _address(window, blocks, strides, HEADERS, slot)
        store(header, FILLED, np.int64, max(load(header, FILLED, np.int64), offset + count))
        if are_documents:
            _set_bit(bits, offset)
            if offset + count <= seq_len:
                _set_bit(bits, offset + count)
            # Only the token that follows a full row can belong to another document.
            low = high - 1
        while low < high:
            if low + 8 <= high and not load(is_start, low, np.int64):
                low += 8
                continue
            if load(is_start, low, np.uint8):
                _set_bit(bits, low + shift)
            low += 1


@helper
def _set_bit(bits: int, number: int) -> None:
    store(bits, number // 8, np.uint8, load(bits, number // 8, np.uint8) | 1 << number % 8)


@helper
def _address(window: int, blocks: int, strides: Array, block: int, slot: int) -> int:
    place: int = window + load(blocks, block * 8, np.int64) + slot * strides[block]
    return place
