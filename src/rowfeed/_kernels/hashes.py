"""Hashes of values, a table to find them in, and from both the ids of a `Category`."""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper, kernel, routine
from rowfeed._kernels.memory import load, store
from rowfeed._kernels.tables import Array

# The int64 fields of an id table. HASHES, SLOTS, EDGES and TEXT are addresses: of the vocabulary's
# hashes, of the slots that `index_hashes` filled, and for text of its offsets and bytes.
HASHES, SLOTS, SLOT_MASK, EDGES, TEXT, KNOWN, BUCKETS = range(0, 56, 8)


@helper
def mix(word: np.uint64) -> np.uint64:
    """SplitMix64's mixer."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58_476D_1CE4_E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D0_49BB_1331_11EB)
    return word ^ (word >> np.uint64(31))


@helper
def _fnv(start: int, size: int) -> np.uint64:
    state = np.uint64(0xCBF2_9CE4_8422_2325)
    for at in range(size):
        state = (state ^ np.uint64(load(start, at, np.uint8))) * np.uint64(0x100_0000_01B3)
    return state


@kernel
def hash_bytes(data: int, edges: Array, hashes: Array) -> None:
    """The 64-bit FNV-1a hash of each stretch of bytes at address `data`."""
    for row in range(len(hashes)):
        hashes[row] = _fnv(data + edges[row], edges[row + 1] - edges[row])


@kernel
def index_hashes(known: Array, table: Array) -> None:
    """Enter each hash's number in `table`, which starts as -1 and is a power of two long."""
    for number in range(len(known)):
        at = np.int64(known[number]) & (len(table) - 1)
        while table[at] >= 0:
            at = (at + 1) & (len(table) - 1)
        table[at] = number


@kernel
def find_hashes(known: Array, table: Array, hashes: Array, numbers: Array) -> None:
    """Each hash's number among the `known`, or -1."""
    for row in range(len(hashes)):
        at = np.int64(hashes[row]) & (len(table) - 1)
        while table[at] >= 0 and known[table[at]] != hashes[row]:
            at = (at + 1) & (len(table) - 1)
        numbers[row] = table[at]


@helper
def _is_entry(table: int, number: int, start: int, size: int) -> bool:
    edges = load(table, EDGES, np.int64) + number * 8
    entry = load(table, TEXT, np.int64) + load(edges, 0, np.int64)
    if load(edges, 8, np.int64) - load(edges, 0, np.int64) != size:
        return False
    differences = 0
    for at in range(size):
        differences |= load(entry, at, np.uint8) ^ load(start, at, np.uint8)
    return differences == 0


@functools.cache
def id_finder(stored: str, width: int) -> Any:
    """A C function of (id table, target, source, count). It writes ids of `width` bytes, with 0 for
    unknown, for plain values of a type such as "i4", or "text". The caller checks that they are there."""
    is_text, id_kind = stored == "text", np.dtype(f"i{width}").type
    kind, stored_width = (np.uint32, 4) if is_text else (np.dtype(stored).type, int(stored[1]))

    def find(table: int, target: int, source: int, count: int) -> int:
        hashes, slots = load(table, HASHES, np.int64), load(table, SLOTS, np.int64)
        mask, buckets = load(table, SLOT_MASK, np.int64), load(table, BUCKETS, np.int64)
        for place in range(count):
            value = load(source, 0, kind)
            source, size = source + stored_width, value * is_text
            word = np.uint64(value)
            if is_text:
                word = _fnv(source, size)
            hashed = mix(word)
            slot = np.int64(hashed) & mask
            while True:
                number = load(slots, slot * 4, np.int32)
                if number < 0:
                    break
                # Two strings can share a hash; two numbers cannot.
                same = load(hashes, number * 8, np.int64) == np.int64(hashed)
                if is_text:
                    same &= _is_entry(table, number, source, size)
                if same:
                    break
                slot = (slot + 1) & mask
            if number < 0 and buckets:
                number = load(table, KNOWN, np.int64) + np.int64(hashed % np.uint64(buckets))
            store(target, place * width, id_kind, number + 1)
            source += size
        return 0

    return routine(find, f"ids_{stored}_{width}")
