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


class NeedsRoom(Exception):
    """A buffer is too small. The caller grows it and calls again."""


# Where one row's list or text lies in a window: byte offsets of its values and of their presence
# bytes (-1 if all are present), and its length in values.
SPAN_START, SPAN_LENGTH, SPAN_PRESENCE = 0, 8, 16
SPAN_BYTES = 24
NULL_LENGTH = -1
