"""Hands out parts of one block of memory, to any number of threads at once."""

import functools
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper, routine
from rowfeed._kernels.memory import fetch_and_add, load
from rowfeed._kernels.tables import Full
from rowfeed._kernels.vectors import LINE

# An arena starts with these int64 fields, so no part has the offset 0.
USED, CAPACITY = 0, 8
HEADER_BYTES = LINE


@helper
def try_claim(arena: int, size: int) -> int:
    """Return the offset of `size` bytes that start a cache line, or 0 if there is no room."""
    size += -size % LINE
    start: int = fetch_and_add(arena + USED, size)
    return start if start + size <= load(arena, CAPACITY, np.int64) else 0


@helper
def claim(arena: int, size: int) -> int:
    """Like `try_claim`, but raise `Full` if there is no room."""
    start = try_claim(arena, size)
    if not start:
        raise Full
    return start


@functools.cache
def claimer() -> Any:
    """Return `try_claim` as a C function, for Python to call."""

    def claim_from_python(arena: int, size: int, _: int, __: int) -> int:
        return try_claim(arena, size)

    return routine(claim_from_python)
