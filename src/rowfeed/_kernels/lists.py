"""Adds the lists of one page to a window: their values to its heap, and a span for each row."""

import numpy as np

from rowfeed._kernels.arena import claim
from rowfeed._kernels.compiler import helper
from rowfeed._kernels.decoder import DEFINITIONS, MARKS, REPETITIONS, TEXT, VALUES, Record, buffer
from rowfeed._kernels.memory import address, load, move, set_bytes, store, view
from rowfeed._kernels.tables import (
    LEVELS,
    NULL_LENGTH,
    SPAN_BYTES,
    SPAN_LENGTH,
    SPAN_MARKS,
    SPAN_START,
    Array,
    Unsupported,
)
from rowfeed._kernels.text import keep_text
from rowfeed._kernels.values import decode_slots, read_repetitions, write_marks
from rowfeed._kernels.vectors import stream


@helper
def is_picked(decoder: Record, picked: int, row: int) -> bool:
    """Whether a row of the row group is wanted, given how many wanted rows lie before it."""
    if not decoder["picks"]:
        return True
    result: bool = picked < decoder["pick_count"] and load(decoder["picks"], picked * 8, np.int64) == row
    return result


@helper
def add_lists(decoder: Record, first: int, count: int, row: int, begun: int, edges: Array) -> None:
    """Add `count` slots from slot `first` on, in which `begun` rows begin, from `row` on.

    `edges` has the first slot of each of those rows. The slots before them end the row of the last page.
    """
    width, window, some, has_marks = decoder["width"], decoder["window"], decoder["picks"] != 0, decoder["marks"] != 0
    store(edges, begun * 4, np.int32, first + count)
    carried = load(edges, 0, np.int32) - first
    if not some:
        _make_room(decoder, count, carried)
    values = view(buffer(decoder, VALUES, count * width) if some else decoder["values_to"], count * width)
    dense = decode_slots(decoder, first, count, address(values, 0, 0))
    marks = view(buffer(decoder, MARKS, count * has_marks), count * has_marks)
    if has_marks:
        write_marks(decoder, first, count, dense, address(marks, 0, 0))
    pattern = view(decoder["pattern"], decoder["pattern_size"])
    repetitions = view(buffer(decoder, REPETITIONS, count if len(pattern) else 0), count if len(pattern) else 0)
    if len(pattern):
        read_repetitions(decoder, first, count, address(repetitions, 0, 0))
    if some:
        _make_room(decoder, _drop_unpicked(decoder, first, row, begun, edges, values), carried)
    if decoder["kind"] == TEXT:
        keep_text(decoder, address(values, 0, 0), count)

    definitions, high = view(buffer(decoder, DEFINITIONS, 0), 0 if dense else count), 0
    for index in range(-1, begun):
        low, high = high, load(edges, index * 4 + 4, np.int32) - first
        if index >= 0:
            decoder["span"] = 0
            if is_picked(decoder, decoder["picked"], row + index):
                missing = 0 if dense | (decoder["marks"] == LEVELS) else decoder["list_level"] - definitions[low]
                span = decoder["spans"] + decoder["picked"] * SPAN_BYTES
                store(span, SPAN_START, np.int64, decoder["values_to"] - window)
                store(span, SPAN_LENGTH, np.int64, NULL_LENGTH if missing > 1 else 0)
                store(span, SPAN_MARKS, np.int64, decoder["marks_to"] - window if has_marks else -1)
                decoder["span"] = span if missing <= 0 else 0
                decoder["picked"] += 1
        span, size = decoder["span"], high - low
        if span:
            length = load(span, SPAN_LENGTH, np.int64)
            if len(pattern) and not _has_pattern(repetitions, low, size, pattern, length):
                raise Unsupported("inner lists of other lengths")
            store(span, SPAN_LENGTH, np.int64, length + size)
            if some:
                stream(decoder["values_to"], address(values, low * width, size * width), size * width)
            if has_marks:
                move(decoder["marks_to"], 0, marks, low, size)
        if (span != 0) | (not some):
            decoder["values_to"] += size * width
            decoder["marks_to"] += size
            decoder["room"] -= size


@helper
def _make_room(decoder: Record, count: int, carried: int) -> None:
    """Have room for `count` more slots. A row that goes on from the last page is moved along, to stay in one piece."""
    if decoder["room"] >= count:
        return
    width, window, span = decoder["width"], decoder["window"], decoder["span"]
    held = load(span, SPAN_LENGTH, np.int64) if span and carried else 0
    # With room to double, a row of many pages is moved only a few times.
    slots = held + max(count, held)
    start = claim(window, slots * (width + (decoder["marks"] != 0)))
    marks = start + slots * width
    if held:
        move(window, start, window, load(span, SPAN_START, np.int64), held * width)
        store(span, SPAN_START, np.int64, start)
        if decoder["marks"]:
            move(window, marks, window, load(span, SPAN_MARKS, np.int64), held)
            store(span, SPAN_MARKS, np.int64, marks)
    decoder["values_to"], decoder["marks_to"] = window + start + held * width, window + marks + held
    decoder["room"] = slots - held


@helper
def _drop_unpicked(decoder: Record, first: int, row: int, begun: int, edges: Array, values: Array) -> int:
    """Return how many slots the picked rows have. The strings of the others become null, so that none is kept."""
    picked, wanted, high, is_wanted = decoder["picked"], 0, 0, decoder["span"] != 0
    for index in range(-1, begun):
        low, high = high, load(edges, index * 4 + 4, np.int32) - first
        if index >= 0:
            is_wanted = is_picked(decoder, picked, row + index)
            picked += is_wanted
        if is_wanted:
            wanted += high - low
        elif decoder["kind"] == TEXT:
            set_bytes(values, low * 8, (high - low) * 8, 0)
    return wanted


@helper
def _has_pattern(repetitions: Array, start: int, count: int, pattern: Array, place: int) -> bool:
    if place + count > len(pattern):
        return False
    differences = np.uint8(0)
    for index in range(count):
        differences |= np.uint8(load(repetitions, start + index, np.uint8) ^ load(pattern, place + index, np.uint8))
    return bool(differences == 0)
