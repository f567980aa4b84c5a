"""The direct decoder: rows of column chunks, from their pages to a window.

A job is a range of rows of one chunk. Pages before the range are skipped by their headers, or for
lists by their repetition levels, and the job reports where the next range can start.

Every level of a page gets one slot in the output, also a null and an empty list. So scalars and
lists are decoded alike, and the footer's number of values is exactly the room that a chunk needs.
"""

import numpy as np

from rowfeed._kernels.bands import MOVE_BYTES
from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.giant_pages import copy_part, is_giant
from rowfeed._kernels.hybrid import find_rows, is_constant, look_up
from rowfeed._kernels.memory import address, call, load, move, set_bytes, store
from rowfeed._kernels.pages import (
    DATA_V1,
    DATA_V2,
    DICTIONARY,
    ENTRIES,
    LEVELS,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
    Record,
    fetch,
    read_body,
    read_header,
    require,
    sized_range,
)
from rowfeed._kernels.tables import NULL_LENGTH, SPAN_BYTES, SPAN_LENGTH, SPAN_PRESENCE, Array, Damaged, record
from rowfeed._kernels.values import BOOL, TEXT, claim, copy_text, decode_values, find_ids, spread

JOB = record(
    # The file: a number for it, and a C function with the arguments of pread.
    "file",
    "read",
    "handle",
    # The chunk.
    "start",
    "stop",
    "values",
    "rows",
    "decompress",  # 0 for none
    "decompress_prefix",
    "has_blocks",  # its plain pages are snappy, and hold the values as the window does
    "delta",  # C functions for these two encodings, or 0
    "split",
    # The column.
    "kind",
    "width",
    "stored_width",  # of a plain value in the file; 0 for text
    "max_level",  # the definition level of a value that is present
    "element_level",  # the lowest of a list's element; 0 for a scalar
    "null_bits",
    "nulls_allowed",
    # For a category: a C function that turns values into ids, and its table.
    "find_ids",
    "id_table",
    # The rows to decode.
    "first_row",
    "stop_row",
    # A page at or before the first row, with the rows begun and the values before it.
    "page_at",
    "page_row",
    "page_value",
    # In a giant page, where a block starts in the file and in the page. It is also a result.
    "block_at",
    "block_out",
    # Byte offsets in the target. Scalars go to `out`. For lists and text, `out` takes spans.
    "out",
    "presence",  # a byte for each slot; -1 for none
    "heap",
    "heap_size",
    # The address of the moves to bands that follow this job, and their number.
    "moves",
    "move_count",
    # Results.
    "heap_used",
    "next_at",
    "next_row",
    "next_value",
)

# A chunk up to this size is fetched in one read, if all of it is wanted.
_SMALL_CHUNK = 256 << 10
_OPEN_LENGTH = -2


class UnexpectedNull(Exception):
    """The chunk holds a null, and the job has no place for one."""


