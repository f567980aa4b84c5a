"""Decodes some slots of one page. Every level has a slot, also that of a null and of an empty list."""

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.decoder import BOOL, DEFINITIONS, ENTRIES, TEXT, Record, bits_for, buffer
from rowfeed._kernels.giant_pages import copy_part, is_giant, number_strings
from rowfeed._kernels.hybrid import is_constant, look_up
from rowfeed._kernels.memory import SLACK, address, call, choose, load, move, set_bytes, store, view
from rowfeed._kernels.pages import (
    BYTE_STREAM_SPLIT,
    DELTA_BINARY_PACKED,
    DICTIONARY_PAGE,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    read_header,
    read_levels,
    read_page,
    sized_range,
)
from rowfeed._kernels.tables import DEFINITION_BITS, PRESENCE, Array, Damaged, Unsupported
from rowfeed._kernels.unpacking import spread_eight
from rowfeed._kernels.vectors import LANES, stream

# Levels before the wanted ones are counted this many at a time.
_LEVELS_STEP = 1 << 20


class UnexpectedNull(Exception):
    """The chunk holds a null, and the window has no place for one."""


@helper
def uses_dictionary(decoder: Record) -> bool:
    result: bool = (decoder["encoding"] == RLE_DICTIONARY) | (decoder["encoding"] == PLAIN_DICTIONARY)
    return result


@helper
def read_dictionary(decoder: Record, found: Array) -> None:
    """Read the chunk's dictionary into a table of values as the window holds them."""
    read_header(decoder, found, decoder["start"])
    if (decoder["page_type"] != DICTIONARY_PAGE) | (decoder["encoding"] != PLAIN) & (
        decoder["encoding"] != PLAIN_DICTIONARY
    ):
        raise Damaged("a page refers to a dictionary that is not there")
    (page, size), entries = read_page(decoder, decoder["size"]), decoder["count"]
    if entries * (decoder["stored_width"] or 4) > size:
        raise Damaged("a dictionary has fewer values than its header says")
    decoder["dictionary"], decoder["dictionary_size"], decoder["table"] = page, size, page
    if (decoder["kind"] == TEXT) | (decoder["find_ids"] != 0):
        decoder["table"] = buffer(decoder, ENTRIES, entries * decoder["width"])
        table = view(decoder["table"], entries * decoder["width"])
        _translate(decoder, view(page, size), 0, size, 0, entries, table)
    decoder["entries"] = entries


@helper
def decode_slots(decoder: Record, first: int, count: int, out: int) -> bool:
    """Write `count` slots of the page, from slot `first` on, to address `out`.

    Returns True if all hold values. Otherwise their definition levels are left in the buffer DEFINITIONS.
    """
    giant, full, width = is_giant(decoder), decoder["max_level"], decoder["width"]
    read_levels(decoder, not giant)
    data, target = view(decoder["page"], decoder["page_size"] + SLACK), view(out, count * width + SLACK)
    coded, at, bits = decoder["definitions"], decoder["definitions_end"], bits_for(full)
    skip, present, room = first, count, max(count, min(first, _LEVELS_STEP))
    dense = full == 0 or is_constant(data, coded, at, bits, first + count, full)
    levels = view(buffer(decoder, DEFINITIONS, 0 if dense else room), 0 if dense else room + SLACK)
    if not dense:
        identity, element_level, list_level = (
            view(decoder["identity"], 256),
            decoder["element_level"],
            decoder["list_level"],
        )
        done = skip = elements = outer_elements = 0
        while done < first + count:
            size = min(first - done, _LEVELS_STEP) if done < first else count
            look_up(data, coded, at, bits, done, size, identity, full + 1, levels, 0, 1)
            present = elements = outer_elements = 0
            for index in range(size):
                level = load(levels, index, np.uint8)
                present += level == full
                elements += level >= element_level
                outer_elements += level >= list_level
            skip += present if done < first else 0
            done += size
        if (decoder["pattern"] != 0) & (outer_elements > elements):
            raise Unsupported("an inner list that is null or empty")
        if (elements > present) & (decoder["nulls_allowed"] == 0):
            raise UnexpectedNull
    low, high = at + skip * width, at + (skip + present) * width
    if giant & (decoder["kind"] == TEXT):
        number_strings(target, skip, present)
    elif present > 0 and not (giant and copy_part(decoder, low, high, target)):
        if giant:
            read_levels(decoder, True)
        _decode_values(decoder, skip, present, target)
    if present < count:
        _spread(decoder, levels, count, present, target)
    return dense


@helper
def read_repetitions(decoder: Record, first: int, count: int, out: int) -> None:
    """Write the repetition levels of these slots to address `out`, a byte each."""
    target, depth = view(out, count), decoder["depth"]
    if depth:
        read_levels(decoder, not is_giant(decoder))
        data, identity = view(decoder["page"], decoder["page_size"] + SLACK), view(decoder["identity"], 256)
        at, end = decoder["repetitions"], decoder["repetitions_end"]
        look_up(data, at, end, bits_for(depth), first, count, identity, depth + 1, target, 0, 1)
    else:
        set_bytes(target, 0, count, 0)


