"""Gathers rows from windows into batch buffers, stacking, casting and padding on the way.

A gather is a small program: a table of steps, run on a few dozen rows at a time so that each
window row is fetched from memory once. Casts are C functions, compiled only for the pairs of types
that are used. All addresses here come from our own tables, never from a file.
"""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import brief_kernel, helper, kernel, routine
from rowfeed._kernels.memory import call, load, move, prefetch, set_bytes, store
from rowfeed._kernels.tables import NULL_LENGTH, SPAN_BYTES, SPAN_LENGTH, SPAN_PRESENCE, Array, record
from rowfeed._kernels.vectors import LANES, convert_eight, convert_one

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
    "convert",
    "bits",  # the value for padding or nulls; for STANDARDIZE, the address of means and scales
    "dense",  # a list must have exactly `count` values
    "no_nulls",  # a null is a fault
    "prefetch",  # set on the first step that reads a block
    "pad_left",
    "keep_last",
)
# Rows of one window. `order` is the address of their int32 slots, or 0 for rows of padding.
SEGMENT = record("window", "blocks", "order", "rows")
# `starts` is the address of each row's int64 offset in values, or 0 if all have `row_width`.
BUFFER = record("address", "row_width", "starts")

_BLOCK = 32
_LINE = 64


@functools.cache
def converter(old: str, new: str) -> Any:
    """The C function that casts values for `gather`, between types such as "i4" and "f8"."""
    old_width, new_width = int(old[1]), int(new[1])

    def convert(moves: int, rows: int, _c: int, _d: int) -> int:
        for row in range(rows):
            target, source = load(moves, row * 24, np.int64), load(moves, row * 24 + 8, np.int64)
            count, changed = load(moves, row * 24 + 16, np.int64), 0
            if count >= 4 * LANES:
                following = load(moves, min(row + 1, rows - 1) * 24 + 8, np.int64)
                for place in range(0, count - 2 * LANES, 2 * LANES):
                    prefetch(following + place * old_width)
                    to, start = target + place * new_width, source + place * old_width
                    changed |= convert_eight(to, start, old, new)
                    changed |= convert_eight(to + LANES * new_width, start + LANES * old_width, old, new)
                place = count - 2 * LANES
            else:
                place = 0
            if count >= LANES:
                while place < count:
                    # The last eight overlap those before them.
                    place = min(place, count - LANES)
                    changed |= convert_eight(target + place * new_width, source + place * old_width, old, new)
                    place += LANES
            while place < count:
                changed |= convert_one(target + place * new_width, source + place * old_width, old, new)
                place += 1
            if changed:
                return row
        return -1

    # Numba names machine code and cache files after the function.
    convert.__qualname__ = f"convert_{old}_{new}"
    return routine(convert)


@helper
def _fill(target: int, count: int, width: int, bits: int) -> None:
    if bits == 0 or width == 1:
        set_bytes(target, 0, count * width, bits)
    elif width == 8:
        for place in range(count):
            store(target, place * 8, np.int64, bits)
    elif width == 4:
        for place in range(count):
            store(target, place * 4, np.int32, bits)
    else:
        for place in range(count):
            store(target, place * 2, np.uint16, bits)


@helper
def _fill_absent(target: int, presence: int, count: int, width: int, bits: int, no_nulls: int) -> bool:
    """Returns False at an absent value that may not be filled."""
    for place in range(count):
        if not load(presence, place, np.uint8):
            if no_nulls:
                return False
            _fill(target + place * width, 1, width, bits)
    return True


