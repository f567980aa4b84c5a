"""DELTA_BINARY_PACKED and BYTE_STREAM_SPLIT, as C functions that are compiled only for files that use them.

Each takes (target, source, the source's size, skip << 32 | count), writes `count` values after the
first `skip`, and returns False if the page does not hold them.
"""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import routine
from rowfeed._kernels.memory import SLACK, address, load, store, view
from rowfeed._kernels.thrift import integer, varint
from rowfeed._kernels.unpacking import join_bytes
from rowfeed._kernels.vectors import LANES

_INTEGERS = {2: np.int16, 4: np.int32, 8: np.int64}


@functools.cache
def delta_decoder(width: int) -> Any:
    kind = _INTEGERS[width]

    def decode(target_address: int, source_address: int, end: int, wanted: int) -> int:
        place, count = -(wanted >> 32), wanted & 0xFFFF_FFFF
        target, source = view(target_address, count * width), view(source_address, end + SLACK)
        block, at = varint(source, 0, end)
        miniblocks, at = varint(source, at, end)
        total, at = varint(source, at, end)
        value, at = integer(source, at, end)
        if at > end or not 0 < miniblocks <= block < 1 << 31 or block % (8 * miniblocks) or total < count - place:
            return False
        if place == 0:
            store(target, 0, kind, value)
        place += 1
        size = block // miniblocks
        while place < count:
            least, widths = integer(source, at, end)
            at = widths + miniblocks
            for miniblock in range(miniblocks):
                if place == count:
                    break
                if at > end:
                    return False
                bits, bit, stop = load(source, widths + miniblock, np.uint8), at * 8, min(place + size, count)
                if bits > 64 or bit + (stop - place) * bits > end * 8:
                    return False
                mask = (1 << bits) - 1 if bits < 64 else -1
                while place < stop:
                    word = np.int64(np.uint64(load(source, bit >> 3, np.int64)) >> np.uint64(bit & 7))
                    if bits > 57:
                        word |= load(source, (bit >> 3) + 8, np.uint8) << 1 << (63 - (bit & 7))
                    # Writers count on this wrapping around, which signed arithmetic need not do.
                    value = np.int64(np.uint64(value) + np.uint64(least) + np.uint64(word & mask))  # type: ignore[assignment]
                    if place >= 0:
                        store(target, place * width, kind, value)
                    place, bit = place + 1, bit + bits
                at += size // 8 * bits
        return True

    return routine(decode, f"delta_{width}")


@functools.cache
def split_decoder(width: int) -> Any:
    kind = _INTEGERS[width]

    def decode(target_address: int, source_address: int, end: int, wanted: int) -> int:
        skip, count, total = wanted >> 32, wanted & 0xFFFF_FFFF, end // width
        target, source = view(target_address, count * width), view(source_address, end)
        if end % width or skip + count > total:
            return False
        for place in range(0, count - LANES + 1, LANES):
            first = address(source, skip + place, (width - 1) * total + LANES)
            join_bytes(address(target, place * width, LANES * width), first, total, kind)
        for place in range(count - count % LANES, count):
            for byte in range(width):
                store(target, place * width + byte, np.uint8, load(source, byte * total + skip + place, np.uint8))
        return True

    return routine(decode, f"split_{width}")