@kernel
def decode_chunks(
    jobs: Array,
    works: Array,
    target: Array,
    raw: Array,
    page: Array,
    table: Array,
    levels: Array,
    found: Array,
    identity: Array,
    flag: int,
) -> None:
    """Run the jobs from number `work["job"]` on."""
    work = works[0]
    store(flag, 0, np.uint8, 0)
    while work["job"] < len(jobs):
        job = jobs[work["job"]]
        first_row, rows = job["first_row"], job["stop_row"] - job["first_row"]
        is_list = job["element_level"] > 0
        if rows == job["rows"] and job["stop"] - job["start"] <= _SMALL_CHUNK:
            fetch(job, work, raw, job["start"], job["stop"] - job["start"])
        at, row, value = job["page_at"], job["page_row"] - first_row, job["page_value"]
        job["heap_used"], slots, entries = 0, 0, -1
        # A list may go on in the next page, so the page after the last row is looked at too.
        while value < job["values"] and row < rows + is_list:
            job["next_at"], job["next_row"], job["next_value"] = at, row + first_row, value
            read_header(job, work, raw, found, at)
            following = at + work["header_size"] + work["size"]
            if work["kind"] not in (DATA_V1, DATA_V2):
                at = following
                continue
            count = work["count"]
            if count > job["values"] - value:
                raise Damaged("its pages hold more values than its footer says")
            first, stop, next_row = max(-row, 0), min(count, rows - row), row + count
            if is_list:
                # Of a page that may be of no use, only the front is read.
                start, end, _, _, _, _ = _read_levels(job, work, raw, page, 0 <= row < rows and not is_giant(job, work))
                coded = page if work["compressed"] * (work["kind"] == DATA_V1) else raw
                first, stop, next_row = find_rows(coded, start, end, count, row, rows, target, job["out"])
            if first < stop:
                if entries < 0 and work["encoding"] in (RLE_DICTIONARY, PLAIN_DICTIONARY):
                    entries = _read_dictionary(job, work, raw, page, table, found, target)
                    read_header(job, work, raw, found, at)
                known = identity if job["kind"] == BOOL else table
                plain = _decode_page(job, work, raw, page, known, entries, levels, identity, target, first, stop, slots)
                if is_list:
                    _begin_lists(job, target, levels, plain, max(row, 0), min(next_row, rows), first, slots)
                slots += stop - first
            at, row, value = following, next_row, value + count
        if row < rows or (job["stop_row"] == job["rows"] and (row > rows or value < job["values"])):
            raise Damaged("its pages hold another number of rows than its footer says")
        if is_list or job["kind"] == TEXT:
            _finish_spans(job, target, rows, slots)
        for band in range(job["moves"], job["moves"] + job["move_count"] * MOVE_BYTES, MOVE_BYTES):
            call(load(band, 0, np.int64), band, address(target, 0, 0), 0, 0)
        work["job"] += 1
    store(flag, 0, np.uint8, 1)


@helper
def _read_levels(
    job: Record, work: Record, raw: Array, page: Array, whole: bool
) -> tuple[int, int, int, int, int, int]:
    """Read the page, or only as much of its front as holds its levels.

    Returns the ranges of the repetition levels, the definition levels and the values. A v2 page's levels
    are in `raw`. All else is in `page` if that is compressed.
    """
    limit = work["size"] if whole else min(work["size"], 4096 + work["repetition_size"] + work["definition_size"])
    while True:
        body, at, end = read_body(job, work, raw, page, limit)
        data = page if work["compressed"] else raw
        repetitions, definitions = body, body + work["repetition_size"]
        repetitions_end, definitions_end = definitions, definitions + work["definition_size"]
        if work["kind"] == DATA_V1 and job["max_level"] > 0:
            if job["element_level"] > 0:
                repetitions, at = sized_range(data, at, end)
                repetitions_end = at
            definitions, at = sized_range(data, at, end)
            definitions_end = at
        if at <= end:
            return repetitions, repetitions_end, definitions, definitions_end, at, end
        if limit == work["size"]:
            raise Damaged("a page's levels are larger than the page")
        # By how far the levels reach beyond what there is, if they compress as their beginning does.
        shortfall = max(at, repetitions_end) * 9 // max(8 * end, 1) if end > 4 else 4
        limit = min(work["size"], limit * min(max(shortfall + 1, 2), 32))


@helper
def _read_dictionary(
    job: Record, work: Record, raw: Array, page: Array, table: Array, found: Array, target: Array
) -> int:
    """Fill `table` with the dictionary's values and return their number. Text stays encoded."""
    read_header(job, work, raw, found, job["start"])
    if work["kind"] != DICTIONARY or work["encoding"] not in (PLAIN, PLAIN_DICTIONARY):
        raise Damaged("a page refers to a dictionary that is not there")
    _, at, end = read_body(job, work, raw, page, work["size"])
    data, entries = page if work["compressed"] else raw, int(work["count"])
    if entries * (job["stored_width"] or 4) > end - at:
        raise Damaged("a dictionary has fewer values than its header says")
    require(work, ENTRIES, table, entries * job["width"])
    if job["kind"] == TEXT:
        copy_text(job, work, data, at, end, 0, entries, target, table, 0)
    elif job["find_ids"]:
        find_ids(job, data, at, end, 0, entries, table, 0)
    else:
        move(table, 0, data, at, entries * job["width"])
    return entries


