"""Parquet's hybrid of run-length encoding and bit packing: levels, dictionary indices and bools."""

from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import address, byte_width, load, move, store
from rowfeed._kernels.tables import Array, Damaged
from rowfeed._kernels.thrift import varint
from rowfeed._kernels.unpacking import MAX_VECTOR_BITS, look_up_eight, trailing_zeros
from rowfeed._kernels.vectors import LANES

PACKED = -1
# By a value's width: its bits in a word, and the factor that fills the word with it.
_LOW_BYTES = np.array([(1 << 8 * width) - 1 for width in range(8)] + [-1], np.int64)
_REPEATS = np.array([sum(1 << 8 * at for at in range(0, 8, width or 8)) for width in range(9)], np.int64)
# By a level's bits: how many levels one load is sure to hold, and the lowest bit of each.
_LEVELS_IN_WORD = np.array([56 // (bits or 1) for bits in range(8)], np.int64)
_LOWEST_BITS = np.array([sum(1 << at * bits for at in range(56 // (bits or 56))) for bits in range(8)], np.int64)


@helper
def next_run(data: Array, at: int, end: int, bits: int) -> tuple[int, int, int, int]:
    """Returns the run's length, its repeated value or PACKED, where its bits start, and its end."""
    header, at = varint(data, at, end)
    length = header >> 1
    if at > end or not 0 <= length < 1 << 32:
        raise Damaged("a page has fewer values than its header says")
    if header & 1:
        # Some writers leave out the last group's padding.
        size = min(length * bits, end - at)
        return (length * 8 if size == length * bits else size * 8 // bits), PACKED, at, at + size
    size = (bits + 7) >> 3
    if at + size > end:
        raise Damaged("a run of values is cut short")
    return length, load(data, at, np.int64) & ((1 << 8 * size) - 1), at, at + size


@helper
def is_constant(data: Array, at: int, end: int, bits: int, count: int, value: int) -> bool:
    """Whether the first `count` values are runs of `value`. For definition levels: no nulls."""
    while count > 0:
        length, repeated, _, at = next_run(data, at, end, bits)
        if repeated != value:
            return False
        count -= length
    return True


@helper
def _unpack(
    data: Array, bit: int, bits: int, table: Array, entries: int, target: Array, out: int, stop: int, kind: Any
) -> tuple[int, int]:
    """The hot loop of `look_up`, eight values a turn. Returns where it stopped."""
    size, at, bit = LANES * byte_width(kind), bit >> 3, bit & 7
    while out + size <= stop:
        if not look_up_eight(address(target, out, size), address(data, at, bits + 8), bit, bits, table, entries, kind):
            break
        out, at = out + size, at + bits
    return out, at * 8 + bit


@helper
def look_up(
    data: Array,
    at: int,
    end: int,
    bits: int,
    skip: int,
    count: int,
    table: Array,
    entries: int,
    target: Array,
    out: int,
    width: int,
) -> None:
    """Write `table[value]`, which is `width` bytes, for `count` values after the first `skip`.

    Outside the hot loop, values move as eight bytes whatever their width, which is quick to compile.
    """
    mask, last_word = (1 << bits) - 1, out + count * width - 8
    while count > 0:
        length, repeated, start, at = next_run(data, at, end, bits)
        taken = min(length - skip, count)
        if taken <= 0:
            skip -= length
            continue
        stop, bit = out + taken * width, start * 8 + skip * bits
        if repeated >= entries:
            raise Damaged("a dictionary index or level is out of range")
        if repeated != PACKED:
            value = (load(table, repeated * width, np.int64) & _LOW_BYTES[width]) * _REPEATS[width]
            while out < stop and out <= last_word:
                store(target, out, np.int64, value)
                out += 8
            out = min(out, stop)
        elif width == 4 and bits <= MAX_VECTOR_BITS:
            out, bit = _unpack(data, bit, bits, table, entries, target, out, stop, np.int32)
        elif width == 8 and bits <= MAX_VECTOR_BITS:
            out, bit = _unpack(data, bit, bits, table, entries, target, out, stop, np.int64)
        elif width == 1 and bits == 1:
            # A mask of nulls. The table is the identity, and a multiplication spreads bits to bytes.
            while out + 8 <= stop:
                byte = (load(data, bit >> 3, np.uint16) >> (bit & 7)) & 0xFF
                store(target, out, np.int64, ((byte & 0x7F) * 0x2_0408_1020_4081 | byte << 49) & 0x101_0101_0101_0101)
                out, bit = out + 8, bit + 8
        elif width == 1 and bits == 2:
            while out + 8 <= stop:
                word = (load(data, bit >> 3, np.int64) >> (bit & 7)) & 0xFFFF
                word = (word | word << 24) & 0xFF_0000_00FF
                word = (word | word << 12) & 0xF_000F_000F_000F
                word = (word | word << 6) & 0x303_0303_0303_0303
                if entries < 4 and word & word >> 1:
                    break
                store(target, out, np.int64, word)
                out, bit = out + 8, bit + 16
        while out < stop:
            index = repeated
            if repeated == PACKED:
                index = (load(data, bit >> 3, np.int64) >> (bit & 7)) & mask
                if index >= entries:
                    raise Damaged("a dictionary index or level is out of range")
            if out <= last_word:
                store(target, out, np.int64, load(table, index * width, np.int64))
            else:
                move(target, out, table, index * width, width)
            out, bit = out + width, bit + bits
        skip, count = 0, count - taken


@helper
def find_rows(
    data: Array, at: int, end: int, bits: int, count: int, row: int, rows: int, edges: Array
) -> tuple[int, int, int]:
    """Walk a page's `count` repetition levels, in which 0 begins a row, without expanding them.

    `row` numbers the first row to begin here; rows 0 to `rows - 1` are wanted. The number of each wanted
    row's first level is written to `edges`, as int32. Returns the wanted levels' range and the next row,
    or any row beyond `rows`.
    """
    first, stop, seen, begun = (0 if row > 0 else count), count, 0, 0
    lowest, step = _LOWEST_BITS[bits], _LEVELS_IN_WORD[bits]
    while seen < count and row <= rows:
        length, repeated, start, at = next_run(data, at, end, bits)
        length = min(length, count - seen)
        place = length if repeated > 0 else 0
        while place < length:
            if repeated == PACKED:
                word = load(data, start + (place * bits >> 3), np.int64) >> (place * bits & 7)
                for _ in range(1, bits):
                    word |= word >> 1
                zeros = ~word & lowest
                if not zeros:
                    place += step
                    continue
                place += trailing_zeros(zeros) // bits
                if place >= length:
                    continue
            if row == 0:
                first = seen + place
            if row == rows:
                stop = seen + place
            if 0 <= row < rows:
                store(edges, begun * 4, np.int32, seen + place)
                begun += 1
            row, place = row + 1, place + 1
        seen += length
    return first, stop, row
