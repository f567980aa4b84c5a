"""Parquet's hybrid of run-length encoding and bit packing: levels, dictionary indices and bools."""

from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import byte_width, load, store
from rowfeed._kernels.tables import SPAN_BYTES, Array, Damaged
from rowfeed._kernels.thrift import varint

PACKED = -1


@helper
def next_run(data: Array, at: int, end: int, bits: int) -> tuple[int, int, int, int]:
    """Returns the run's length, its repeated value or PACKED, where its bits start, and its end."""
    header, at = varint(data, at, end)
    length = header >> 1
    if at > end or not 0 <= length < 1 << 32:
        raise Damaged("a page has fewer values than its header says")
    if header & 1:
        # Some writers leave out the last group's padding.
        size = min(length * bits, end - at)
        return (length * 8 if size == length * bits else size * 8 // bits), PACKED, at, at + size
    size = (bits + 7) >> 3
    if at + size > end:
        raise Damaged("a run of values is cut short")
    return length, load(data, at, np.int64) & ((1 << 8 * size) - 1), at, at + size


@helper
def is_constant(data: Array, at: int, end: int, bits: int, count: int, value: int) -> bool:
    """Whether the first `count` values are runs of `value`. For definition levels: no nulls."""
    while count > 0:
        length, repeated, _, at = next_run(data, at, end, bits)
        if repeated != value:
            return False
        count -= length
    return True


@helper
def look_up(
    data: Array,
    at: int,
    end: int,
    bits: int,
    skip: int,
    count: int,
    table: Array,
    entries: int,
    target: Array,
    out: int,
    kind: Any,
) -> None:
    """Write `table[value]`, of integer type `kind`, for `count` values after the first `skip`."""
    mask = (1 << bits) - 1
    width = byte_width(kind)
    while count > 0:
        length, repeated, start, at = next_run(data, at, end, bits)
        taken = min(length - skip, count)
        if taken <= 0:
            skip -= length
            continue
        stop = out + taken * width
        if repeated != PACKED:
            if repeated >= entries:
                raise Damaged("a dictionary index or level is out of range")
            value = load(table, repeated * width, kind)
            for place in range(taken):
                store(target, out + place * width, kind, value)
            out = stop
        bit = start * 8 + skip * bits
        # One load holds 57 bits at any alignment, which is enough for four or two values.
        if bits <= 14:
            while out + 4 * width <= stop:
                word = load(data, bit >> 3, np.int64) >> (bit & 7)
                for _ in range(4):
                    if word & mask >= entries:
                        raise Damaged("a dictionary index or level is out of range")
                    store(target, out, kind, load(table, (word & mask) * width, kind))
                    word >>= bits
                    out += width
                bit += 4 * bits
        elif bits <= 28:
            while out + 2 * width <= stop:
                word = load(data, bit >> 3, np.int64) >> (bit & 7)
                for _ in range(2):
                    if word & mask >= entries:
                        raise Damaged("a dictionary index or level is out of range")
                    store(target, out, kind, load(table, (word & mask) * width, kind))
                    word >>= bits
                    out += width
                bit += 2 * bits
        while out < stop:
            index = (load(data, bit >> 3, np.int64) >> (bit & 7)) & mask
            if index >= entries:
                raise Damaged("a dictionary index or level is out of range")
            store(target, out, kind, load(table, index * width, kind))
            out += width
            bit += bits
        skip, count = 0, count - taken


@helper
def find_rows(
    data: Array, at: int, end: int, count: int, row: int, rows: int, target: Array, spans: int
) -> tuple[int, int, int]:
    """Walk a page's `count` repetition levels, in which 0 begins a row, without expanding them.

    `row` numbers the first row to begin here; rows 0 to `rows - 1` are wanted. Each wanted row's
    first value number is written to its span. Returns the wanted values' range and the next row.
    """
    first, stop, seen = (0 if row > 0 else count), count, 0
    while seen < count:
        length, repeated, start, at = next_run(data, at, end, 1)
        length = min(length, count - seen)
        if repeated > 1:
            raise Damaged("a repetition level is out of range")
        place = length if repeated == 1 else 0
        while place < length:
            if repeated == 0 or not (load(data, start + (place >> 3), np.uint8) >> (place & 7)) & 1:
                if row == 0:
                    first = seen + place
                if row == rows:
                    stop = seen + place
                if 0 <= row < rows:
                    store(target, spans + row * SPAN_BYTES, np.int64, seen + place)
                row += 1
            place += 1
        seen += length
    return first, stop, row