@helper
def write_marks(decoder: Record, first: int, count: int, dense: bool, out: int) -> None:
    """Write the marks of the slots that `decode_slots` has just decoded to address `out`."""
    target, full, level_map = view(out, count), decoder["max_level"], decoder["level_map"]
    levels = view(buffer(decoder, DEFINITIONS, 0), 0 if dense else count)
    if decoder["marks"] == PRESENCE and dense:
        set_bytes(target, 0, count, 1)
    elif decoder["marks"] == PRESENCE:
        for index in range(count):
            store(target, index, np.uint8, load(levels, index, np.uint8) == full)
    else:
        read_repetitions(decoder, first, count, out)
        highest = load(level_map, full, np.uint8)
        for index in range(count):
            level = highest if dense else load(level_map, load(levels, index, np.uint8), np.uint8)
            store(target, index, np.uint8, load(target, index, np.uint8) << DEFINITION_BITS | level)


@helper
def _translate(decoder: Record, data: Array, at: int, end: int, skip: int, count: int, target: Array) -> None:
    """For `count` plain values after the first `skip`, write a category's ids, or the addresses of strings."""
    first, stop = at + skip * decoder["stored_width"], at + (skip + count) * decoder["stored_width"]
    is_text = decoder["kind"] == TEXT
    for index in range(0 if decoder["stored_width"] else skip + count):
        if is_text & (index >= skip):
            store(target, (index - skip) * 8, np.int64, address(data, stop, 0))
        _, stop = sized_range(data, stop, end)
        if stop > end:
            raise Damaged("a string is longer than its page")
        first = stop if index < skip else first
    if stop > end:
        raise Damaged("a page has fewer values than its header says")
    if not is_text:
        to, source = address(target, 0, count * decoder["width"]), address(data, first, stop - first)
        call(decoder["find_ids"], decoder["id_table"], to, source, count)


@helper
def _decode_values(decoder: Record, skip: int, count: int, target: Array) -> None:
    """Write `count` values after the first `skip`, back to back."""
    encoding, width, at, end = decoder["encoding"], decoder["width"], decoder["definitions_end"], decoder["page_size"]
    data, is_bool = view(decoder["page"], end + SLACK), decoder["kind"] == BOOL
    if is_bool & (encoding == PLAIN):
        if skip + count > (end - at) * 8:
            raise Damaged("a page has fewer values than its header says")
        for index in range(count):
            bit = skip + index
            store(target, index, np.uint8, (load(data, at + (bit >> 3), np.uint8) >> (bit & 7)) & 1)
    elif is_bool & (encoding == RLE):
        at, stop = sized_range(data, at, end)
        look_up(data, at, min(stop, end), 1, skip, count, view(decoder["identity"], 256), 2, target, 0, 1)
    elif (encoding == PLAIN) & ((decoder["kind"] == TEXT) | (decoder["find_ids"] != 0)):
        _translate(decoder, data, at, end, skip, count, target)
    elif encoding == PLAIN:
        if (skip + count) * width > end - at:
            raise Damaged("a page has fewer values than its header says")
        if (decoder["spans"] != 0) & (decoder["picks"] == 0):
            # These go straight to the window, which is not read for a long time.
            stream(address(target, 0, count * width), address(data, at + skip * width, count * width), count * width)
        else:
            move(target, 0, data, at + skip * width, count * width)
    elif not is_bool and uses_dictionary(decoder):
        bits, entries = load(data, at, np.uint8), decoder["entries"]
        if at >= end or bits > 32:
            raise Damaged("dictionary indices are wider than 32 bits")
        table = view(decoder["table"], entries * width + SLACK)
        look_up(data, at + 1, end, bits, skip, count, table, entries, target, 0, width)
    else:
        expand = decoder["delta"] * (encoding == DELTA_BINARY_PACKED) + decoder["split"] * (
            encoding == BYTE_STREAM_SPLIT
        )
        if not expand:
            raise Unsupported("an encoding that the footer does not list")
        to, source = address(target, 0, count * width), address(data, at, end - at + SLACK)
        if not call(expand, to, source, end - at, skip << 32 | count):
            raise Damaged("a page's values break the rules of their encoding")


@helper
def _spread(decoder: Record, levels: Array, count: int, present: int, target: Array) -> None:
    """Move `present` packed values to the slots whose level says so, and fill the rest."""
    width, full, filler = decoder["width"], decoder["max_level"], decoder["null_bits"]
    start = address(target, 0, count * width)
    end = start + present * width
    while count >= LANES and width >= 4:
        count -= LANES
        if width == 4:
            end = spread_eight(start + count * 4, end, address(levels, count, LANES), full, filler, np.int32)
        else:
            end = spread_eight(start + count * 8, end, address(levels, count, LANES), full, filler, np.int64)
    source = end - start
    for index in range(count - 1, -1, -1):
        here = load(levels, index, np.uint8) == full
        source -= width * here
        value = choose(here, load(target, source, np.int64), filler)
        if width == 4:
            store(target, index * 4, np.int32, value)
        elif width == 8:
            store(target, index * 8, np.int64, value)
        elif width == 2:
            store(target, index * 2, np.uint16, value)
        else:
            store(target, index, np.uint8, value)
