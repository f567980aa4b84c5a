"""A bit for each row of one row group, lowest bit first."""

import zlib
from collections.abc import Iterable

import numpy as np

from rowfeed._kernels.tables import Array

_BLOCK_BYTES = 1 << 13


def pack(masks: Iterable[Array], rows: int) -> Array:
    """Consecutive bool arrays, as bits."""
    bits, done = np.zeros(-(-int(rows) // 8), np.uint8), 0
    for mask in masks:
        packed = np.packbits(np.concatenate([np.zeros(done % 8, bool), mask]), bitorder="little")
        bits[done // 8 :][: len(packed)] |= packed
        done += len(mask)
    return bits


def unpack(bits: Array, start: int, stop: int) -> Array:
    """Rows `start` to `stop`, as bools."""
    return np.unpackbits(bits[start // 8 : -(-stop // 8)], bitorder="little")[start % 8 :][: stop - start].view(bool)


def shrink(bits: Array) -> bytes:
    return zlib.compress(bits.tobytes(), 1)


def expand(shrunk: bytes) -> Array:
    return np.frombuffer(zlib.decompress(shrunk), np.uint8)


class Bitmap:
    """Finds the n-th one without unpacking the bits before it."""

    def __init__(self, bits: Array) -> None:
        self.bits = bits
        counts = [np.bitwise_count(bits[at : at + _BLOCK_BYTES]).sum() for at in range(0, len(bits), _BLOCK_BYTES)]
        self._before = np.cumsum([0, *map(int, counts)])  # [blocks + 1]
        self.ones = int(self._before[-1])

    def rows(self, start: int, stop: int) -> Array:
        """The row numbers of ones `start` to `stop`."""
        first = int(np.searchsorted(self._before, start, "right")) - 1
        end = int(np.searchsorted(self._before, stop, "left"))
        result = np.empty(stop - start, np.int64)
        for block in range(first, end):
            row, before = 8 * _BLOCK_BYTES * block, int(self._before[block])
            found = np.flatnonzero(unpack(self.bits, row, row + 8 * _BLOCK_BYTES))
            found = found[max(start - before, 0) : stop - before]
            result[max(before - start, 0) :][: len(found)] = found + row
        return result
