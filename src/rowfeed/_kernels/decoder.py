"""The state of one thread's direct decoder, and the tables that tell it what to decode."""

from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import SLACK, call, load
from rowfeed._kernels.tables import record

Record = Any

# What a leaf's values are. A text value is the int64 offset of its uint32 size, which its bytes follow; 0 is null.
NUMBER, BOOL, TEXT = range(3)

# How one leaf of one schema is decoded.
LEAF = record(
    "kind",
    "width",
    "stored_width",  # of a plain value in the file; 0 for text
    "max_level",  # the definition level of a value that is present
    "list_level",  # the lowest definition level of an element of the outermost list; 0 outside lists
    "element_level",  # the same for the innermost list
    "depth",  # how many lists it lies in
    "null_bits",
    "nulls_allowed",
    "marks",  # NO_MARKS, PRESENCE or LEVELS
    "level_map",  # for LEVELS: the address of 256 bytes, which give the table's definition level for the file's
    # For lists of lists of one shape: the address of a row's repetition levels, and their number.
    "pattern",
    "pattern_size",
    # C functions for these two encodings, or 0.
    "delta",
    "split",
    # For a category: a C function that turns values into ids, and its table.
    "find_ids",
    "id_table",
)

# Some rows of one row group, in the fields of one block of a window.
TASK = record(
    "group",
    "schema",
    "file",
    "rows",  # of the row group; -1 if each value counts as a row, whichever list it is in
    "first_row",
    "stop_row",
    # If only some of those rows are wanted: the address of their int64 numbers, and how many there are.
    "picks",
    "pick_count",
    "cursors",  # the address of the row group's CURSOR for each field
    "first_field",
    "fields",
    # For a list, the address of the first row's span. It is 0 for scalars, which are decoded into the buffer
    # COLUMNS, this many bytes apart, with their marks after them.
    "spans",
    "stride",
    "marks_stride",
    # C functions that move those to the window, or 0, and the addresses of the first row there.
    "transpose",
    "transpose_marks",
    "band",
    "marks_band",
)

# Where a chunk's last read stopped. The next one goes on there, and needs neither its dictionary nor its
# last page decompressed again if the cache had room for them.
CURSOR = record(
    # A page, with the rows begun and the values before it. In a giant page, where a block starts in the file and in it.
    *("page_at", "page_row", "page_value", "block_at", "block_out"),
    # A giant page of text, where its next string starts, and how many lie before that.
    *("string_page", "string_at", "string_number"),
    *(f"{kept}_{name}" for kept in ("dictionary", "last") for name in ("at", "address", "size", "room")),
)
PAGE_AT, PAGE_ROW, PAGE_VALUE, BLOCK_AT, BLOCK_OUT, STRING_PAGE, STRING_AT, STRING_NUMBER, KEPT_DICTIONARY = range(
    0, 72, 8
)
KEPT_AT, KEPT_ADDRESS, KEPT_SIZE, KEPT_ROOM, KEPT_BYTES = range(0, 40, 8)
KEPT_PAGE, CURSOR_BYTES = KEPT_DICTIONARY + KEPT_BYTES, CURSOR.itemsize

# A thread's buffers. The kernels leave SPARE to their caller.
RAW, PAGE, DICTIONARY, ENTRIES, DEFINITIONS, REPETITIONS, MARKS, EDGES, VALUES, COLUMNS, SPARE, BUFFERS = range(12)

DECODER = record(
    *(LEAF.names or ()),
    *(TASK.names or ()),
    # Where it is among the tasks and their fields. A call that ended early goes on there.
    "task",
    "field",
    # Addresses: of each buffer's address and size, of a C function that enlarges one, of the bytes 0 to 255,
    # of the checksum function, and of two arenas.
    "buffers",
    "grow",
    "identity",
    "crc32",
    "window",
    "cache",
    "bytes_read",
    # The file: a C function with the arguments of pread, and what RAW holds of it.
    "read",
    "handle",
    "raw_start",
    "raw_stop",
    # The chunk.
    "start",
    "stop",
    "values",
    "decompress",  # 0 for none
    "decompress_prefix",
    "codec_has_parts",  # it is snappy or none, so a part of a page can be read alone
    "is_whole",  # all its rows are wanted
    "cursor",
    # Its dictionary. For text, `shift` takes an address in it to the offset of its copy in the window.
    "dictionary",
    "dictionary_size",
    "table",
    "entries",
    "shift",
    "text_copied",
    # The header that was read last.
    "at",
    "header_size",
    "page_type",
    "size",
    "raw_size",
    "crc",
    "count",
    "encoding",
    "repetition_size",  # of a v2 page, whose levels lie uncompressed before its values
    "definition_size",
    "compressed",
    # The data page that was read last. `whole_at` is its place in the file, if all of it was decompressed.
    "page",
    "page_size",
    "whole_at",
    "block_stop",  # where the cursor's block of a giant page ends in the file, while PAGE holds it; or else 0
    "repetitions",
    "repetitions_end",
    "definitions",
    "definitions_end",
    # The next pick, and for lists the last row's span, the next free places in the window and the room there.
    "picked",
    "span",
    "values_to",
    "marks_to",
    "room",
)


class Unreadable(Exception):
    """A C function that the decoder called has failed, or the file ended early."""


@helper
def buffer(decoder: Record, which: int, size: int) -> int:
    """Return the address of a buffer of `size` bytes and SLACK. If it has to grow, its bytes are lost."""
    entry = decoder["buffers"] + which * 16
    if size + SLACK > load(entry, 8, np.int64) and call(decoder["grow"], which, size + SLACK, 0, 0) < 0:
        raise Unreadable
    start: int = load(entry, 0, np.int64)
    return start


@helper
def bits_for(level: int) -> int:
    bits = 0
    while level >> bits:
        bits += 1
    return bits
