"""Permutes any number of rows as a function of position, with no memory for each row.

A place is written as two digits, and each round adds a hash of one digit to the other. That is a Feistel
network, and so a bijection whatever the hash. It covers a little more than the rows, and a result beyond
them is sent through again until it is among them (cycle walking, after Black and Rogaway).

Saved states depend on every detail of it.
"""

import numpy as np

from rowfeed._kernels.compiler import helper, kernel
from rowfeed._kernels.hashes import mix
from rowfeed._kernels.memory import store
from rowfeed._kernels.tables import Array

_GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)
_HALF = np.uint64(32)
# Places that go through the rounds together, as vectors.
_BLOCK = 256


@helper
def _hash(key: np.uint64, digit: np.uint32) -> np.uint32:
    """Its high bits are the best. All arithmetic is in 32 bits, so that a vector instruction takes many places."""
    word = np.uint32((digit + np.uint32(key)) * np.uint32(0x7FEB_352D))
    word = np.uint32((word ^ word >> np.uint32(15) ^ np.uint32(key >> _HALF)) * np.uint32(0x846C_A68B))
    return np.uint32((word ^ word >> np.uint32(16)) * np.uint32(0x9E37_79B1))


@helper
def _encipher(numbers: Array, start: int, stop: int, state: np.uint64, low_bits: int, highs: int) -> None:
    """Permute, in place, numbers below `highs << low_bits`."""
    bits, mask, base = np.uint32(low_bits & 31), np.uint32((1 << low_bits) - 1), np.uint32(highs)
    # Short digits take more rounds to look random.
    for double_round in range(12 if low_bits < 4 else 6 if low_bits < 8 else 3):
        high_key = mix(state + np.uint64(2 * double_round + 1) * _GOLDEN)
        low_key = mix(state + np.uint64(2 * double_round + 2) * _GOLDEN)
        for index in range(start, stop):
            number = np.uint32(numbers[np.uint64(index)])
            shift = np.uint64(_hash(high_key, np.uint32(number & mask))) * np.uint64(base) >> _HALF
            high = np.uint32((number >> bits) + shift)
            high = min(high, np.uint32(high - base))
            numbers[np.uint64(index)] = high << bits | (number + (_hash(low_key, high) >> np.uint32(16))) & mask


@kernel
def permute(order: Array, starts: Array, counts: Array, rows: int, state: np.uint64, flag: int) -> None:
    """Fill `order` with the rows at `counts[i]` places from each `starts[i]` on.

    Every `rows` places are a permutation of their own. `rows` is at most 2^31.
    """
    store(flag, 0, np.uint8, 0)
    low_bits = 2
    while 4 << 2 * low_bits <= rows:
        low_bits += 1
    highs, done = max(4, ((rows - 1) >> low_bits) + 1), 0
    for number in range(len(starts)):
        place, stop = starts[number], done + counts[number]
        while done < stop:
            end = min(stop, done + _BLOCK, done + rows - place % rows)
            key = mix(state + np.uint64(place // rows) * _GOLDEN)
            first = place % rows - done
            for index in range(done, end):
                order[index] = first + index
            _encipher(order, done, end, key, low_bits, highs)
            for index in range(done, end):
                while order[index] >= rows:
                    _encipher(order, index, index + 1, key, low_bits, highs)
            place, done = place + end - done, end
    store(flag, 0, np.uint8, 1)
