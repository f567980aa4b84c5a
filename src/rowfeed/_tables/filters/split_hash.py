"""Which side of a split a row or a document goes to. Saved splits depend on this hash, so it is frozen."""

import copy
import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._order import hashing
from rowfeed._runtime.arguments import whole_number
from rowfeed._storage.files import StoredFile
from rowfeed._tables.filters.split_keys import ByPosition, SplitKey, key_columns, split_name
from rowfeed._tables.value_hashes import hash_values

# What a state calls the default. It calls a split by position `None`, which was the default when it was first saved.
BY_FILE = "by=file and row"


class SplitSide:
    """The rows whose hash lies below a threshold, or the others. `depth` counts the splits before this one."""

    def __init__(self, fraction: float, by: SplitKey, seed: int, depth: int) -> None:
        if isinstance(fraction, bool) or not isinstance(fraction, int | float | np.integer | np.floating):
            raise TypeError(f"fraction must be a number from 0 to 1, not {fraction!r}.")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, not {fraction!r}.")
        # With one hash for both, a split of a split would find all its rows on one side.
        self._key = hashing.key(hashing.SPLIT, whole_number("seed", seed), depth)
        self._threshold, self.below = round(float(fraction) * (1 << 53)), True
        self.columns, self.by_position, self.by_file = key_columns(by), isinstance(by, ByPosition), by is None
        key = BY_FILE if self.by_file else f"by={self.columns or None}"
        self.call = f"split({float(fraction)}, {key}, seed={int(seed)})"

    @property
    def text(self) -> str:
        return f"{self.call}[{int(self.below)}]"

    def other(self) -> "SplitSide":
        other = copy.copy(self)
        other.below = not self.below
        return other

    def keeps(self, columns: Sequence[pa.Array | pa.ChunkedArray]) -> Array:
        """Return, for each row with these values, whether it is on this side."""
        words = np.full(len(columns[0]), self._key, np.uint64)
        for values in columns:
            hashes = [hash_values(array) for array in getattr(values, "chunks", [values])]
            words = hashing.mix(words + np.concatenate(hashes))
        return self._has(words)

    def keeps_rows(self, file: StoredFile, rows: Array) -> Array:
        """Return whether rows are on this side, given their numbers in their file or, `by_position`, in all files."""
        key = self._key
        if self.by_file:
            digest = hashlib.sha256(split_name(file.path).encode(errors="surrogateescape")).digest()
            key = hashing.key(key, int.from_bytes(digest[:8], "little"))
        return self._has(hashing.mix(hashing.mix(rows.astype(np.uint64)) + np.uint64(key)))

    def _has(self, words: Array) -> Array:
        mask: Array = (words >> np.uint64(11) < self._threshold) == self.below
        return mask
