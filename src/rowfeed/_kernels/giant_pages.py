"""Reads parts of giant pages of plain values, such as DuckDB writes for lists and text: 100 MB in one piece of snappy.

A shuffle takes a row group in slices, and would decompress all of such a page for each. Here the page
is decompressed block by block, and the chunk's cursor notes the block at which the next slice goes on.
"""

import numpy as np

from rowfeed._kernels.arena import claim
from rowfeed._kernels.compiler import helper
from rowfeed._kernels.decoder import (
    BLOCK_AT,
    BLOCK_OUT,
    BOOL,
    PAGE,
    STRING_AT,
    STRING_NUMBER,
    STRING_PAGE,
    TEXT,
    Record,
    buffer,
)
from rowfeed._kernels.memory import address, call, load, store, view
from rowfeed._kernels.pages import PLAIN, fetch
from rowfeed._kernels.snappy import BLOCK
from rowfeed._kernels.tables import Array, Damaged, Unsupported
from rowfeed._kernels.thrift import varint
from rowfeed._kernels.vectors import stream

_GIANT_BYTES = 2 << 20
_MOST_STORED_BLOCK = BLOCK + BLOCK // 6 + 32
_READ_BYTES = 4 * BLOCK
# A claim takes whole cache lines, so short strings share one.
_SHORT_STRING, _SHARED_CLAIM = 1 << 10, 16 << 10


@helper
def is_giant(decoder: Record) -> bool:
    """Whether the page whose header was read last can be read in parts. A checksum would need all of it."""
    is_large_and_plain = (decoder["raw_size"] > _GIANT_BYTES) & (decoder["encoding"] == PLAIN)
    # Text of which all is wanted is decompressed straight into the window.
    is_whole_text = (decoder["kind"] == TEXT) & (decoder["is_whole"] > 0)
    needs_all = is_whole_text | (decoder["kind"] == BOOL) | (decoder["find_ids"] != 0) | (decoder["crc"] != -1)
    result: bool = is_large_and_plain & (decoder["codec_has_parts"] > 0) & (not needs_all)
    return result


@helper
def copy_part(decoder: Record, low: int, high: int, target: Array) -> bool:
    """Copy bytes `low` to `high` of the decompressed page. Returns False if they are not in blocks."""
    if not decoder["compressed"]:
        if high > decoder["size"]:
            return False
        for at in range(low, high, BLOCK):
            count = min(BLOCK, high - at)
            source = _fetch_ahead(decoder, decoder["at"] + decoder["header_size"] + at, count)
            stream(address(target, at - low, count), source, count)
        return True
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
        at, out, decoder["block_stop"] = first + after, 0, 0
    page, following = view(buffer(decoder, PAGE, BLOCK), BLOCK), decoder["block_stop"]
    decoder["whole_at"] = -1
    while out < high:
        block = min(BLOCK, size - out)
        if following <= at:
            store(cursor, BLOCK_AT, np.int64, at)
            store(cursor, BLOCK_OUT, np.int64, out)
            stored = min(_MOST_STORED_BLOCK, end - at)
            source = _fetch_ahead(decoder, at, stored)
            consumed = call(decoder["decompress"], address(page, 0, block), -block, source, stored)
            if consumed < 0:
                return False
            decoder["block_stop"] = following = at + consumed
        skip = max(low - out, 0)
        count = min(high - out, block) - skip
        if count > 0:
            stream(address(target, out + skip - low, count), address(page, skip, count), count)
        at, out = following, out + block
    return True


@helper
def _fetch_ahead(decoder: Record, at: int, size: int) -> int:
    is_held = (decoder["raw_start"] <= at) & (at + size <= decoder["raw_stop"])
    left = decoder["at"] + decoder["header_size"] + decoder["size"] - at
    return fetch(decoder, at, size if is_held else min(_READ_BYTES, left))


@helper
def number_strings(target: Array, skip: int, count: int) -> None:
    """Write the numbers, from 1 on, of `count` strings after the first `skip`. `copy_strings` reads them later."""
    for index in range(count):
        store(target, index * 8, np.int64, skip + index + 1)


@helper
def copy_strings(decoder: Record, slots: int, count: int) -> None:
    """Copy the strings whose numbers are in the slots to the window, and put their offsets there."""
    window, cursor, page_end = decoder["window"], decoder["cursor"], decoder["raw_size"]
    at, passed = load(cursor, STRING_AT, np.int64), load(cursor, STRING_NUMBER, np.int64)
    is_known, shared, room = load(cursor, STRING_PAGE, np.int64) == decoder["at"], 0, 0
    for slot in range(slots, slots + count * 8, 8):
        number = load(slot, 0, np.int64)
        if not number:
            continue
        if (number <= passed) | (not is_known):
            at, passed, is_known = decoder["definitions_end"], 0, True
        size = 0
        while passed < number:
            # The slot lends its room to the string's size.
            _copy_text(decoder, at, slot, 4)
            size = 4 + load(slot, 0, np.uint32)
            at, passed = at + size, passed + 1
        if at > page_end:
            raise Damaged("a string is longer than its page")
        if size > _SHORT_STRING:
            out = claim(window, size)
        else:
            if size > room:
                room = min(_SHARED_CLAIM, (slots + count * 8 - slot) // 8 * size)
                shared = claim(window, room)
            out, shared, room = shared, shared + size, room - size
        store(window, out, np.uint32, size - 4)
        _copy_text(decoder, at - size + 4, window + out + 4, size - 4)
        store(slot, 0, np.int64, out)
    if is_known:
        store(cursor, STRING_PAGE, np.int64, decoder["at"])
        store(cursor, STRING_AT, np.int64, at)
        store(cursor, STRING_NUMBER, np.int64, passed)


@helper
def _copy_text(decoder: Record, at: int, target: int, size: int) -> None:
    if not copy_part(decoder, at, at + size, view(target, size)):
        raise Unsupported("a giant page of text that cannot be read in parts")
