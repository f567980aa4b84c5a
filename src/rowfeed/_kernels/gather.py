"""Gathers rows from windows into batch buffers, stacking, casting and padding on the way.

A gather is a small program: a table of copies, run on a few dozen rows at a time so that each window
row is fetched from memory once. Each row goes to the row of the buffers that an index names, so the rows
of several lanes and sources land interleaved. Narrow rows are put together in scratch, and then written
out in whole cache lines. All addresses here come from our own tables, never from a file.
"""

from typing import Any

import numpy as np

from rowfeed._kernels.casts import COLUMN, COUNT, MOVE_BYTES, SOURCE, SOURCE_STRIDE, STREAM_BYTES, TARGET
from rowfeed._kernels.compiler import brief_kernel, helper, kernel
from rowfeed._kernels.memory import call, load, move, prefetch, set_bytes, store
from rowfeed._kernels.tables import NULL_LENGTH, SPAN_BYTES, SPAN_LENGTH, SPAN_MARKS, SPAN_START, Array, record
from rowfeed._kernels.vectors import LINE, stream, stream_word

SCALARS, SCALAR_NULLS, ONES, LIST, LIST_NULLS, LIST_MASK, ROW_MASK, STANDARDIZE, ADDRESSES = range(9)
NO_FAULT, CHANGED_VALUE, NULL_VALUE, WRONG_LENGTH = range(4)

