"""The direct decoder: rows of column chunks, from their pages to a window.

A job is a range of rows of one chunk. Pages before the range are skipped by their headers, or for
lists by their repetition levels, and the job reports where the next range can start.

Every level of a page gets one slot in the output, also a null and an empty list. So scalars and
lists are decoded alike, and the footer's number of values is exactly the room that a chunk needs.
"""

import numpy as np

from rowfeed._kernels.bands import MOVE_BYTES
from rowfeed._kernels.compiler import helper, kernel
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
                first, stop, next_row = _find_lists(job, work, raw, page, target, row, rows)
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
def _find_lists(
    job: Record, work: Record, raw: Array, page: Array, target: Array, row: int, rows: int
) -> tuple[int, int, int]:
    """`find_rows` for this page. Of a page that may be of no use, only the front is read."""
    limit = work["size"] if 0 <= row < rows else min(work["size"], max(4096, work["repetition_size"]))
    while True:
        body, at, end = read_body(job, work, raw, page, limit)
        data, start, stop = raw, body, body + work["repetition_size"]
        if work["kind"] == DATA_V2:
            break
        data = page if work["compressed"] else raw
        start, stop = sized_range(data, at, end)
        if stop <= end:
            break
        if limit == work["size"]:
            raise Damaged("a page's levels are larger than the page")
        limit = min(work["size"], limit * 6)
    return find_rows(data, start, stop, work["count"], row, rows, target, job["out"])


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
    body, at, end = read_body(job, work, raw, page, work["size"])
    data, count, full = page if work["compressed"] else raw, stop - first, job["max_level"]
    coded, coded_at = raw, body + work["repetition_size"]
    coded_end = coded_at + work["definition_size"]
    if work["kind"] == DATA_V1 and full > 0:
        if job["element_level"] > 0:
            _, at = sized_range(data, at, end)
        coded = data
        coded_at, coded_end = sized_range(data, at, end)
        at = coded_end
        if at > end:
            raise Damaged("a page's levels are larger than the page")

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
    if present > 0:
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
