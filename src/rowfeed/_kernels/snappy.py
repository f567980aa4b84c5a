"""Snappy decompression.

Snappy is Parquet's usual codec, and no Python package offers it as a C function. Calling a library
through Python takes the GIL twice a page, which starves the loader beside a busy trainer
(docs/architecture.md has the measurement).
"""

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import SLACK, address, choose, load, move, store, view
from rowfeed._kernels.tables import Array
from rowfeed._kernels.thrift import varint
from rowfeed._kernels.unpacking import TAG_BLOCK, TAG_LANES, element_sizes, tag_block
from rowfeed._kernels.vectors import stream

# Compressors work on blocks of this size, which do not refer to each other. The format does not promise that.
BLOCK = 1 << 16
# Larger output leaves the cache before it is read, so data that did not compress gets non-temporal stores.
_CACHE_BYTES = 2 << 20


def _describe(tag: int) -> tuple[int, int, int, int]:
    """An element's length, the mask and high bits of its distance, and the least distance at which
    one 32-byte move makes it. A literal has distance 0, and what needs more care can never qualify."""
    kind, upper = tag & 3, tag >> 2
    length = (upper & 7) + 4 if kind == 1 else upper + 1
    least = 1 << 20 if length > 32 or kind == 3 else length if kind else 0
    return length, (0, 0xFF, 0xFFFF, 0)[kind], tag >> 5 << 8 if kind == 1 else 0, least


_LENGTH, _MASK, _HIGH, _LEAST = np.array([_describe(tag) for tag in range(256)], np.int64).T.copy()


@helper
def _short_elements(target: Array, out: int, size: int, source: Array, at: int, end: int) -> tuple[int, int]:
    """Literals and copies alternate unpredictably, so they share a path with no branch between them.

    Finding the next tag is the slow chain. With every byte's size worked out ahead, it is one load.
    """
    sizes, block = tag_block(), 2 * TAG_LANES
    while at + 33 <= end:
        first, stop = at, min(at + block, end - 32)
        for place in range(first, stop, TAG_LANES):
            element_sizes(sizes + place - first, address(source, place, TAG_LANES))
        while at < stop:
            tag = load(source, at, np.uint8)
            distance = (load(source, at + 1, np.uint16) & _MASK[tag]) | _HIGH[tag]
            if distance < _LEAST[tag] or distance > out or out + 32 > size:
                return at, out
            literal, copied = address(source, at + 1, 32), address(target, out - distance, 32)
            move(target, out, choose(distance == 0, literal, copied), 0, 32)
            out += _LENGTH[tag]
            at += load(sizes - first, at, np.uint8)
        block = min(4 * block, TAG_BLOCK)
    return at, out


def decompress(target_address: int, size: int, source_address: int, end: int) -> int:
    """Returns the bytes produced, or -1.

    A negative `end` says that the input is cut short, and `size` is then only the room for its output.
    A negative `size` asks for one block of that many bytes, with no header, and returns the bytes consumed.
    """
    is_block, is_front, size, end, at, out = size < 0, end < 0, abs(size), abs(end), 0, 0
    target, source = view(target_address, size + SLACK), view(source_address, end + SLACK)
    if not is_block:
        declared, at = varint(source, 0, end)
        if declared != size and not is_front:
            return -1
    while at < end and not (is_block and out == size):
        at, out = _short_elements(target, out, size, source, at, end)
        if at >= end or (is_block and out == size):
            break
        word = load(source, at, np.int64)
        tag, kind = word & 0xFF, word & 3
        length = _LENGTH[tag]
        if kind == 0:
            at += 1
            if length > 60:
                extra = length - 60
                length = ((word >> 8) & ((1 << 8 * extra) - 1)) + 1
                at += extra
            length = min(length, end - at)
            if length < 0:
                break
            if length > size - out:
                return -1
            if (length >= BLOCK // 2) & (size > _CACHE_BYTES):
                stream(address(target, out, length), address(source, at, length), length)
            else:
                move(target, out, source, at, length)
            at += length
        else:
            extra = kind + (kind == 3)
            distance = ((word >> 8) & ((1 << 8 * extra) - 1)) | _HIGH[tag]
            at += 1 + extra
            if at > end:
                break
            if not 0 < distance <= out or length > size - out:
                return -1
            if distance >= 16:
                move(target, out, target, out - distance, 16)
                done = 16
                while done < length:
                    move(target, out + done, target, out + done - distance, 16)
                    done += 16
            else:
                # The copy overlaps itself. Each step doubles the stretch that can be copied whole.
                done = 0
                while done < length:
                    store(target, out + done, np.int64, load(target, out + done - distance, np.int64))
                    done += min(distance, 8)
                    distance *= 2 if distance < 8 else 1
        out += length
    if is_block:
        return at if out == size else -1
    return out
