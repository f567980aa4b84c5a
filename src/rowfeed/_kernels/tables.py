"""The tables through which Python hands work to kernels: many items, in one call."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def record(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names], align=True)


def address_of(array: Array) -> int:
    # Several times as fast as `array.ctypes.data`.
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if array.size else 0  # type: ignore[arg-type]


class Damaged(Exception):
    """The bytes break the format. The message says how."""


class Unsupported(Exception):
    """The bytes may be valid, but only PyArrow reads them."""


class Full(Exception):
    """A window's arena has no room left."""


# A span says where one row's list lies in a window: the byte offset of its values, their number, and
# the byte offset of their marks, which is -1 if they have none.
SPAN_START, SPAN_LENGTH, SPAN_MARKS = 0, 8, 16
SPAN_BYTES = 24
NULL_LENGTH = -1

# A mark is a byte beside a value. It is 1 where the value is present, or for a leaf of a nested column
# it holds the value's definition level in its low bits and its repetition level above them.
NO_MARKS, PRESENCE, LEVELS = range(3)
DEFINITION_BITS = 5
