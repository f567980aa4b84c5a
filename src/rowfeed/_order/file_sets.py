"""A summary of a source's files, of fixed size, from which those files are found again among later ones.

A state must not list files, and new ones may sort anywhere. So each file gets a 32-bit number x, and the summary
holds the sums of x, x^3, x^5 and so on over all files, in the field GF(2^32). This is the PinSketch of Dodis and
others. Adding is XOR, so the old files cancel between two summaries, and what is left belongs to the new ones.

No fixed size can name any subset of any number of files. With k sums, the new files are found if they were written
last, or are neighbours by name, or are at most k, or if there are fewer than 32 k files in all.

Saved states hold these summaries: any change to them needs a new state version.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from operator import xor
from typing import Any, Self

import numpy as np

from rowfeed._order.windows import Counts

# A file's name below the dataset's folder, and what tells it from another file of that name.
Signature = tuple[str, bytes]

MOST_SUMS, FEWEST_SUMS = 32, 2
RULES_BYTES, CHECK_BYTES = 3, 6
_MODULUS = 1 << 32 | 0x8D  # x^32 + x^7 + x^3 + x^2 + 1
# So many equations more than there are files leave no doubt about their solution.
_SPARE_BITS = 24


@dataclass(frozen=True)
class FileSet:
    """What a state knows of a source."""

    rules: bytes  # a hash of its filter, splits and packing
    count: int
    check: bytes  # a hash of the files in their order, and of the rows in each row group
    sums: bytes

    @classmethod
    def of(cls, rules: str, files: Sequence[Signature], group_rows: Counts) -> Self:
        sums = np.bitwise_xor.reduce(_powers(_numbers(files), MOST_SUMS), axis=0)
        return cls(_hash(rules.encode(), RULES_BYTES), len(files), check_of(files, group_rows), sums.tobytes())

    def shortened(self, sums: int) -> Self:
        return replace(self, sums=self.sums[: 4 * sums])

    def always_finds_among(self, files: int) -> bool:
        """Whether a search among so many files that finds nothing proves that some of these are gone."""
        return files - self.count <= len(self.sums) // 4 or files + _SPARE_BITS <= 8 * len(self.sums)

    def contains(self, later: "FileSet") -> bool:
        """Whether it is certain that a later set has only files of this one. For that, few may be gone."""
        gone, count = self.count - later.count, len(self.sums) // 4
        if not 0 <= gone < count:
            return False
        # These are the sums of the files that are in just one set, and the locator has a root for each of them.
        sums = np.frombuffer(self.sums, "<u4") ^ np.frombuffer(later.sums, "<u4")[:count]
        return len(_locator(sums.tolist())) - 1 == gone

    def find_among(self, files: Sequence[Signature], times: Sequence[float]) -> Iterator[list[int]]:
        """Yield ways to choose these files from later ones, as ascending numbers. `check` tells which is right."""
        if len(files) <= self.count:
            return
        # Names are longer once a list of paths has gained another folder.
        for depth in range(max(name.count("/") for name, _ in files) + 1):
            numbers = _numbers([(name.split("/", depth)[-1], contents) for name, contents in files])
            vectors = [int.from_bytes(row.tobytes(), "little") for row in _powers(numbers, len(self.sums) // 4)]
            wanted = reduce(xor, vectors, int.from_bytes(self.sums, "little"))
            for new in self._guesses(numbers, vectors, wanted, times):
                if len(new) == len(files) - self.count and reduce(xor, (vectors[each] for each in new)) == wanted:
                    yield sorted(set(range(len(files))) - set(new))

    def _guesses(self, numbers: Any, vectors: list[int], wanted: int, times: Sequence[float]) -> Iterator[list[int]]:
        """Yield files whose vectors may add up to `wanted`, from the cheapest way to find them to the dearest."""
        count = len(vectors) - self.count
        # The files that were written last, then neighbours by name, then the solutions of two kinds of equations.
        yield np.argsort(times, kind="stable")[-count:].tolist()
        sums = list(accumulate(vectors, xor, initial=0))
        for first in range(self.count + 1):
            if (sums[first] ^ sums[first + count]) == wanted:
                yield list(range(first, first + count))
        if count <= len(self.sums) // 4:
            odd_sums = [(wanted >> (32 * each)) & 0xFFFF_FFFF for each in range(count)]
            yield _roots_among(numbers, _locator(odd_sums))
        if len(vectors) + _SPARE_BITS <= 8 * len(self.sums):
            yield _solve(vectors, wanted)


def check_of(files: Sequence[Signature], group_rows: Counts) -> bytes:
    parts = [name.rpartition("/")[2].encode(errors="surrogateescape") + b"\0" + contents for name, contents in files]
    return _hash(b"".join(parts) + group_rows[group_rows > 0].astype("<i8").tobytes(), CHECK_BYTES)


def _hash(data: bytes, size: int) -> bytes:
    return hashlib.sha256(data).digest()[:size]


def _numbers(files: Sequence[Signature]) -> Any:
    hashes = (_hash(f"{name}\0".encode(errors="surrogateescape") + contents, 4) for name, contents in files)
    return np.frombuffer(b"".join(hashes), "<u4").astype(np.uint64)


def _powers(numbers: Any, count: int) -> Any:
    """Return [numbers, count]: the odd powers of each."""
    powers = accumulate([_times(numbers, numbers)] * (count - 1), _times, initial=numbers)
    return np.column_stack(list(powers)).astype("<u4")


def _times(left: Any, right: Any) -> Any:
    """Multiply in GF(2^32). Each side is an int, or an array of uint64."""
    product = left & 0
    for bit in range(32):
        product = product ^ left * (right >> bit & 1)
        left = left << 1 ^ _MODULUS * (left >> 31)
    return product


def _locator(odd_sums: Sequence[int]) -> list[int]:
    """Return the polynomial whose roots have these sums, by Berlekamp and Massey's method without division."""
    sums: list[int] = []
    for power in range(1, 2 * len(odd_sums) + 1):
        sums.append(odd_sums[power // 2] if power % 2 else _times(sums[power // 2 - 1], sums[power // 2 - 1]))
    current, previous, degree, last_error = [1] + [0] * len(sums), [0, 1] + [0] * len(sums), 0, 1
    for step in range(len(sums)):
        error = reduce(xor, (_times(current[at], sums[step - at]) for at in range(degree + 1)))
        if error:
            better = [
                _times(last_error, one) ^ _times(error, other) for one, other in zip(current, previous, strict=False)
            ]
            if 2 * degree <= step:
                previous, degree, last_error = current, step + 1 - degree, error
            current = better
        previous = [0, *previous]
    return current[: degree + 1]


def _roots_among(numbers: Any, polynomial: Sequence[int]) -> list[int]:
    values = reduce(lambda value, factor: _times(value, numbers) ^ factor, polynomial, numbers & 0)
    return np.flatnonzero(values == 0).tolist()


def _solve(vectors: Sequence[int], wanted: int) -> list[int]:
    """Return vectors that add up to `wanted`, by Gaussian elimination. The low bits note which went into a sum."""
    count, basis = len(vectors), dict[int, int]()
    rows = [(vector << count) | (1 << number) for number, vector in enumerate(vectors)]
    # `wanted` comes last, so what is left of it names the vectors that cancel it.
    for row in [*rows, wanted << count]:
        while row >> count and row.bit_length() in basis:
            row ^= basis[row.bit_length()]
        basis[row.bit_length()] = row
    return [number for number in range(count) if row >> number & 1]
