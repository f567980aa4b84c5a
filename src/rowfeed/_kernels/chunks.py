"""The direct decoder: it runs a table of tasks, each of which takes rows of some column chunks to a window.

Pages before a task's rows are skipped by their headers, or for lists by their repetition levels. The
chunk's cursor then notes where the next task can start.
"""

import numpy as np

from rowfeed._kernels.bands import STAGE_BYTES
from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.decoder import (
    COLUMNS,
    CURSOR_BYTES,
    EDGES,
    KEPT_DICTIONARY,
    KEPT_PAGE,
    LEAF,
    PAGE_AT,
    PAGE_ROW,
    PAGE_VALUE,
    TASK,
    TEXT,
    Record,
    bits_for,
    buffer,
)
from rowfeed._kernels.giant_pages import is_giant
from rowfeed._kernels.hybrid import find_rows
from rowfeed._kernels.lists import add_lists, is_picked
from rowfeed._kernels.memory import SLACK, call, load, move, store, view
from rowfeed._kernels.pages import (
    DATA_V1,
    DATA_V2,
    fetch,
    keep_page,
    read_header,
    read_levels,
)
from rowfeed._kernels.tables import Array, Damaged
from rowfeed._kernels.text import keep_text
from rowfeed._kernels.values import decode_slots, read_dictionary, uses_dictionary, write_marks

# A chunk up to this size is fetched in one read, if all of it is wanted.
_SMALL_CHUNK = 256 << 10
_SNAPPY = 1  # 0 is no codec
_LEAF_BYTES, _TASK_BYTES = LEAF.itemsize, TASK.itemsize


@kernel
def run_tasks(
    decoders: Array,
    tasks: Array,
    leaves: Array,
    chunks: Array,
    possible: Array,
    codecs: Array,
    files: Array,
    found: Array,
    heap: bool | None,
    flag: int,
) -> None:
    """Run the tasks from the decoder's place on. Returns early at a chunk that is not `possible`.

    `leaves` is [schemas, fields], and `chunks` and `possible` are [groups, fields]. `codecs` has each codec's
    two C functions, and `files` each file's read function and handle, or zeros if it could not be opened.
    `heap` is None if no leaf is text or lies in a list, and the code for those is then not compiled.
    """
    decoder, state = decoders[0], decoders.ctypes.data
    store(flag, 0, np.uint8, 0)
    while decoder["task"] < len(tasks):
        move(state, _LEAF_BYTES, tasks.ctypes.data, decoder["task"] * _TASK_BYTES, _TASK_BYTES)
        group, file, fields = decoder["group"], decoder["file"], decoder["fields"]
        stride, marks_stride = decoder["stride"], decoder["marks_stride"]
        scratch = buffer(decoder, COLUMNS, STAGE_BYTES + fields * (stride + marks_stride))
        columns = scratch + STAGE_BYTES
        marks = columns + fields * stride
        if (decoder["read"] != files[file, 0]) | (decoder["handle"] != files[file, 1]):
            decoder["read"], decoder["handle"], decoder["raw_stop"] = files[file, 0], files[file, 1], -1
        while decoder["field"] < fields:
            place = decoder["field"]
            field = decoder["first_field"] + place
            if not (possible[group, field] and decoder["read"]):
                store(flag, 0, np.uint8, 1)
                return
            move(state, 0, leaves.ctypes.data, (decoder["schema"] * leaves.shape[1] + field) * _LEAF_BYTES, _LEAF_BYTES)
            chunk = chunks[group, field]
            codec = chunk["codec"]
            decoder["start"], decoder["stop"] = chunk["start"], chunk["start"] + chunk["size"]
            decoder["values"], decoder["cursor"] = chunk["values"], decoder["cursors"] + field * CURSOR_BYTES
            decoder["decompress"], decoder["decompress_prefix"] = codecs[codec, 0], codecs[codec, 1]
            decoder["codec_has_parts"] = 0 <= codec <= _SNAPPY
            _decode_chunk(decoder, found, columns + place * stride, marks + place * marks_stride, heap)
            decoder["field"] += 1
        task = state + _LEAF_BYTES
        if decoder["transpose"]:
            call(decoder["transpose"], task, scratch, 0, 0)
        if decoder["transpose_marks"]:
            call(decoder["transpose_marks"], task, scratch, 1, 0)
        decoder["task"] += 1
        decoder["field"] = 0
    store(flag, 0, np.uint8, 1)


