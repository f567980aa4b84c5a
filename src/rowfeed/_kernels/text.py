"""Moves strings into and out of windows. In a window, a string is its uint32 size and then its bytes, as in Parquet."""

import numpy as np

from rowfeed._kernels.arena import claim
from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.decoder import Record
from rowfeed._kernels.giant_pages import copy_strings, is_giant
from rowfeed._kernels.memory import load, move, prefetch, store
from rowfeed._kernels.pages import PLAIN
from rowfeed._kernels.tables import Array

_AHEAD = 8


@helper
def keep_text(decoder: Record, slots: int, count: int) -> None:
    """Turn the addresses of strings in the last page or its dictionary into offsets in the window.

    Strings that are not there yet are copied. A dictionary is copied whole once that takes less room.
    For a giant page, the slots hold the strings' numbers.
    """
    if is_giant(decoder):
        copy_strings(decoder, slots, count)
        return
    window, is_plain = decoder["window"], decoder["encoding"] == PLAIN
    shift = -window if decoder["is_whole"] else 0 if is_plain else decoder["shift"]
    size = out = 0
    if not shift:
        for slot in range(slots, slots + count * 8, 8):
            text = load(slot, 0, np.int64)
            if text:
                size += 4 + load(text, 0, np.uint32)
        decoder["text_copied"] += 0 if is_plain else size
        if is_plain or decoder["text_copied"] <= decoder["dictionary_size"]:
            out = claim(window, size)
        else:
            start = claim(window, decoder["dictionary_size"])
            move(window, start, decoder["dictionary"], 0, decoder["dictionary_size"])
            decoder["shift"] = shift = start - decoder["dictionary"]
    for slot in range(slots, slots + count * 8, 8):
        text = load(slot, 0, np.int64)
        if shift:
            store(slot, 0, np.int64, text + shift if text else 0)
        elif text:
            size = 4 + load(text, 0, np.uint32)
            move(window, out, text, 0, size)
            store(slot, 0, np.int64, out)
            out += size


@kernel
def store_text(window: int, data: int, edges: Array, offsets: Array) -> None:
    """Copy the strings of an Arrow array into the window, and write where each lies."""
    out = claim(window, edges[-1] - edges[0] + 4 * len(offsets))
    for row in range(len(offsets)):
        size = edges[row + 1] - edges[row]
        store(window, out, np.uint32, size)
        move(window, out + 4, data, edges[row], size)
        offsets[row] = out
        out += 4 + size


@kernel
def measure_text(addresses: Array, edges: Array) -> None:
    """Write where each string would start if all were joined, and where the last would end."""
    edges[0] = 0
    for row in range(len(addresses)):
        prefetch(addresses[min(row + _AHEAD, len(addresses) - 1)])
        edges[row + 1] = edges[row] + (load(addresses[row], 0, np.uint32) if addresses[row] else 0)


@kernel
def join_text(addresses: Array, edges: Array, data: int) -> None:
    """Copy the strings back to back to address `data`."""
    for row in range(len(addresses)):
        prefetch(addresses[min(row + 1, len(addresses) - 1)])
        move(data, edges[row], addresses[row], 4, edges[row + 1] - edges[row])
