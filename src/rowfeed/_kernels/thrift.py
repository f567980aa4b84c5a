"""Thrift's compact protocol, in which Parquet writes footers and page headers.

Every function takes the bytes, a position and their end, and returns the next position. After bad
or missing bytes that is `BROKEN`, which lies beyond every end, so callers check once, when done.
"""

import numpy as np

from rowfeed._kernels.compiler import helper
from rowfeed._kernels.memory import load
from rowfeed._kernels.tables import Array

BROKEN = 1 << 60
STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(13)
# Real footers nest six deep.
MAX_DEPTH = 32


@helper
def varint(data: Array, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 64:
        byte = load(data, at, np.uint8)
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, BROKEN


@helper
def integer(data: Array, at: int, end: int) -> tuple[int, int]:
    zigzag, at = varint(data, at, end)
    return ((zigzag >> 1) & 0x7FFF_FFFF_FFFF_FFFF) ^ -(zigzag & 1), at


@helper
def field(data: Array, at: int, end: int, previous: int) -> tuple[int, int, int]:
    """The number and type of a struct's next field. The type is STOP after the last."""
    if at >= end:
        return 0, STOP, BROKEN
    byte = load(data, at, np.uint8)
    if byte >= 16 or byte == STOP:
        return previous + (byte >> 4), byte & 15, at + 1
    number, at = integer(data, at + 1, end)
    return number, byte, at


@helper
def items(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """The length and item type of a list. Each item takes a byte, which bounds the length."""
    if not 0 <= at < end:
        return 0, STOP, BROKEN
    byte = load(data, at, np.uint8)
    count, at = byte >> 4, at + 1
    if count == 15:
        count, at = varint(data, at, end)
    if not 0 <= count <= end - at:
        return 0, STOP, BROKEN
    return count, byte & 15, at


@helper
def skip(data: Array, at: int, end: int, kind: int, depth: int) -> int:
    """Pass over one value."""
    if at > end or depth > MAX_DEPTH:
        return BROKEN
    if kind in (TRUE, FALSE):
        return at
    if kind in (BYTE, DOUBLE):
        return at + (1 if kind == BYTE else 8)
    if I16 <= kind <= BINARY:
        size, at = varint(data, at, end)
        if kind != BINARY:
            return at
        return at + size if 0 <= size <= end - at else BROKEN
    if kind in (LIST, SET):
        count, inner, at = items(data, at, end)
        if inner in (TRUE, FALSE):
            return at + count
        for _ in range(count):
            at = skip(data, at, end, inner, depth + 1)
        return at
    if kind != STRUCT:
        return BROKEN
    while True:
        _, inner, at = field(data, at, end, 0)
        if inner == STOP:
            return at
        at = skip(data, at, end, inner, depth + 1)


@helper
def read_struct(data: Array, at: int, end: int, found: Array) -> int:
    """Read a struct into `found`, by field number; -1 marks a field that is absent.

    Integers and bools give their value, and anything else its position, to be read later.
    """
    for index in range(len(found)):
        found[index] = -1
    number = 0
    if at < 0:
        return BROKEN
    while True:
        number, kind, at = field(data, at, end, number)
        if kind == STOP:
            return at
        if I16 <= kind <= I64:
            value, at = integer(data, at, end)
        else:
            value = 2 - kind if kind <= FALSE else at
            at = skip(data, at, end, kind, 0)
        if 0 <= number < len(found):
            found[number] = value
