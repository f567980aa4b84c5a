"""Fetches, checks and decompresses a column chunk's pages.

Reading and decompressing are C functions that the job names, so a whole chunk is decoded without
the GIL. A thread's buffers remember what they hold: a page that two slices share is read once.
"""

from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import SLACK, address, call, load
from rowfeed._kernels.tables import Array, Damaged, NeedsRoom, Unsupported, record
from rowfeed._kernels.thrift import read_struct

Record = Any

DATA_V1, INDEX, DICTIONARY, DATA_V2 = range(4)
PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED, DELTA_BINARY_PACKED, RLE_DICTIONARY, BYTE_STREAM_SPLIT = 0, 2, 3, 4, 5, 8, 9

# The buffers that can be too small.
RAW, PAGE, ENTRIES, LEVELS, TARGET = range(5)
# Enough for a page header without long statistics.
HEADER_GUESS = 256
MAX_HEADER = 16 << 20
MAX_PAGE = 1 << 30
HEADER_FIELDS = 9
# Of snappy. Other codecs stop when their room is full.
_MOST_EXPANSION = 22

WORK = record(
    "job",  # the one being decoded, where a call that raised goes on
    "short_buffer",
    "short_size",
    "crc32",
    "bytes_read",
    "raw_file",
    "raw_start",
    "raw_stop",
    "page_file",
    "page_at",
    # The header that was read last.
    "at",
    "header_size",
    "kind",
    "size",
    "raw_size",
    "crc",
    "count",
    "encoding",
    "repetition_size",  # of a v2 page, whose levels lie uncompressed before its values
    "definition_size",
    "compressed",
)


class Unreadable(Exception):
    """The read function failed, or the file ended early."""


@helper
def require(work: Record, which: int, buffer: Array, size: int) -> None:
    if size + SLACK > len(buffer):
        work["short_buffer"], work["short_size"] = which, size + SLACK
        raise NeedsRoom


@helper
def fetch(job: Record, work: Record, raw: Array, at: int, size: int) -> int:
    """Have `size` bytes of the file from `at` in `raw`, and return where they start."""
    if work["raw_file"] == job["file"] and work["raw_start"] <= at and at + size <= work["raw_stop"]:
        return int(at - work["raw_start"])
    size = min(size + HEADER_GUESS, job["stop"] - at)
    require(work, RAW, raw, size)
    work["raw_file"], done = -1, 0
    while done < size:
        read = call(job["read"], job["handle"], address(raw, done, size - done), size - done, at + done)
        if read <= 0:
            raise Unreadable
        done += read
    work["raw_file"], work["raw_start"], work["raw_stop"] = job["file"], at, at + size
    work["bytes_read"] += size
    return 0


@helper
def read_header(job: Record, work: Record, raw: Array, found: Array, at: int) -> None:
    left, guess = job["stop"] - at, HEADER_GUESS
    while True:
        start = fetch(job, work, raw, at, min(guess, left))
        end = read_struct(raw, start, start + min(guess, left), found)
        if end <= start + min(guess, left):
            break
        if guess >= min(left, MAX_HEADER):
            raise Damaged("a page header is not valid")
        guess *= 16
    kind, raw_size, size = found[1], found[2], found[3]
    work["at"], work["header_size"], work["crc"] = at, end - start, found[4]
    work["kind"], work["raw_size"], work["size"] = kind, raw_size, size
    work["repetition_size"] = work["definition_size"] = 0
    work["compressed"] = job["decompress"] != 0
    if size < 0 or not 0 <= raw_size <= MAX_PAGE:
        raise Damaged("a page's size is negative, or beyond the limit of 1 GiB")
    if size > left - (end - start):
        # Old versions of parquet-mr give too small a size for the chunk. PyArrow knows which.
        raise Unsupported("a page that ends beyond its chunk")
    if kind == INDEX:
        return
    if not DATA_V1 <= kind <= DATA_V2:
        raise Damaged("a page is of an unknown type")
    inner = found[5 if kind == DATA_V1 else 7 if kind == DICTIONARY else 8]
    if read_struct(raw, inner, end, found) > end or not 0 <= found[1] < 1 << 31:
        raise Damaged("a page header lacks its number of values")
    work["count"], work["encoding"] = found[1], found[4 if kind == DATA_V2 else 2]
    if kind == DATA_V1 and ((job["max_level"] and found[3] != RLE) or (job["element_level"] and found[4] != RLE)):
        raise Unsupported("bit-packed levels")
    if kind == DATA_V2:
        if not (0 <= found[5] <= size and 0 <= found[6] <= min(size, raw_size) - found[5]):
            raise Damaged("a page's levels are larger than the page")
        work["definition_size"], work["repetition_size"] = found[5], found[6]
        if found[7] == 0 or found[5] + found[6] == size:
            work["compressed"] = False


@helper
def read_body(job: Record, work: Record, raw: Array, page: Array, limit: int) -> tuple[int, int, int]:
    """Read the first `limit` stored bytes of the page.

    Returns where they start in `raw`, and the range of what follows a v2 page's levels: in `page`
    if it was compressed, else in `raw`.
    """
    start = fetch(job, work, raw, work["at"], work["header_size"] + limit) + work["header_size"]
    levels = work["repetition_size"] + work["definition_size"]
    size, whole = work["raw_size"] - levels, limit == work["size"]
    if work["compressed"] and work["page_file"] == job["file"] and work["page_at"] == work["at"]:
        return start, 0, size
    if whole and work["crc"] != -1:
        checksum = call(work["crc32"], 0, address(raw, start, limit), limit, 0)
        if (checksum ^ work["crc"]) & 0xFFFF_FFFF:
            raise Damaged("a page does not match its checksum")
    if not work["compressed"]:
        return start, start + levels, start + limit
    if limit <= levels and not whole:
        return start, 0, 0
    if not whole:
        size = min(size, limit * _MOST_EXPANSION)
    require(work, PAGE, page, size)
    work["page_file"] = -1
    source = address(raw, start + levels, limit - levels + SLACK)
    function = job["decompress"] if whole else job["decompress_prefix"]
    produced = call(function, address(page, 0, size + SLACK), size, source, (limit - levels) * (1 if whole else -1))
    if whole:
        if produced != size:
            raise Damaged("a page does not decompress to the size in its header")
        work["page_file"], work["page_at"] = job["file"], work["at"]
    return start, 0, min(max(produced, 0), size)


@helper
def sized_range(data: Array, at: int, end: int) -> tuple[int, int]:
    """The range of bytes that follow their 4-byte size. It ends beyond `end` if they are cut short."""
    if at + 4 > end:
        return at, end + 1
    return at + 4, at + 4 + load(data, at, np.uint32)
