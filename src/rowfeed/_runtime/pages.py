"""Takes memory from the system in a way that gives it back when it is freed."""

import os
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from rowfeed import _core
from rowfeed._runtime.cgroups import memory_limit

Bytes = NDArray[np.uint8]

ALIGNMENT = 64


def reserve(size: int, expected: int | None = None) -> Bytes:
    """Return aligned bytes that cost nothing until they are written. Only the `expected` ones get huge pages."""
    return np.frombuffer(
        _core.reserve(min(size, 1 << 62), min(size if expected is None else expected, 1 << 62)), np.uint8
    )


def physical_memory() -> int:
    """Return the size of this machine's memory, or the container's limit if that is less."""
    size = 1 << 40  # where the system does not say
    with suppress(AttributeError, OSError, ValueError):
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(size, memory_limit() or size)
