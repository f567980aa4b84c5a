"""Gathers rows from windows into batch buffers, stacking, casting and padding on the way.

A gather is a small program: a table of steps, run on a few dozen rows at a time so that each
window row is fetched from memory once. Narrow rows are put together in scratch, and then written
out in whole cache lines. All addresses here come from our own tables, never from a file.
"""

from typing import Any

import numpy as np

from rowfeed._kernels.casts import COUNT, MOVE_BYTES, SOURCE, SOURCE_STRIDE, STREAM_BYTES, TARGET, TARGET_STRIDE
from rowfeed._kernels.compiler import brief_kernel, helper, kernel
from rowfeed._kernels.memory import call, load, move, prefetch, set_bytes, store
from rowfeed._kernels.tables import NULL_LENGTH, SPAN_BYTES, SPAN_LENGTH, SPAN_PRESENCE, SPAN_START, Array, record
from rowfeed._kernels.vectors import LINE, stream, stream_word

SCALARS, SCALAR_NULLS, ONES, LIST, LIST_NULLS, LIST_MASK, ROW_MASK, STANDARDIZE = range(8)
NO_FAULT, CHANGED_VALUE, NULL_VALUE, WRONG_LENGTH = range(4)

STEP = record(
    "kind",
    # From where: a block of the window, its bytes per row, and the offset in a row.
    "block",
    "stride",
    "offset",
    "source_width",
    # To where: a buffer, the offset of the first value in its row, and the values' size.
    "buffer",
    "column",
    "width",
    "count",  # values per row; -1 where the buffer's layout gives each row's
    "cast",
    "bits",  # for padding or nulls, repeated to fill 64 bits; for STANDARDIZE, the moments' address
    "dense",  # a list must have exactly `count` values
    "no_nulls",  # a null is a fault
    "pad_left",
    "keep_last",
)
# Rows of one window. `order` is the address of their int32 slots, or 0 for rows of padding.
SEGMENT = record("window", "blocks", "order", "rows")
BUFFER = record(
    "address",
    "width",
    "row_bytes",
    "starts",  # where rows vary in width, the address of each row's int64 offset, in values
    "stage",  # the offset in scratch where its rows are put together
)

BLOCK_ROWS = 32
# Scratch starts with the arguments for casts.
MOVES_BYTES = BLOCK_ROWS * MOVE_BYTES
STAGED_ROW_BYTES = 2048
_ONES = 0x0101_0101_0101_0101


@helper
def _fill(target: int, size: int, bits: int) -> None:
    """Fill `size` bytes with the values that `bits` repeats."""
    if bits == (bits & 0xFF) * _ONES:
        set_bytes(target, 0, size, bits)
        return
    for at in range(0, size, 2):
        store(target, at, np.uint16, bits >> at % 8 * 8)


@helper
def _pad(target: int, size: int, bits: int, streaming: bool) -> None:
    """`_fill`, past the caches where that pays."""
    head, tail = size, 0
    if streaming and size >= STREAM_BYTES:
        head, tail = -target % LINE, (target + size) % LINE
    _fill(target, head, bits)
    for at in range(head, size - tail, LINE):
        stream_word(target + at, bits)
    _fill(target + size - tail, tail, bits)


@helper
def _fill_absent(target: int, presence: int, count: int, step: Any) -> bool:
    """Returns False at an absent value that may not be filled."""
    for place in range(count):
        if not load(presence, place, np.uint8):
            if step["no_nulls"]:
                return False
            _fill(target + place * step["width"], step["width"], step["bits"])
    return True


@helper
def _list_rows(
    step: Any,
    target: int,
    row_bytes: int,
    starts: int,
    window: int,
    spans: int,
    order: int,
    rows: int,
    moves: int,
    streaming: bool,
) -> int:
    """Run a step on list rows. Returns -1, or the row of a fault."""
    kind, width = step["kind"], step["width"]
    for row in range(rows):
        span = spans + load(order, row * 4, np.int32) * SPAN_BYTES
        length, presence = load(span, SPAN_LENGTH, np.int64), load(span, SPAN_PRESENCE, np.int64)
        to, room = target + row * row_bytes, step["count"]
        if room < 0:
            to = target + (load(starts, row * 8, np.int64) - load(starts, 0, np.int64)) * width
            room = load(starts, row * 8 + 8, np.int64) - load(starts, row * 8, np.int64)
        count = min(max(length, 0), room)
        skipped = max(length - count, 0) if step["keep_last"] else 0
        values = to + (room - count) * width if step["pad_left"] else to
        if kind == ROW_MASK:
            store(to, 0, np.uint8, length != NULL_LENGTH)
        elif kind == LIST_NULLS:
            if step["no_nulls"] and step["dense"] and length == NULL_LENGTH:
                return row
            if presence >= 0 and not _fill_absent(values, window + presence + skipped, count, step):
                return row
        else:
            _pad(to if step["pad_left"] else to + count * width, (room - count) * width, step["bits"], streaming)
            if kind == LIST:
                if step["dense"] and length != room and length != NULL_LENGTH:
                    return row
                source = window + load(span, SPAN_START, np.int64) + skipped * step["source_width"]
                for line in range(0, min(count * step["source_width"], 4 * LINE), LINE):
                    prefetch(source + line)
                prefetch(values)
                prefetch(values + count * width)
                store(moves, row * MOVE_BYTES + TARGET, np.int64, values)
                store(moves, row * MOVE_BYTES + SOURCE, np.int64, source)
                store(moves, row * MOVE_BYTES + COUNT, np.int64, count)
            elif presence >= 0:
                move(values, 0, window, presence + skipped, count)
            else:
                _pad(values, count, _ONES, streaming)
    return -1


