"""Decodes the values of one page, and opens gaps among them for nulls."""

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.hybrid import look_up
from rowfeed._kernels.memory import SLACK, address, call, choose, load, move, store
from rowfeed._kernels.pages import (
    BYTE_STREAM_SPLIT,
    DELTA_BINARY_PACKED,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    TARGET,
    Record,
    sized_range,
)
from rowfeed._kernels.tables import Array, Damaged, NeedsRoom, Unsupported
from rowfeed._kernels.unpacking import spread_eight
from rowfeed._kernels.vectors import LANES, stream

# What a chunk's values are. A text value is the int64 offset of its size, which its bytes follow.
NUMBER, BOOL, TEXT = range(3)


@helper
def claim(job: Record, work: Record, size: int) -> int:
    """Take `size` bytes of the job's heap, and return their offset."""
    start = job["heap"] + job["heap_used"]
    job["heap_used"] += size
    if job["heap_used"] > job["heap_size"]:
        work["short_buffer"], work["short_size"] = TARGET, job["heap_used"]
        raise NeedsRoom
    return int(start)


@helper
def copy_text(
    job: Record,
    work: Record,
    data: Array,
    at: int,
    end: int,
    skip: int,
    count: int,
    heap: Array,
    table: Array,
    out: int,
) -> None:
    """Copy `count` plain strings to the heap, and write where each lies to `table`."""
    first = at
    for index in range(-skip, count):
        if index >= 0:
            store(table, out + index * 8, np.int64, job["heap"] + job["heap_used"] + at - first)
        _, at = sized_range(data, at, end)
        if at > end:
            raise Damaged("a string is longer than its page")
        if index < 0:
            first = at
    move(heap, claim(job, work, at - first), data, first, at - first)


@helper
def find_ids(job: Record, data: Array, at: int, end: int, skip: int, count: int, target: Array, out: int) -> None:
    """Write a category's ids for `count` plain values after the first `skip`."""
    first, stop = at + skip * job["stored_width"], at + (skip + count) * job["stored_width"]
    for index in range(0 if job["stored_width"] else skip + count):
        _, stop = sized_range(data, stop, end)
        first = stop if index < skip else first
    if stop > end:
        raise Damaged("a page has fewer values than its header says")
    to, source = address(target, out, count * job["width"]), address(data, first, stop - first)
    call(job["find_ids"], job["id_table"], to, source, count)


@helper
def decode_values(
    job: Record,
    work: Record,
    data: Array,
    at: int,
    end: int,
    skip: int,
    count: int,
    table: Array,
    entries: int,
    target: Array,
    out: int,
) -> None:
    """Write `count` values after the first `skip`. For bools, `table` maps 0 and 1 to themselves."""
    encoding, width = work["encoding"], job["width"]
    if job["kind"] == BOOL and encoding == PLAIN:
        if skip + count > (end - at) * 8:
            raise Damaged("a page has fewer values than its header says")
        for index in range(count):
            bit = skip + index
            store(target, out + index, np.uint8, (load(data, at + (bit >> 3), np.uint8) >> (bit & 7)) & 1)
    elif job["kind"] == BOOL and encoding == RLE:
        at, stop = sized_range(data, at, end)
        look_up(data, at, min(stop, end), 1, skip, count, table, 2, target, out, 1)
    elif job["kind"] == TEXT and encoding == PLAIN:
        copy_text(job, work, data, at, end, skip, count, target, target, out)
    elif job["find_ids"] and encoding == PLAIN:
        find_ids(job, data, at, end, skip, count, target, out)
    elif encoding == PLAIN:
        if (skip + count) * width > end - at:
            raise Damaged("a page has fewer values than its header says")
        if job["element_level"]:
            # Lists go straight to the window, which is not read for a long time.
            stream(address(target, out, count * width), address(data, at + skip * width, count * width), count * width)
        else:
            move(target, out, data, at + skip * width, count * width)
    elif job["kind"] != BOOL and encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY):
        bits = load(data, at, np.uint8)
        if at >= end or bits > 32:
            raise Damaged("dictionary indices are wider than 32 bits")
        look_up(data, at + 1, end, bits, skip, count, table, entries, target, out, width)
    else:
        expand = job["delta"] if encoding == DELTA_BINARY_PACKED else job["split"] * (encoding == BYTE_STREAM_SPLIT)
        if not expand:
            raise Unsupported("an encoding that the footer does not list")
        to, source = address(target, out, count * width), address(data, at, end - at + SLACK)
        if not call(expand, to, source, end - at, skip << 32 | count):
            raise Damaged("a page's values break the rules of their encoding")


@helper
def spread(job: Record, levels: Array, count: int, present: int, target: Array, out: int) -> None:
    """Move `present` packed values to the places whose level says so, and fill the rest."""
    width, full, filler = job["width"], job["max_level"], job["null_bits"]
    start = address(target, out, count * width)
    end = start + present * width
    while count >= LANES and width >= 4:
        count -= LANES
        if width == 4:
            end = spread_eight(start + count * 4, end, address(levels, count, LANES), full, filler, np.int32)
        else:
            end = spread_eight(start + count * 8, end, address(levels, count, LANES), full, filler, np.int64)
    source = out + end - start
    for index in range(count - 1, -1, -1):
        here = load(levels, index, np.uint8) == full
        source -= width * here
        value = choose(here, load(target, source, np.int64), filler)
        if width == 4:
            store(target, out + index * 4, np.int32, value)
        elif width == 8:
            store(target, out + index * 8, np.int64, value)
        elif width == 2:
            store(target, out + index * 2, np.uint16, value)
        else:
            store(target, out + index, np.uint8, value)