@helper
def _decode_chunk(decoder: Record, found: Array, out: int, marks: int, heap: bool | None) -> None:
    """Decode the task's rows of one chunk. Scalars go to address `out`, and their marks to address `marks`."""
    first_row, rows, cursor = decoder["first_row"], decoder["stop_row"] - decoder["first_row"], decoder["cursor"]
    all_rows = decoder["values"] if decoder["rows"] < 0 else decoder["rows"]
    repeats = (decoder["depth"] > 0) & (decoder["rows"] >= 0)
    decoder["is_whole"] = (rows == all_rows) & (decoder["picks"] == 0)
    decoder["entries"] = decoder["whole_at"] = -1
    decoder["shift"] = decoder["text_copied"] = decoder["picked"] = decoder["span"] = decoder["room"] = 0
    if (rows == all_rows) & (decoder["stop"] - decoder["start"] <= _SMALL_CHUNK):
        fetch(decoder, decoder["start"], decoder["stop"] - decoder["start"])
    at, row, value = (
        load(cursor, PAGE_AT, np.int64),
        load(cursor, PAGE_ROW, np.int64),
        load(cursor, PAGE_VALUE, np.int64),
    )
    if (at == 0) | (row > first_row):
        at, row, value = decoder["start"], 0, 0
    row -= first_row
    # A list may go on in the next page, so the page after the last row is looked at too.
    while value < decoder["values"] and row < rows + repeats:
        read_header(decoder, found, at)
        following, count = at + decoder["header_size"] + decoder["size"], decoder["count"]
        if (decoder["page_type"] != DATA_V1) & (decoder["page_type"] != DATA_V2):
            at = following
            continue
        if count > decoder["values"] - value:
            raise Damaged("its pages hold more values than its footer says")
        first, stop, next_row = max(-row, 0), min(count, rows - row), row + count
        edges_size = 4 * (min(count, rows) + 1) if decoder["spans"] else 0
        edges = view(buffer(decoder, EDGES, edges_size), edges_size)
        if heap is not None and repeats:
            # Of a page that may be of no use, only the front is read.
            read_levels(decoder, 0 <= row < rows and not is_giant(decoder))
            data, start = view(decoder["page"], decoder["page_size"] + SLACK), decoder["repetitions"]
            bits, end = bits_for(decoder["depth"]), decoder["repetitions_end"]
            first, stop, next_row = find_rows(data, start, end, bits, count, row, rows, edges)
        if first < stop:
            if decoder["entries"] < 0 and uses_dictionary(decoder):
                read_dictionary(decoder, found)
                read_header(decoder, found, at)
            low, high = max(row, 0), min(next_row, rows)
            slots = out + low * decoder["width"]
            if not decoder["spans"]:
                dense = decode_slots(decoder, first, stop - first, slots)
                if decoder["marks"]:
                    write_marks(decoder, first, stop - first, dense, marks + low)
            if heap is not None:
                if decoder["spans"]:
                    for index in range(0 if repeats else high - low):
                        store(edges, index * 4, np.int32, first + index)
                    add_lists(decoder, first, stop - first, first_row + low, high - low, edges)
                elif decoder["kind"] == TEXT:
                    _add_text(decoder, stop - first, first_row + low, slots)
            if low < high:
                store(cursor, PAGE_AT, np.int64, at)
                store(cursor, PAGE_ROW, np.int64, row + first_row)
                store(cursor, PAGE_VALUE, np.int64, value)
            if (stop < count) & (decoder["whole_at"] == at) & (decoder["stop_row"] < all_rows):
                keep_page(decoder, KEPT_PAGE, at, decoder["page"], decoder["page_size"])
        at, row, value = following, next_row, value + count
    if row < rows or (decoder["stop_row"] == all_rows and (row > rows or value < decoder["values"])):
        raise Damaged("its pages hold another number of rows than its footer says")
    if (decoder["stop_row"] < all_rows) & (decoder["entries"] >= 0):
        keep_page(decoder, KEPT_DICTIONARY, decoder["start"], decoder["dictionary"], decoder["dictionary_size"])


@helper
def _add_text(decoder: Record, count: int, row: int, slots: int) -> None:
    """Keep the strings of the picked rows among `count` from `row` on."""
    for index in range(count if decoder["picks"] else 0):
        if is_picked(decoder, decoder["picked"], row + index):
            decoder["picked"] += 1
        else:
            store(slots, index * 8, np.int64, 0)
    keep_text(decoder, slots, count)