COPY = record(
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
# Rows of one window. `order` is the address of their int32 slots, and `targets` of their ascending int64
# rows in the buffers. `blocks` is the address of each block's offset in the window.
SEGMENT = record("window", "blocks", "order", "targets", "rows")
BUFFER = record(
    "address",
    "width",
    "row_bytes",
    "starts",  # where rows vary in width, the address of each row's int64 offset, in values
    "stage",  # the offset in scratch of STAGE_HEADER bytes, and after those of room to put rows together
    "is_staged",
)

BLOCK_ROWS = 32
# Scratch starts with the arguments for casts.
MOVES_BYTES = BLOCK_ROWS * MOVE_BYTES
# For each row of a block: the address where it is put together, and then its size.
_SIZES, STAGE_HEADER = BLOCK_ROWS * 8, BLOCK_ROWS * 16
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
    """Like `_fill`, with non-temporal stores where those pay."""
    head, tail = size, 0
    if streaming and size >= STREAM_BYTES:
        head, tail = -target % LINE, (target + size) % LINE
    _fill(target, head, bits)
    for at in range(head, size - tail, LINE):
        stream_word(target + at, bits)
    _fill(target + size - tail, tail, bits)


@helper
def _fill_absent(target: int, presence: int, count: int, copy: Any) -> bool:
    """Returns False at an absent value that may not be filled."""
    for place in range(count):
        if not load(presence, place, np.uint8):
            if copy["no_nulls"]:
                return False
            _fill(target + place * copy["width"], copy["width"], copy["bits"])
    return True


@helper
def _list_rows(
    copy: Any, places: int, window: int, spans: int, order: int, rows: int, moves: int, streaming: bool
) -> int:
    """Run a copy on list rows. Returns -1, or the row of a fault."""
    kind, width = copy["kind"], copy["width"]
    for row in range(rows):
        span = spans + load(order, row * 4, np.int32) * SPAN_BYTES
        length, marks = load(span, SPAN_LENGTH, np.int64), load(span, SPAN_MARKS, np.int64)
        to = load(places, row * 8, np.int64) + copy["column"] * width
        room = copy["count"] if copy["count"] >= 0 else load(places, _SIZES + row * 8, np.int64) // width
        count = min(max(length, 0), room)
        skipped = max(length - count, 0) if copy["keep_last"] else 0
        values = to + (room - count) * width if copy["pad_left"] else to
        if kind == ROW_MASK:
            store(to, 0, np.uint8, length != NULL_LENGTH)
        elif kind == LIST_NULLS:
            if copy["no_nulls"] and copy["dense"] and length == NULL_LENGTH:
                return row
            if marks >= 0 and not _fill_absent(values, window + marks + skipped, count, copy):
                return row
        else:
            _pad(to if copy["pad_left"] else to + count * width, (room - count) * width, copy["bits"], streaming)
            if kind == LIST:
                if copy["dense"] and length != room and length != NULL_LENGTH:
                    return row
                source = window + load(span, SPAN_START, np.int64) + skipped * copy["source_width"]
                for line in range(0, min(count * copy["source_width"], 4 * LINE), LINE):
                    prefetch(source + line)
                prefetch(values)
                prefetch(values + count * width)
                store(moves, row * MOVE_BYTES + TARGET, np.int64, values)
                store(moves, row * MOVE_BYTES + SOURCE, np.int64, source)
                store(moves, row * MOVE_BYTES + COUNT, np.int64, count)
            elif marks >= 0:
                move(values, 0, window, marks + skipped, count)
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
def _other_rows(copy: Any, places: int, window: int, source: int, order: int, rows: int) -> int:
    for row in range(rows):
        to = load(places, row * 8, np.int64) + copy["column"] * copy["width"]
        if copy["kind"] == ONES:
            set_bytes(to, 0, copy["count"], 1)
        elif copy["kind"] == STANDARDIZE:
            _standardize(to, copy["count"], copy["width"], copy["bits"])
        elif copy["kind"] == ADDRESSES:
            for at in range(0, load(places, _SIZES + row * 8, np.int64), 8):
                offset = load(to, at, np.int64)
                if offset:
                    store(to, at, np.int64, window + offset)
        elif not _fill_absent(to, source + load(order, row * 4, np.int32) * copy["stride"], copy["count"], copy):
            return row
    return -1


@helper
def _other_copy(
    copy: Any, places: int, window: int, source: int, order: int, rows: int, ahead: int, moves: int, streaming: bool
) -> tuple[int, int]:
    """Run a copy that is not of SCALARS. Returns the kind of fault that it may have, and its row or -1."""
    kind = copy["kind"]
    if not LIST <= kind <= ROW_MASK:
        return NULL_VALUE, _other_rows(copy, places, window, source, order, rows)
    for coming in range(rows, rows + ahead):
        prefetch(source + load(order, coming * 4, np.int32) * SPAN_BYTES + SPAN_LENGTH)
    row = _list_rows(copy, places, window, source, order, rows, moves, streaming)
    if (row >= 0) | (kind != LIST):
        return WRONG_LENGTH if kind == LIST else NULL_VALUE, row
    return CHANGED_VALUE, call(copy["cast"], moves, rows, streaming, 0)


@helper
def _offset(buffer: Any, row: int) -> int:
    """Return where a row starts in its buffer, in bytes."""
    offset: int = (
        load(buffer["starts"], row * 8, np.int64) * buffer["width"] if buffer["starts"] else row * buffer["row_bytes"]
    )
    return offset


@helper
def _choose_places(buffer: Any, places: int, targets: int, rows: int) -> None:
    """Note where each row of a block is put together: in scratch if the rows are narrow, else in the buffer."""
    size = 0
    for row in range(rows):
        target = load(targets, row * 8, np.int64)
        start, stop = _offset(buffer, target), _offset(buffer, target + 1)
        store(places, row * 8, np.int64, buffer["address"] + start)
        store(places, _SIZES + row * 8, np.int64, stop - start)
        size += stop - start
    buffer["is_staged"], at = size <= rows * STAGED_ROW_BYTES, places + STAGE_HEADER
    for row in range(rows if buffer["is_staged"] else 0):
        store(places, row * 8, np.int64, at)
        at += load(places, _SIZES + row * 8, np.int64)


@helper
def _write_out(buffer: Any, places: int, targets: int, rows: int) -> None:
    """Copy staged rows to their buffer, neighbours in one piece."""
    row = 0
    while row < rows:
        target, count = load(targets, row * 8, np.int64), rows - row
        if load(targets, rows * 8 - 8, np.int64) != target + count - 1:
            count = 1
            while load(targets, (row + count) * 8, np.int64) == target + count:
                count += 1
        start = _offset(buffer, target)
        stream(buffer["address"] + start, load(places, row * 8, np.int64), _offset(buffer, target + count) - start)
        row += count


@kernel
def gather(
    copies: Array, segments: Array, buffers: Array, scratch: int, others: bool | None, flag: int
) -> tuple[int, int, int]:
    """Run the copies on the segments' rows. Returns a fault, with its copy and its row in the buffers.

    `others` is None if all copies are of SCALARS, and the code for other kinds is then not compiled.
    """
    store(flag, 0, np.uint8, 0)
    placed = 0
    for index in range(len(segments)):
        segment = segments[index]
        window = segment["window"]
        for first in range(0, segment["rows"], BLOCK_ROWS):
            rows = min(BLOCK_ROWS, segment["rows"] - first)
            ahead = min(BLOCK_ROWS, segment["rows"] - first - rows)
            order, targets = segment["order"] + first * 4, segment["targets"] + first * 8
            for number in range(len(buffers)):
                buffer = buffers[number]
                # Narrow rows of one width are always put together in the same places.
                if (rows > placed) | (buffer["starts"] != 0) | (buffer["is_staged"] == 0):
                    _choose_places(buffer, scratch + buffer["stage"], targets, rows)
            placed = max(placed, rows)
            for number in range(len(copies)):
                copy = copies[number]
                kind, buffer = copy["kind"], buffers[copy["buffer"]]
                source = window + load(segment["blocks"], copy["block"] * 8, np.int64) + copy["offset"]
                places, streaming = scratch + buffer["stage"], not buffer["is_staged"]
                fault, row = CHANGED_VALUE, -1
                if kind == SCALARS:
                    store(scratch, TARGET, np.int64, places)
                    store(scratch, COLUMN, np.int64, copy["column"] * copy["width"])
                    store(scratch, SOURCE, np.int64, source)
                    store(scratch, SOURCE_STRIDE, np.int64, copy["stride"])
                    store(scratch, COUNT, np.int64, copy["count"])
                    row = call(copy["cast"], scratch, rows, order, ahead)
                elif others is not None:
                    fault, row = _other_copy(copy, places, window, source, order, rows, ahead, scratch, streaming)
                if row >= 0:
                    return fault, number, load(targets, row * 8, np.int64)
            for number in range(len(buffers)):
                if buffers[number]["is_staged"]:
                    _write_out(buffers[number], scratch + buffers[number]["stage"], targets, rows)
    store(flag, 0, np.uint8, 1)
    return NO_FAULT, 0, 0


@brief_kernel
def measure_lists(segments: Array, block: int, lengths: Array) -> None:
    """Write the length of each row's list at its target."""
    for segment in segments:
        spans = segment["window"] + load(segment["blocks"], block * 8, np.int64)
        for row in range(segment["rows"]):
            prefetch(spans + load(segment["order"], min(row + 16, segment["rows"] - 1) * 4, np.int32) * SPAN_BYTES)
            length = load(spans, load(segment["order"], row * 4, np.int32) * SPAN_BYTES + SPAN_LENGTH, np.int64)
            lengths[load(segment["targets"], row * 8, np.int64)] = max(length, 0)


@brief_kernel
def lay_out(bounds: Array, padded: bool, multiple_of: int, max_length: int, starts: Array) -> None:
    """Turn the lengths in `starts[1:]` into the offsets of rows that follow each other.

    If `padded`, each row takes as much room as the longest of its batch, rounded up to a multiple, and at most
    `max_length` unless that is 0. Batch i is rows `bounds[i:i + 2]`.
    """
    starts[0] = 0
    for batch in range(len(bounds) - 1):
        longest = 0
        for row in range(bounds[batch], bounds[batch + 1]):
            longest = max(longest, starts[row + 1])
        width = longest + -longest % multiple_of
        if 0 < max_length < width:
            width = max_length
        for row in range(bounds[batch], bounds[batch + 1]):
            starts[row + 1] = starts[row] + (width if padded else starts[row + 1])
