"""Fetches, checks and decompresses a column chunk's pages.

Reading and decompressing are C functions, so a whole chunk is decoded without the GIL.
"""

import numpy as np

from rowfeed._kernels.arena import claim, try_claim
from rowfeed._kernels.compiler import helper
from rowfeed._kernels.decoder import (
    DICTIONARY,
    KEPT_ADDRESS,
    KEPT_AT,
    KEPT_DICTIONARY,
    KEPT_PAGE,
    KEPT_ROOM,
    KEPT_SIZE,
    PAGE,
    RAW,
    TEXT,
    Record,
    Unreadable,
    buffer,
)
from rowfeed._kernels.memory import SLACK, call, load, move, store, view
from rowfeed._kernels.tables import Array, Damaged, Unsupported
from rowfeed._kernels.thrift import read_struct

DATA_V1, INDEX_PAGE, DICTIONARY_PAGE, DATA_V2 = range(4)
PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED, DELTA_BINARY_PACKED, RLE_DICTIONARY, BYTE_STREAM_SPLIT = 0, 2, 3, 4, 5, 8, 9

# Enough for a page header without long statistics.
HEADER_GUESS = 256
MAX_HEADER = 16 << 20
MAX_PAGE = 1 << 30
HEADER_FIELDS = 9
# Of snappy. Other codecs stop when their room is full.
_MOST_EXPANSION = 22


@helper
def fetch(decoder: Record, at: int, size: int) -> int:
    """Return the address of `size` bytes of the file from `at` on. They stay there until the next fetch."""
    if decoder["raw_start"] <= at and at + size <= decoder["raw_stop"]:
        return int(buffer(decoder, RAW, 0) + at - decoder["raw_start"])
    size = min(size + HEADER_GUESS, decoder["stop"] - at)
    decoder["raw_stop"], done = -1, 0
    raw = buffer(decoder, RAW, size)
    while done < size:
        read = call(decoder["read"], decoder["handle"], raw + done, size - done, at + done)
        if read <= 0:
            raise Unreadable
        done += read
    decoder["raw_start"], decoder["raw_stop"] = at, at + size
    decoder["bytes_read"] += size
    return raw


@helper
def read_header(decoder: Record, found: Array, at: int) -> None:
    left, guess = decoder["stop"] - at, HEADER_GUESS
    while True:
        known = min(guess, left)
        raw = view(fetch(decoder, at, known), known)
        end = read_struct(raw, 0, known, found)
        if end <= known:
            break
        if guess >= min(left, MAX_HEADER):
            raise Damaged("a page header is not valid")
        guess *= 16
    kind, raw_size, size = found[1], found[2], found[3]
    decoder["at"], decoder["header_size"], decoder["crc"] = at, end, found[4]
    decoder["page_type"], decoder["raw_size"], decoder["size"] = kind, raw_size, size
    decoder["repetition_size"] = decoder["definition_size"] = 0
    decoder["compressed"] = decoder["decompress"] != 0
    if size < 0 or not 0 <= raw_size <= MAX_PAGE:
        raise Damaged("a page's size is negative, or beyond the limit of 1 GiB")
    if size > left - end:
        # Old versions of parquet-mr give too small a size for the chunk. PyArrow knows which.
        raise Unsupported("a page that ends beyond its chunk")
    if kind == INDEX_PAGE:
        return
    if not DATA_V1 <= kind <= DATA_V2:
        raise Damaged("a page is of an unknown type")
    inner = found[5 if kind == DATA_V1 else 7 if kind == DICTIONARY_PAGE else 8]
    if read_struct(raw, inner, end, found) > end or not 0 <= found[1] < 1 << 31:
        raise Damaged("a page header lacks its number of values")
    decoder["count"], decoder["encoding"] = found[1], found[4 if kind == DATA_V2 else 2]
    has_other_levels = (decoder["max_level"] > 0) & (found[3] != RLE) | (decoder["depth"] > 0) & (found[4] != RLE)
    if (kind == DATA_V1) & has_other_levels:
        raise Unsupported("bit-packed levels")
    if kind == DATA_V2:
        if not (0 <= found[5] <= size and 0 <= found[6] <= min(size, raw_size) - found[5]):
            raise Damaged("a page's levels are larger than the page")
        decoder["definition_size"], decoder["repetition_size"] = found[5], found[6]
        if found[7] == 0 or found[5] + found[6] == size:
            decoder["compressed"] = False