@helper
def _standardize(target: int, count: int, width: int, moments: int) -> None:
    for place in range(count):
        mean, deviation = load(moments, place * 8, np.float64), load(moments, (count + place) * 8, np.float64)
        if width == 4:
            store(target, place * 4, np.float32, (load(target, place * 4, np.float32) - mean) / deviation)
        else:
            store(target, place * 8, np.float64, (load(target, place * 8, np.float64) - mean) / deviation)


@helper
def _place(buffer: Any, first: int, rows: int) -> tuple[int, int, bool]:
    """The offset and size of these rows in their buffer, and whether they are put together in scratch."""
    start, stop = first * buffer["row_bytes"], (first + rows) * buffer["row_bytes"]
    if buffer["starts"]:
        start = load(buffer["starts"], first * 8, np.int64) * buffer["width"]
        stop = load(buffer["starts"], (first + rows) * 8, np.int64) * buffer["width"]
    return start, stop - start, stop - start <= rows * STAGED_ROW_BYTES


@kernel
def gather(steps: Array, segments: Array, buffers: Array, scratch: int, flag: int) -> tuple[int, int, int]:
    """Returns a fault, with its step and row."""
    store(flag, 0, np.uint8, 0)
    first = 0
    for index in range(len(segments)):
        segment = segments[index]
        window, order, stop = segment["window"], segment["order"], first + segment["rows"]
        while order and first < stop:
            rows = min(BLOCK_ROWS, stop - first)
            ahead = min(BLOCK_ROWS, stop - first - rows)
            for number in range(len(steps)):
                step = steps[number]
                kind, count, buffer = step["kind"], step["count"], buffers[step["buffer"]]
                source = window + load(segment["blocks"], step["block"] * 8, np.int64) + step["offset"]
                row_bytes = buffer["row_bytes"]
                start, size, staged = _place(buffer, first, rows)
                target = scratch + buffer["stage"] if staged else buffer["address"] + start
                target += step["column"] * step["width"]
                fault, row = CHANGED_VALUE, -1
                if kind == SCALARS:
                    store(scratch, TARGET, np.int64, target)
                    store(scratch, TARGET_STRIDE, np.int64, row_bytes)
                    store(scratch, SOURCE, np.int64, source)
                    store(scratch, SOURCE_STRIDE, np.int64, step["stride"])
                    store(scratch, COUNT, np.int64, count)
                    row = call(step["cast"], scratch, rows, order, ahead)
                elif LIST <= kind <= ROW_MASK:
                    for coming in range(rows, rows + ahead):
                        prefetch(source + load(order, coming * 4, np.int32) * SPAN_BYTES + SPAN_LENGTH)
                    starts = buffer["starts"] + first * 8
                    row = _list_rows(step, target, row_bytes, starts, window, source, order, rows, scratch, not staged)
                    if row >= 0:
                        fault = WRONG_LENGTH if kind == LIST else NULL_VALUE
                    elif kind == LIST:
                        row = call(step["cast"], scratch, rows, not staged, 0)
                else:
                    fault, row = NULL_VALUE, _other_rows(step, target, row_bytes, source, order, rows)
                if row >= 0:
                    return fault, number, first + row
            for number in range(len(buffers)):
                buffer = buffers[number]
                start, size, staged = _place(buffer, first, rows)
                if staged:
                    stream(buffer["address"] + start, scratch + buffer["stage"], size)
            first, order = first + rows, order + rows * 4
        first = stop
    store(flag, 0, np.uint8, 1)
    return NO_FAULT, 0, 0


@helper
def _other_rows(step: Any, target: int, row_bytes: int, source: int, order: int, rows: int) -> int:
    for row in range(rows):
        to = target + row * row_bytes
        if step["kind"] == ONES:
            set_bytes(to, 0, step["count"], 1)
        elif step["kind"] == STANDARDIZE:
            _standardize(to, step["count"], step["width"], step["bits"])
        elif not _fill_absent(to, source + load(order, row * 4, np.int32) * step["stride"], step["count"], step):
            return row
    return -1


@brief_kernel
def lay_out(segments: Array, block: int, bounds: Array, padded: bool, starts: Array) -> None:
    """Find where each row of a list starts in its buffer: after the row before it, or, if `padded`,
    after that row's padding to the longest of its batch. Batch i is rows `bounds[i:i + 2]`."""
    row = 0
    for segment in segments:
        for place in range(segment["rows"]):
            # A row of padding gives its batch a width, even if no other row does.
            length = int(padded)
            if segment["order"]:
                spans = segment["window"] + load(segment["blocks"], block * 8, np.int64)
                slot = load(segment["order"], place * 4, np.int32)
                length = max(load(spans, slot * SPAN_BYTES + SPAN_LENGTH, np.int64), 0)
            row += 1
            starts[row] = length
    starts[0] = 0
    for batch in range(len(bounds) - 1):
        longest = 0
        for row in range(bounds[batch], bounds[batch + 1]):
            longest = max(longest, starts[row + 1])
        for row in range(bounds[batch], bounds[batch + 1]):
            starts[row + 1] = starts[row] + (longest if padded else starts[row + 1])