@helper
def _list_rows(step: Any, buffer: Any, window: int, spans: int, order: int, first: int, rows: int, moves: int) -> int:
    """Run a step on list rows. Returns -1, or the row of a fault."""
    kind, width, bits = step["kind"], step["width"], step["bits"]
    for row in range(rows):
        span = spans + load(order, row * 4, np.int32) * SPAN_BYTES
        length, room = load(span, SPAN_LENGTH, np.int64), step["count"]
        start = (first + row) * buffer["row_width"] + step["column"]
        if room < 0:
            start = load(buffer["starts"], (first + row) * 8, np.int64)
            room = load(buffer["starts"], (first + row + 1) * 8, np.int64) - start
        target, count = buffer["address"] + start * width, min(max(length, 0), room)
        skipped = max(length - count, 0) if step["keep_last"] else 0
        values = target + (room - count) * width if step["pad_left"] else target
        presence = load(span, SPAN_PRESENCE, np.int64)
        if kind == ROW_MASK:
            store(target, 0, np.uint8, length != NULL_LENGTH)
        elif kind == LIST_NULLS:
            if step["no_nulls"] and step["dense"] and length == NULL_LENGTH:
                return row
            marks = window + presence + skipped
            if presence >= 0 and not _fill_absent(values, marks, count, width, bits, step["no_nulls"]):
                return row
        else:
            if count < room:
                _fill(target if step["pad_left"] else target + count * width, room - count, width, bits)
            if kind == LIST:
                if step["dense"] and length not in (room, NULL_LENGTH):
                    return row
                store(moves, row * 24, np.int64, values)
                store(moves, row * 24 + 8, np.int64, window + load(span, 0, np.int64) + skipped * step["source_width"])
                store(moves, row * 24 + 16, np.int64, count)
            elif presence >= 0:
                move(values, 0, window, presence + skipped, count)
            else:
                set_bytes(values, 0, count, 1)
    return -1


@helper
def _standardize(target: int, count: int, width: int, moments: int) -> None:
    for place in range(count):
        mean, deviation = load(moments, place * 8, np.float64), load(moments, (count + place) * 8, np.float64)
        if width == 4:
            store(target, place * 4, np.float32, (load(target, place * 4, np.float32) - mean) / deviation)
        else:
            store(target, place * 8, np.float64, (load(target, place * 8, np.float64) - mean) / deviation)


@kernel
def gather(steps: Array, segments: Array, buffers: Array, moves: int) -> tuple[int, int, int]:
    """Returns a fault, with its step and row. `moves` is the address of scratch for 32 rows."""
    first = 0
    for segment in segments:
        window, total = segment["window"], segment["rows"]
        for done in range(0, total if segment["order"] else 0, _BLOCK):
            rows, order = min(_BLOCK, total - done), segment["order"] + done * 4
            ahead = min(_BLOCK, total - done - rows)
            for number in range(len(steps)):
                step = steps[number]
                kind, count, width, stride = step["kind"], step["count"], step["width"], step["stride"]
                buffer = buffers[step["buffer"]]
                block = window + load(segment["blocks"], step["block"] * 8, np.int64)
                row_bytes = buffer["row_width"] * width
                target = buffer["address"] + (first + done) * row_bytes + step["column"] * width
                if LIST <= kind <= ROW_MASK:
                    faulty = _list_rows(step, buffer, window, block, order, first + done, rows, moves)
                    if faulty >= 0:
                        return (WRONG_LENGTH if kind == LIST else NULL_VALUE), number, first + done + faulty
                elif kind == SCALARS:
                    for row in range(rows):
                        source = block + load(order, row * 4, np.int32) * stride + step["offset"]
                        store(moves, row * 24, np.int64, target + row * row_bytes)
                        store(moves, row * 24 + 8, np.int64, source)
                        store(moves, row * 24 + 16, np.int64, count)
                else:
                    for row in range(rows):
                        if kind == ONES:
                            set_bytes(target, row * row_bytes, count, 1)
                        elif kind == STANDARDIZE:
                            _standardize(target + row * row_bytes, count, width, step["bits"])
                        else:
                            marks = block + load(order, row * 4, np.int32) * stride + step["offset"]
                            if not _fill_absent(
                                target + row * row_bytes, marks, count, width, step["bits"], step["no_nulls"]
                            ):
                                return NULL_VALUE, number, first + done + row
                if kind in (SCALARS, LIST):
                    last = stride - 1 if _LINE % stride else 0
                    for row in range(ahead if step["prefetch"] else 0):
                        source = block + load(order, (rows + row) * 4, np.int32) * stride
                        prefetch(source)
                        if last:
                            prefetch(source + last)
                    faulty = call(step["convert"], moves, rows, 0, 0)
                    if faulty >= 0:
                        return CHANGED_VALUE, number, first + done + faulty
        first += total
    return NO_FAULT, 0, 0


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


def new_scratch() -> Array:
    return np.empty(_BLOCK * 3, np.int64)
