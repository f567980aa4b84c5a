"""A bit for each row of one row group, lowest bit first."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from rowfeed._arrays import Array
from rowfeed._runtime.caching import cached_property

_BLOCK_BYTES = 1 << 13


def pack(masks: Iterable[Array], rows: int) -> Array:
    """Pack consecutive bool arrays into one bitmap."""
    bits, done = np.zeros(-(-int(rows) // 8), np.uint8), 0
    for mask in masks:
        packed = np.packbits(np.concatenate([np.zeros(done % 8, bool), mask]), bitorder="little")
        bits[done // 8 :][: len(packed)] |= packed
        done += len(mask)
    return bits


def pack_each(masks: Iterable[Array], rows: Sequence[int]) -> list[Array]:
    """Pack consecutive bool arrays into a bitmap for each row group of a run, which have these numbers of rows."""
    if len(rows) == 1:
        return [pack(masks, rows[0])]
    mask = np.concatenate(list(masks))
    return [np.packbits(mask[start:stop], bitorder="little") for start, stop in pairwise(accumulate(rows, initial=0))]


def count_ones(bitmaps: Sequence[Array]) -> list[int]:
    """Count the ones of many bitmaps at once. None of them may be empty."""
    starts = [0, *accumulate(map(len, bitmaps[:-1]))]
    return list(np.add.reduceat(np.bitwise_count(np.concatenate(bitmaps)), starts, dtype=np.int64).tolist())


def unpack(bits: Array, start: int, stop: int) -> Array:
    """Return rows `start` to `stop` as bools."""
    return np.unpackbits(bits[start // 8 : -(-stop // 8)], bitorder="little")[start % 8 :][: stop - start].view(bool)


def shrink(bits: Array) -> bytes:
    return zlib.compress(bits.tobytes(), 1)


def expand(shrunk: bytes) -> Array:
    return np.frombuffer(zlib.decompress(shrunk), np.uint8)


class Bitmap:
    """A row group's selected rows. It finds the n-th of them without unpacking the bits before it."""

    def __init__(self, bits: Array, ones: int) -> None:
        self.bits, self.ones = bits, ones

    @cached_property
    def _before(self) -> Array:
        """[blocks + 1]: the ones before each block."""
        blocks = [self.bits[at : at + _BLOCK_BYTES] for at in range(0, len(self.bits), _BLOCK_BYTES)]
        return np.cumsum([0, *count_ones(blocks)])

    def rows(self, start: int, stop: int) -> Array:
        """Return the row numbers of ones `start` to `stop`."""
        first = int(np.searchsorted(self._before, start, "right")) - 1
        end = int(np.searchsorted(self._before, stop, "left"))
        result = np.empty(stop - start, np.int64)
        for block in range(first, end):
            row, before = 8 * _BLOCK_BYTES * block, int(self._before[block])
            found = np.flatnonzero(unpack(self.bits, row, row + 8 * _BLOCK_BYTES))
            found = found[max(start - before, 0) : stop - before]
            result[max(before - start, 0) :][: len(found)] = found + row
        return result
