"""Random numbers that no library version changes: SplitMix64, by Steele, Lea and Flood."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Words = TypeVar("Words", int, NDArray[Any])

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E37_79B9_7F4A_7C15

# The first part of every key, so that no two uses draw the same numbers.
GROUPS, WINDOW, TRANSFORM, SPLIT, SOURCE, FULL, STRIPES, ROWS, BY_LENGTH = range(9)


def mix(words: Words) -> Words:
    """A bijection of 64-bit words in which every bit affects all others."""
    words = ((words ^ (words >> 30)) * 0xBF58_476D_1CE4_E5B9) & _MASK
    words = ((words ^ (words >> 27)) * 0x94D0_49BB_1331_11EB) & _MASK
    mixed: Words = words ^ (words >> 31)
    return mixed


def key(*parts: int) -> int:
    """One word from several. Their order counts, so (0, 1) and (1, 0) differ."""
    state = 0
    for part in parts:
        state = mix((state + _GOLDEN + mix(part & _MASK)) & _MASK)
    return state


def advanced(state: int, places: int) -> int:
    """The state of a stream after so many places."""
    return (state + places * _GOLDEN) & _MASK


def draws(state: int, places: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The numbers at these places of the stream that starts from `state`."""
    return mix((places.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN) + np.uint64(state))


def permutation(state: int, size: int) -> NDArray[np.int64]:
    # The draws are distinct, so every sorting algorithm gives the same result.
    return np.argsort(draws(state, np.arange(size))).astype(np.int64, copy=False)
