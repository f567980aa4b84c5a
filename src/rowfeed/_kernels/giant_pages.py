"""Reads parts of giant pages of plain numbers, such as DuckDB writes for lists: 100 MB in one piece of snappy.

A shuffle takes a row group in slices, and would decompress all of such a page for each. Here the page
is decompressed block by block, and the chunk's cursor notes the block at which the next slice goes on.
"""

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.decoder import BLOCK_AT, BLOCK_OUT, PAGE, Record, buffer
from rowfeed._kernels.memory import address, call, load, store, view
from rowfeed._kernels.pages import PLAIN, fetch
from rowfeed._kernels.snappy import BLOCK
from rowfeed._kernels.tables import Array
from rowfeed._kernels.thrift import varint
from rowfeed._kernels.vectors import stream

_GIANT_BYTES = 2 << 20
_MOST_STORED_BLOCK = BLOCK + BLOCK // 6 + 32
_READ_BYTES = 4 * BLOCK


@helper
def is_giant(decoder: Record) -> bool:
    """Whether the page whose header was read last can be read in parts. A checksum would need all of it."""
    is_large_and_plain = (decoder["raw_size"] > _GIANT_BYTES) & (decoder["encoding"] == PLAIN)
    result: bool = is_large_and_plain & (decoder["crc"] == -1) & (decoder["compressed"] * decoder["has_blocks"] > 0)
    return result


@helper
def copy_part(decoder: Record, low: int, high: int, target: Array) -> bool:
    """Copy bytes `low` to `high` of the decompressed page. Returns False if they are not in blocks."""
    levels, cursor = decoder["repetition_size"] + decoder["definition_size"], decoder["cursor"]
    first, size = decoder["at"] + decoder["header_size"] + levels, decoder["raw_size"] - levels
    end, low, high = first + decoder["size"] - levels, low - levels, high - levels
    at, out = load(cursor, BLOCK_AT, np.int64), load(cursor, BLOCK_OUT, np.int64)
    if high > size:
        return False
    if not first < at < end or out > low:
        known = min(5, end - first)
        declared, after = varint(view(fetch(decoder, first, known), known), 0, known)
        if declared != size:
            return False
        at, out = first + after, 0
    page = view(buffer(decoder, PAGE, BLOCK), BLOCK)
    decoder["whole_at"] = -1
    while out < high:
        store(cursor, BLOCK_AT, np.int64, at)
        store(cursor, BLOCK_OUT, np.int64, out)
        stored, block = min(_MOST_STORED_BLOCK, end - at), min(BLOCK, size - out)
        is_held = (decoder["raw_start"] <= at) & (at + stored <= decoder["raw_stop"])
        source = fetch(decoder, at, stored if is_held else min(_READ_BYTES, end - at))
        consumed = call(decoder["decompress"], address(page, 0, block), -block, source, stored)
        if consumed < 0:
            return False
        skip = max(low - out, 0)
        count = min(high - out, block) - skip
        if count > 0:
            stream(address(target, out + skip - low, count), address(page, skip, count), count)
        at, out = at + consumed, out + block
    return True