@helper
def _decode_page(
    job: Record,
    work: Record,
    raw: Array,
    page: Array,
    table: Array,
    entries: int,
    levels: Array,
    identity: Array,
    target: Array,
    first: int,
    stop: int,
    slot: int,
) -> bool:
    """Write the page's slots `first` to `stop`. Returns True if it has no nulls or empty lists;
    otherwise those slots' definition levels are left in `levels`."""
    giant, count, full = is_giant(job, work), stop - first, job["max_level"]
    _, _, coded_at, coded_end, at, end = _read_levels(job, work, raw, page, not giant)
    data = page if work["compressed"] else raw
    coded = data if work["kind"] == DATA_V1 else raw

    out = job["out"] + slot * job["width"]
    if job["element_level"] > 0:
        out = claim(job, work, count * job["width"])
    elif job["kind"] == TEXT:
        out += (job["stop_row"] - job["first_row"]) * (SPAN_BYTES - 8)

    bits = 0
    while full >> bits:
        bits += 1
    skip, present = first, count
    plain = full == 0 or is_constant(coded, coded_at, coded_end, bits, stop, full)
    if not plain:
        require(work, LEVELS, levels, max(count, min(first, 1 << 20)))
        done = skip = nulls = 0
        while done < stop:
            size = min(first - done, 1 << 20) if done < first else count
            look_up(coded, coded_at, coded_end, bits, done, size, identity, full + 1, levels, 0, 1)
            present = nulls = 0
            for index in range(size):
                level = load(levels, index, np.uint8)
                present += level == full
                nulls += level >= job["element_level"]
            skip += present if done < first else 0
            done += size
        if nulls > present and not job["nulls_allowed"]:
            raise UnexpectedNull
    low, high = at + skip * job["width"], at + (skip + present) * job["width"]
    if present > 0 and not (giant and copy_part(job, work, raw, page, low, high, target, out)):
        if giant:
            _, _, end = read_body(job, work, raw, page, work["size"])
        decode_values(job, work, data, at, end, skip, present, table, entries, target, out)
    if present < count:
        spread(job, levels, count, present, target, out)
    presence = job["presence"]
    if presence >= 0 and plain:
        set_bytes(target, presence + slot, count, 1)
    elif presence >= 0:
        for index in range(count):
            store(target, presence + slot + index, np.uint8, load(levels, index, np.uint8) == full)
    return plain


@helper
def _begin_lists(
    job: Record, target: Array, levels: Array, plain: bool, row: int, stop_row: int, first: int, slot: int
) -> None:
    """For the rows that begin in this page, note the first slot, and which are null or empty."""
    for span in range(job["out"] + row * SPAN_BYTES, job["out"] + stop_row * SPAN_BYTES, SPAN_BYTES):
        place = load(target, span, np.int64) - first
        missing = 0 if plain else job["element_level"] - load(levels, place, np.uint8)
        store(target, span, np.int64, slot + place)
        store(
            target, span + SPAN_LENGTH, np.int64, _OPEN_LENGTH if missing <= 0 else 0 if missing == 1 else NULL_LENGTH
        )


@helper
def _finish_spans(job: Record, target: Array, rows: int, slots: int) -> None:
    for row in range(rows):
        span, presence = job["out"] + row * SPAN_BYTES, -1
        if job["kind"] == TEXT:
            # The offsets were written to the last third of the spans' place, which is reached last.
            size_at = load(target, job["out"] + rows * (SPAN_BYTES - 8) + row * 8, np.int64)
            start, length = size_at + 4, NULL_LENGTH if size_at < 0 else load(target, size_at, np.uint32)
        else:
            slot, length = load(target, span, np.int64), load(target, span + SPAN_LENGTH, np.int64)
            if length == _OPEN_LENGTH:
                length = (load(target, span + SPAN_BYTES, np.int64) if row + 1 < rows else slots) - slot
            start = job["heap"] + slot * job["width"]
            presence = job["presence"] + slot if job["presence"] >= 0 else -1
        store(target, span, np.int64, start)
        store(target, span + SPAN_LENGTH, np.int64, length)
        store(target, span + SPAN_PRESENCE, np.int64, presence)
