"""Hashes of strings, and a table to find them in."""

import numpy as np

from rowfeed._kernels.compiler import kernel
from rowfeed._kernels.memory import load
from rowfeed._kernels.tables import Array


@kernel
def hash_bytes(data: int, edges: Array, hashes: Array) -> None:
    """The 64-bit FNV-1a hash of each stretch of bytes at address `data`."""
    for row in range(len(hashes)):
        state = np.uint64(0xCBF2_9CE4_8422_2325)
        for at in range(edges[row], edges[row + 1]):
            state = (state ^ np.uint64(load(data, at, np.uint8))) * np.uint64(0x100_0000_01B3)
        hashes[row] = state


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
