"""Reads parts of giant pages of plain numbers, such as DuckDB writes for lists: 100 MB in one piece of snappy.

A shuffle takes a row group in slices, and would decompress all of such a page for each. Here the page
is decompressed block by block, and the job notes the block at which the next slice goes on.
"""

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import SLACK, address, call
from rowfeed._kernels.pages import PAGE, PLAIN, Record, fetch, require
from rowfeed._kernels.snappy import BLOCK
from rowfeed._kernels.tables import Array
from rowfeed._kernels.thrift import varint
from rowfeed._kernels.vectors import stream

_GIANT_BYTES = 2 << 20
_MOST_STORED_BLOCK = BLOCK + BLOCK // 6 + 32
_READ_BYTES = 4 * BLOCK


@helper
def is_giant(job: Record, work: Record) -> bool:
    """Of the page whose header was read last. A checksum would take all of it."""
    is_large_and_plain = (work["raw_size"] > _GIANT_BYTES) & (work["encoding"] == PLAIN)
    result: bool = is_large_and_plain & (work["crc"] == -1) & (work["compressed"] * job["has_blocks"] > 0)
    return result


@helper
def copy_part(job: Record, work: Record, raw: Array, page: Array, low: int, high: int, target: Array, to: int) -> bool:
    """Copy bytes `low` to `high` of what the page decompresses to. Returns False if they are not in blocks."""
    levels = work["repetition_size"] + work["definition_size"]
    first, size = work["at"] + work["header_size"] + levels, work["raw_size"] - levels
    end, at, out = first + work["size"] - levels, job["block_at"], job["block_out"]
    if high > size:
        return False
    if not first < at < end or out > low:
        start = fetch(job, work, raw, first, min(5, end - first))
        declared, after = varint(raw, start, start + min(5, end - first))
        if declared != size:
            return False
        at, out = first + after - start, 0
    require(work, PAGE, page, BLOCK)
    work["page_file"] = -1
    while out < high:
        job["block_at"], job["block_out"] = at, out
        stored, block = min(_MOST_STORED_BLOCK, end - at), min(BLOCK, size - out)
        is_held = (work["raw_file"] == job["file"]) & (work["raw_start"] <= at) & (at + stored <= work["raw_stop"])
        start = fetch(job, work, raw, at, stored if is_held else min(_READ_BYTES, end - at))
        source = address(raw, start, stored + SLACK)
        consumed = call(job["decompress"], address(page, 0, block + SLACK), -block, source, stored)
        if consumed < 0:
            return False
        skip = max(low - out, 0)
        count = min(high - out, block) - skip
        if count > 0:
            stream(address(target, to + out + skip - low, count), address(page, skip, count), count)
        at, out = at + consumed, out + block
    return True