@helper
def read_page(decoder: Record, limit: int) -> tuple[int, int]:
    """Decompress the first `limit` stored bytes of the page whose header was read last.

    Returns the address and size of the result, which starts with the page's levels. Text of which all is
    wanted is decompressed straight into the window, so that it need not be copied again.
    """
    is_dictionary, whole = decoder["page_type"] == DICTIONARY_PAGE, limit == decoder["size"]
    kept = decoder["cursor"] + (KEPT_DICTIONARY if is_dictionary else KEPT_PAGE)
    is_kept = (load(kept, KEPT_AT, np.int64) == decoder["at"]) & (load(kept, KEPT_SIZE, np.int64) > 0)
    if is_kept & (decoder["is_whole"] == 0):
        return load(kept, KEPT_ADDRESS, np.int64), load(kept, KEPT_SIZE, np.int64)
    if decoder["whole_at"] == decoder["at"]:
        return decoder["page"], decoder["page_size"]
    stored = fetch(decoder, decoder["at"], decoder["header_size"] + limit) + decoder["header_size"]
    if whole & (decoder["crc"] != -1) and (call(decoder["crc32"], 0, stored, limit, 0) ^ decoder["crc"]) & 0xFFFF_FFFF:
        raise Damaged("a page does not match its checksum")
    holds_text = (decoder["kind"] == TEXT) & (is_dictionary | (decoder["encoding"] == PLAIN))
    for_window = whole & holds_text & (decoder["is_whole"] > 0)
    if not (decoder["compressed"] | is_dictionary | for_window):
        return stored, limit

    # These bytes are copied as they are, and the rest are decompressed.
    copied = decoder["repetition_size"] + decoder["definition_size"] if decoder["compressed"] else limit
    size = decoder["raw_size"] if decoder["compressed"] else limit
    if not whole:
        size = min(size, copied + limit * _MOST_EXPANSION)
    if for_window:
        page = decoder["window"] + claim(decoder["window"], size + SLACK)
    else:
        page = buffer(decoder, DICTIONARY if is_dictionary else PAGE, size)
    if not is_dictionary:
        decoder["whole_at"] = -1
    move(view(page, size), 0, view(stored, limit), 0, copied)
    if decoder["compressed"]:
        function = decoder["decompress"] if whole else decoder["decompress_prefix"]
        produced = call(function, page + copied, size - copied, stored + copied, (limit - copied) * (2 * whole - 1))
        if whole & (produced != size - copied):
            raise Damaged("a page does not decompress to the size in its header")
        size = min(copied + max(produced, 0), size)
    if whole & (not is_dictionary):
        decoder["whole_at"], decoder["page"], decoder["page_size"] = decoder["at"], page, size
    return page, size


@helper
def read_levels(decoder: Record, whole: bool) -> None:
    """Read the data page, or only as much of its front as holds its levels, and note where those lie."""
    repetition_size, levels = decoder["repetition_size"], decoder["repetition_size"] + decoder["definition_size"]
    limit = decoder["size"] if whole else min(decoder["size"], 4096 + levels)
    while True:
        page, size = read_page(decoder, limit)
        data = view(page, size)
        repetitions, repetitions_end, definitions, at = 0, repetition_size, repetition_size, levels
        if (decoder["page_type"] == DATA_V1) & (decoder["max_level"] > 0):
            if decoder["depth"]:
                repetitions, at = sized_range(data, at, size)
                repetitions_end = at
            definitions, at = sized_range(data, at, size)
        if at <= size:
            break
        if limit == decoder["size"]:
            raise Damaged("a page's levels are larger than the page")
        # By how far the levels reach beyond what there is, if they compress as their beginning does.
        shortfall = max(at, repetitions_end) * 9 // max(8 * size, 1) if size > 4 else 4
        limit = min(decoder["size"], limit * min(max(shortfall + 1, 2), 32))
    if decoder["whole_at"] != decoder["at"]:
        decoder["whole_at"] = -1
    decoder["page"], decoder["page_size"], decoder["block_stop"] = page, size, 0
    decoder["repetitions"], decoder["repetitions_end"] = repetitions, repetitions_end
    decoder["definitions"], decoder["definitions_end"] = definitions, at


@helper
def keep_page(decoder: Record, which: int, at: int, page: int, size: int) -> None:
    """Copy a decompressed page to the cache, if that has room, for the chunk's next read."""
    kept = decoder["cursor"] + which
    if (load(kept, KEPT_AT, np.int64) == at) & (load(kept, KEPT_SIZE, np.int64) > 0):
        return
    if load(kept, KEPT_ROOM, np.int64) < size:
        # A chunk's pages differ a little in size.
        room = size + (size >> 3) * (which == KEPT_PAGE)
        start = try_claim(decoder["cache"], room + SLACK)
        if not start:
            return
        store(kept, KEPT_ADDRESS, np.int64, decoder["cache"] + start)
        store(kept, KEPT_ROOM, np.int64, room)
    move(load(kept, KEPT_ADDRESS, np.int64), 0, page, 0, size)
    store(kept, KEPT_AT, np.int64, at)
    store(kept, KEPT_SIZE, np.int64, size)


@helper
def sized_range(data: Array, at: int, end: int) -> tuple[int, int]:
    """Return the range of bytes that follow their 4-byte size. It ends beyond `end` if they are cut short."""
    if at + 4 > end:
        return at, end + 1
    return at + 4, at + 4 + load(data, at, np.uint32)
